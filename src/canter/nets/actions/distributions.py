"""Distributions over one leaf of an action space.

Each is a function of `out`, its share of the network's outputs, and of `constant`, parameters that
are the same for every observation. Randomness comes in as `noise`, drawn ahead for a whole
rollout. Noise of zero gives the deterministic action.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from canter.data.layout import Leaf
from canter.data.ragged import Array
from canter.errors import UsageError
from canter.nets.ops import Ops, Tensor

ILLEGAL = -1e9
"""The logit or value of a masked action. It is finite, so that no 0 × infinity can arise."""

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_WIDEST_REAL_RANGE = 1e9  # Envs write huge numbers to mean "no bound".
_UNITS_OF_DISTANCE = 3

# A clone must still explore: this much noise is left on a continuous action, and about 2% on each other choice.
_CLONES_DEVIATION, _CLONES_ENTROPY_BONUS = 0.15, 0.25


def has_bounds(space: Any) -> Array:
    """Whether each number of a `Box` has both."""
    return space.high.astype(np.float64) / 2 - space.low.astype(np.float64) / 2 < _WIDEST_REAL_RANGE / 2  # type: ignore[no-any-return]


def idle_action(space: Any) -> Array:
    """The action of a `Box` that is nearest to 0."""
    return np.asarray(np.clip(0.0, space.low.astype(np.float64), space.high.astype(np.float64)))


def for_each_number(name: str, numbers: Any, space: Any, dtype: Any = np.float32) -> Array:
    """A setting that gives one number, or one for each of a `Box`'s, in the shape of that space."""
    if len(numbers) not in (1, size := math.prod(space.shape)):
        raise UsageError(f"{name} needs one number, or {size} for this action, and has {len(numbers)}.")
    return np.broadcast_to(np.array(numbers, dtype), size).reshape(space.shape)


def usual_units(space: Any) -> tuple[list[float], list[float]]:
    """The `units` in which the bounds of a `Box` are -1 and 1. A number that lacks one starts idle, in steps of 1."""
    bounded, idle = has_bounds(space), idle_action(space)
    low, high = (np.where(bounded, bound.astype(np.float64), idle) for bound in (space.low, space.high))
    return ((high + low) / 2).ravel().tolist(), np.where(bounded, (high - low) / 2, 1.0).ravel().tolist()


def units_around(space: Any, action: Any) -> tuple[list[float], list[float]]:
    """The `units` of a policy that starts at an action. They follow its distance from idling, where it has any."""
    idle, centre = idle_action(space).ravel(), for_each_number("start_action", action, space, np.float64).ravel()
    if not np.allclose(centre, np.clip(centre, space.low.ravel(), space.high.ravel())):
        raise UsageError(f"start_action is {list(action)}, which is outside the action space, {space}.")
    usual = np.array(usual_units(space)[1])
    unit = np.where(centre == idle, usual, _UNITS_OF_DISTANCE * abs(centre - idle))
    return centre.tolist(), np.where(has_bounds(space).ravel(), np.minimum(unit, usual), unit).tolist()


def first_deviation(width: int) -> float:
    """One or two numbers must swing fully to explore. With more, that much noise in each drowns what any one does."""
    return min(max(math.sqrt(2 / max(width, 1)), 0.4), 1.0)


def _stretched(x: Tensor, factor: float) -> Tensor:
    """`[..., width]`, with its mean over the last axis multiplied by the factor."""
    return x if factor == 1 else x + np.float32((factor - 1) / x.shape[-1]) * x.sum(-1, keepdims=True)


class Distribution(ABC):
    """The widths of what it takes and gives, and how it draws.

    Attributes:
        outputs: Network outputs.
        noises: Uniform numbers for one draw.
        width: Numbers in a sample.
        choices: Entries of the action mask.
        constant: The name and first values of its constant, if it has one.
        is_argmax: Whether an action is simply `argmax(out + noise)`.
    """

    outputs: int
    noises: int
    choices, is_argmax = 0, False
    constant: tuple[str, Array] | None = None

    def __init__(self, leaf: Leaf) -> None:
        self.leaf, self.width = leaf, math.prod(leaf.shape)

    def noise(self, uniform: Array, xp: Any = np) -> Array:
        """Uniform numbers from (0, 1) as the noise that `sample` takes."""
        return uniform

    def mask(self, xp: Any, out: Tensor, legal: Tensor) -> Tensor:
        return xp.where(legal, out, ILLEGAL)

    @abstractmethod
    def sample(self, out: Array, constant: Array, noise: Array, xp: Any = np) -> Array:
        """`[..., width]`, as learning needs it."""

    @abstractmethod
    def action(self, sample: Array) -> Array:
        """`[N, width]` as `[N, *leaf.shape]` inside the space."""

    def act(self, out: Array, constant: Array, noise: Array) -> Array:
        return self.action(self.sample(out, constant, noise))

    @abstractmethod
    def sample_of(self, action: Array) -> Array:
        """The inverse of `action`."""

    @abstractmethod
    def imitation_loss(self, ops: Ops, out: Tensor, constant: Tensor, sample: Tensor) -> Tensor:
        """`[...]`, in about nats: it is least where the deterministic action is that of the sample."""


class Stochastic(Distribution):
    """A distribution whose probabilities a policy gradient can follow."""

    @abstractmethod
    def log_prob(self, xp: Any, out: Tensor, constant: Tensor, sample: Tensor) -> Tensor:
        """`[...]`, summed over the sample's numbers."""

    @abstractmethod
    def entropy(self, xp: Any, out: Tensor, constant: Tensor) -> Tensor:
        """`[...]`, summed likewise."""

    def overshoot(self, xp: Any, out: Tensor) -> Tensor:
        """`[...]`: the squared distance by which the likeliest sample is more than halfway from 0 to a bound."""
        return xp.zeros(out.shape[:-1])

    def imitation_loss(self, ops: Ops, out: Tensor, constant: Tensor, sample: Tensor) -> Tensor:
        return -self.log_prob(ops.xp, out, constant, sample) - _CLONES_ENTROPY_BONUS * self.entropy(
            ops.xp, out, constant
        )


class Categorical(Stochastic):
    """Independent choices among `counts` values each, drawn by the Gumbel-max trick."""

    def __init__(self, leaf: Leaf, counts: Array) -> None:
        super().__init__(leaf)
        self.outputs = self.noises = self.choices = int(counts.sum())
        self._options = np.arange(counts.max())
        self._real = self._options < counts[:, None]
        self._places = np.where(self._real, (np.cumsum(counts) - counts)[:, None] + self._options, 0)
        self._even = bool(self._real.all())
        self._plain = self.is_argmax = not leaf.shape and int(leaf.space.start) == 0 and leaf.dtype == np.int64

    def noise(self, uniform: Array, xp: Any = np) -> Array:
        return -xp.log(-xp.log(uniform))  # type: ignore[no-any-return]

    def sample(self, out: Array, constant: Array, noise: Array, xp: Any = np) -> Array:
        return self._by_choice(xp, out + noise).argmax(-1)  # type: ignore[no-any-return]

    def action(self, sample: Array) -> Array:
        return (sample.reshape(-1, *self.leaf.shape) + self.leaf.space.start).astype(self.leaf.dtype)  # type: ignore[no-any-return]

    def sample_of(self, action: Array) -> Array:
        return (action - self.leaf.space.start).reshape(-1, self.width)  # type: ignore[no-any-return]

    def act(self, out: Array, constant: Array, noise: Array) -> Array:
        # The commonest case in two NumPy calls, not six.
        return (out + noise).argmax(-1) if self._plain else super().act(out, constant, noise)

    def log_prob(self, xp: Any, out: Tensor, constant: Tensor, sample: Tensor) -> Tensor:
        return xp.where(sample[..., None] == self._options, self.log_softmax(xp, out), 0.0).sum((-2, -1))

    def entropy(self, xp: Any, out: Tensor, constant: Tensor) -> Tensor:
        log_probs = self.log_softmax(xp, out)
        return -(xp.exp(log_probs) * log_probs).sum((-2, -1))

    def log_softmax(self, xp: Any, out: Tensor) -> Tensor:
        logits = self._by_choice(xp, out)
        logits = logits - logits.max(-1, keepdims=True)
        return logits - xp.log(xp.exp(logits).sum(-1, keepdims=True))

    def _by_choice(self, xp: Any, flat: Tensor) -> Tensor:
        """`[..., sum(counts)]` as `[..., len(counts), max(counts)]`."""
        if self._even:
            return flat.reshape(*flat.shape[:-1], *self._real.shape)
        return xp.where(self._real, flat[..., self._places], 2 * ILLEGAL)


class Bernoulli(Stochastic):
    """Independent bits. A mask has two entries for each: may it be 0, may it be 1."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.outputs = self.noises = self.width
        self.choices = 2 * self.width

    def noise(self, uniform: Array, xp: Any = np) -> Array:
        return xp.log(uniform / (1 - uniform))  # type: ignore[no-any-return]

    def mask(self, xp: Any, out: Tensor, legal: Tensor) -> Tensor:
        return xp.where(legal[..., 1::2], xp.where(legal[..., ::2], out, -ILLEGAL), ILLEGAL)

    def sample(self, out: Array, constant: Array, noise: Array, xp: Any = np) -> Array:
        return out + noise > 0

    def action(self, sample: Array) -> Array:
        return sample.reshape(-1, *self.leaf.shape).astype(self.leaf.dtype)

    def sample_of(self, action: Array) -> Array:
        return action.reshape(-1, self.width)

    def log_prob(self, xp: Any, out: Tensor, constant: Tensor, sample: Tensor) -> Tensor:
        return -xp.logaddexp(0.0, xp.where(sample > 0, -out, out)).sum(-1)

    def entropy(self, xp: Any, out: Tensor, constant: Tensor) -> Tensor:
        surprise_at_one, surprise_at_zero = xp.logaddexp(0.0, -out), xp.logaddexp(0.0, out)
        return (xp.exp(-surprise_at_one) * surprise_at_one + xp.exp(-surprise_at_zero) * surprise_at_zero).sum(-1)


class Continuous(Distribution):
    """Samples for a `Box`, in units where its bounds, if it has both, are -1 and 1. The env gets them clipped.

    A range with one bound starts from 0 or from that bound, in steps of 1.

    Args:
        units: The action for a sample of 0, and its change for each 1 of sample, if they are not to follow the bounds.
            A third entry multiplies the mean of a sample's numbers, and leaves their differences as they are.
    """

    def __init__(self, leaf: Leaf, units: Any = None) -> None:
        super().__init__(leaf)
        self.noises = 2 * self.width
        self._low, self._high = leaf.space.low.reshape(1, -1), leaf.space.high.reshape(1, -1)
        self.bounded = has_bounds(leaf.space).reshape(1, -1)
        units = units or usual_units(leaf.space)
        self._stretch: float = units[2] if len(units) > 2 else 1.0
        precision = np.float32 if np.can_cast(leaf.dtype, np.float32) else np.float64
        self._centre, self._radius = np.array(units[:2], precision).reshape(2, 1, self.width)
        self._rescaled = bool(self._centre.any() or (self._radius != 1).any())
        self._plain = leaf.dtype == np.float32 and len(leaf.shape) == 1

    def noise(self, uniform: Array, xp: Any = np) -> Array:
        """The first `width` become normal, by Box and Muller's method. That uses up the next `width` too."""
        radius, angle = uniform[..., : self.width], uniform[..., self.width : 2 * self.width]
        normal = xp.sqrt(-2 * xp.log(radius)) * xp.cos(2 * np.pi * angle)
        return xp.concatenate([normal, uniform[..., self.width :]], -1)  # type: ignore[no-any-return]

    def action(self, sample: Array) -> Array:
        if self._stretch != 1:
            sample = _stretched(sample, self._stretch)
        if self._rescaled:
            sample = sample * self._radius + self._centre
        # Unlike `clip`, these turn NaN into a bound.
        action: Array = np.fmin(np.fmax(sample, self._low), self._high)
        if self._plain:
            return action
        return (
            (action if self.leaf.dtype.kind == "f" else action.round())
            .astype(self.leaf.dtype)
            .reshape(-1, *self.leaf.shape)
        )

    def sample_of(self, action: Array) -> Array:
        return _stretched(self._in_units(action), 1 / self._stretch)  # type: ignore[no-any-return]

    def _in_units(self, action: Array) -> Array:
        action = np.clip(action.reshape(-1, self.width), self._low, self._high)
        return (action - self._centre) / np.where(self._radius, self._radius, 1)  # type: ignore[no-any-return]

    def imitation_loss(self, ops: Ops, out: Tensor, constant: Tensor, sample: Tensor) -> Tensor:
        """The deviation is fitted apart from the mode, or the hardest states would count for least."""
        mode, log_std = self._mode_and_log_std(ops.xp, out, constant)
        error = (mode - sample) ** 2
        variance = ops.stop_gradient(error) + _CLONES_DEVIATION**2
        return (error / (2 * _CLONES_DEVIATION**2) + variance * ops.xp.exp(-2 * log_std) / 2 + log_std).sum(-1)

    @abstractmethod
    def _mode_and_log_std(self, xp: Any, out: Tensor, constant: Tensor) -> tuple[Tensor, Tensor]: ...


class Gaussian(Continuous, Stochastic):
    """The network gives the mean. The constant is the log of the standard deviation."""

    def __init__(self, leaf: Leaf, units: Any = None) -> None:
        super().__init__(leaf, units)
        self.outputs = self.width
        deviation = first_deviation(self.width)
        self.constant = (f"actor/log_std/{leaf.name}", np.full(self.width, math.log(deviation), np.float32))

    def sample(self, out: Array, constant: Array, noise: Array, xp: Any = np) -> Array:
        return out + xp.exp(constant) * noise[..., : self.width]  # type: ignore[no-any-return]

    def log_prob(self, xp: Any, out: Tensor, constant: Tensor, sample: Tensor) -> Tensor:
        return (-0.5 * ((sample - out) * xp.exp(-constant)) ** 2 - constant - HALF_LOG_TWO_PI).sum(-1)

    def entropy(self, xp: Any, out: Tensor, constant: Tensor) -> Tensor:
        return xp.broadcast_to(constant + 0.5 + HALF_LOG_TWO_PI, out.shape).sum(-1)

    def overshoot(self, xp: Any, out: Tensor) -> Tensor:
        with np.errstate(over="ignore"):  # A huge bound becomes an infinite one.
            low, high = (self._in_units(bound)[0].astype(np.float32) for bound in (self._low, self._high))
        out = _stretched(out, self._stretch)
        return ((out - xp.clip(out, low / 2, high / 2)) ** 2).sum(-1)

    def _mode_and_log_std(self, xp: Any, out: Tensor, constant: Tensor) -> tuple[Tensor, Tensor]:
        return out, constant
