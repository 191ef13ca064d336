"""A batch, divided among the policies that acted in it."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from canter.data.batch import Batch
from canter.data.group import POLICY
from canter.data.ragged import Array, Field, flatten_steps

RETURNS = "returns"
"""An output that the normaliser adds: the numbers by whose spread rewards are scaled."""


class Experience(NamedTuple):
    """One policy's R transitions, column after column.

    Attributes:
        inputs: `[R + B, ...]`: what was observed in each row, then the B next observations that no row holds.
        next: `[R]`, the place in `inputs` of each row's true next observation.
        outputs: `[R, ...]`: rewards, flags, samples and so on.
        column: `[R]`.
        continues: `[R]`, whether a row follows on from its column's last row in the batch before.
    """

    inputs: dict[str, Field]
    next: Array
    outputs: dict[str, Array]
    column: Array
    continues: Array

    @property
    def rows(self) -> int:
        return len(self.next)

    @property
    def linked(self) -> Array:
        """`[R]`: whether the next row is the next step of the same episode."""
        return self.next < self.rows


def divide(
    batch: Batch, inputs: Collection[str], wanted: Collection[int], more_outputs: Mapping[str, Array]
) -> Iterator[tuple[int, Experience]]:
    """The active rows of each `wanted` policy id that has any, with just the named inputs."""
    trajectory, active = batch.trajectory, batch.active
    width = active.shape[1]
    column, step = active.T.nonzero()
    numbers = trajectory.outputs[POLICY][step, column]
    order = np.argsort(numbers, kind="stable")
    column, step = column[order], step[order]
    place = step * width + column
    following = trajectory.next_index()[step, column]
    is_last = trajectory.done[step, column] | (step == active.sum(0)[column] - 1)
    continues = (step == 0) & batch.continues[column]
    tables = {name: trajectory.table(name) for name in trajectory.inputs if name in inputs}
    outputs = {name: flatten_steps(array) for name, array in (trajectory.outputs | dict(more_outputs)).items()}
    present, starts, counts = np.unique(numbers[order], return_index=True, return_counts=True)
    for number, start, rows in zip(present.tolist(), starts.tolist(), counts.tolist(), strict=True):
        if number in wanted:
            span = slice(start, start + rows)
            sources = np.concatenate([place[span], following[span][is_last[span]]])
            yield (
                number,
                Experience(
                    {name: table[sources] for name, table in tables.items()},
                    np.where(is_last[span], rows - 1 + is_last[span].cumsum(), np.arange(1, rows + 1)),
                    {name: array[place[span]] for name, array in outputs.items()},
                    column[span],
                    continues[span],
                ),
            )
