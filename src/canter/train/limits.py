"""Keeps a run within its constraints, by a penalty on each whose weight follows how far it is from being kept."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from canter.data.batch import Batch
from canter.data.constraints import Constraint
from canter.data.group import COSTS, Group
from canter.data.ragged import Array
from canter.diagnose.findings import Finding
from canter.learn.sources.source import Pay
from canter.score.evaluation import Evaluation
from canter.score.tally import Tally
from canter.score.verdicts import shortfall
from canter.store.run import Run
from canter.train.clock import Scores, mean
from canter.train.credit import Credit

_LEAST_LOG, _FIRST_LOG, _MOST_LOG = -2.0, -1.0, 5.0
_PROPORTIONAL, _INTEGRAL = 0.3, 30.0  # The second is for each whole budget.
_SLOWEST, _FASTEST = 0.005, 0.1  # The integral's step in one round.
_MOST_ERROR, _LEAST_EPISODES, _LEAST_STEPS = 2.0, 4, 1000
_ERRORS_TO_AIM_INSIDE, _EPISODES_FOR_SPREAD = 3.0, 16


@dataclass
class Multiplier:
    """A Lagrange multiplier under PI control (Stooke et al., 2020). It moves by factors, so that units do not matter.

    Attributes:
        unit: The weight at which the cost varies as much from step to step as the reward.
        integral: The logarithm of the weight in that unit, but for the last `error`.
        error: How far training is past its aim, in about deviations of an episode's value.
        shift: What to add to training's value, to get one that an evaluation would have to keep within the limit.
        usual_excess: How far it has been past its aim in the last few rounds, in the constraint's units.
    """

    unit: float = 0.0
    integral: float = _FIRST_LOG
    error: float = 0.0
    shift: float = 0.0
    usual_excess: float = 0.0

    @property
    def relative(self) -> float:
        """The weight in that unit. It is 0 while the limit is far off."""
        return max(math.exp(self.integral + _PROPORTIONAL * self.error) - math.exp(_LEAST_LOG), 0.0)

    def follow(self, limit: Constraint, value: float, spread: float, rate: float) -> None:
        """`value` is training's present one, and `spread` the distance from its aim that counts as an error of 1."""
        excess = limit.excess(value + self.shift)
        self.error = float(np.clip(excess / spread, -_MOST_ERROR, _MOST_ERROR)) if spread else float(np.sign(excess))
        # A policy takes many rounds to follow. Pressing harder while it is on its way would make it overshoot.
        if (excess - self.usual_excess) * excess >= 0:
            self.integral = min(max(self.integral + rate * self.error, _LEAST_LOG), _MOST_LOG)
        self.usual_excess += (excess - self.usual_excess) / 10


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

    def add_costs(self, batches: Sequence[Batch]) -> None:
        """Gives each batch its `COSTS`, and the last info of each episode its totals."""
        at_end = [limit.over == "end" for limit in self._limits]
        for batch, tally, credit in zip(batches, self._tallies, self._credits, strict=False):
            values = tally.add(batch) - [limit.limit * (limit.over == "mean") for limit in self._limits]
            if any(at_end):
                values[..., at_end] = credit.shares(batch, values[..., at_end])
            batch.trajectory.outputs[COSTS] = costs = np.nan_to_num(values) * [limit.sign for limit in self._limits]
            self._measure_units(batch.reward[batch.active], costs[batch.active])
        # With several agents, some of the steps may be of players that do not learn.
        if self._limits and not batches[0].group.multi_agent and len(costs := costs[batches[0].active]):
            self._step_spreads = costs.std(0)
            before = costs.mean(0) if self._usual_costs is None else self._usual_costs
            self._usual_costs = before + (costs.mean(0) - before) * min(len(costs) / _LEAST_STEPS, 1)

    def _present(self, at: int) -> float:
        """Training's value for a constraint. Long episodes show it too late to steer by, so steps do if they can."""
        limit = self._limits[at]
        if limit.over == "end" or self._usual_costs is None:
            return mean(list(self._scores.recent_info.get(limit.measure, ()))[-self._count :])
        each = limit.sign * float(self._usual_costs[at])
        return each + limit.limit if limit.over == "mean" else each * mean(self._tallies[0].lengths[-self._count :])

    def _spread(self, at: int) -> float:
        """That of the last episodes' values. Long ones hardly differ, and so narrow a band would jolt the penalty."""
        limit = self._limits[at]
        recent = list(self._scores.recent_info[limit.measure])[-max(self._count, _EPISODES_FOR_SPREAD) :]
        steps = {"end": 0.0, "mean": 1.0, "sum": mean(self._tallies[0].lengths or [0])}[limit.over]
        least = np.clip(0.2 * steps * self._step_spreads[at], 0.01 * abs(limit.limit), 0.1 * abs(limit.limit))
        return float(max(np.std(recent), least))

    def _measure_units(self, rewards: Array, costs: Array) -> None:
        """They only set the range of the weights, and change too slowly to unsettle the control."""
        for multiplier, cost in zip(self._multipliers, costs.T, strict=True):
            if len(cost) and cost.std():
                unit = float((rewards.std() or abs(rewards.mean()) or 1.0) / cost.std())
                if multiplier.unit:
                    change = 0.05 * math.log(unit / multiplier.unit)
                    multiplier.unit, multiplier.integral = (
                        multiplier.unit * math.exp(change),
                        multiplier.integral - change,
                    )
                else:
                    multiplier.unit = unit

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
            if math.isfinite(value := self._present(at)) and self._scores.recent_info.get(limit.measure):
                multiplier.follow(limit, value, self._spread(at), rate)
        self._store()

    def after_evaluation(self, evaluation: Evaluation) -> None:
        """The likeliest actions, or a held-out env, may be nearer to a limit than training is. It aims accordingly."""
        for at, (limit, multiplier) in enumerate(zip(self._limits, self._multipliers, strict=True)):
            value, _, error = evaluation.constraints[limit.text]
            if math.isfinite(shift := value + limit.sign * _ERRORS_TO_AIM_INSIDE * error - self._present(at)):
                multiplier.shift += (shift - multiplier.shift) * 0.6
        self._store()

    def _store(self) -> None:
        self._scores.multipliers = {
            limit.text: dataclasses.asdict(one) for limit, one in zip(self._limits, self._multipliers, strict=True)
        }

    def finding(self, run: Run) -> Finding | None:
        """If even the best policy is not clearly within them all."""
        outcomes = self._scores.outcomes_of_best(run)
        missed = [
            f"{limit.text} is at {outcomes[limit.text].value:.4g} ± {outcomes[limit.text].error:.2g}"
            for limit in self._limits
            if shortfall([limit], outcomes)
        ]
        if not missed:
            return None
        return Finding(
            "limit_not_kept",
            f"No policy has kept the constraints by more than the noise. In the nearest, {' and '.join(missed)}.",
            "Train for longer. If it comes no nearer, the limit may be out of reach: see what your own rule gets.",
        )
