"""How far a run has come, and how it has fared. All of it is stored, as a checkpoint's `counters`."""

import dataclasses
import math
import operator
import statistics
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from canter.data.batch import Batch, Episode, episodes_of
from canter.data.group import RANDOM_POLICY
from canter.score.evaluation import mean_return
from canter.score.infos import as_number
from canter.score.verdicts import Outcome, shortfall
from canter.store.env_record import same_env
from canter.store.run import Run, same_scoring
from canter.train.progress import Stop

_RECENT, _FIRST = 100, 1000


@dataclass
class Clock:
    """Everything that falls due, and every schedule, goes by this."""

    steps: int = 0
    agent_steps: int = 0
    rounds: int = 0
    episodes: int = 0
    seconds: float = 0.0
    evaluated_at: int = 0
    """The step count at the run's last evaluation of its own."""
    eval_steps: int = 0
    """What those evaluations have cost, in steps."""

    def __post_init__(self) -> None:
        """Checks them, since they may come from a damaged file."""
        counts = self.steps, self.agent_steps, self.rounds, self.episodes, self.evaluated_at, self.eval_steps
        if min(map(operator.index, counts)) < 0:
            raise ValueError("a counter is negative")
        self.seconds = float(self.seconds)

    def tick(self, steps: int, batches: Sequence[Batch]) -> None:
        self.steps += steps
        self.agent_steps += sum(int(batch.active.sum()) for batch in batches)
        self.episodes += len(episodes_of(batches))

    def progress(self, run: Run) -> float:
        """How far the schedules have run, from 0 to 1."""
        spent = (self.steps, run.total_steps), (self.seconds, run.total_time)
        return min(max(used / total if total else 0.0 for used, total in spent), 1.0)

    def is_due(self, every: int | None, round_steps: int) -> bool:
        """Whether the last round has passed a multiple of `every`."""
        return bool(every and self.steps % every < round_steps)


@dataclass
class Scores:
    """The last episodes of training, and the best score so far."""

    recent: deque[Sequence[float]] = field(default_factory=deque)
    """The return and length of each."""
    recent_info: dict[str, deque[float]] = field(default_factory=dict)
    best_return: float | None = None
    """The score of the best policy: its return, or its mean of `best_by`."""
    best_is_evaluated: bool = False
    """Whether that is an evaluation's, and not the mean of training's last episodes."""
    best_outcomes: dict[str, Sequence[float | None]] = field(default_factory=dict)
    """The best policy's value for each constraint, and the standard error of that. None is for what is unknown."""
    evaluations_since_best: int = 0
    stopped_by: Stop | None = None
    """`stop_at` or `patience`, if one of them ended the last round."""
    multipliers: dict[str, dict[str, float]] = field(default_factory=dict)
    """The state of each constraint's `Multiplier`."""
    weaned: float | None = None
    """In a run that starts from demonstrations, how far their weight has fallen, from 0 to 1."""
    rating: float | None = None
    """In a league, the last one."""
    past_selves: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The league's pool."""

    def __post_init__(self) -> None:
        self.recent = deque(((float(value), int(length)) for value, length in self.recent), _RECENT)
        self.recent_info = {key: deque(map(float, values), _RECENT) for key, values in self.recent_info.items()}
        self.best_return = None if self.best_return is None else float(self.best_return)
        self.evaluations_since_best = operator.index(self.evaluations_since_best)

    def add_episodes(self, episodes: Sequence[Episode], learners: Collection[str]) -> list[float]:
        """Gives the new returns. A game between players that do not learn says nothing of those that do."""
        if learners:
            episodes = [episode for episode in episodes if any(name in learners for name in episode.policies.values())]
        returns = []
        # The first round's are the yardstick of all that follows, so more of them are read.
        for episode in episodes[-(_RECENT if self.recent else _FIRST) :]:
            opponents = [name for name in episode.policies.values() if name not in learners and name != RANDOM_POLICY]
            returns.append(mean_return(episode, opponents))
            self.recent.append((returns[-1], episode.length))
        return returns

    def add_infos(self, infos: Iterable[Mapping[str, Any]]) -> None:
        for info in infos:
            for key, value in info.items():
                if math.isfinite(number := as_number(value)):
                    self.recent_info.setdefault(key, deque(maxlen=_RECENT)).append(number)

    def count_score(
        self, run: Run, score: float, outcomes: Mapping[str, Outcome], *, is_evaluated: bool, noise: float = 0.0
    ) -> bool:
        """Says whether it is the best. Of scores that are equal, to within `noise`, the later is.

        An evaluation's outranks any of training's. Keeping the constraints, or coming nearer to that, outranks a score.
        """
        if not math.isfinite(score) or (self.best_is_evaluated and self.best_return is not None and not is_evaluated):
            return False
        gain = 1.0
        if self.best_return is not None and is_evaluated == self.best_is_evaluated:
            before, now = shortfall(run.limits, self.outcomes_of_best(run)), shortfall(run.limits, outcomes)
            gain = before - now if before != now else (score - self.best_return) * (-1 if run.minimize else 1)
        if gain > 0:
            self.best_return, self.best_is_evaluated, self.evaluations_since_best = score, is_evaluated, 0
        if is_best := gain >= (0 if run.constraints else -noise):
            self.best_outcomes = {
                text: [number if math.isfinite(number) else None for number in (one.value, one.error)]
                for text, one in outcomes.items()
            }
        return is_best

    def outcomes(self, run: Run) -> dict[str, Outcome]:
        """Of training's last episodes."""
        return {limit.text: Outcome.of(limit, self.recent_info.get(limit.measure, ())) for limit in run.limits}

    def outcomes_of_best(self, run: Run) -> dict[str, Outcome]:
        """On the episodes by which it was chosen."""
        if self.best_return is None:
            return self.outcomes(run)
        outcomes = {}
        for limit in run.limits:
            value, error = (math.nan if number is None else float(number) for number in self.best_outcomes[limit.text])
            outcomes[limit.text] = Outcome(value, limit.allows(value), error)
        return outcomes

    @property
    def returns(self) -> list[float]:
        return [value for value, _ in self.recent]

    def mean_info(self, keys: Sequence[str]) -> dict[str, float]:
        return {key: mean(self.recent_info.get(key, ())) for key in keys}


def recall_counters(run: Run) -> tuple[Clock, Scores]:
    """Those of the checkpoint that the run carries on from, less any scores that no longer apply."""
    checkpoint, now = run._history.checkpoint, run.header()
    assert checkpoint is not None
    with checkpoint.reading():
        header = checkpoint.header
        of_clock = {field.name: header["counters"][field.name] for field in dataclasses.fields(Clock)}
        scores = Scores(**{name: value for name, value in header["counters"].items() if name not in of_clock})
        if not same_env(header["env"], now["env"]):
            scores.recent.clear()
            scores.recent_info.clear()
        if not same_scoring(header, now):
            scores.best_return = scores.stopped_by = None
        if any(header["settings"][name] != now["settings"][name] for name in ("stop_at", "patience")):
            scores.stopped_by = None
        return Clock(**of_clock), scores


def mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [math.nan])


def mean_over_policies(metrics: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    reported = [values for values in metrics.values() if values]
    return {name: mean(values[name] for values in reported) for name in (reported[0] if reported else ())}
