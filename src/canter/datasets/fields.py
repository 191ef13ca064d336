"""A field of an observation or an action, from the cells of a log."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.cells import PACKED, unpack_cell
from canter.data.group import bounds, is_outside
from canter.data.layout import Dense, Graphs, Leaf, Sets
from canter.data.ragged import Array, tree_leaves
from canter.datasets.table import Table
from canter.errors import UsageError
from canter.store.folder import from_text


def read_field(
    table: Table, leaf: Leaf, places: Sequence[int], is_excused: Array, may_lack: bool = False
) -> tuple[Array, Array]:
    """Gives the leaf's cell in each row, and whether the row has it.

    Args:
        is_excused: The rows in which the value may be outside its space.
        may_lack: Whether a row may have no value.
    """
    if not isinstance(leaf, Dense):
        is_present = ~table.is_blank(places[0]) if may_lack else np.ones(len(table.rows), bool)
        return _objects(table, leaf, places[0], is_present), is_present
    size, rows = math.prod(leaf.shape), len(table.rows)
    values, is_present = np.zeros((rows, size), leaf.dtype), np.ones(rows, bool)
    if len(places) == 1 and table.starts_with(places[0], PACKED):
        values[:] = _each(table, places[0], lambda cell: unpack_cell(cell, leaf.dtype, size), f"is not a {leaf.space}")
        return values.reshape(rows, *leaf.shape), is_present
    is_list = len(places) == 1 and (size > 1 or table.holds_lists(places[0]))
    lows, highs = (np.broadcast_to(bound, leaf.shape).ravel() for bound in bounds(leaf))
    for at, place in enumerate(places):
        part = slice(None) if is_list else slice(at, at + 1)
        exact = table.lists(place, size, may_lack) if is_list else _column(table, leaf, place, may_lack)[:, None]
        if may_lack:
            is_present &= ~np.isnan(exact).any(1)
        with np.errstate(all="ignore"):
            values[:, part] = cast = exact.astype(leaf.dtype)
        fits = np.isfinite(cast) if leaf.dtype.kind == "f" else cast == exact
        fits &= ~is_outside(cast, lows[part], highs[part]) | is_excused[:, None]
        if not (is_sound := fits.all(1) | ~is_present).all():
            number = at + fits[is_sound.argmin()].argmin()
            kind = f"{'' if leaf.dtype.kind == 'f' else 'whole '}numbers from {lows[number]!s} to {highs[number]!s}"
            table.require(place, is_sound, f"is outside the space, of {kind}")
    values[~is_present] = 0
    return values.reshape(rows, *leaf.shape), is_present


def _column(table: Table, leaf: Leaf, place: int, may_lack: bool) -> Array:
    whole = table.whole_numbers(place) if leaf.dtype.kind in "iu" else None
    return table.numbers(place, may_lack) if whole is None else whole


def _objects(table: Table, leaf: Leaf, place: int, is_present: Array) -> Array:
    """A set or a graph is one cell of JSON."""
    if not isinstance(leaf, Sets | Graphs) and not isinstance(leaf.space, spaces.Text):
        raise UsageError(f"{leaf.name} is a {type(leaf.space).__name__}, which a table cannot hold. Use a Collector.")

    def convert(cell: Any) -> Any:
        if isinstance(leaf.space, spaces.Text):
            return from_text(cell.decode())
        value = json.loads(cell) if isinstance(cell, bytes) else cell
        if isinstance(leaf, Graphs):
            parts = dict(zip(spaces.GraphInstance._fields, value, strict=True))
            converted = {name: one.convert(parts[name]) for name, one in leaf.parts.items() if parts[name] is not None}
            value = spaces.GraphInstance(converted["nodes"], converted.get("edges"), converted.get("edge_links"))
        else:
            value = converted = leaf.convert(value)
        if not all(np.isfinite(part).all() for part in tree_leaves(converted)):
            raise ValueError("not finite")
        return value

    cells = _each(table, place, convert, f"is not a value of {leaf.space} in JSON", is_present)
    return np.fromiter(cells, object, len(cells))


def _each(
    table: Table, place: int, convert: Callable[[Any], Any], fault: str, wanted: Array | None = None
) -> list[Any]:
    converted = []
    for at, cell in enumerate(table.objects(place)):
        try:
            converted.append(convert(cell) if wanted is None or wanted[at] else None)
        except (ValueError, TypeError, RecursionError):
            table.refuse(place, at, fault)
    return converted
