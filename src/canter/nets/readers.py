"""How the default encoder reads each kind of dense observation leaf."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from canter.data.group import choice_counts
from canter.data.layout import Leaf
from canter.data.ragged import Array, Field
from canter.errors import UsageError
from canter.nets.images import CNN
from canter.nets.layers import Function
from canter.nets.ops import NUMPY, Ops, Params, Tensor

STATISTICS = "statistics/"
"""The prefix of parameters that come from running moments, not from gradients."""

CLIP = 10.0
"""The furthest that a standardised value may be from 0."""

_LOWEST, _HIGHEST = np.array(-CLIP, np.float32), np.array(CLIP, np.float32)
_MOST_CHOICES = 1_000_000
_PIXELS_SAMPLED = 1 << 18


Scaling = Literal["off", "standard", "scale_free"]
"""How numbers are read. The last two both standardise, but only `scale_free` does so in any units.

`standard` is what runs stored in format 1 have, and it loses fields whose spread is tiny.
"""


class Numbers:
    """A `Box` or `MultiBinary`, flattened, and standardised unless `scaling` is off.

    Attributes:
        size: The number of features.
        multiplications: Per observation, beyond one for each parameter.
        stackable: Whether `bind` takes parameters with a leading axis of policies.
    """

    multiplications = 0
    stackable = True

    def __init__(self, leaf: Leaf, scaling: Scaling) -> None:
        self.leaf, self.size = leaf, math.prod(leaf.shape)
        # Raw bytes would saturate any network.
        self._scaled = isinstance(leaf.space, spaces.Box) and (scaling != "off" or leaf.dtype == np.uint8)
        # A timestamp's spread is below the last digit of a 32-bit float, so most of its mean is taken off beforehand.
        self._has_origin = self._scaled and scaling == "scale_free" and not np.can_cast(leaf.dtype, np.float32)
        self._key = STATISTICS + leaf.name

    def init(self, rng: np.random.Generator) -> Params:
        return self._first_statistics(self.size)

    def samples(self, field: Field) -> Iterator[tuple[str, Array]]:
        """For each statistic of this leaf, its name and the rows `[n, size]` of `field` that it should follow."""
        if self._scaled:
            yield self._key, field.reshape(len(field), self.size)

    def shifted(self, statistics: Params, field: Field) -> Field:
        """The field less its origin, if it has one."""
        if (origin := self.origin(statistics)) is None:
            return field
        return NUMPY.shift(field, origin.reshape(self.leaf.shape if origin.size > 1 else ())).astype(np.float32)

    def bind(self, ops: Ops, params: Params) -> Function:
        to_float, axes, size = self.to_float(ops, params), len(self.leaf.shape), self.size
        return to_float if axes == 1 else lambda x: to_float(x.reshape(*x.shape[: x.ndim - axes], size))

    def prepare(self, ops: Ops, params: Params, field: Field) -> Field:
        """The field as a user's encoder gets it: in its own shape, with only floats changed."""
        return self.bind(ops, params)(field).reshape(field.shape) if self.leaf.dtype.kind == "f" else field

    def made_up(self, length: int) -> Any:
        """One cell of zeros. A set has `length` elements."""
        return np.zeros(self.leaf.shape, self.leaf.dtype)

    def statistics(self, params: Params) -> tuple[Tensor, Tensor] | None:
        """The mean and scale, if the leaf is standardised."""
        return (params[f"{self._key}/mean"], params[f"{self._key}/scale"]) if self._scaled else None

    def origin(self, params: Params) -> Tensor | None:
        return params[f"{self._key}/origin"] if self._has_origin else None

    def to_float(self, ops: Ops, params: Params) -> Function:
        xp, statistics = ops.xp, self.statistics(params)
        if statistics is None:
            return lambda x: xp.asarray(x, np.float32)
        (mean, scale), origin = statistics, self.origin(params)

        def standardise(x: Tensor) -> Tensor:
            x = xp.asarray(x if origin is None else ops.shift(x, origin), np.float32)
            return xp.minimum(xp.maximum((x - mean) * scale, _LOWEST), _HIGHEST)

        return standardise

    def _first_statistics(self, size: int) -> Params:
        if not self._scaled:
            return {}
        scale = 1 / 255 if self.leaf.dtype == np.uint8 else 1.0
        first = {"mean": 0.0, "scale": scale} | ({"origin": 0.0} if self._has_origin else {})
        return {f"{self._key}/{part}": np.full(size, value, np.float32) for part, value in first.items()}


class Choices(Numbers):
    """A `Discrete` or `MultiDiscrete`, one-hot."""

    def __init__(self, leaf: Leaf, counts: Array) -> None:
        super().__init__(leaf, "off")
        self.size = int(counts.sum())
        if self.size > _MOST_CHOICES:
            raise UsageError(
                f"{leaf.name} has {self.size:,} values, and at most {_MOST_CHOICES:,} can be made one-hot. "
                "Declare it as a Box, or leave it out with obs_keys."
            )
        self._owner = np.repeat(np.arange(len(counts)), counts)
        starts = np.ravel(leaf.space.start)
        self._values = np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)])

    def bind(self, ops: Ops, params: Params) -> Function:
        axes, parts = len(self.leaf.shape), math.prod(self.leaf.shape)

        def one_hot(x: Tensor) -> Tensor:
            x = x.reshape(*x.shape[: x.ndim - axes], parts)
            return ((x if parts == 1 else x[..., self._owner]) == self._values).astype(np.float32)

        return one_hot


class Image(Numbers):
    """An image, convolved. One running mean and scale serve all its pixels, be they colours or small codes."""

    stackable = False

    def __init__(self, leaf: Leaf, axes: tuple[int, int], scaling: Scaling, name: str) -> None:
        super().__init__(leaf, "standard" if scaling == "off" else scaling)
        self._cnn = CNN(f"{name}/{leaf.name}", leaf.shape, axes)
        self.size, self.multiplications = self._cnn.size, self._cnn.multiplications

    def init(self, rng: np.random.Generator) -> Params:
        return self._first_statistics(1) | self._cnn.init(rng)

    def samples(self, field: Field) -> Iterator[tuple[str, Array]]:
        yield self._key, field[:: 1 + field.size // _PIXELS_SAMPLED].reshape(-1, 1)

    def bind(self, ops: Ops, params: Params) -> Function:
        return self._cnn.bind(ops, params, self.to_float(ops, params))

    def prepare(self, ops: Ops, params: Params, field: Field) -> Field:
        return field


def flat_reader(leaf: Leaf, scaling: Scaling) -> Numbers:
    counts = None if isinstance(leaf.space, spaces.MultiBinary) else choice_counts(leaf)
    return Numbers(leaf, scaling) if counts is None else Choices(leaf, counts)


def split_statistics(params: Params) -> tuple[Params, Params]:
    """The parameters that gradients train, and those that follow running moments."""
    statistics = {name: array for name, array in params.items() if name.startswith(STATISTICS)}
    return {name: array for name, array in params.items() if name not in statistics}, statistics
