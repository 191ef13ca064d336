"""Stacked frames: each dense field of an observation, together with its last few values."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.group import choice_counts
from canter.data.layout import Layout, Leaf, Space
from canter.data.ragged import Array, Field
from canter.nets.ops import Tensor
from canter.nets.readers.images import image_axes


class Frames:
    """Turns an env's observations into those that a network reads. Sets and graphs stay as they are.

    An image gains a first axis, newest frame first. Any other field becomes one vector: its present value, and then
    its earlier values or, if they are floats, its change in each step, which would be lost beside the values' spread.
    An episode's first frame stands in for those before it.

    Attributes:
        stacked: The layout of what the network reads.
        size: The numbers of state that it keeps: 1 once an episode has begun, and then each field's earlier frames.
    """

    def __init__(self, layout: Layout, count: int) -> None:
        self._count, self._leaves = count, layout.dense if count > 1 else []
        self._spaces = {leaf.path: _stacked_space(leaf, count) for leaf in self._leaves}
        self.stacked = Layout(self._replaced(layout.space, ()), layout.name) if self._leaves else layout
        self.size = sum((count - 1) * math.prod(leaf.shape) for leaf in self._leaves) + bool(self._leaves)

    def _replaced(self, space: Space, path: tuple[Any, ...]) -> Any:
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, self._replaced(part, (*path, key))) for key, part in space.spaces.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple(self._replaced(part, (*path, at)) for at, part in enumerate(space.spaces))
        return self._spaces.get(path, space)

    def state_at(self, inputs: Mapping[str, Field], previous: Array) -> Array:
        """What acting would have had in each row. `previous` gives the row before, or at an episode's start its own."""
        parts = [np.ones((len(previous), 1), np.float32)]
        for leaf in self._leaves:
            rows = previous
            for _ in range(self._count - 1):
                parts.append(inputs[leaf.name][rows].reshape(len(rows), -1))
                rows = previous[rows]
        return np.concatenate(parts, 1, dtype=np.float32)

    def stack(self, xp: Any, inputs: Mapping[str, Field], state: Tensor) -> tuple[dict[str, Field], Tensor]:
        """The inputs with their fields stacked, and the next state. Only the first `size` numbers of `state` count."""
        stacked, rows, has_begun = dict(inputs), state.shape[:-1], state[..., :1] > 0
        next_state, start = [xp.maximum(state[..., :1], np.float32(1))], 1
        for leaf in self._leaves:
            width, space = math.prod(leaf.shape), self._spaces[leaf.path]
            exact = inputs[leaf.name].reshape(*rows, width)
            now, stop = exact.astype(np.float32), start + (self._count - 1) * width
            earlier = xp.where(has_begun, state[..., start:stop], xp.concatenate([now] * (self._count - 1), -1))
            later = xp.concatenate([now, earlier[..., :-width]], -1) if self._count > 2 else now
            past = later - earlier if _holds_changes(leaf) else earlier
            frames = xp.concatenate([exact.astype(space.dtype), past.astype(space.dtype)], -1)
            stacked[leaf.name], start = frames.reshape(*rows, *space.shape), stop
            next_state.append(later)
        return stacked, xp.concatenate(next_state, -1)


def _holds_changes(leaf: Leaf) -> bool:
    return leaf.dtype.kind == "f" and not image_axes(leaf)


def _stacked_space(leaf: Leaf, count: int) -> Any:
    space, size = leaf.space, count * math.prod(leaf.shape)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(size)
    if (choices := choice_counts(leaf)) is not None:
        return spaces.MultiDiscrete(np.tile(choices, count), start=np.tile(np.ravel(space.start), count))
    if _holds_changes(leaf):
        return spaces.Box(-np.inf, np.inf, (size,), space.dtype)
    shape = (-1, *leaf.shape[-3:]) if image_axes(leaf) else (size,)
    low, high = (np.tile(bound.ravel(), count).reshape(shape) for bound in (space.low, space.high))
    return spaces.Box(low, high, dtype=space.dtype)
