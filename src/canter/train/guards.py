"""Stops a NaN or an infinity before anything learns from it."""

from collections.abc import Collection
from typing import Any

import numpy as np

from canter.data.batch import Batch
from canter.data.ragged import Array, Field, Ragged, tree_leaves
from canter.errors import ContractError


def require_finite(batch: Batch, fields: Collection[str], steps_before: int) -> None:
    """Names the first NaN or infinity among the rewards and those observation fields.

    `steps_before` is how many steps each env had taken before this batch.
    """
    trace = batch.trace
    found = []
    for name in fields:
        found.append((name, _bad_rows(trace.inputs[name], 2), 0))
        at_ends = np.zeros(batch.reward.shape, bool)
        if (bad := _bad_rows(trace.finals[name], 1)) is not None:
            at_ends[trace.done] = bad
            found.append((name, at_ends, 1))
    found.append(("reward", _bad_rows(batch.reward, 2), 1))
    places: list[Any] = [(*np.argwhere(bad)[0] + (later, 0), name) for name, bad, later in found if bad is not None]
    if places:
        step, column, name = min(places)
        who = f", agent {batch.agent[column]!r}" if batch.group.take_turns else ""
        when = f"{'about ' * batch.group.take_turns}its step {steps_before + step:,}"
        raise ContractError(
            f"env {batch.env[column]}{who} gave a NaN or infinite {name} at {when}. "
            "Training has stopped, and nothing was learnt from that round. Look for a division by zero in the env."
        )


def _bad_rows(field: Field, axes: int) -> Array | None:
    """Over the first `axes` axes, which rows hold a value that is not finite. None if none does."""
    arrays = tree_leaves(field.values) if isinstance(field, Ragged) else [field]
    for array in arrays:
        if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
            if not isinstance(field, Ragged):
                return ~finite.reshape(*array.shape[:axes], -1).all(-1)  # type: ignore[no-any-return]
            before = np.concatenate([[0], np.cumsum(~finite.reshape(len(array), -1).all(-1))])
            return (np.diff(before[field.offsets]) > 0).reshape(field.shape)  # type: ignore[no-any-return]
    return None
