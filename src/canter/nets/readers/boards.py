"""The reader of a small board, on which a pattern means the same wherever it is."""

import itertools
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from canter.data.layout import Leaf
from canter.data.ragged import Array, Field
from canter.nets.layers import Function, dense, dense_params
from canter.nets.ops import Ops, Params, Tensor
from canter.nets.readers.dense import Numbers
from canter.nets.readers.images import height_axis

_LEAST_SIDE, _MOST_CELLS, _MOST_NUMBERS = 4, 81, 512
_PATTERNS, _PER_CELL = 48, 4


def board_axis(leaf: Leaf) -> int | None:
    """The axis of its height, if the leaf could be a small board. The next is its width, and any other its planes."""
    if not isinstance(leaf.space, spaces.Box) or len(leaf.shape) not in (2, 3) or np.prod(leaf.shape) > _MOST_NUMBERS:
        return None
    axis = height_axis(leaf.shape) if len(leaf.shape) == 3 else 0
    height, width = leaf.shape[axis : axis + 2]
    return axis if min(height, width) >= _LEAST_SIDE and height * width <= _MOST_CELLS else None


class Board(Numbers):
    """Looks for the same patterns round each cell, and sums up what it finds there in a few features.

    A wide filter covers most of a small board, so the convolution is written out as one dense layer with tied weights.
    That takes no more multiplications than sliding it would, and is one matrix product.
    """

    stackable = False

    def __init__(self, leaf: Leaf, axis: int, side: int, name: str) -> None:
        super().__init__(leaf, "all")
        cells = np.array(list(itertools.product(*map(range, leaf.shape[axis : axis + 2]))))
        self._name, self._cells, self._numbers, self._planes_first = (
            f"{name}/{leaf.name}",
            len(cells),
            self.size,
            axis > 0,
        )
        self._planes, self.size = self._numbers // len(cells), len(cells) * _PER_CELL
        # For each pair of a cell that is read and one that it is read for, its place in the filter, one-hot.
        offsets = (cells[:, None] - cells + side // 2).reshape(-1, 1, 2)
        self._places = (offsets == list(itertools.product(range(side), repeat=2))).all(-1).astype(np.float32)
        self.multiplications = len(cells) * _PATTERNS * (self._numbers + _PER_CELL)

    def init(self, rng: np.random.Generator) -> Params:
        patterns = dense_params(rng, f"{self._name}/patterns", self._places.shape[1] * self._planes, _PATTERNS)
        return self._first_statistics(1) | patterns | dense_params(rng, f"{self._name}/cell", _PATTERNS, _PER_CELL, 1.0)

    def samples(self, field: Field) -> Iterator[tuple[str, Array]]:
        yield self._key, field.reshape(-1, 1)

    def bind(self, ops: Ops, params: Params) -> Function:
        cells, to_float, bias = self._cells, self.to_float(ops, params), params[f"{self._name}/patterns/b"]
        tied = ops.xp.matmul(self._places, params[f"{self._name}/patterns/w"].reshape(self._places.shape[1], -1))
        order = (2, 0, 1, 3) if self._planes_first else (0, 2, 1, 3)
        w = ops.stored(tied.reshape(cells, cells, self._planes, _PATTERNS).transpose(*order).reshape(self._numbers, -1))

        def forward(x: Tensor) -> Tensor:
            found = ops.multiplier(w)(to_float(x.reshape(-1, self._numbers)), w).reshape(-1, _PATTERNS)
            return dense(ops, params, f"{self._name}/cell", ops.relu(found + bias)).reshape(-1, self.size)

        return forward
