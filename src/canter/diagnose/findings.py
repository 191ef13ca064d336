"""What canter has to say about a run that is slow, is faulty or does not learn."""

from dataclasses import dataclass

_LONG_UNITS = ("days", 86_400.0), ("hours", 3600.0), ("minutes", 60.0)


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run.

    Attributes:
        kind: One of those that `docs/diagnosis.md` lists.
        message: What was measured.
        advice: What to do. It is empty where the measurements do not show that.
        where: `file.py:line` in the user's own code, if the cause has one.
    """

    kind: str
    message: str
    advice: str
    where: str | None = None

    @property
    def heading(self) -> str:
        return f"{self.kind} at {self.where}" if self.where else self.kind

    def __str__(self) -> str:
        return f"{self.heading}: {self.message} {self.advice}".rstrip()


def duration(seconds: float) -> str:
    if seconds >= 120:
        unit, size = next((unit, size) for unit, size in _LONG_UNITS if seconds >= 2 * size)
        return f"{seconds / size:,.1f} {unit}"
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"
