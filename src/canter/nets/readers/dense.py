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
from canter.nets.layers import Function
from canter.nets.network import Network
from canter.nets.ops import NUMPY, Ops, Params, Tensor
from canter.nets.readers.images import CNN

STATISTICS = "statistics/"
"""The prefix of parameters that come from running moments, not from gradients."""

CLIP = 10.0
"""A standardised value is linear up to this far from 0, and is compressed beyond."""
TAIL = 2.0
"""The compressed part adds up to this many times `CLIP`. Statistics that have seen no data have none, and just clip."""

_LOWEST, _HIGHEST = np.array(-CLIP, np.float32), np.array(CLIP, np.float32)
_EMBEDDING_WIDTH, _EMBEDDING_GAIN = 16, 4.0
_MOST_CHOICES = 1_000_000
_PIXELS_SAMPLED = 1 << 18


Scaling = Literal["off", "floats", "all"]
"""Which fields of numbers are standardised. `floats` is for an encoder of the user's, which gets the rest unchanged."""


def compressed(ops: Ops, x: Tensor, tail: Tensor) -> Tensor:
    """`x` within `CLIP` of 0. Beyond, it rises ever more slowly, so rare values differ but cannot swamp a network."""
    xp = ops.xp
    size = xp.abs(x)
    # This nearly always holds, and each call of NumPy costs a microsecond.
    if ops is NUMPY and not np.count_nonzero(size > _HIGHEST):
        return x
    beyond = 1 - 2 * CLIP / (_HIGHEST + xp.maximum(size, _HIGHEST))
    return xp.minimum(xp.maximum(x, _LOWEST), _HIGHEST) * (1 + tail * beyond)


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
        is_wide = self._scaled and not np.can_cast(leaf.dtype, np.float32)
        self._is_shifted = is_wide and (scaling == "all" or leaf.dtype.kind == "f")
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

    def statistics(self, params: Params) -> tuple[Tensor, Tensor, Tensor] | None:
        """If the leaf is standardised: what is left of the mean after any shift, the scale and the tail."""
        if not self._scaled:
            return None
        mean, scale, origin, tail = self._statistics_in(params)
        return mean if self._is_shifted else origin + mean, scale, tail

    def origin(self, params: Params) -> Tensor | None:
        """What is taken off a field that is wider than 32 bits, before it is rounded."""
        return params[f"{self._key}/origin"] if self._is_shifted else None

    def to_float(self, ops: Ops, params: Params) -> Function:
        xp = ops.xp
        if not self._scaled:
            return lambda x: xp.asarray(x, np.float32)
        (mean, scale, origin, tail), is_shifted = self._statistics_in(params), self._is_shifted

        def standardise(x: Tensor) -> Tensor:
            x = xp.asarray(ops.shift(x, origin) if is_shifted else x, np.float32)
            return compressed(ops, (x - (mean if is_shifted else origin + mean)) * scale, tail)

        return standardise

    def _statistics_in(self, params: Params) -> list[Tensor]:
        return [params[f"{self._key}/{part}"] for part in ("mean", "scale", "origin", "tail")]

    def _first_statistics(self, size: int) -> Params:
        if not self._scaled:
            return {}
        first = {"mean": 0.0, "scale": 1 / 255 if self.leaf.dtype == np.uint8 else 1.0, "origin": 0.0}
        statistics = {f"{self._key}/{part}": np.full(size, value, np.float32) for part, value in first.items()}
        return statistics | {f"{self._key}/tail": np.zeros(1, np.float32)}


class Choices(Numbers):
    """A `Discrete` or `MultiDiscrete`, one-hot."""

    def __init__(self, leaf: Leaf, counts: Array) -> None:
        super().__init__(leaf, "off")
        self.size = int(counts.sum())
        self._owner = np.repeat(np.arange(len(counts)), counts)
        starts = np.ravel(leaf.space.start)
        self._values = np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)])

    def bind(self, ops: Ops, params: Params) -> Function:
        axes, parts = len(self.leaf.shape), math.prod(self.leaf.shape)

        def one_hot(x: Tensor) -> Tensor:
            x = x.reshape(*x.shape[: x.ndim - axes], parts)
            return ((x if parts == 1 else x[..., self._owner]) == self._values).astype(np.float32)

        return one_hot


class Embedding(Numbers):
    """A `Discrete` or `MultiDiscrete` with many values, each of which has a short vector that is learnt."""

    stackable = False

    def __init__(self, leaf: Leaf, counts: Array, name: str) -> None:
        super().__init__(leaf, "off")
        self._table, self._rows, self.size = f"{name}/{leaf.name}/table", counts.sum(), len(counts) * _EMBEDDING_WIDTH
        self._to_row = (counts.cumsum() - counts - np.ravel(leaf.space.start)).astype(np.int32)
        self.multiplications = -int(self._rows) * _EMBEDDING_WIDTH  # They are looked up, not multiplied.

    def init(self, rng: np.random.Generator) -> Params:
        vectors = rng.standard_normal((self._rows, _EMBEDDING_WIDTH), np.float32) / math.sqrt(_EMBEDDING_WIDTH)
        return {self._table: vectors / _EMBEDDING_GAIN}

    def bind(self, ops: Ops, params: Params) -> Function:
        def look_up(x: Tensor) -> Tensor:
            rows = x.reshape(-1, len(self._to_row)).astype(np.int32) + self._to_row
            # A vector learns only when its value comes up, so the gain makes each of Adam's steps count for more.
            return ops.take(params[self._table], rows).reshape(-1, self.size) * _EMBEDDING_GAIN

        return look_up


class Image(Numbers):
    """An image, convolved. One running mean and scale serve all its pixels, be they colours or small codes."""

    stackable = False

    def __init__(self, leaf: Leaf, axes: tuple[int, int], scaling: Scaling, name: str) -> None:
        super().__init__(leaf, "all")
        self._is_shifted &= scaling == "all"  # An encoder of the user's gets an image as it is.
        self._cnn = CNN(f"{name}/{leaf.name}", leaf.shape, axes)
        self.size, self.multiplications = self._cnn.size, self._cnn.multiplications

    def init(self, rng: np.random.Generator) -> Params:
        return self._first_statistics(1) | self._cnn.init(rng)

    def samples(self, field: Field) -> Iterator[tuple[str, Array]]:
        sample = field[:: 1 + field.size // _PIXELS_SAMPLED]
        if sample.min() == sample.max():  # The rare picture that is not blank must not be missed.
            sample = field
        yield self._key, sample.reshape(-1, 1)

    def bind(self, ops: Ops, params: Params) -> Function:
        return self._cnn.bind(ops, params, self.to_float(ops, params))

    def prepare(self, ops: Ops, params: Params, field: Field) -> Field:
        return field


def flat_reader(leaf: Leaf, scaling: Scaling, name: str, network: Network) -> Numbers:
    counts = None if isinstance(leaf.space, spaces.MultiBinary) else choice_counts(leaf)
    if counts is None:
        return Numbers(leaf, scaling)
    if counts.sum() > _MOST_CHOICES:
        raise UsageError(
            f"{leaf.name} has {counts.sum():,} values, and a network can tell at most {_MOST_CHOICES:,} apart. "
            "Declare it as a Box, or leave it out with obs_keys."
        )
    return Choices(leaf, counts) if counts.max() <= network.one_hot_up_to else Embedding(leaf, counts, name)


def split_statistics(params: Params) -> tuple[Params, Params]:
    """The parameters that gradients train, and those that follow running moments."""
    statistics = {name: array for name, array in params.items() if name.startswith(STATISTICS)}
    return {name: array for name, array in params.items() if name not in statistics}, statistics
