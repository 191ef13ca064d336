"""A space, resolved once into flat leaves, so that no step has to walk it or ask for types."""

import copy
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, reduce
from operator import getitem, itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.ragged import Array, Field, Ragged, Tree, arrays_of, map_tree, offsets_of, tree_leaves
from canter.errors import ContractError

Space = spaces.Space[Any]
Writer = Callable[..., None]
"""Takes a column and a value. It ignores a third argument, so a step loop can hand it an info with no call between."""
_DENSE_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Leaf:
    """A part of a space that is not a `Dict` or `Tuple`.

    While envs step, every leaf is one array of *cells*, a cell per column. This class serves
    spaces that canter cannot see into, such as `Text`: a cell is a copy of the value.
    """

    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] = np.dtype(object)

    def __init__(self, name: str, path: tuple[Any, ...], space: Any) -> None:
        self.name, self.path, self.space = name, path, space

    @property
    def field_name(self) -> str:
        """What users call it: its keys joined by dots, or `obs` or `action` if it is the whole space."""
        return ".".join(str(getattr(key, "name", key)) for key in self.path) or self.name

    @cached_property
    def column_names(self) -> list[str]:
        """In a trace or a log: `obs`, `obs[0]` or `obs.goal[0]`, for each of its numbers."""
        name = f"{self.name.partition('[')[0]}.{self.field_name}" if self.path else self.name
        return [f"{name}[{at}]" for at in range(math.prod(self.shape))] if self.shape else [name]

    def convert(self, value: Any) -> Any:
        """One value from an env as a cell, or a `ContractError`."""
        return copy.deepcopy(value)

    def writer(self, cells: Array) -> Writer:
        """A function that checks a value and stores it in `cells[column]`."""

        def write(column: int, value: Any, _: Any = None) -> None:
            cells[column] = self.convert(value)

        return write

    def pack(self, cells: Array) -> Field:
        """Cells as the field that batches and networks take."""
        return cells

    def as_rows(self, values: Any) -> Field:
        """Gives some values from an env as a field with a row for each."""
        cells = np.empty((len(values), *self.shape), self.dtype)
        for row, value in enumerate(values):
            cells[row] = self.convert(value)
        return self.pack(cells)

    def as_row(self, value: Any) -> Field:
        """Gives one value from an env as a field with one row. The field may be a view of the value."""
        return self.as_rows([value])

    def unpack(self, field: Field) -> Array:
        """The inverse of `pack`, for a field with one leading axis."""
        return field  # type: ignore[no-any-return]

    def to_arrays(self, cells: Array) -> list[Array]:
        """Cells `[n]` as arrays of numbers, to be stored."""
        return arrays_of(self.pack(cells))

    def from_arrays(self, arrays: Iterator[Array]) -> Array:
        """The inverse of `to_arrays`. It takes as many as it needs."""
        return next(arrays)

    def value(self, cell: Any) -> Any:
        """A cell in the form that the env gave it."""
        return cell

    def pick(self, whole: Any) -> Any:
        """This leaf's part of a value of the whole space."""
        try:
            return reduce(getitem, self.path, whole)
        except (LookupError, TypeError):
            came = f"the keys {list(whole)}" if isinstance(whole, Mapping) else reprlib.repr(whole)
            raise ContractError(f"{self.name} is missing: expected {self.space}, got {came}") from None


class Dense(Leaf):
    """A `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary`: a cell is a row of one array."""

    def __init__(self, name: str, path: tuple[Any, ...], space: Any) -> None:
        super().__init__(name, path, space)
        self.shape, self.dtype = tuple(space.shape), np.dtype(np.dtype(space.dtype).str)

    def convert(self, value: Any, leading: tuple[int, ...] = ()) -> Array:
        """`value` in this leaf's dtype. Floats may lose precision; whole numbers must fit exactly."""
        shape = (*leading, *self.shape)
        try:
            array = np.asarray(value)
        except (ValueError, TypeError):
            array = np.empty((), object)
        if array.dtype.kind not in "biuf":
            raise ContractError(f"{self.name}: expected {self.dtype} of shape {shape}, got {reprlib.repr(value)}")
        if array.shape != shape and not (array.size == 0 and leading == (0,)):
            raise ContractError(f"{self.name}: expected shape {shape}, got shape {array.shape}")
        if self.dtype.kind == "f" or array.dtype == self.dtype:
            return array.astype(self.dtype).reshape(shape)
        with np.errstate(invalid="ignore"):
            cast = array.astype(self.dtype)
        if (changed := cast != array).any():
            raise ContractError(f"{self.name}: expected values that fit {self.dtype}, got {array[changed].flat[0]}")
        return cast.reshape(shape)

    def as_row(self, value: Any) -> Array:
        fits = type(value) is np.ndarray and value.dtype is self.dtype and value.shape == self.shape
        return (value if fits else self.convert(value))[None]

    def writer(self, cells: Array) -> Writer:
        shape, dtype, convert, ndarray = self.shape, self.dtype, self.convert, np.ndarray
        if len(shape) == 1:
            rows = [row.data for row in cells]

            def write_vector(column: int, value: Any, _: Any = None) -> None:
                try:
                    rows[column][:] = value  # One C call that checks dtype and shape, and copies.
                except (TypeError, ValueError, NotImplementedError):
                    cells[column] = convert(value)

            return write_vector

        scalars = (dtype.type, int) if isinstance(self.space, spaces.Discrete) and dtype == np.int64 else ()

        def write(column: int, value: Any, _: Any = None) -> None:
            if (type(value) is ndarray and value.dtype is dtype and value.shape == shape) or type(value) in scalars:
                cells[column] = value
            else:
                cells[column] = convert(value)

        return write

    def value(self, cell: Any) -> Any:
        return cell.copy()


class Sets(Leaf):
    """A `Sequence` of dense elements: a cell is its elements stacked, and a field is a `Ragged`."""

    def __init__(self, name: str, path: tuple[Any, ...], space: Any, element: "Layout") -> None:
        super().__init__(name, path, space)
        self.element = element
        self._none = element.join({leaf.name: np.zeros((0, *leaf.shape), leaf.dtype) for leaf in element.dense})

    def convert(self, value: Any) -> Tree:
        leaves = self.element.dense
        try:
            if self.space.stack:
                parts = [leaf.pick(value) for leaf in leaves]
            else:
                parts = [[leaf.pick(item) for item in value] if leaf.path else value for leaf in leaves]
            length = len(parts[0])
        except TypeError:
            raise ContractError(f"{self.name}: expected a sequence, got {reprlib.repr(value)}") from None
        stacked = {leaf.name: leaf.convert(part, (length,)) for leaf, part in zip(leaves, parts, strict=True)}
        return self.element.join(stacked)

    def pack(self, cells: Array) -> Ragged:
        rows = [self._none if cell is None else cell for cell in cells.flat]
        counted = self.element.leaves[0]
        lengths = [len(counted.pick(row)) for row in rows] if counted.path else list(map(len, rows))
        values = map_tree(lambda *parts: np.concatenate(parts), self._none, *rows)
        return Ragged(values, offsets_of(lengths), cells.shape, self.space.stack)

    def unpack(self, field: Ragged) -> Array:
        cells = np.empty(len(field), object)
        bounds = field.offsets.tolist()
        for row in range(len(field)):
            cells[row] = map_tree(itemgetter(slice(bounds[row], bounds[row + 1])), field.values)
        return cells

    def from_arrays(self, arrays: Iterator[Array]) -> Array:
        offsets = next(arrays)
        return self.unpack(
            Ragged(self.element.join({leaf.name: next(arrays) for leaf in self.element.leaves}), offsets)
        )

    def value(self, cell: Tree) -> Any:
        length = len(tree_leaves(cell)[0])
        return Ragged(map_tree(np.copy, cell), np.array([0, length]), stacked=self.space.stack)[0]


class Graphs(Leaf):
    """A `Graph` of dense nodes and edges. Users get back the very values that the env gave, so a cell is a copy.

    Attributes:
        parts: The nodes, the edges if they have features, and the edge links, each as a leaf of sets.
    """

    def __init__(self, name: str, path: tuple[Any, ...], space: Any) -> None:
        super().__init__(name, path, space)
        parts = space.node_space, space.edge_space, spaces.Box(0, np.iinfo(np.int32).max, (2,), np.int32)
        self.parts: dict[str, Any] = {
            part: _leaf(f"{name}.{part}", (), spaces.Sequence(element, stack=True))
            for part, element in zip(spaces.GraphInstance._fields, parts, strict=True)
            if element is not None
        }

    def as_sets(self, cells: Array) -> Any:
        """Cells `[B]` as networks take them: one `GraphInstance` of `Ragged`s. Links count within their own graph."""
        packed = {}
        for part, leaf in self.parts.items():
            column = np.empty(len(cells), object)
            for row, graph in enumerate(cells):
                if graph is not None and not isinstance(graph, spaces.GraphInstance):
                    raise ContractError(f"{self.name}: expected a GraphInstance, got {reprlib.repr(graph)}")
                if (values := getattr(graph, part, None)) is not None:
                    column[row] = leaf.convert(values)
            packed[part] = leaf.pack(column)
            if not all(np.isfinite(array).all() for array in tree_leaves(packed[part].values)):
                raise ContractError(f"{leaf.name} holds NaN or infinity.")
        nodes, links = packed["nodes"], packed["edge_links"]
        if (packed.get("edges", links).offsets != links.offsets).any():
            raise ContractError(f"{self.name}: a graph's edges and edge_links differ in length")
        if ((links.values < 0) | (links.values >= nodes.lengths.repeat(links.lengths)[:, None])).any():
            raise ContractError(f"{self.name}: edge_links names a node that its graph does not have")
        return spaces.GraphInstance(nodes, packed.get("edges"), links)

    def to_arrays(self, cells: Array) -> list[Array]:
        return [array for sets in self.as_sets(cells) if sets is not None for array in arrays_of(sets)]

    def from_arrays(self, arrays: Iterator[Array]) -> Array:
        parts = {part: leaf.from_arrays(arrays) for part, leaf in self.parts.items()}
        cells = np.empty(len(parts["nodes"]), object)
        for row, nodes in enumerate(parts["nodes"]):
            edges = parts["edges"][row] if "edges" in parts else None
            cells[row] = spaces.GraphInstance(nodes, edges, parts["edge_links"][row])
        return cells


class Layout:
    """The leaves of a space, in order, each named by its path: `obs['goal'][0]`.

    Attributes:
        leaves: Every leaf.
        dense: Those that are plain arrays.
        join: Builds the space's nesting from a mapping of leaf names to anything.
    """

    def __init__(self, space: Space, name: str) -> None:
        self.space, self.name = space, name
        self.leaves: list[Leaf] = []
        self.join: Callable[[Mapping[str, Any]], Tree] = self._resolve(space, ())
        self.dense = [leaf for leaf in self.leaves if isinstance(leaf, Dense)]

    def _resolve(self, space: Space, path: tuple[Any, ...]) -> Callable[[Mapping[str, Any]], Tree]:
        if isinstance(space, spaces.Dict):
            keyed = [(key, self._resolve(part, (*path, key))) for key, part in space.spaces.items()]
            return lambda fields: {key: join(fields) for key, join in keyed}
        if isinstance(space, spaces.Tuple):
            parts = [self._resolve(part, (*path, index)) for index, part in enumerate(space.spaces)]
            return lambda fields: tuple(join(fields) for join in parts)
        name = self.name + "".join(f"[{key!r}]" for key in path)
        self.leaves.append(_leaf(name, path, space))
        return itemgetter(name)

    def writer(self, cells: Mapping[str, Array]) -> Writer:
        """A function that checks one value of the space and stores each leaf in `cells[name][column]`."""
        parts = [(leaf.pick, leaf.writer(cells[leaf.name])) for leaf in self.leaves]
        if self.is_leaf:
            return parts[0][1]

        def write(column: int, value: Any, _: Any = None) -> None:
            for pick, write_leaf in parts:
                write_leaf(column, pick(value))

        return write

    @property
    def nbytes(self) -> int:
        """Of one value in its cells, without the elements of any sets."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)

    @cached_property
    def is_leaf(self) -> bool:
        return not isinstance(self.space, spaces.Dict | spaces.Tuple)

    def value(self, cells: Mapping[str, Array], column: int) -> Tree:
        """One column of the cells, in the form that the env gave it."""
        if self.is_leaf:
            return self.leaves[0].value(cells[self.name][column])
        return self.join({leaf.name: leaf.value(cells[leaf.name][column]) for leaf in self.leaves})

    def rows(self, fields: Mapping[str, Array]) -> Iterator[Tree]:
        """Dense fields `[N, ...]` as N values of the space."""
        return (self.join(dict(zip(fields, row, strict=True))) for row in zip(*fields.values(), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.space, self.name)


def _leaf(name: str, path: tuple[Any, ...], space: Space) -> Leaf:
    if isinstance(space, _DENSE_SPACES):
        return Dense(name, path, space)
    if isinstance(space, spaces.Sequence):
        element = Layout(space.feature_space, f"{name}[:]")
        if element.leaves and element.dense == element.leaves:
            return Sets(name, path, space, element)
    if isinstance(space, spaces.Graph):
        graphs = Graphs(name, path, space)
        if all(isinstance(part, Sets) for part in graphs.parts.values()):
            return graphs
    return Leaf(name, path, space)
