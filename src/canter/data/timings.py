"""Where the time goes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter

PHASES = (
    *("env_step", "env_reset", "acting", "waiting", "learning", "compiling", "callbacks", "evaluating", "logging"),
    "recording",  # A teacher's demonstrations.
    "pilot",
)


class Timings:
    """Seconds of wall time spent in each phase.

    Work done in parallel counts as its mean over the workers, so the phases add up to the time
    that the caller saw pass. `waiting` is what is left of collecting: messages, and workers idle
    because another is slower.
    """

    def __init__(self, seconds: Mapping[str, float] | None = None) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.add(seconds or {})

    def add(self, seconds: Mapping[str, float], weight: float = 1.0) -> None:
        for phase, spent in seconds.items():
            self.seconds[phase] += spent * weight

    @contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        """Charges the block's time to `phase`, less whatever is charged to other phases meanwhile."""
        start, charged = perf_counter(), self.total
        try:
            yield
        finally:
            self.seconds[phase] += max(perf_counter() - start - (self.total - charged), 0.0)

    def since(self, earlier: "Timings") -> "Timings":
        return Timings({phase: spent - earlier.seconds[phase] for phase, spent in self.seconds.items()})

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def shares(self) -> dict[str, float]:
        """Each phase's part of the total."""
        total = self.total or 1.0
        return {phase: spent / total for phase, spent in self.seconds.items()}

    def __repr__(self) -> str:
        return f"Timings({', '.join(f'{phase}={spent:.3f}' for phase, spent in self.seconds.items() if spent)})"
