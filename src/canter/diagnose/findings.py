"""What canter has to say about a slow or faulty run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """Attributes:
    kind: One of those that `docs/diagnosis.md` lists.
    message: What was measured.
    advice: What to do.
    where: `file.py:line` in the user's own code, if the cause has one.
    """

    kind: str
    message: str
    advice: str
    where: str | None = None

    def __str__(self) -> str:
        return f"{self.kind}{f' at {self.where}' if self.where else ''}: {self.message} {self.advice}"
