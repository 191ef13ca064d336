"""Variable-length rows, kept as flat values and offsets."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tree: TypeAlias = Any
"""An array, or dicts and tuples of them, nested as a space is."""


def map_tree(function: Callable[..., Any], *trees: Tree) -> Tree:
    first = trees[0]
    if isinstance(first, dict):
        return {key: map_tree(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_tree(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def tree_leaves(tree: Tree) -> list[Any]:
    leaves: list[Any] = []
    map_tree(leaves.append, tree)
    return leaves


class Ragged:
    """A grid of `Sequence` observations, with no padding.

    Row `r`, counted in C order over `shape`, holds `values[offsets[r]:offsets[r + 1]]`. Indexing
    with one integer per axis gives one observation, in the form that the env gave it. Any other
    NumPy index gives a smaller `Ragged`.

    Attributes:
        values: `[E, ...]`, the elements of all rows; a dict or tuple of such if the elements are.
        offsets: `[rows + 1]`, starting at 0.
        shape: The grid, `(T, N)` in a batch.
        stacked: Whether one observation is stacked arrays, as `Sequence(stack=True)` says, or a tuple of elements.
    """

    __slots__ = ("offsets", "room", "shape", "stacked", "values")

    def __init__(
        self, values: Tree, offsets: Any, shape: tuple[int, ...] | None = None, stacked: bool = True, room: Any = None
    ) -> None:
        self.values = values
        self.offsets = offsets
        self.shape = (len(offsets) - 1,) if shape is None else shape
        self.stacked = stacked
        # For attention in a compiled update, which can read shapes but not values: an array as long as any row.
        self.room = room

    def with_values(self, values: Tree, offsets: Any = None) -> "Ragged":
        """Sets of the same kind, with other values `[E, ...]` and perhaps other offsets."""
        return Ragged(values, self.offsets if offsets is None else offsets, stacked=self.stacked, room=self.room)

    @property
    def lengths(self) -> Any:
        """The number of elements in each row, in the grid's shape."""
        return (self.offsets[1:] - self.offsets[:-1]).reshape(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.offsets.nbytes + sum(values.nbytes for values in tree_leaves(self.values)))

    def reshape(self, shape: tuple[int, ...]) -> "Ragged":
        return Ragged(self.values, self.offsets, np.broadcast_to(0, self.shape).reshape(shape).shape, self.stacked)

    def to_padded(self, length: int | None = None) -> tuple[Tree, Any]:
        """Values `[*shape, length, ...]`, zero past each row's end, and a mask `[*shape, length]` of the real ones.

        `length` defaults to that of the longest row. A shorter one is refused, since it would drop elements.
        """
        lengths = self.lengths
        longest = int(lengths.max()) if math.prod(self.shape) else 0
        if length is None:
            length = longest
        elif length < longest:
            raise ValueError(f"length={length} would cut a row of {longest} elements.")
        if isinstance(lengths, np.ndarray):
            mask = np.arange(length) < lengths[..., None]
        else:  # Tensors, from `Batch.to_torch`.
            mask = lengths.new_tensor(range(length)) < lengths[..., None]

        def pad(values: Any) -> Any:
            shape = (*mask.shape, *values.shape[1:])
            padded = np.zeros(shape, values.dtype) if isinstance(values, np.ndarray) else values.new_zeros(shape)
            padded[mask] = values
            return padded

        return map_tree(pad, self.values), mask

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        # Indexing a zero-stride view of each axis finds the rows at a cost that follows the selection, not the grid.
        rows: Any = 0
        for size, axis in zip(self.shape, np.indices(self.shape, sparse=True), strict=True):
            rows = rows * size + np.broadcast_to(axis, self.shape)[key]
        if np.ndim(rows) == 0:
            return self._observation(int(rows))
        starts = np.asarray(self.offsets[rows.ravel()])
        lengths = np.asarray(self.offsets[rows.ravel() + 1]) - starts
        offsets = offsets_of(lengths)
        elements = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        if not isinstance(self.offsets, np.ndarray):
            offsets = self.offsets.new_tensor(offsets)
        return Ragged(map_tree(lambda values: values[elements], self.values), offsets, rows.shape, self.stacked)

    def _observation(self, row: int) -> Any:
        start, stop = int(self.offsets[row]), int(self.offsets[row + 1])
        if self.stacked:
            return map_tree(lambda values: values[start:stop], self.values)
        return tuple(map_tree(lambda values, at=at: values[at], self.values) for at in range(start, stop))

    def __repr__(self) -> str:
        return f"Ragged(shape={self.shape}, elements={len(tree_leaves(self.values)[0])})"


Field: TypeAlias = Any
"""One leaf of a space over some leading axes: an array, an array of objects, or a `Ragged`."""


def offsets_of(lengths: Array | Sequence[int]) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenate(fields: Sequence[Field], axis: int = 0) -> Field:
    """`np.concatenate`, for ragged fields too."""
    if not isinstance(fields[0], Ragged):
        return np.concatenate(fields, axis)
    values = map_tree(lambda *parts: np.concatenate(parts), *(field.values for field in fields))
    offsets = offsets_of(np.concatenate([field.lengths.ravel() for field in fields]))
    starts = offsets_of([math.prod(field.shape) for field in fields])
    grids = [np.arange(starts[k], starts[k + 1]).reshape(field.shape) for k, field in enumerate(fields)]
    rows = np.concatenate(grids, axis)
    joined = Ragged(values, offsets, stacked=fields[0].stacked)
    return joined.reshape(rows.shape) if axis == 0 else joined[rows]


def flatten_steps(field: Field) -> Field:
    """`[T, N, ...]` as `[T * N, ...]`."""
    steps, columns, *rest = field.shape
    return field.reshape((steps * columns, *rest))


def blank_row(field: Field) -> Field:
    """`[1, ...]` of zeros, None or an empty set, for a field `[n, ...]`."""
    if isinstance(field, Ragged):
        return Ragged(map_tree(lambda values: values[:0], field.values), np.zeros(2, np.int64), stacked=field.stacked)
    return np.full((1, *field.shape[1:]), None if field.dtype == object else 0, field.dtype)


def arrays_of(field: Field) -> list[Array]:
    """The plain arrays that hold a field."""
    return [field.offsets, *tree_leaves(field.values)] if isinstance(field, Ragged) else [field]


def are_close(these: Sequence[Array], those: Sequence[Array]) -> bool:
    """Whether the arrays are equal in pairs, but for the rounding errors that a simulator carries over a reset."""

    def is_close(one: Array, other: Array) -> bool:
        if one.shape != other.shape:
            return False
        return bool(np.allclose(one, other, 1e-6, 1e-9) if one.dtype.kind == "f" else (one == other).all())

    return len(these) == len(those) and all(map(is_close, these, those))
