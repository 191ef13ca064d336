"""What constraints measure, read from the infos of each step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.data.batch import Batch
from canter.data.constraints import Constraint
from canter.data.group import INFO
from canter.data.ragged import Array
from canter.errors import UsageError, suggest
from canter.score.infos import as_number

_MOST_LENGTHS = 1000


class Tally:
    """Adds up one group's infos, and writes each episode's totals into its last info, under their measures.

    Args:
        may_be_cut: Whether a lost worker may cut episodes short. Their last steps then have no info, and do not count.

    Attributes:
        lengths: The steps that agents took in their last episodes.
    """

    def __init__(self, constraints: Sequence[Constraint], columns: int, may_be_cut: bool = False) -> None:
        self._constraints, self._may_be_cut = constraints, may_be_cut
        self._sums, self._steps = np.zeros((columns, len(constraints))), np.zeros(columns, int)
        self.lengths: list[int] = []

    def add(self, batch: Batch) -> Array:
        """`[T, N, K]`: each constraint's key at each step, or 0 where it is not read. It is NaN at a cut."""
        infos, done = batch.step_infos, batch.trajectory.done
        values = np.zeros((*done.shape, len(self._constraints)))
        for at, constraint in enumerate(self._constraints):
            is_read = done if constraint.over == "end" else batch.active
            values[is_read, at] = [_number(info, constraint.key) for info in infos[is_read]]
            is_missing = ~np.isfinite(values[..., at]) & ~(batch.truncated & self._may_be_cut)
            if is_missing.any():
                raise _no_number(constraint, infos[is_missing][0], batch.trajectory.finals[INFO])
        self._sums[~batch.continues], self._steps[~batch.continues] = 0, 0
        starts = np.zeros(done.shape[1], int)
        for (step, column), info in zip(np.argwhere(done).tolist(), batch.trajectory.finals[INFO], strict=True):
            self._sums[column] += values[starts[column] : step + 1, column].sum(0)
            self._steps[column] += step + 1 - starts[column]
            if info is not None:
                info.update(self.totals(column))
            self.lengths.append(int(self._steps[column]))
            self._sums[column], self._steps[column], starts[column] = 0, 0, step + 1
        del self.lengths[:-_MOST_LENGTHS]
        is_open = batch.active & (np.arange(len(done))[:, None] >= starts)
        self._sums += np.where(is_open[..., None], values, 0).sum(0)
        self._steps += is_open.sum(0)
        return values

    def totals(self, column: int) -> dict[str, float]:
        """Of that column's episode so far."""
        divisors = {"sum": 1, "mean": max(int(self._steps[column]), 1)}
        pairs = zip(self._constraints, self._sums[column].tolist(), strict=True)
        return {one.measure: total / divisors[one.over] for one, total in pairs if one.over in divisors}


def _number(info: Any, key: str) -> float:
    value = info.get(key) if info else None
    return value if type(value) is float else as_number(value)


def _no_number(constraint: Constraint, info: Any, last_infos: Array) -> UsageError:
    key, when = constraint.key, "the last step of every episode" if constraint.over == "end" else "every step"
    need = f"The constraint {constraint.text!r} needs a finite number in info[{key!r}] on {when}"
    if info and key in info:
        return UsageError(f"{need}, and the env gave {info[key]!r}.")
    known = [name for last in last_infos[:1] for name in getattr(last, "all_keys", ())]
    others = f" Its infos have {known}.{suggest(key, known)}" if known else ""
    return UsageError(f"{need}, and the env gave none.{others}")
