"""The distribution over a whole action: independent ones over its leaves, side by side."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from canter.data.group import choice_counts
from canter.data.layout import Dense, Layout, Leaf
from canter.data.ragged import Array
from canter.errors import UsageError
from canter.nets.actions.distributions import Bernoulli, Categorical, Continuous, Gaussian
from canter.nets.actions.exploring import EpsilonGreedy, NoisyTanh, SquashedGaussian
from canter.nets.ops import Ops, Params, Tensor

Kind: TypeAlias = Literal["stochastic", "greedy", "squashed", "deterministic"]


class _Part(NamedTuple):
    """A leaf's distribution, and its slice of each of the last axes."""

    distribution: Any
    out: slice
    constant: slice
    noise: slice
    sample: slice
    mask: slice


def require_dense_actions(action: Layout) -> None:
    for leaf in action.leaves:
        if not isinstance(leaf, Dense):
            raise UsageError(
                f"{leaf.name} is a {type(leaf.space).__name__}. Actions must be made of Box, Discrete, MultiDiscrete "
                "and MultiBinary spaces: translate them in an ActionWrapper."
            )


class Head:
    """Takes `out` `[..., outputs]`, `constant` `[..., constants]` and `noise` `[..., noises]`.

    Attributes:
        normals: The places in `noise` of the standard normal numbers that continuous actions explore with.
    """

    def __init__(self, action: Layout, kind: Kind, units: Mapping[str, Any]) -> None:
        require_dense_actions(action)
        self.distributions = every = [_distribution(leaf, kind, units.get(leaf.name)) for leaf in action.leaves]
        widths = [(d.outputs, len(d.constant[1]) if d.constant else 0, d.noises, d.width, d.choices) for d in every]
        slices = [_slices(column) for column in zip(*widths, strict=True)]
        self._parts = [_Part(*part) for part in zip(every, *slices, strict=True)]
        self.outputs, self.constants, self.noises, self.width, self.choices = map(sum, zip(*widths, strict=True))
        self.is_stochastic, self.is_argmax = kind == "stochastic", action.is_leaf and every[0].is_argmax
        self.is_index = isinstance(action.space, spaces.Discrete)
        continuous = [part for part in self._parts if isinstance(part.distribution, Continuous)]
        self.normals = [part.noise.start + at for part in continuous for at in range(part.distribution.width)]
        counts = [n for leaf in action.leaves if (own := choice_counts(leaf)) is not None for n in own]
        self._choice_starts = np.cumsum([0, *counts[:-1]])

    def init(self) -> Params:
        return {one.constant[0]: one.constant[1].copy() for one in self.distributions if one.constant}

    def constant(self, xp: Any, params: Params) -> Tensor:
        found = [params[one.constant[0]] for one in self.distributions if one.constant]
        return found[0] if len(found) == 1 else xp.concatenate(found, -1) if found else np.zeros(0, np.float32)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        """One draw for all leaves and steps, so the stream is the same however a rollout is divided."""
        return self.noise_from(rng.random((*shape, self.noises)))

    def noise_from(self, uniform: Array, xp: Any = np) -> Array:
        uniform = xp.maximum(uniform, 1e-30)
        parts = [p.distribution.noise(uniform[..., p.noise], xp) for p in self._parts]
        return xp.concatenate(parts, -1).astype(np.float32, copy=False)  # type: ignore[no-any-return]

    def mask(self, xp: Any, out: Tensor, legal: Tensor) -> Tensor:
        return xp.concatenate([p.distribution.mask(xp, out[..., p.out], legal[..., p.mask]) for p in self._parts], -1)

    def has_legal(self, mask: Array) -> Array:
        """`[...]`: whether masks `[..., choices]` leave some value for every choice."""
        return np.asarray(np.logical_or.reduceat(mask, self._choice_starts, -1).all(-1))

    def chooser(self) -> Callable[[Array, Array, Array], dict[str, Array]]:
        """A function from `out`, `constant` and `noise` of N rows to each action leaf `[N, ...]`."""
        if len(self._parts) == 1:
            name, act = self.distributions[0].leaf.name, self.distributions[0].act
            return lambda out, constant, noise: {name: act(out, constant, noise)}
        return lambda out, constant, noise: {
            p.distribution.leaf.name: p.distribution.act(
                out[..., p.out], constant[..., p.constant], noise[..., p.noise]
            )
            for p in self._parts
        }

    def sample(self, out: Array, constant: Array, noise: Array, xp: Any = np) -> Array:
        """`[..., width]`: what `chooser` drew, before it was fitted to the space."""
        samples = [
            p.distribution.sample(out[..., p.out], constant[..., p.constant], noise[..., p.noise], xp)
            for p in self._parts
        ]
        return xp.concatenate(samples, -1, dtype=np.float32)  # type: ignore[no-any-return]

    def sample_of(self, actions: Mapping[str, Array]) -> Array:
        """`[N, width]`: the samples for which the env would have been given these."""
        return np.concatenate(
            [one.sample_of(actions[one.leaf.name]) for one in self.distributions], -1, dtype=np.float32
        )

    def for_losses(self, sample: Tensor) -> Tensor:
        """A sample as an algorithm is shown it: that of a `Discrete` is an index `[...]`."""
        return sample[..., 0].astype(np.int32) if self.is_index else sample

    def log_prob(self, xp: Any, out: Tensor, constant: Tensor, sample: Tensor) -> Tensor:
        return sum(
            p.distribution.log_prob(xp, out[..., p.out], constant[..., p.constant], sample[..., p.sample])
            for p in self._parts
        )

    def imitation_loss(self, ops: Ops, out: Tensor, constant: Tensor, sample: Tensor) -> Tensor:
        return sum(
            p.distribution.imitation_loss(ops, out[..., p.out], constant[..., p.constant], sample[..., p.sample])
            for p in self._parts
        )

    def entropy(self, xp: Any, out: Tensor, constant: Tensor) -> Tensor:
        return sum(p.distribution.entropy(xp, out[..., p.out], constant[..., p.constant]) for p in self._parts)

    def overshoot(self, xp: Any, out: Tensor) -> Tensor:
        return sum(p.distribution.overshoot(xp, out[..., p.out]) for p in self._parts)


def _slices(widths: Iterable[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(widths, initial=0))))


def _distribution(leaf: Leaf, kind: Kind, units: Any) -> Any:
    counts = choice_counts(leaf)
    if counts is None:
        return {"squashed": SquashedGaussian, "deterministic": NoisyTanh}.get(kind, Gaussian)(leaf, units)
    if isinstance(leaf.space, spaces.MultiBinary):
        return Bernoulli(leaf)
    return EpsilonGreedy(leaf, counts) if kind == "greedy" else Categorical(leaf, counts)
