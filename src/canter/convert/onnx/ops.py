"""The operations that networks are written in, on recorded arrays."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.convert.onnx.recording import Recorded, cast, examples
from canter.data.ragged import Ragged, tree_leaves
from canter.nets.ops import NUMPY, Ops, Tensor


class _ArrayModule:
    """NumPy, but for its few functions that do not hand a recorded argument back to `Recorded`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def asarray(self, x: Any, dtype: Any = None) -> Any:
        return x if dtype is None and isinstance(x, Recorded) else cast(x, dtype)

    def take(self, x: Any, index: Any, axis: int) -> Any:
        if not isinstance(index, Recorded):
            return np.take(x, index, axis)
        return index.record("Gather", [x, index.astype(np.int64)], np.take(examples(x), index.example, axis), axis=axis)

    def arange(self, *args: Any) -> Any:
        if not (recorded := [arg for arg in args if isinstance(arg, Recorded)]):
            return np.arange(*args)
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        return recorded[0].record("Range", [cast(x, np.int64) for x in (start, stop, step)], np.arange(*examples(args)))


class OnnxOps(Ops):
    xp = _ArrayModule()

    def erf(self, x: Tensor) -> Tensor:
        return x.record("Erf", [x], NUMPY.erf(x.example)) if isinstance(x, Recorded) else NUMPY.erf(x)

    def multiplier(self, w: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        return operator.matmul

    def count(self, x: Tensor) -> Tensor:
        return _shape(x)[0]

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        last = (self.count(x) if isinstance(x, Recorded) else len(x)) - 1
        return self.xp.take(x, np.maximum(np.minimum(index, last), 0), 0)

    def index_sum(self, values: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return _scatter(values, index, rows, "add", 0)

    def segment_sum(self, values: Tensor, sets: Ragged) -> Tensor:
        return self.index_sum(values, self.owners(sets), self.count(sets.offsets) - 1)

    def segment_max(self, values: Tensor, sets: Ragged) -> Tensor:
        largest = _scatter(values, self.owners(sets), self.count(sets.offsets) - 1, "max", np.finfo(values.dtype).min)
        return np.where(sets.lengths.reshape(-1, *[1] * (values.ndim - 1)) > 0, largest, 0.0)

    def spread(self, rows: Tensor, sets: Ragged) -> Tensor:
        return self.xp.take(rows, self.owners(sets), 0)

    def owners(self, sets: Ragged) -> Tensor:
        ends, elements = sets.offsets[1:], self.count(tree_leaves(sets.values)[0])
        return self.index_sum(ends * 0 + 1, ends, elements + 1).cumsum(0)[:-1]

    def longest(self, sets: Ragged) -> Tensor:
        return np.maximum(sets.lengths.max(), 1)


def _shape(x: Recorded) -> Recorded:
    return x.record("Shape", [x], np.array(x.shape, np.int64))


def _scatter(values: Recorded, index: Recorded, rows: Recorded, reduction: str, first: Any) -> Recorded:
    """`[rows, ...]` of `first`, into which each row of `values` is taken by `"add"` or `"max"`."""
    shape = np.concatenate([rows[None], np.array(values.shape[1:], np.int64)])
    result = np.full(examples(shape), first, values.dtype)
    start = values.record("Expand", [np.array(first, values.dtype), shape], result)
    index = index.astype(np.int64).reshape(-1, *[1] * (values.ndim - 1))
    places = values.record("Expand", [index, _shape(values)], np.broadcast_to(index.example, values.shape))
    (np.add if reduction == "add" else np.maximum).at(result, index.example.ravel(), values.example)
    return values.record("ScatterElements", [start, places, values], result, reduction=reduction)


ONNX = OnnxOps()
