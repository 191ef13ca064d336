"""Findings about a learner that does not learn, from the numbers that each round already has.

Healthy runs pass through odd numbers, so most of these speak only of a run whose return is no better than at first.
`docs/diagnosis.md` lists the thresholds.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from canter.data.batch import Batch
from canter.data.ragged import Array
from canter.diagnose import task_checks
from canter.diagnose.findings import Finding
from canter.nets.model import Model

_WINDOW_STEPS = 2048
_FLAT_WINDOWS, _FLAT_WINDOWS_FOR_CRITIC = 8, 40
_FIRST_EPISODES, _GAPS_IN_A_ROW = 16, 3
_USUAL_RATE = 1e-3
_SHARE_TO_FIND_REWARD = 0.5
_MOST_NUMBERS = 1 << 14


class Returns(NamedTuple):
    """The mean of some episodes' returns, and its standard error."""

    mean: float
    error: float

    @classmethod
    def of(cls, returns: Sequence[float]) -> "Returns":
        values = np.array(returns)
        return cls(float(values.mean()), float(values.std()) / math.sqrt(len(values)))


class Window(NamedTuple):
    """A round, taken once in some thousands of steps."""

    metrics: Mapping[str, float]
    returns: Returns | None
    is_flat: bool
    """Whether the return is known to be no better than at first."""
    pinned: float
    """The share of continuous actions that are at their commoner bound."""
    movement: float
    """The root mean square change of an actor's weights since the window before."""


class LearningMonitor:
    """Follows one run.

    Args:
        models: Each group's.
        is_new: False for a run that was loaded, whose first returns were not those of an untrained policy.
    """

    def __init__(self, models: Sequence[Model], *, clips_rewards: bool, is_new: bool) -> None:
        self._models, self._clips_rewards = models, clips_rewards
        self._variety = task_checks.Variety([model.obs.leaves for model in models])
        self.windows: deque[Window] = deque(maxlen=_FLAT_WINDOWS_FOR_CRITIC)
        self._is_new, self._steps, self._largest_reward, self._gaps = is_new, 0, 0.0, 0
        self._first_returns: Returns | None = None
        self._first_entropy = math.nan
        self._weights: Array | None = None
        self._is_unscaled, self._largest_bonus, self._furthest_q = False, 0.0, 0.0

    def add_round(
        self, batches: Sequence[Batch], steps: int, metrics: Mapping[str, float], returns: Sequence[float]
    ) -> bool:
        """Says whether `check` is due. `returns` are those of the latest episodes."""
        self._variety.add(batches, steps)
        if self._is_new and self._first_returns is None and len(returns) >= _FIRST_EPISODES:
            self._first_returns = Returns.of(returns)
        if math.isnan(self._first_entropy) and self._models[0].head.is_stochastic:
            self._first_entropy = metrics.get("entropy", math.nan)
        if "q" in metrics or not metrics:  # There are none in a warm-up.
            self._largest_reward = max(self._largest_reward, *(abs(batch.reward).max() for batch in batches))
        # They may blow up for only a few rounds, and leave a network whose units are dead.
        self._furthest_q = max(self._furthest_q, metrics.get("q", 0.0), key=abs)
        # Q-values still hold SAC's entropy bonus long after its temperature has fallen.
        bonus = metrics.get("temperature", 0.0) * abs(metrics.get("entropy", 0.0))
        self._largest_bonus = max(self._largest_bonus, bonus)
        self._steps += steps
        return self._steps >= _WINDOW_STEPS

    def check(
        self,
        batches: Sequence[Batch],
        metrics: Mapping[str, float],
        returns: Sequence[float],
        weights: Array,
        reward_scale: float,
        *,
        gamma: float,
        progress: float,
        learning_rate: float,
    ) -> Iterator[Finding]:
        """`weights` and `reward_scale` are those of one policy that has just learnt."""
        now, first = Returns.of(returns) if returns else None, self._first_returns
        # In self-play the return is always 0, however well it goes.
        is_self_play = batches[0].group.multi_agent and not any(returns)
        is_flat = bool(
            now and first and not is_self_play and now.mean <= first.mean + 2 * math.hypot(now.error, first.error)
        )
        weights = weights[:: 1 + len(weights) // _MOST_NUMBERS]
        has_before = self._weights is not None and self._weights.shape == weights.shape and metrics
        movement = math.sqrt(np.square(weights - self._weights).mean()) if has_before else math.nan
        self.windows.append(Window(metrics, now, is_flat, _pinned(batches[0]), movement))
        self._steps, self._weights = 0, weights

        # A rare reward takes time to find, and a policy that never fails may see one reward and no other.
        is_overdue = self._is_new and progress >= _SHARE_TO_FIND_REWARD
        yield from (one for one in self._variety.findings() if is_overdue or one.kind != "constant_reward")
        yield from self._variety.endless(len(set(batches[0].env.tolist())))
        for batch, model in zip(batches, self._models, strict=True):
            if not model.normalize and len(self.windows) < _FLAT_WINDOWS:
                for finding in task_checks.out_of_scale(batch, model.obs.leaves, rewards=not self._clips_rewards):
                    self._is_unscaled = True
                    yield finding
            if model.network.encoder is None and len(self.windows) == _FLAT_WINDOWS // 2 and is_flat:
                unpointed = model.obs.leaves if model.network.pointer is None else []
                yield from task_checks.indexes_a_set(batch, unpointed)
        yield from self._values_diverge(1.0 if self._clips_rewards else self._largest_reward * reward_scale, gamma)
        if cause := self._updates_too_large() or self._why_flat(returns, learning_rate):
            yield cause

    def is_below_training(self, evaluated: Sequence[float], returns: Sequence[float]) -> bool:
        """After each evaluation. True once, when three in a row have been far below training."""
        if not (len(returns) >= _FIRST_EPISODES and self._first_returns) or self._gaps == _GAPS_IN_A_ROW:
            return False
        ours, theirs = Returns.of(returns), Returns.of(evaluated)
        gained, gap = ours.mean - self._first_returns.mean, ours.mean - theirs.mean
        is_far = gained > 4 * math.hypot(ours.error, self._first_returns.error) and gap > gained / 2
        self._gaps = self._gaps + 1 if is_far and gap > 3 * math.hypot(ours.error, theirs.error) else 0
        return self._gaps == _GAPS_IN_A_ROW

    def gain_is_lost(self, evaluated: float, at_random: float, returns: Sequence[float]) -> Iterator[Finding]:
        """For evaluations on another env or lineup, which may just pay less. So random play there is the yardstick."""
        assert self._first_returns
        if evaluated - at_random < (gained := statistics.fmean(returns) - self._first_returns.mean) / 2:
            yield Finding(
                "evaluation_below_training",
                f"Training has gained {gained:.4g} in return. On the env and lineup of its evaluations, the policy "
                f"returns {evaluated:.4g}, and random play {at_random:.4g}.",
                "Train on episodes that are more like those of the evaluations.",
            )

    @staticmethod
    def needs_sampling(
        likeliest: Sequence[float], sampled: Sequence[float], returns: Sequence[float]
    ) -> Iterator[Finding]:
        """For evaluations on the training env."""
        ours, theirs, training = map(statistics.fmean, (likeliest, sampled, returns))
        if theirs - ours > (training - ours) / 2:
            yield Finding(
                "evaluation_below_training",
                f"The policy's likeliest actions return {ours:.4g}, and sampled ones {theirs:.4g}.",
                "Act with deterministic=False.",
            )

    def _values_diverge(self, largest_reward: float, gamma: float) -> Iterator[Finding]:
        q, self._furthest_q = self._furthest_q, 0.0
        if gamma == 1:
            return
        most = (largest_reward + self._largest_bonus) / (1 - gamma)
        if abs(q) > max(3 * most, most + 10):
            yield Finding(
                "q_values_diverge",
                f"Q-values have averaged {q:.3g}, and with these rewards no return can pass {most:.3g}.",
                "Lower learning_rate tenfold.",
            )

    def _updates_too_large(self) -> Finding | None:
        """Healthy runs have a large update now and then, so the return must have stopped rising, or collapsed."""
        recent = list(self.windows)[-_FLAT_WINDOWS:]
        if len(recent) < _FLAT_WINDOWS or not all(window.returns and window.metrics for window in recent):
            return None
        worst_kl = max(window.metrics.get("kl", math.nan) for window in self.windows)
        if not (_median(recent, "kl") > 0.1 or _median(recent, "clip_fraction") > 0.5 or worst_kl > 1):
            return None
        now, first = recent[-1].returns, self._first_returns
        peak = max(window.returns.mean for window in self.windows if window.returns)
        if not (now and first):
            return None
        # A return that rose early in these windows, and then no further, has stopped rising too.
        earlier = max(window.returns for window in recent[: _FLAT_WINDOWS // 2] if window.returns)
        has_risen = now.mean > earlier.mean + 2 * math.hypot(now.error, earlier.error)
        is_stuck = worst_kl > 5 and _median(recent, "kl") > 0.1 and not has_risen
        if not (is_stuck or all(window.is_flat for window in recent) or now.mean < (first.mean + peak) / 2):
            return None
        message = (
            f"The return is {now.mean:.4g}, against {first.mean:.4g} at first and {peak:.4g} at its best. "
            f"An update's KL divergence has reached {worst_kl:.2g}, where about 0.02 is usual."
        )
        return Finding("updates_too_large", message, "Lower learning_rate tenfold.")

    def _why_flat(self, returns: Sequence[float], learning_rate: float) -> Finding | None:
        """The likeliest one cause of a return that has not risen."""
        recent = list(self.windows)[-_FLAT_WINDOWS:]
        if len(recent) < _FLAT_WINDOWS or not all(window.is_flat and window.metrics for window in recent):
            return None
        flat = f"The return is {recent[-1].returns.mean:.4g}, no better than at first"  # type: ignore[union-attr]
        entropy = _median(recent, "entropy")
        if (pinned := min(window.pinned for window in recent)) > 0.9:
            message = f"{flat}, and {pinned:.0%} of the actions are at one of their bounds."
            advice = "Lower learning_rate tenfold." if self._models[0].normalize else "Leave normalize at its default."
            return Finding("policy_collapsed", message, advice)
        head, first = self._models[0].head, self._first_entropy
        # A Gaussian's entropy is the log of its spread, so that falls twentyfold as the entropy falls by 3.
        if first > 0.1 and entropy < (first - 3 * head.constants if head.constants else first / 20):
            message = f"{flat}, and the policy's entropy has fallen from {first:.2g} to {entropy:.2g}."
            return Finding("policy_collapsed", message, "It no longer explores. Start again with entropy_coef=0.1.")
        if not self._variety.is_informative:  # With nothing to learn from yet, the rest is to be expected.
            return None
        if (movement := statistics.median(window.movement for window in recent[1:])) < 1e-4:
            message = f"{flat}, and the policy's weights move by only {movement:.1g} in {_WINDOW_STEPS:,} steps."
            advice = f"The learning rate is {learning_rate:.2g}. Raise learning_rate to {_USUAL_RATE:g}."
            return Finding("updates_too_small", message, advice if learning_rate < _USUAL_RATE / 100 else "")
        # Of so many windows, a few are high by chance.
        is_long = sum(window.is_flat for window in self.windows) >= 0.9 * _FLAT_WINDOWS_FOR_CRITIC
        # A reward that few episodes find is hard to predict, whatever the observation shows.
        is_sparse = returns.count(statistics.mode(returns)) > 0.75 * len(returns)
        if (
            is_long
            and not (self._is_unscaled or is_sparse)
            and (explained := _median(self.windows, "explained_variance")) < 0.05
        ):
            message = (
                f"{flat}, and the critic explains {max(explained, 0):.0%} of the variance of its targets. "
                "Either the rewards are mostly noise, or the observation lacks what decides them."
            )
            return Finding("critic_explains_nothing", message, "")
        return None


def _median(windows: Sequence[Window], metric: str) -> float:
    return statistics.median(window.metrics.get(metric, math.nan) for window in windows)


def _pinned(batch: Batch) -> float:
    shares = []
    for leaf in batch.group.action.leaves if batch.active.any() else ():
        if isinstance(leaf.space, spaces.Box):
            actions, low, high = batch.trajectory.outputs[leaf.name][batch.active], leaf.space.low, leaf.space.high
            width = high.astype(np.float64) - low
            margin = np.where(width < 1e9, width / 10, 0.0)  # Noise that explores takes actions a little way in.
            shares += ((actions <= low + margin) | (actions >= high - margin)).mean(0).ravel().tolist()
    return min(shares, default=0.0)
