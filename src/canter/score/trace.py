"""Writes every step of some episodes to a CSV file. Workers record blocks of columns, and orjson formats them."""

import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from canter.data.batch import Batch
from canter.data.cells import pack_cell
from canter.data.group import MASK, Group, bounds, is_outside
from canter.data.layout import Dense, Leaf
from canter.data.ragged import Array, Field
from canter.datasets.columns import OUTSIDE_SPACE
from canter.errors import UsageError
from canter.files import replacing
from canter.store.checkpoint import RUN, PathLike
from canter.store.folder import METRICS, POLICY_METRICS, as_text

Piece = dict[tuple[str, ...], Array]
"""Some rows of a trace, as blocks `[rows, columns]` by the names of their columns. Text has the dtype `object`."""

_MOST_COLUMNS, _CELLS_AT_ONCE = 1000, 1 << 16


def trace_file(path: PathLike) -> Path:
    """Checked before any episode is played."""
    file = Path(path).expanduser()
    if file.suffix.lower() != ".csv" or file.is_dir():
        raise UsageError(f"A trace is written to a file that ends in .csv, not to {file}.")
    if (file.parent / RUN).exists() and file.name in (METRICS, POLICY_METRICS):
        raise UsageError(f"{file} is a run's own record. Give the trace another name.")
    return file


class Recorder:
    """Records one group's transitions, from the start of an episode in each env. `step` counts an agent's own moves."""

    def __init__(self, group: Group, envs: int, info_keys: Sequence[str]) -> None:
        self._group, self._info_keys, self._steps = group, info_keys, np.zeros(envs * len(group.agents), np.int64)
        self._bounds = {leaf.name: bounds(leaf) for leaf in group.obs.dense}

    def pieces(self, batch: Batch, envs: Collection[int]) -> Iterator[tuple[int, Piece]]:
        """Gives the rows of each of those envs that has any."""
        step, column = batch.active.nonzero()
        blocks, env_of = dict(self._blocks(batch, step, column)), batch.env[column]
        self._steps += batch.active.sum(0)
        for env in envs:
            if (is_own := env_of == env).any():
                yield env, blocks if is_own.all() else {names: block[is_own] for names, block in blocks.items()}

    def _blocks(self, batch: Batch, step: Array, column: Array) -> Iterator[tuple[tuple[str, ...], Array]]:
        group, (inputs, _, outputs) = self._group, batch.trajectory
        if not len(step):
            return
        yield ("step",), (self._steps[column] + step)[:, None]
        if group.multi_agent:
            yield ("agent",), _texts(map(batch.agent.__getitem__, column.tolist()))
            yield ("policy",), _texts(batch.policy[step, column])
        for layout, fields in ((group.obs, inputs), (group.action, outputs)):
            yield from (_block(leaf, fields[leaf.name], step, column) for leaf in layout.leaves)
        for name in ("reward", "terminated", "truncated"):
            yield (name,), getattr(batch, name)[step, column, None]
        if group.mask_source in ("info", "method"):
            if (masks := inputs[MASK][step, column]).shape[1] > _MOST_COLUMNS:
                yield (MASK,), _texts(map(pack_cell, masks))
            else:
                yield tuple(f"mask[{at}]" for at in range(masks.shape[1])), masks.astype(np.uint8)
        is_out = np.zeros((len(step), 1), bool)
        for name, limits in self._bounds.items():  # A log's reader refuses such values, unless they are marked.
            if (is_number_out := is_outside(inputs[name][step, column], *limits)).any():
                is_out[:, 0] |= is_number_out.reshape(len(step), -1).any(-1)
        yield (OUTSIDE_SPACE,), is_out
        infos = batch.step_infos[step, column] if self._info_keys else ()
        for key in self._info_keys:  # The info is that which came with the reward.
            yield (f"info/{key}",), _texts((info or {}).get(key, "") for info in infos)


def _block(leaf: Leaf, field: Field, step: Array, column: Array) -> tuple[tuple[str, ...], Array]:
    if not isinstance(leaf, Dense):
        return (leaf.column_names[0],), _texts(field[at] for at in zip(step.tolist(), column.tolist(), strict=True))
    if math.prod(leaf.shape) > _MOST_COLUMNS:
        return (leaf.column_names[0].removesuffix("[0]"),), _texts(map(pack_cell, field[step, column]))
    return tuple(leaf.column_names), field[step, column].reshape(len(step), -1)


def _texts(values: Any) -> Array:
    return np.array(list(map(_cell, values)), object)[:, None]


def _cell(value: Any) -> str:
    """Gives a number as it is, and anything else as a CSV cell that a spreadsheet will not run."""
    if isinstance(value, int | float | np.number | np.bool_):
        return str(value)
    if isinstance(value, np.ndarray | list | tuple | dict):
        value = json.dumps(value, default=lambda part: getattr(part, "tolist", part.__str__)(), skipkeys=True)
    text = as_text(str(value)).encode(errors="replace").decode()
    return '"' + text.replace('"', '""') + '"' if any(mark in text for mark in ',"\r\n') else text


def write_trace(file: Path, episodes: Sequence[Sequence[Piece]], heading: Callable[[str], str] = str) -> None:
    """Writes the pieces of each episode. `heading` gives what the file calls a column."""
    pieces = [
        {("episode",): np.full_like(piece["step",], number)} | piece
        for number, own in enumerate(episodes)
        for piece in own
    ]
    columns = dict.fromkeys(["episode", "step", *itertools.chain(*dict.fromkeys(itertools.chain(*pieces)))])
    if not any(piece[OUTSIDE_SPACE,].any() for piece in pieces):
        columns.pop(OUTSIDE_SPACE, None)
    with replacing(file) as staged, staged.open("wb") as out:
        out.write((",".join(_cell(heading(name)) for name in columns) + "\r\n").encode())
        for piece in _joined(pieces):
            rows = zip(*_stretches(list(columns), piece), strict=True)
            out.writelines([b"\r\n".join(map(b",".join, rows)), b"\r\n"])


def _joined(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """Joins neighbours that have the same columns, up to a size that needs little memory as text."""
    sizes = (
        sum(len("".join(one.flat)) // 16 if one.dtype == object else one.size for one in piece.values())
        for piece in pieces
    )
    parts = (total // _CELLS_AT_ONCE for total in itertools.accumulate(sizes))
    forms = ([(names, block.dtype) for names, block in piece.items()] for piece in pieces)
    for _, alike in itertools.groupby(zip(parts, forms, pieces, strict=True), lambda entry: entry[:2]):
        neighbours = [piece for _, _, piece in alike]
        yield {names: np.concatenate([piece[names] for piece in neighbours]) for names in neighbours[0]}


def _stretches(columns: Sequence[str], piece: Piece) -> Iterator[list[bytes]]:
    """Gives each row's text for each stretch of the columns that one block holds. A column that none has is empty."""
    blocks = list(piece.values())
    places = {name: (number, at) for number, names in enumerate(piece) for at, name in enumerate(names)}
    for number, stretch in itertools.groupby((places.get(name, (-1, 0)) for name in columns), itemgetter(0)):
        indices = [at for _, at in stretch]
        yield (
            [b"," * (len(indices) - 1)] * len(blocks[0]) if number < 0 else _formatted(blocks[number].take(indices, 1))
        )


def _formatted(block: Array) -> list[bytes]:
    """Gives each row as cells with commas between them. A float reads back exactly."""
    import orjson

    if block.dtype.kind not in "biuf" or not np.isfinite(block).all():  # JSON has no NaN.
        return [",".join(map(str, row)).encode() for row in block]
    text = orjson.dumps(block, option=orjson.OPT_SERIALIZE_NUMPY)
    return (text.title() if block.dtype == bool else text)[2:-2].split(b"],[")
