"""Keeps a run within its constraints, by a penalty on each whose weight follows how far it is from being kept."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.data.batch import Batch
from canter.data.constraints import Constraint
from canter.data.intervals import LEAST_EPISODES, Sample
from canter.data.outcomes import CONFIDENCE, Outcome, unmet
from canter.data.ragged import Array
from canter.diagnose.findings import Finding
from canter.extensions.credit import Credit
from canter.learn.terms import RewardTerm
from canter.score.evaluation import Evaluation
from canter.score.settling import Settling
from canter.store.run import Purpose
from canter.train.control import Control
from canter.train.extension import Feature
from canter.train.history import mean
from canter.train.progress import Progress
from canter.train.referee import Referee
from canter.train.runner import Runner

_SHARE_OF_BUDGET, _SHARE_OF_TIME_TAKEN, _LEAST_SECONDS = 0.05, 0.1, 2.0  # For checking the best policy at the end.
_ENDLESS = 1000  # The steps to play of an episode that never ends.
_LEAST_LOG, _FIRST_LOG, _MOST_LOG = -2.0, -1.0, 5.0
_PROPORTIONAL, _INTEGRAL = 0.3, 30.0  # The second is for each whole budget.
_SLOWEST, _FASTEST = 0.005, 0.1  # The integral's step in one round.
_MOST_ERROR, _LEAST_EPISODES, _LEAST_STEPS = 2.0, 4, 1000
_ERRORS_TO_AIM_INSIDE, _EPISODES_FOR_SPREAD, _FIRST_MARGIN = 3.0, 16, 0.5
_DAMPING, _RECOVERY, _LEAST_GAIN = 0.8, 1.01, 0.05
_URGENT = 0.8  # The same step, while a policy first climbs far past its limit.
_ROUNDING = 1e-6  # Numbers that differ by less than this share of their size are the same number.
_LIGHTEST, _HEAVIEST = 0.25, 1.75  # A cost's weight at an episode's start, and once its total is at the limit.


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

    def correct_aim(self, limit: Constraint, shift: float, value: float, spread: float) -> None:
        """Takes in the shift that an evaluation has shown, when training's value was `value`."""
        before = self.shift_for(limit, value, spread)
        self.shift, self.shift_at = before + (shift - before) * 0.6, value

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


class Constraints(Feature):
    """Adds a penalty for each constraint to the reward. The multipliers serve all the policies."""

    name = "constraints"

    def __init__(self, runner: Runner, referee: Referee) -> None:
        self._runner, self._referee, self._history, run = runner, referee, runner.history, runner.run
        self._limits, self._envs = run.limits, run.num_envs or 1
        self._credits = {group.agents: Credit(self._envs * len(group.agents)) for group in runner.resources.groups}
        self._tally = next(iter(self._history.tallies.values()))
        self._multipliers = [Multiplier() for _ in self._limits]
        self._count, self._progress = _LEAST_EPISODES, math.inf
        self._usual_costs: Array | None = None
        self._step_spreads = np.zeros(len(self._limits))
        self._can_terminate = False

    def state(self) -> Mapping[str, Any]:
        return {"multipliers": list(map(dataclasses.asdict, self._multipliers))}

    def restore(self, state: Any) -> None:
        self._multipliers = [Multiplier(**one) for one, _ in zip(state["multipliers"], self._limits, strict=True)]

    @property
    def penalties(self) -> list[float]:
        return [one.relative * one.unit for one in self._multipliers]

    def reward_terms(self) -> Mapping[str, RewardTerm]:
        """Penalties that stay heavy scale the whole reward down, so that a critic's targets keep their size."""
        total = sum(math.exp(one.integral) for one in self._multipliers)
        return {"costs": RewardTerm(self._costs, [-penalty for penalty in self.penalties], 1 / max(total, 1.0))}

    def _costs(self, batch: Batch) -> Array:
        """`[T, N, K]`: what each step adds towards passing each limit."""
        self._can_terminate |= bool(batch.terminated.any())
        values, totals = self._history.step_values[batch.group.agents]
        values = values - [limit.limit * (limit.over == "mean") for limit in self._limits]
        if any(at_end := [limit.over == "end" for limit in self._limits]):
            values[..., at_end] = self._credits[batch.group.agents].shares(batch, values[..., at_end])
        costs = np.nan_to_num(values) * [limit.sign for limit in self._limits]
        reward_size, taken = self._size(batch.reward[batch.active]), costs[batch.active]
        for multiplier, cost in zip(self._multipliers, taken.T, strict=True):
            multiplier.measure_unit(reward_size, self._size(cost))
        # With several agents, some of the steps may be of players that do not learn.
        if not batch.group.multi_agent and len(taken):
            self._step_spreads = taken.std(0)
            before = taken.mean(0) if self._usual_costs is None else self._usual_costs
            self._usual_costs = before + (taken.mean(0) - before) * min(len(taken) / _LEAST_STEPS, 1)
        return costs * self._weights(np.nan_to_num(totals - values / 2))  # type: ignore[no-any-return]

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
            return mean(self._history.numbers(limit.measure)[-self._count :])
        each = limit.sign * float(self._usual_costs[at])
        return each + limit.limit if limit.over == "mean" else each * self._tally.usual_length(self._count)

    def _spread(self, at: int) -> float:
        """That of the last episodes' values. Long ones hardly differ, and so narrow a band would jolt the penalty."""
        limit = self._limits[at]
        recent = self._history.numbers(limit.measure)[-max(self._count, _EPISODES_FOR_SPREAD) :]
        steps = {"end": 0.0, "mean": 1.0, "sum": self._tally.usual_length(self._count)}[limit.over]
        least = np.clip(0.2 * steps * self._step_spreads[at], 0.01 * abs(limit.limit), 0.1 * abs(limit.limit))
        return float(max(np.std(recent or [0]), least))

    def after_round(self, progress: Progress) -> Mapping[str, float]:
        share = self._runner.clock.progress
        rate = min(max(_INTEGRAL * (share - self._progress), _SLOWEST), _FASTEST)
        rate *= 1 - 0.8 * share  # The policy follows ever more slowly, as its own rate falls.
        self._count, self._progress = max(self._history.new_ends, self._envs, _LEAST_EPISODES), share
        for at, (limit, multiplier) in enumerate(zip(self._limits, self._multipliers, strict=True)):
            if math.isfinite(value := self._present(at)):
                multiplier.follow(limit, value, self._spread(at), rate)
        return {f"penalty/{limit.text}": weight for limit, weight in zip(self._limits, self.penalties, strict=True)}

    def after_evaluation(self, evaluation: Evaluation) -> None:
        """The likeliest actions, or a held-out env, may be nearer to a limit than training is. It aims accordingly."""
        for at, (limit, multiplier) in enumerate(zip(self._limits, self._multipliers, strict=True)):
            outcome, present = evaluation.constraints[limit.text], self._present(at)
            gap = outcome.value - present
            # A few episodes measure a rate far less well than training does, so only a clear gap counts.
            if outcome.is_rate and abs(gap) < 2 * math.sqrt(max(present * (1 - present), 0) / outcome.episodes):
                gap = 0.0
            if math.isfinite(shift := gap + limit.sign * _margin(limit, evaluation)):
                multiplier.correct_aim(limit, shift, present, self._spread(at))

    def seconds_to_finish(self, control: Control, step_seconds: float) -> float:
        return _SHARE_OF_BUDGET * (control.countdown.budget.seconds or 0.0) if self._can_confirm else 0.0

    def finish(self, control: Control, error: BaseException | None) -> None:
        if error is not None:
            return
        best, countdown = self._runner.best, control.countdown
        is_new = best.steps > countdown.first_steps or not best.steps
        if (
            self._can_confirm
            and is_new
            and control.steps > countdown.first_steps
            and (outcomes := self._confirm(control))
        ):
            best.set_outcomes(outcomes)
        if finding := limit_finding(best.outcomes(best.steps)):
            control.report(finding, is_stored=False)
            control.conclude(finding)
        if folder := self._runner.resources.folder:
            folder.conclude(finding, control.steps)

    @property
    def _can_confirm(self) -> bool:
        run = self._runner.run
        return self._referee.is_allowed and self._referee.has_same_task and bool(run.eval_every or not run.matchmaker)

    def _confirm(self, control: Control) -> dict[str, Outcome] | None:
        """Plays the best policy on episodes that did not choose it, until the limits are settled or time is up."""
        countdown, spent = control.countdown, control.seconds_by_phase()
        history, best = self._history, self._runner.best
        seconds = self.seconds_to_finish(control, 0.0) or max(
            _SHARE_OF_TIME_TAKEN * countdown.elapsed(), _LEAST_SECONDS
        )
        if not len(history) and any(limit.over != "mean" for limit in self._limits):
            return None
        length, most = (history.mean_length, history.longest_to_play) if len(history) else (_ENDLESS, _ENDLESS)
        sampling = spent["env_step"] + spent["env_reset"] + spent["acting"]
        step_seconds = sampling / (control.steps - countdown.first_steps)
        if LEAST_EPISODES * length * step_seconds > seconds:
            return None
        players, settling = best.players(best.chosen), Settling(seconds=seconds)
        evaluation = self._referee.play(
            players, LEAST_EPISODES, max_steps=most, purpose=Purpose.CONFIRMING, extend=settling
        )
        return evaluation.constraints if evaluation else None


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


def limit_finding(outcomes: dict[str, Outcome]) -> Finding | None:
    """The finding for a best policy that has not been shown to keep every constraint."""
    if not (message := unmet(outcomes)):
        return None
    open_ones = [outcome for outcome in outcomes.values() if not outcome.holds]
    if any(outcome.verdict == "broken" for outcome in open_ones):
        advice = "Do not rely on this policy where the limit matters."
    elif any(math.isnan(outcome.value) or outcome.unfinished for outcome in open_ones):
        advice = "A limit on a sum or on a last value needs episodes that end. Give the env a time limit."
    elif needed := max(outcome.episodes_needed or 0 for outcome in open_ones):
        advice = f"Evaluate it on {needed:,} episodes or more before you rely on it."
    elif any(outcome.error == 0 and outcome.value in (0, 1) for outcome in open_ones):
        advice = "Episodes can show that a rate is within a limit such as 0.001, but never that it is exactly 0 or 1."
    else:
        advice = "Evaluate it before you rely on it."
    return Finding("limit_not_kept", f"The best policy has not been shown to keep its constraints. {message}", advice)
