"""Keeps a run within its constraints, by a penalty on each whose weight follows how far it is from being kept."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from canter.data.batch import Batch
from canter.data.constraints import Constraint
from canter.data.group import COSTS, Group
from canter.data.intervals import LEAST_EPISODES, Sample
from canter.data.outcomes import CONFIDENCE
from canter.data.ragged import Array
from canter.learn.sources.source import Pay
from canter.score.evaluation import Evaluation
from canter.score.tally import Tally
from canter.store.run import Run
from canter.train.clock import Scores, mean
from canter.train.credit import Credit

_LEAST_LOG, _FIRST_LOG, _MOST_LOG = -2.0, -1.0, 5.0
_PROPORTIONAL, _INTEGRAL = 0.3, 30.0  # The second is for each whole budget.
_SLOWEST, _FASTEST = 0.005, 0.1  # The integral's step in one round.
_MOST_ERROR, _LEAST_EPISODES, _LEAST_STEPS = 2.0, 4, 1000
_ERRORS_TO_AIM_INSIDE, _EPISODES_FOR_SPREAD, _FIRST_MARGIN = 3.0, 16, 0.5
_DAMPING, _RECOVERY, _LEAST_GAIN = 0.8, 1.01, 0.05
_URGENT = 0.8  # The same step, while a policy first climbs far past its limit.
_ROUNDING = 1e-6  # Numbers that differ by less than this share of their size are the same number.
_LIGHTEST, _HEAVIEST = (
    0.25,
    1.75,
)  # The weight of a cost at the start of an episode, and once its total is at the limit.


@dataclass
class Multiplier:
    """A Lagrange multiplier under PI control (Stooke et al., 2020). It moves by factors, so that units do not matter.

    Attributes:
        unit: The weight at which the cost matters as much from step to step as the reward.
        integral: The logarithm of the weight in that unit, but for the last `error`.
        error: How far training is past its aim, in about deviations of an episode's value.
        shift: What to add to training's value, to get one that an evaluation would have to keep within the limit.
        shift_at: Training's value when that was last measured, or None before the first evaluation.
        usual_excess: How far it has been past its aim in the last few rounds, in the constraint's units.
        is_engaged: Whether the limit has pressed on a policy that had seen a reward. Until then the unit is a guess.
        gain: A factor on the error. It falls each time that the policy swings from one side of its aim to the other.
        side: The sign of the last large error.
        first_climb: The excess of a policy that began within its limit. It is None once that has stopped rising.
    """

    unit: float = 0.0
    integral: float = _FIRST_LOG
    error: float = 0.0
    shift: float = 0.0
    shift_at: float | None = None
    usual_excess: float = 0.0
    is_engaged: bool = False
    gain: float = 1.0
    side: float = 0.0
    first_climb: float | None = 0.0

    @property
    def relative(self) -> float:
        """The weight in that unit. It is 0 while the limit is far off."""
        return max(math.exp(self.integral + _PROPORTIONAL * self.error) - math.exp(_LEAST_LOG), 0.0)

    def follow(self, limit: Constraint, value: float, spread: float, rate: float) -> None:
        """`value` is training's present one, and `spread` the distance from its aim that counts as an error of 1."""
        excess = limit.excess(value + self.shift_for(limit, value, spread))
        error = float(np.clip(excess / spread, -_MOST_ERROR, _MOST_ERROR)) if spread else float(np.sign(excess))
        if abs(error) >= 1:
            has_swung = error * self.side < 0
            self.gain = max(self.gain * _DAMPING, _LEAST_GAIN) if has_swung else min(self.gain * _RECOVERY, 1.0)
            self.side = math.copysign(1, error)
        self.error = self.gain * error
        if self.first_climb is not None:
            is_over = excess > 0 and (excess <= self.first_climb or not self.usual_excess)
            self.first_climb = None if is_over else max(excess, 0.0)
            # A policy that runs past its limit soon stops exploring, and then no penalty brings it back.
            rate = _URGENT if not is_over and excess > spread else rate
        # A policy takes many rounds to follow. Pressing harder while it is on its way would make it overshoot.
        if (excess - self.usual_excess) * excess >= 0:
            self.integral = min(max(self.integral + rate * self.error, _LEAST_LOG), _MOST_LOG)
        self.usual_excess += (excess - self.usual_excess) / 10

    def shift_for(self, limit: Constraint, value: float, spread: float) -> float:
        """A shift that was measured on a very different policy says little of this one, so it fades."""
        if self.shift_at is None:
            return self.shift or limit.sign * min(_FIRST_MARGIN * spread, abs(limit.limit) / 4)
        size = max(abs(value), abs(self.shift_at))
        return self.shift * (max(1 - abs(value - self.shift_at) / size, 0.0) if size else 1.0)

    def measure_unit(self, reward_size: float, cost_size: float) -> None:
        """Once it is engaged, a new unit only moves the range of the weights, so as not to unsettle the control."""
        if not cost_size or (self.is_engaged and not reward_size):
            return
        unit = (reward_size or 1.0) / cost_size
        if self.is_engaged:
            change = 0.05 * math.log(unit / self.unit)
            self.unit, self.integral = self.unit * math.exp(change), self.integral - change
        elif reward_size:
            self.unit, self.integral, self.is_engaged = unit, min(self.integral, _FIRST_LOG), self.error > 0
        else:
            self.unit = unit


class Limits:
    """With no constraints, it does nothing. The multipliers are kept in `scores`, and serve all the policies."""

    def __init__(self, run: Run, groups: Sequence[Group], scores: Scores) -> None:
        self._limits, self._scores, self._envs = run.limits, scores, run.num_envs or 1
        columns = [self._envs * len(group.agents) for group in groups] if run.limits else []
        self._tallies = [Tally(run.limits, count, may_be_cut=run.restarts > 0) for count in columns]
        self._credits = list(map(Credit, columns))
        self._multipliers = [Multiplier(**scores.multipliers.get(limit.text, {})) for limit in self._limits]
        self._count, self._progress = _LEAST_EPISODES, math.inf
        self._usual_costs: Array | None = None
        self._step_spreads = np.zeros(len(self._limits))
        self._can_terminate = False

    def add_costs(self, batches: Sequence[Batch]) -> None:
        """Gives each batch its `COSTS`, and the last info of each episode its totals."""
        at_end = [limit.over == "end" for limit in self._limits]
        for batch, tally, credit in zip(batches, self._tallies, self._credits, strict=False):
            self._can_terminate |= bool(batch.terminated.any())
            values, totals = tally.add(batch)
            values -= [limit.limit * (limit.over == "mean") for limit in self._limits]
            if any(at_end):
                values[..., at_end] = credit.shares(batch, values[..., at_end])
            costs = np.nan_to_num(values) * [limit.sign for limit in self._limits]
            batch.trajectory.outputs[COSTS] = costs * self._weights(np.nan_to_num(totals - values / 2))
            reward_size = self._size(batch.reward[batch.active])
            for multiplier, cost in zip(self._multipliers, costs[batch.active].T, strict=True):
                multiplier.measure_unit(reward_size, self._size(cost))
        # With several agents, some of the steps may be of players that do not learn.
        if self._limits and not batches[0].group.multi_agent and len(costs := costs[batches[0].active]):
            self._step_spreads = costs.std(0)
            before = costs.mean(0) if self._usual_costs is None else self._usual_costs
            self._usual_costs = before + (costs.mean(0) - before) * min(len(costs) / _LEAST_STEPS, 1)

    def _weights(self, totals: Array) -> Array:
        """`[T, N, K]`: where a policy can stop, a cost counts for more as its episode's total nears the limit.

        With one price for every step, either every step is worth its cost or none is. The policy would then swing
        between never stopping and stopping at once. With these weights the penalty is convex in the episode's total.
        """
        weights = np.ones(totals.shape)
        for at, limit in enumerate(self._limits):
            if self._can_terminate and limit.over == "sum" and limit.sign > 0 and limit.limit > 0:
                weights[..., at] = np.interp(totals[..., at], (0, limit.limit), (_LIGHTEST, _HEAVIEST))
        return weights

    def _size(self, values: Array) -> float:
        """How much some rewards or costs can matter to a policy. Their mean does if the policy can end its episodes."""
        if not len(values):
            return 0.0
        deviation, size = float(values.std()), abs(float(values.mean()))
        return max(deviation, size) if self._can_terminate or deviation <= _ROUNDING * size else deviation

    def _present(self, at: int) -> float:
        """Training's value for a constraint. Long episodes show it too late to steer by, so steps do if they can."""
        limit = self._limits[at]
        if limit.over == "end" or self._usual_costs is None:
            return mean(self._scores.numbers(limit.measure)[-self._count :])
        each = limit.sign * float(self._usual_costs[at])
        return each + limit.limit if limit.over == "mean" else each * self._tallies[0].usual_length(self._count)

    def _spread(self, at: int) -> float:
        """That of the last episodes' values. Long ones hardly differ, and so narrow a band would jolt the penalty."""
        limit = self._limits[at]
        recent = self._scores.numbers(limit.measure)[-max(self._count, _EPISODES_FOR_SPREAD) :]
        steps = {"end": 0.0, "mean": 1.0, "sum": self._tallies[0].usual_length(self._count)}[limit.over]
        least = np.clip(0.2 * steps * self._step_spreads[at], 0.01 * abs(limit.limit), 0.1 * abs(limit.limit))
        return float(max(np.std(recent or [0]), least))

    @property
    def pay(self) -> Pay:
        """Penalties that stay heavy scale the whole reward down, so that a critic's targets keep their size."""
        total = sum(math.exp(one.integral) for one in self._multipliers)
        return Pay(1 / max(total, 1.0), tuple(one.relative * one.unit for one in self._multipliers))

    @property
    def metrics(self) -> dict[str, float]:
        return {f"penalty/{limit.text}": weight for limit, weight in zip(self._limits, self.pay.penalties, strict=True)}

    def after_round(self, episodes: int, progress: float) -> None:
        """`episodes` have ended in it, and `progress` is the share of the budget that is now spent."""
        rate = min(max(_INTEGRAL * (progress - self._progress), _SLOWEST), _FASTEST)
        rate *= 1 - 0.8 * progress  # The policy follows ever more slowly, as its own rate falls.
        self._count, self._progress = max(episodes, self._envs, _LEAST_EPISODES), progress
        for at, (limit, multiplier) in enumerate(zip(self._limits, self._multipliers, strict=True)):
            if math.isfinite(value := self._present(at)):
                multiplier.follow(limit, value, self._spread(at), rate)
        self._store()

    def after_evaluation(self, evaluation: Evaluation) -> None:
        """The likeliest actions, or a held-out env, may be nearer to a limit than training is. It aims accordingly."""
        for at, (limit, multiplier) in enumerate(zip(self._limits, self._multipliers, strict=True)):
            outcome, present = evaluation.constraints[limit.text], self._present(at)
            gap = outcome.value - present
            # A few episodes measure a rate far less well than training does, so only a clear gap counts.
            if outcome.is_rate and abs(gap) < 2 * math.sqrt(max(present * (1 - present), 0) / outcome.episodes):
                gap = 0.0
            if math.isfinite(shift := gap + limit.sign * _margin(limit, evaluation)):
                before = multiplier.shift_for(limit, present, self._spread(at))
                multiplier.shift, multiplier.shift_at = before + (shift - before) * 0.6, present
        self._store()

    def _store(self) -> None:
        self._scores.multipliers = {
            limit.text: dataclasses.asdict(one) for limit, one in zip(self._limits, self._multipliers, strict=True)
        }


def _room(limit: Constraint) -> float:
    """For a limit on a rate, the share of episodes that may fail."""
    return limit.limit if limit.sign > 0 else 1 - limit.limit


def _margin(limit: Constraint, evaluation: Evaluation) -> float:
    """How far within the limit a policy's value should be, for an evaluation such as this to show that it is kept."""
    outcome = evaluation.constraints[limit.text]
    margin = _ERRORS_TO_AIM_INSIDE * outcome.error
    if outcome.is_rate:  # Its standard error is taken at the limit, since a sample may hold no event at all.
        return min(_ERRORS_TO_AIM_INSIDE * math.sqrt(_room(limit) / outcome.episodes), _room(limit) / 2)
    if len(values := list(filter(math.isfinite, evaluation.scores(limit.measure)))) < LEAST_EPISODES:
        return margin
    sample = Sample.of(values)
    return max(margin, abs(sample.bound(limit.sign, CONFIDENCE) - sample.mean) + outcome.error)
