"""Recorded steps as bare arrays, whatever they were read from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from canter.data.batch import Batch
from canter.data.group import MASK, REWARD, TERMINATED
from canter.data.ragged import Array, Field, arrays_of, concatenate


class Steps(NamedTuple):
    """R transitions, episode after episode.

    Attributes:
        inputs: `[R + B, ...]`: the observation and any mask of each, then the B next observations that no row holds.
        outputs: `[R, ...]`: each leaf of the action, `TERMINATED`, and `REWARD` if it is known.
        is_last: `[R]`, whether the next row is not the episode's next step.
    """

    inputs: dict[str, Field]
    outputs: dict[str, Array]
    is_last: Array

    @property
    def next(self) -> Array:
        """`[R]`: the place in `inputs` of each row's next observation."""
        rows = len(self.is_last)
        return np.where(self.is_last, rows - 1 + self.is_last.cumsum(), np.arange(1, rows + 1))

    def is_finite(self) -> bool:
        arrays = (array for field in (self.inputs | self.outputs).values() for array in arrays_of(field))
        return all(array.dtype.kind != "f" or np.isfinite(array).all() for array in arrays)

    def take(self, rows: Array) -> "Steps":
        """Those rows, which must rise. An episode is cut wherever one is left out."""
        is_last = self.is_last[rows] | (np.diff(rows, append=-1) != 1)
        return _picked(self.inputs, self.outputs, rows, self.next[rows[is_last]], is_last)


def joined(parts: Sequence[Steps]) -> Steps:
    """The steps of all the parts, one after another."""

    def join(name: str) -> Field:
        halves = [(part.inputs[name][: len(part.is_last)], part.inputs[name][len(part.is_last) :]) for part in parts]
        return concatenate([half for same in zip(*halves, strict=True) for half in same])

    outputs = {name: np.concatenate([part.outputs[name] for part in parts]) for name in parts[0].outputs}
    return Steps(
        {name: join(name) for name in parts[0].inputs}, outputs, np.concatenate([one.is_last for one in parts])
    )


class Account(NamedTuple):
    """What was read from a log, as `Dataset` documents it."""

    rows: int
    episodes: int | None
    terminated: int
    ignored_columns: list[str]
    rows_without_next_obs: int


def _picked(
    inputs: Mapping[str, Field], outputs: Mapping[str, Array], rows: Array, following: Array, is_last: Array
) -> Steps:
    """`following` has the place in `inputs` of the next observation of each row that `is_last`."""
    places = np.concatenate([rows, following])
    return Steps(
        {name: _take(field, places) for name, field in inputs.items()},
        {name: array.take(rows, 0) for name, array in outputs.items()},
        is_last,
    )


def _take(field: Field, rows: Array) -> Field:
    return field.take(rows, 0) if isinstance(field, np.ndarray) else field[rows]  # `take` is several times faster.


def from_rows(
    inputs: Mapping[str, Field],
    outputs: Mapping[str, Array],
    order: Array,
    is_last: Array,
    has_next: Array | None = None,
) -> Steps:
    """From a table whose rows are in their episodes' order at `order`. The flags are in that order too.

    A row's next observation is that of the following row. An episode's last row may have its own: if `has_next`, that
    is in `inputs` after those of all the rows. Without one it is a step only if it terminated, since then nothing
    reads what follows. Otherwise it only gives the observation that the row before led to.
    """
    has_next = np.zeros(len(order), bool) if has_next is None else has_next
    is_step = ~is_last | has_next | outputs[TERMINATED].take(order)
    is_end = is_step & (is_last | ~np.roll(is_step, -1))
    at = is_end.nonzero()[0]
    following = np.where(is_last[at], order[at] + len(order) * has_next[at], order.take(at + 1, mode="wrap"))
    return _picked(inputs, outputs, order[is_step], following, is_end[is_step])


def from_batches(batches: Sequence[Batch]) -> Steps:
    """From batches of one group, in the order in which they were collected."""
    group = batches[0].group
    seen = [leaf.name for leaf in group.obs.leaves] + ([MASK] if group.mask_source else [])
    done = [REWARD, TERMINATED, *(leaf.name for leaf in group.action.leaves)]
    parts, offset = [], 0
    for batch in batches:
        trajectory, (step, column) = batch.trajectory, batch.active.nonzero()
        width, agents = batch.active.shape[1], len(group.agents)
        parts.append(
            {name: trajectory.outputs[name][step, column] for name in done}
            | {"place": offset + step * width + column, "next": offset + trajectory.next_index()[step, column]}
            | {"column": batch.env[column] * agents + column % agents, "done": trajectory.done[step, column]}
            | {"follows": (step > 0) | batch.continues[column]}
        )
        offset += (trajectory.steps + 1) * width + int(trajectory.done.sum())
    table = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(table["column"], kind="stable")
    table = {name: array[order] for name, array in table.items()}
    is_last = table["done"] | (np.diff(table["column"], append=-1) != 0) | ~np.roll(table["follows"], -1)
    tables = {name: concatenate([batch.trajectory.table(name) for batch in batches]) for name in seen}
    # Batches that the user has left out leave no mark but this.
    for field in [field for field in tables.values() if isinstance(field, np.ndarray) and field.dtype != object]:
        differs = field[table["next"]] != field[np.roll(table["place"], -1)]
        is_last |= differs.reshape(len(differs), -1).any(1)
    places = np.concatenate([table["place"], table["next"][is_last]])
    return Steps({name: field[places] for name, field in tables.items()}, {name: table[name] for name in done}, is_last)
