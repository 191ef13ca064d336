"""What callbacks and callers are told about a run."""

import math
import operator
import statistics
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from canter.data.batch import Batch, Episode
from canter.diagnose.findings import Finding
from canter.train.evaluation import Evaluation, mean_return


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The run after a round."""

    steps: int
    """Env steps of the whole run, over all envs."""
    target_steps: int
    """Where this call of `train` will stop."""
    rounds: int
    seconds: float
    """Of training, over the whole run."""
    steps_per_second: float
    """In this round."""
    episodes: list[Episode]
    """Those that ended in this round."""
    mean_return: float
    """Of the last 100 episodes, or NaN before the first."""
    mean_length: float
    metrics: dict[str, float]
    """The algorithm's figures for this round. With several policies, their mean."""
    by_policy: dict[str, dict[str, float]]
    """The same for each policy that played, with its own `mean_return`."""
    time_shares: dict[str, float]
    """Each phase's part of the time in this call of `train`."""
    evaluation: Evaluation | None
    """If this round ended with a periodic evaluation."""
    findings: list[Finding]
    """Those first made in this round."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What one call of `train` did."""

    steps: int
    agent_steps: int
    """Transitions, over all agents."""
    seconds: float
    mean_return: float
    """Of the last 100 episodes."""
    time_shares: dict[str, float]
    findings: list[Finding]


@dataclass
class Counters:
    """How far a run has come. All of it is stored."""

    steps: int = 0
    agent_steps: int = 0
    rounds: int = 0
    episodes: int = 0
    seconds: float = 0.0
    total_steps: int | None = None
    best_return: float | None = None
    recent: deque[Sequence[float]] = field(default_factory=deque)
    """The return and length of the last 100 episodes."""

    def __post_init__(self) -> None:
        """Checks them too, since they may come from a damaged file."""
        counts = self.steps, self.agent_steps, self.rounds, self.episodes, self.total_steps or 0
        if min(map(operator.index, counts)) < 0:
            raise ValueError("a counter is negative")
        self.seconds, self.best_return = float(self.seconds), self.best_return and float(self.best_return)
        self.recent = deque(((float(value), int(length)) for value, length in self.recent), 100)

    def count(self, steps: int, batches: Sequence[Batch]) -> None:
        self.steps += steps
        self.rounds += 1
        self.agent_steps += sum(int(batch.active.sum()) for batch in batches)
        self.episodes += len(batches[0].episodes)
        self.recent.extend((mean_return(episode), episode.length) for episode in batches[0].episodes[-100:])

    @property
    def progress(self) -> float:
        """How far the schedules have run, from 0 to 1."""
        return min(self.steps / self.total_steps, 1.0) if self.total_steps else 0.0

    @property
    def recent_returns(self) -> list[float]:
        return [value for value, _ in self.recent]

    @property
    def mean_return(self) -> float:
        return mean(self.recent_returns)

    @property
    def mean_length(self) -> float:
        return mean(length for _, length in self.recent)


def mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [math.nan])


def mean_over_policies(metrics: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    reported = [own for own in metrics.values() if own]
    return {name: mean(own[name] for own in reported) for name in (reported[0] if reported else ())}
