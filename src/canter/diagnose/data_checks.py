"""Findings about what the envs return, from a batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.batch import Batch
from canter.data.group import bounds, is_outside
from canter.data.layout import Dense, Sets
from canter.data.ragged import Array
from canter.diagnose.findings import Finding
from canter.nets.readers.images import image_axes

_NUMBERS_CHECKED = 1 << 19


def check_batch(batch: Batch) -> Iterator[Finding]:
    """Looks at an even spread of rows, as many as cost about a millisecond."""
    steps, columns = batch.active.nonzero()
    if not len(steps):
        return
    if not np.isfinite(batch.reward).all():
        yield Finding(
            "contract", "A reward is NaN or infinite.", "Training would stop at it. Look for a division by zero."
        )
    for leaf in batch.group.obs.leaves:
        field = batch.trajectory.inputs[leaf.name]
        if isinstance(leaf, Dense):
            every = 1 + len(steps) * field[0, 0].size // _NUMBERS_CHECKED
            rows = field[steps[::every], columns[::every]]
            yield from _outside_space(leaf, np.concatenate([rows, batch.trajectory.finals[leaf.name][::every]]))
            yield from _padding(leaf, rows)
        elif isinstance(leaf, Sets):
            for part in leaf.element.dense:
                yield from _outside_space(part, part.pick(field.values)[:_NUMBERS_CHECKED])


def _outside_space(leaf: Dense, rows: Array) -> Iterator[Finding]:
    if leaf.dtype.kind == "f" and not np.isfinite(rows).all():
        yield Finding(
            "contract", f"{leaf.name} holds NaN or infinity.", "Training would stop at it. Look for a division by zero."
        )
        return
    low, high = bounds(leaf)
    if (outside := is_outside(rows, low, high)).any():
        row, *place = np.argwhere(outside)[0].tolist()
        numbers = (np.broadcast_to(array, rows.shape)[row, *place] for array in (rows, low, high))
        value, least, most = (str(number).removesuffix(".0") for number in numbers)
        message = f"{leaf.name}{place or ''} holds {value}, which is outside its bounds, {least} to {most}."
        yield Finding("contract", message, "Widen the space, or clip the value.")


def _padding(leaf: Dense, rows: Array) -> Iterator[Finding]:
    if not isinstance(leaf.space, spaces.Box) or rows[0].size < 256 or leaf.shape[0] < 16 or image_axes(leaf):
        return
    used: Any = rows.reshape(len(rows), leaf.shape[0], -1).any(-1)
    lengths = np.where(used.any(1), leaf.shape[0] - used[:, ::-1].argmax(1), 0)
    # A one-hot vector also ends in zeros, but what comes before them is not filled.
    if 0 < lengths.mean() < 0.3 * leaf.shape[0] and used.sum() > 0.7 * lengths.sum() and lengths.max() > 1:
        message = (
            f"{leaf.name} has shape {leaf.shape}, but on average only its first {lengths.mean():.1f} rows are not zero."
        )
        advice = (
            "Declare it as Sequence(Box(...), stack=True) and return only those: the rest is stored and computed on."
        )
        yield Finding("padded_observation", message, advice)
