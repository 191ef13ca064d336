"""The array operations that networks are written in, done by NumPy."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from canter.data.ragged import Ragged

Tensor: TypeAlias = Any
"""A NumPy or JAX array."""
Params: TypeAlias = dict[str, Tensor]

_ZERO = np.zeros((), np.float32)  # NumPy takes longer to convert a Python number than to use it.


class Ops:
    """What a network needs beyond the array module, `xp`.

    The segment operations take `values` `[E, ...]`, one for each element of the `Ragged` `sets`,
    which has B rows. While learning, E includes some trailing elements that belong to no row;
    these operations ignore them.
    """

    xp: Any = np

    def relu(self, x: Tensor) -> Tensor:
        return np.maximum(x, _ZERO)

    def erf(self, x: Tensor) -> Tensor:
        from scipy.special import erf  # It is slow to import, and few networks need it.

        return erf(x)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return x

    def softmax(self, x: Tensor, axis: int = -1) -> Tensor:
        weights = self.xp.exp(x - self.stop_gradient(x.max(axis, keepdims=True)))
        return weights / weights.sum(axis, keepdims=True)

    def count(self, x: Tensor) -> Tensor:
        """`len(x)`, for arithmetic. In an exported network it is not known until that runs."""
        return len(x)

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        """`x[index]`. An index past either end finds the row at that end."""
        return self.xp.take(x, index, 0, mode="clip")

    def index_sum(self, values: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        """`[rows, ...]`: row `r` is the sum of the `values` whose `index` is `r`."""
        order = np.argsort(index, kind="stable")
        return self.segment_sum(values[order], Ragged(None, index[order].searchsorted(np.arange(rows + 1))))

    def shift(self, x: Tensor, origin: Tensor) -> Tensor:
        """`x - origin`, for an `x` with more digits than a 32-bit float has."""
        return x - origin.astype(np.float64)

    def multiplier(self, w: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """What computes `x @ w` fastest. On a few rows, `dot` saves a third of the time of `matmul`."""
        return np.ndarray.dot if w.ndim == 2 else np.matmul

    def stored(self, x: Tensor) -> Tensor:
        """`x`, worked out once and kept, where a compiler would work it out again for each use."""
        return x

    def in_pieces(self, function: Callable[[Tensor], Tensor], x: Tensor, rows: int) -> Tensor:
        """`function(x)`, which must treat each row by itself. Learning may take about that many rows at a time."""
        return function(x)

    def kept(self, x: Tensor) -> Tensor:
        """`x`, which `in_pieces` keeps for the gradient. It works out the function's other values again."""
        return x

    def split(self, x: Tensor, parts: int) -> Sequence[Tensor]:
        """Equal parts of the last axis."""
        width = x.shape[-1] // parts
        return [x[..., start : start + width] for start in range(0, x.shape[-1], width)]

    def correlate(self, x: Tensor, w: Tensor, side: int) -> Tensor:
        """Slides `w` `[side * side * C, F]` over `x` `[B, H, W, C]`, giving `[B, H - side + 1, W - side + 1, F]`."""
        x, height, width = self.stored(x), x.shape[1] - side + 1, x.shape[2] - side + 1
        patches = self.xp.concatenate(
            [x[:, i : i + height, j : j + width] for i in range(side) for j in range(side)], -1
        )
        return self.multiplier(w)(patches.reshape(-1, len(w)), w).reshape(len(x), height, width, w.shape[1])

    def segment_sum(self, values: Tensor, sets: Ragged) -> Tensor:
        """`[B, ...]`: the sum over each row's elements."""
        return self._reduce(np.add, values, sets)

    def segment_max(self, values: Tensor, sets: Ragged) -> Tensor:
        """`[B, ...]`: the largest of each row's elements, or 0 for an empty row."""
        return self._reduce(np.maximum, values, sets)

    def segment_softmax(self, values: Tensor, sets: Ragged) -> Tensor:
        """`[E, ...]`: weights that add up to 1 over each row's elements."""
        weights = self.xp.exp(self.xp.minimum(values - self.spread(self.segment_max(values, sets), sets), 0.0))
        return weights / self.xp.maximum(self.spread(self.segment_sum(weights, sets), sets), 1.0)

    def spread(self, rows: Tensor, sets: Ragged) -> Tensor:
        """`[B, ...]` to `[E, ...]`: gives each element the value of its row."""
        return np.repeat(rows, sets.lengths, axis=0)

    def owners(self, sets: Ragged) -> Tensor:
        """`[E]`: the row of each element, or B for one that belongs to none."""
        return np.repeat(np.arange(len(sets)), sets.lengths)

    def longest(self, sets: Ragged) -> Tensor:
        """A length that no row passes. It is at least 1."""
        return sets.lengths.max(initial=1)

    def _reduce(self, operation: np.ufunc, values: Tensor, sets: Ragged) -> Tensor:
        filled = sets.lengths > 0
        reduced = np.zeros((len(filled), *values.shape[1:]), values.dtype)
        reduced[filled] = operation.reduceat(values, sets.offsets[:-1][filled])
        return reduced


NUMPY = Ops()
