"""A CSV file with the columns of a trace, as steps."""

import json
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import numpy as np

from canter.data.group import MASK, MASK_KEY, REWARD, TERMINATED, TRUNCATED, Group, bounds, mask_size
from canter.data.layout import Dense, Leaf, Sets
from canter.data.ragged import Array, tree_leaves
from canter.errors import UsageError
from canter.logs.cells import Chunk, Table
from canter.logs.steps import Steps, from_rows

Reader = Callable[[Chunk], Array]

_EPISODE, _AGENT, _STEP, _ROW = "episode", "agent", "step", "row"
_FEW_GAPS = 2


def read_csv(path: Path, group: Group, needed: Collection[str] | None) -> tuple[Steps, Array]:
    """Its steps, and the return of each episode if it has rewards.

    Of the observation, it reads any mask and the fields that are `needed`: by default all but text.
    """
    needed = [leaf.name for leaf in group.obs.leaves if type(leaf) is not Leaf] if needed is None else needed
    seen = [
        leaf for leaf in group.obs.leaves if leaf.name in needed or (group.mask_source and leaf.path[:1] == (MASK_KEY,))
    ]
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        table = Table(path, file, group.action.leaves[0].column_names[0])
        readers = _readers(table, group, seen)
        if not readers.keys() & {_EPISODE, _STEP, TERMINATED, TRUNCATED}:
            raise UsageError(
                f"{path} does not say where episodes end. Give it a column episode, step, terminated or truncated."
            )
        parts: dict[str, list[Array]] = {name: [] for name in readers}
        for chunk in table.chunks():
            for name, read in readers.items():
                parts[name].append(read(chunk))
        table.require_one_decimal_mark()
    if not parts[_ROW]:
        raise UsageError(f"{path} has no rows below its header.")
    columns = {name: np.concatenate(parts.pop(name)) for name in readers}
    columns.setdefault(TERMINATED, np.zeros(len(columns[_ROW]), bool))
    order, ends, gaps = _episodes(path, columns)
    inputs = {leaf.name: leaf.pack(columns[leaf.name]) for leaf in seen}
    inputs |= {MASK: columns[MASK]} if MASK in columns else {}
    names = [REWARD, TERMINATED, *(leaf.name for leaf in group.action.leaves)]
    steps = from_rows(inputs, {name: columns[name] for name in names if name in columns}, order, ends | gaps)
    starts = np.roll(ends, 1).nonzero()[0]
    return steps, np.add.reduceat(columns[REWARD][order], starts) if REWARD in columns else np.zeros(0)


def _readers(table: Table, group: Group, seen: list[Leaf]) -> dict[str, Reader]:
    """For each array that the file has, a function that reads a chunk's part of it."""
    readers: dict[str, Reader] = {_ROW: lambda chunk: chunk.rows}
    for leaf in (*seen, *group.action.leaves):
        if not isinstance(leaf, Dense | Sets):
            raise UsageError(
                f"{leaf.name} is a {type(leaf.space).__name__}, which a CSV file cannot hold. Use a Collector."
            )
        places = list(map(table.place, leaf.column_names))
        readers[leaf.name] = partial(_dense if isinstance(leaf, Dense) else _sets, table, leaf, places)
        if leaf.shape and table.find(more := f"{leaf.column_names[0][:-3]}[{len(places)}]") is not None:
            raise UsageError(f"The log has a column {more!r}, so it is for another space than {leaf.space}.")
    if table.find("mask[0]") is not None and (size := mask_size(group.action)):
        flags = [partial(_flags, table, table.place(f"mask[{at}]")) for at in range(size)]
        readers[MASK] = lambda chunk: np.stack([read(chunk) for read in flags], 1)
    for name in (REWARD, TERMINATED, TRUNCATED, _STEP, _EPISODE, _AGENT):
        if (place := table.find(name)) is None:
            continue
        if name in (_EPISODE, _AGENT):
            readers[name] = partial(_labels, table, place, {})
        else:
            readers[name] = (
                partial(table.numbers, place=place) if name in (REWARD, _STEP) else partial(_flags, table, place)
            )
    return readers


def _dense(table: Table, leaf: Leaf, places: list[int], chunk: Chunk) -> Array:
    values = np.empty((len(chunk.rows), len(places)), leaf.dtype)
    lows, highs = (np.broadcast_to(bound, leaf.shape).ravel() for bound in bounds(leaf))
    for at, (place, low, high) in enumerate(zip(places, lows, highs, strict=True)):
        exact = table.numbers(chunk, place)
        with np.errstate(all="ignore"):
            values[:, at] = cast = exact.astype(leaf.dtype)
        fits = np.isfinite(cast) if leaf.dtype.kind == "f" else cast == exact
        kind = "numbers" if leaf.dtype.kind == "f" else "whole numbers"
        table.require(
            chunk, place, fits & (low <= cast) & (cast <= high), f"is outside the space, of {kind} from {low} to {high}"
        )
    return values.reshape(-1, *leaf.shape)


def _sets(table: Table, leaf: Leaf, places: list[int], chunk: Chunk) -> Array:
    """Each cell is JSON."""
    cells, is_sound = np.empty(len(chunk.rows), object), np.zeros(len(chunk.rows), bool)
    for at, text in enumerate(chunk.columns[places[0]]):
        try:
            cells[at] = leaf.convert(json.loads(text))
        except (ValueError, RecursionError):
            break
        is_sound[at] = all(np.isfinite(part).all() for part in tree_leaves(cells[at]))
    table.require(chunk, places[0], is_sound, f"is not a value of {leaf.space} in JSON")
    return cells


def _flags(table: Table, place: int, chunk: Chunk) -> Array:
    values = table.numbers(chunk, place)
    table.require(chunk, place, (values == 0) | (values == 1), "is neither true nor false")
    return values > 0


def _labels(table: Table, place: int, numbers: dict[str, int], chunk: Chunk) -> Array:
    """Any text, numbered in the order in which it first comes."""
    labels = np.array([numbers.setdefault(cell.strip().casefold(), len(numbers)) for cell in chunk.columns[place]])
    table.require(chunk, place, labels != numbers.get("", -1), "")
    return labels


def _episodes(path: Path, columns: dict[str, Array]) -> tuple[Array, Array, Array]:
    """The rows in the order of their episodes, and in that order where an episode ends and where steps are missing."""
    keys = [columns[name] for name in (_EPISODE, _AGENT) if name in columns]
    by_step = [columns[_STEP]] if _STEP in columns and _EPISODE in columns else []
    order = np.lexsort([columns[_ROW], *by_step, *keys[::-1]])
    ends = (columns[TERMINATED] | columns.get(TRUNCATED, False))[order]
    is_other = np.arange(len(order)) == len(order) - 1
    for key in keys:
        is_other |= np.diff(key[order], append=-1) != 0
    if _STEP not in columns:
        return order, ends | is_other, np.zeros(len(order), bool)
    rise = np.diff(columns[_STEP][order], append=0)
    if by_step and (is_twice := (rise == 0) & ~is_other).any():
        one, other = columns[_ROW][order[int(is_twice.argmax()) :][:2]]
        raise UsageError(
            f"{path}: rows {one:,} and {other:,} have the same episode and step. Number each episode once."
        )
    ends |= is_other | (rise <= 0)
    if 2 * (rise != 1)[~ends].sum() > (~ends).sum() + _FEW_GAPS:
        raise UsageError(f"In {path}, the column 'step' mostly rises by more than 1. Count the steps, or leave it out.")
    return order, ends, rise != 1
