"""Uniformly random legal actions."""

import math
from collections.abc import Sequence

import numpy as np

from canter.collect.actor import Actor
from canter.data.group import MASK, choice_counts
from canter.data.layout import Leaf
from canter.data.ragged import Array
from canter.envs.frame import Frame
from canter.nets.head import Head

_NUMBERS_PER_DRAW = 1024
_NOISE = "noise"


class RandomActor(Actor):
    """Each env has a generator of its own, drawn on in pieces of a fixed size.

    So the actions depend neither on how envs are spread over workers nor on the length of rollouts.
    """

    def __init__(self, frame: Frame, entropy: Sequence[int]) -> None:
        super().__init__(frame)
        self._leaves = frame.group.action.leaves
        self._rngs = [np.random.default_rng([*entropy, env]) for env in frame.envs]
        self._head = Head(frame.group.action, "stochastic") if MASK in frame.inputs else None
        width = self._head.noises if self._head else sum(math.prod(leaf.shape) for leaf in self._leaves)
        self._piece = (max(1, _NUMBERS_PER_DRAW // max(width, 1)), len(frame.group.agents))
        self._stock, self._used, self._held = self._draw(), 0, self._piece[0]

    def begin(self, steps: int) -> None:
        if self._used + steps > self._held:
            pieces = [self._draw() for _ in range(-((self._held - self._used - steps) // self._piece[0]))]
            self._stock = {
                name: np.concatenate([stock[self._used :], *(piece[name] for piece in pieces)])
                for name, stock in self._stock.items()
            }
            self._used, self._held = 0, self._held - self._used + len(pieces) * self._piece[0]
        start, self._used = self._used, self._used + steps
        self._chosen = {name: stock[start : self._used] for name, stock in self._stock.items()}
        if self._head:
            self._noise = self._chosen[_NOISE]
            self._chosen = {
                leaf.name: np.zeros((steps, self.columns, *leaf.shape), leaf.dtype) for leaf in self._leaves
            }

    def act(self, t: int) -> dict[str, Array]:
        if head := self._head:
            self.require_legal(head)
            out = head.mask(np, np.zeros((self.columns, head.outputs)), self.frame.inputs[MASK])
            for name, action in head.chooser()(out, out, self._noise[t]).items():
                self._chosen[name][t] = action
        return {name: chosen[t].copy() for name, chosen in self._chosen.items()}

    def finish(self) -> dict[str, Array]:
        return self._chosen

    def _draw(self) -> dict[str, Array]:
        if self._head:
            return {_NOISE: np.concatenate([self._head.noise(rng, self._piece) for rng in self._rngs], 1)}
        return {
            leaf.name: np.concatenate([_uniform(rng, leaf, self._piece) for rng in self._rngs], 1)
            for leaf in self._leaves
        }


def _uniform(rng: np.random.Generator, leaf: Leaf, leading: tuple[int, ...]) -> Array:
    """As `Space.sample` draws: where a `Box` lacks a bound, normal or exponential."""
    space, shape = leaf.space, (*leading, *leaf.shape)
    if (counts := choice_counts(leaf)) is not None:
        return (rng.integers(counts.reshape(leaf.shape), size=shape) + getattr(space, "start", 0)).astype(leaf.dtype)
    if leaf.dtype.kind != "f":
        return rng.integers(space.low, space.high, shape, leaf.dtype, endpoint=True)
    below, above = np.isfinite(space.low), np.isfinite(space.high)
    low, high = np.where(below, space.low, 0.0), np.where(above, space.high, 0.0)
    fraction, tail = rng.random(shape), rng.exponential(size=shape)
    between = low * (1 - fraction) + high * fraction
    drawn = np.select([below & above, below, above], [between, low + tail, high - tail], rng.normal(size=shape))
    return np.clip(drawn, space.low, space.high).astype(leaf.dtype)  # type: ignore[no-any-return]
