"""How far a run has come, and how far its schedules have run."""

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from canter.data.batch import Batch, episodes_of
from canter.plan.pilot import Budget
from canter.store.checkpoint import Checkpoint
from canter.store.run import Run

_LATEST_RESTART, _SLACK_IN_TIME = 0.5, 1.05


class Span(NamedTuple):
    """The part of a run over which its schedules go from `first_share` to 1.

    Attributes:
        is_implied: Whether a call of `train` has set the totals, because the user had not.
    """

    total_steps: int | None = None
    total_time: float | None = None
    is_implied: bool = False
    first_steps: int = 0
    first_seconds: float = 0.0
    first_share: float = 0.0


@dataclass
class Clock:
    """Everything that falls due, and every schedule, goes by this."""

    steps: int = 0
    agent_steps: int = 0
    rounds: int = 0
    episodes: int = 0
    seconds: float = 0.0
    span: Span = field(default_factory=Span)

    @classmethod
    def of(cls, run: Run, stored: Checkpoint | None) -> Self:
        """That of a new run, or of a stored one. New totals from the user replace the stored span."""
        span = Span(run.total_steps, run.total_time)
        if stored is None:
            return cls(span=span)
        with stored.reading():
            header, counters = stored.header, stored.header["counters"]
            counts = counters["steps"], counters["agent_steps"], counters["rounds"], counters["episodes"]
            if min(map(operator.index, counts)) < 0:
                raise ValueError("a counter is negative")
            if span[:2] == (header["total_steps"], header["total_time"]):
                start = {name: type(Span._field_defaults[name])(counters["span"][name]) for name in Span._fields[2:]}
                span = span._replace(**start)
            return cls(*counts, float(counters["seconds"]), span)

    def counters(self) -> dict[str, Any]:
        return vars(self) | {"span": dict(list(self.span._asdict().items())[2:])}

    def tick(self, steps: int, batches: Sequence[Batch]) -> None:
        """Counts a round."""
        self.steps, self.rounds = self.steps + steps, self.rounds + 1
        self.agent_steps += sum(int(batch.active.sum()) for batch in batches)
        self.episodes += len(episodes_of(batches))

    def add_seconds(self, seconds: float) -> None:
        self.seconds += seconds

    def span_for(self, call: Budget) -> Span:
        """The span for a call of `train`. Unless the user has set totals, the schedules end where the call does.

        A later call takes them up at the share of the steps that is behind it, but no later than half way. Otherwise a
        loop of short calls would never leave the schedules' ends.
        """
        span = self.span
        steps, seconds = call.steps and self.steps + call.steps, call.seconds and self.seconds + call.seconds
        if not (span.total_steps or span.total_time):
            return Span(steps, seconds, is_implied=True)
        fits = (steps and steps <= (span.total_steps or 0)) or (
            seconds and seconds <= _SLACK_IN_TIME * (span.total_time or 0) and self.progress < 1 / _SLACK_IN_TIME
        )
        if fits or not span.is_implied:
            return span
        behind = max(self.steps / steps if steps else 0.0, self.seconds / seconds if seconds else 0.0)
        return Span(steps, seconds, True, self.steps, self.seconds, min(behind, self.progress, _LATEST_RESTART))

    def set_span(self, span: Span) -> None:
        self.span = span

    @property
    def progress(self) -> float:
        """How far the schedules have run, from 0 to 1."""
        span = self.span
        spent = (self.steps, span.first_steps, span.total_steps), (self.seconds, span.first_seconds, span.total_time)
        share = max((used - first) / (total - first) if total else 0.0 for used, first, total in spent)
        return min(span.first_share + (1 - span.first_share) * share, 1.0)

    def at(self, steps: int, span: Span) -> "Clock":
        return dataclasses.replace(self, steps=steps, span=span)

    def is_due(self, every: int | None, round_steps: int) -> bool:
        """Whether the last round has passed a multiple of `every`."""
        return bool(every and self.steps % every < round_steps)
