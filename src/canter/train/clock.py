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
from canter.data.outcomes import Outcome, shortfall
from canter.score.evaluation import mean_return
from canter.score.infos import as_number, mean_of_all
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
    recent_info: dict[str, deque[float | None]] = field(default_factory=dict)
    """Each episode's number for each measure, or None if it had none."""
    best_return: float | None = None
    """The score of the best policy: its return, or its mean of `best_by`."""
    best_is_evaluated: bool = False
    """Whether that is an evaluation's, and not the mean of training's last episodes."""
    best_outcomes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The best policy's `Outcome` for each constraint, in its stored form, on the episodes by which it was chosen."""
    confirmed: dict[str, Any] | None = None
    """The `steps` of the last policy that was checked on fresh episodes, and its `outcomes` there."""
    evaluations_since_best: int = 0
    stopped_by: Stop | None = None
    """`stop_at` or `patience`, if one of them ended the last round."""
    multipliers: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The state of each constraint's `Multiplier`."""
    weaned: float | None = None
    """In a run that starts from demonstrations, how far their weight has fallen, from 0 to 1."""
    rating: float | None = None
    """In a league, the last one."""
    past_selves: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The league's pool."""

    def __post_init__(self) -> None:
        self.recent = deque(((float(value), int(length)) for value, length in self.recent), _RECENT)
        self.recent_info = {key: deque(map(_finite, values), _RECENT) for key, values in self.recent_info.items()}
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

    def add_info(self, key: str, values: Sequence[Any]) -> None:
        self.recent_info.setdefault(key, deque(maxlen=_RECENT)).extend(map(_finite, values[-_RECENT:]))

    def numbers(self, key: str) -> list[float]:
        """Those that the last episodes have for a measure."""
        return [number for number in self.recent_info.get(key, ()) if number is not None]

    @property
    def longest_to_play(self) -> int:
        """A limit on an episode's steps, so that a policy that loops for ever cannot hold up a run."""
        return 100 + 4 * int(max(length for _, length in self.recent))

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
            before, now = shortfall(run.limits, _from_stored(self.best_outcomes)), shortfall(run.limits, outcomes)
            gain = (score - self.best_return) * (-1 if run.minimize else 1)
            gain = gain if before == now else math.inf if now < before else -math.inf
        if gain > 0:
            self.best_return, self.best_is_evaluated, self.evaluations_since_best = score, is_evaluated, 0
        if is_best := gain >= (0 if run.constraints else -noise):
            self.best_outcomes = to_stored(outcomes)
        return is_best

    def outcomes(self, run: Run) -> dict[str, Outcome]:
        """Of training's last episodes."""
        return {limit.text: Outcome.of(limit, self.numbers(limit.measure)) for limit in run.limits}

    def outcomes_at(self, run: Run, steps: int, is_best: bool) -> dict[str, Outcome]:
        """What is known of the policy of that step count, which is the best one or else the present one.

        Training's episodes were played by earlier weights, and with exploration, so they never show a limit as kept.
        """
        if self.confirmed and self.confirmed["steps"] == steps:
            return _from_stored(self.confirmed["outcomes"])
        if is_best and self.best_is_evaluated:
            return _from_stored(self.best_outcomes)
        outcomes = _from_stored(self.best_outcomes) if is_best else self.outcomes(run)
        return {text: outcome.unconfirmed() for text, outcome in outcomes.items()}

    @property
    def returns(self) -> list[float]:
        return [value for value, _ in self.recent]

    def mean_info(self, keys: Sequence[str]) -> dict[str, float]:
        return {key: mean_of_all(self.recent_info.get(key, ())) for key in keys}


def to_stored(outcomes: Mapping[str, Outcome]) -> dict[str, dict[str, Any]]:
    return {text: outcome.stored() for text, outcome in outcomes.items()}


def _from_stored(outcomes: Mapping[str, Mapping[str, Any]]) -> dict[str, Outcome]:
    return {text: Outcome.from_stored(outcome) for text, outcome in outcomes.items()}


def _finite(value: Any) -> float | None:
    return number if math.isfinite(number := as_number(value)) else None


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
        if not (same_env(header["env"], now["env"]) and same_scoring(header, now)):
            scores.confirmed = None
        if any(header["settings"][name] != now["settings"][name] for name in ("stop_at", "patience")):
            scores.stopped_by = None
        return Clock(**of_clock), scores


def mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [math.nan])


def mean_over_policies(metrics: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    reported = [values for values in metrics.values() if values]
    return {name: mean(values[name] for values in reported) for name in (reported[0] if reported else ())}
