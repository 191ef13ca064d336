"""What callbacks and callers are told about a run."""

import math
import operator
import statistics
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from canter.data.batch import Batch, Episode
from canter.diagnose.findings import Finding
from canter.train.evaluation import Evaluation, mean_return
from canter.train.infos import as_number

Stop = Literal["callback", "stop_at", "patience"]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The run after a round."""

    steps: int
    """Env steps of the whole run, over all envs."""
    target_steps: int
    """Where this call of `train` will stop."""
    rounds: int
    """Of the whole run."""
    seconds: float
    """Of training, over the whole run."""
    steps_per_second: float
    """In this round."""
    episodes: list[Episode]
    """Those that ended in this round."""
    mean_return: float
    """Of the last 100 episodes, or NaN before the first."""
    mean_length: float
    """Of the same episodes, in steps."""
    info: dict[str, float]
    """For each of `info_keys`, its mean at the end of the last 100 episodes that had it, or NaN."""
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
    """Env steps, over all envs."""
    agent_steps: int
    """Transitions, over all agents."""
    seconds: float
    """On the clock."""
    mean_return: float
    """Of the last 100 episodes."""
    info: dict[str, float]
    """As in `Progress`."""
    time_shares: dict[str, float]
    """Each phase's part of the time."""
    findings: list[Finding]
    """What slowed the run, or hindered its learning."""
    stopped_by: Stop | None
    """What ended it early, if anything did."""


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
    """The score of the best checkpoint: its return, or its mean of `best_by`."""
    evaluations_since_best: int = 0
    recent: deque[Sequence[float]] = field(default_factory=deque)
    """The return and length of the last 100 episodes."""
    recent_info: dict[str, deque[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Checks them too, since they may come from a damaged file."""
        counts = (
            self.steps,
            self.agent_steps,
            self.rounds,
            self.episodes,
            self.total_steps or 0,
            self.evaluations_since_best,
        )
        if min(map(operator.index, counts)) < 0:
            raise ValueError("a counter is negative")
        self.seconds, self.best_return = float(self.seconds), self.best_return and float(self.best_return)
        self.recent = deque(((float(value), int(length)) for value, length in self.recent), 100)
        self.recent_info = {key: deque(map(float, own), 100) for key, own in self.recent_info.items()}

    def count(self, steps: int, batches: Sequence[Batch], opponents: Collection[str]) -> None:
        self.steps += steps
        self.rounds += 1
        self.agent_steps += sum(int(batch.active.sum()) for batch in batches)
        self.episodes += len(batches[0].episodes)
        self.recent.extend((mean_return(episode, opponents), episode.length) for episode in batches[0].episodes[-100:])

    def count_infos(self, infos: Sequence[Mapping[str, Any]]) -> None:
        for info in infos:
            for key, value in info.items():
                if math.isfinite(number := as_number(value)):
                    self.recent_info.setdefault(key, deque(maxlen=100)).append(number)

    def mean_info(self, keys: Sequence[str]) -> dict[str, float]:
        return {key: mean(self.recent_info.get(key, ())) for key in keys}

    def count_score(self, score: float) -> bool:
        """Says whether it is the best. Of equal scores the later is, since in self-play all are 0."""
        if not math.isfinite(score):
            return False
        best = -math.inf if self.best_return is None else self.best_return
        self.evaluations_since_best = 0 if score > best else self.evaluations_since_best + 1
        self.best_return = max(score, best)
        return score >= best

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
