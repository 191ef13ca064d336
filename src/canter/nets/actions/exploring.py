"""The distributions of off-policy algorithms, which explore as a schedule tells them to."""

import math
from typing import Any

import numpy as np

from canter.data.layout import Leaf
from canter.data.ragged import Array
from canter.nets.actions.distributions import HALF_LOG_TWO_PI, ILLEGAL, Categorical, Continuous, Stochastic
from canter.nets.ops import Ops, Tensor

_ONE, _NEARLY_ONE = np.ones((), np.float32), 1 - 1e-6
_CLONES_PULL = 15  # The first errors in Q-values are large, and would otherwise outweigh imitation.

EXPLORATION = "exploration"
"""The constant of an off-policy distribution. It starts with the chance of a uniformly random action.

Such a distribution has two more methods. `exploration(amount, is_warm)` makes that constant from what the algorithm
asks for, and `for_loss(xp, out, ...)` gives what a loss gets from the actor.
"""


class Exploring(Continuous):
    """A distribution whose sample is, by some chance, a uniformly random one instead."""

    def __init__(self, leaf: Leaf, units: Any = None) -> None:
        super().__init__(leaf, units)
        self.noises += self.width + 1

    def or_random(self, sample: Array, chance: Array, noise: Array, xp: Any = np) -> Array:
        uniform, lot = noise[..., 2 * self.width : -1], noise[..., -1:]
        return xp.where(lot > _ONE - chance, 2 * uniform - 1, sample)  # type: ignore[no-any-return]


class SquashedGaussian(Exploring, Stochastic):
    """The tanh of a Gaussian, whose mean and log standard deviation both come from the network."""

    def __init__(self, leaf: Leaf, units: Any = None) -> None:
        super().__init__(leaf, units)
        self.outputs = 2 * self.width
        self.constant = (EXPLORATION, np.ones(1, np.float32))

    def sample(self, out: Array, constant: Array, noise: Array, xp: Any = np) -> Array:
        return self.or_random(xp.tanh(self._unsquashed(xp, out, noise[..., : self.width])[0]), constant, noise, xp)

    def exploration(self, amount: float, is_warm: bool) -> Array:
        return np.full(1, amount if is_warm else 1, np.float32)

    def for_loss(self, xp: Any, out: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        """A sample and its log-probability (Haarnoja et al., 2018, appendix C)."""
        u, log_std = self._unsquashed(xp, out, normal)
        log_slope = 2 * (math.log(2) - u - xp.logaddexp(0.0, -2 * u))  # log(1 - tanh(u)^2), which cannot be log(0).
        return xp.tanh(u), (-0.5 * normal**2 - log_std - HALF_LOG_TWO_PI - log_slope).sum(-1)

    def log_prob(self, xp: Any, out: Tensor, constant: Tensor, sample: Tensor) -> Tensor:
        mean, log_std = self._unsquashed(xp, out, 0.0)
        return self.for_loss(
            xp, out, (xp.arctanh(xp.clip(sample, -_NEARLY_ONE, _NEARLY_ONE)) - mean) / xp.exp(log_std)
        )[1]

    def entropy(self, xp: Any, out: Tensor, constant: Tensor) -> Tensor:
        """It has no closed form, so it is found by Gauss-Hermite quadrature."""
        points, weights = np.polynomial.hermite_e.hermegauss(32)
        _, log_probs = self.for_loss(xp, out[..., None, :], points[:, None].astype(np.float32))
        return -log_probs @ (weights / weights.sum()).astype(np.float32)

    def _mode_and_log_std(self, xp: Any, out: Tensor, constant: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self._unsquashed(xp, out, 0.0)
        return xp.tanh(mean), log_std

    def _unsquashed(self, xp: Any, out: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        log_std = xp.minimum(xp.maximum(out[..., self.width :], -20.0), 2.0)
        return out[..., : self.width] + xp.exp(log_std) * normal, log_std


class NoisyTanh(Exploring):
    """The tanh of the network's output, with Gaussian noise whose deviation is the constant's second number."""

    def __init__(self, leaf: Leaf, units: Any = None) -> None:
        super().__init__(leaf, units)
        self.outputs = self.width
        self.constant = (EXPLORATION, np.array([1, 0], np.float32))

    def sample(self, out: Array, constant: Array, noise: Array, xp: Any = np) -> Array:
        noisy = np.tanh(out) + constant[..., 1:] * noise[..., : self.width]
        return self.or_random(np.minimum(np.maximum(noisy, -_ONE), _ONE), constant[..., :1], noise)

    def exploration(self, amount: float, is_warm: bool) -> Array:
        return np.array([not is_warm, amount], np.float32)

    def for_loss(self, xp: Any, out: Tensor) -> Tensor:
        return xp.tanh(out)

    def _mode_and_log_std(self, xp: Any, out: Tensor, constant: Tensor) -> tuple[Tensor, Tensor]:
        return xp.tanh(out), 0.0


class EpsilonGreedy(Categorical):
    """The legal action of highest value or, with the chance that the constant gives, any legal action."""

    def __init__(self, leaf: Leaf, counts: Array) -> None:
        super().__init__(leaf, counts)
        self.noises, self.is_argmax = self.noises + 1, False
        self.constant = (EXPLORATION, np.ones(1, np.float32))

    def noise(self, uniform: Array, xp: Any = np) -> Array:
        return uniform

    def sample(self, out: Array, constant: Array, noise: Array, xp: Any = np) -> Array:
        explore = noise[..., -1:] > _ONE - constant
        scores = np.where(explore, noise[..., :-1] * (out > ILLEGAL), out) if np.count_nonzero(explore) else out
        return scores.argmax(-1, keepdims=True)  # type: ignore[no-any-return]

    def act(self, out: Array, constant: Array, noise: Array) -> Array:
        sample = self.sample(out, constant, noise)
        return sample[:, 0] if self._plain else self.action(sample)

    def exploration(self, amount: float, is_warm: bool) -> Array:
        return np.full(1, amount if is_warm else 1, np.float32)

    def for_loss(self, xp: Any, out: Tensor) -> Tensor:
        return out

    def imitation_loss(self, ops: Ops, out: Tensor, constant: Tensor, sample: Tensor) -> Tensor:
        """A soft form of the large margin of Hester et al. (2018)."""
        return -_CLONES_PULL * self.log_prob(ops.xp, out, constant, sample)
