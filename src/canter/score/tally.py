"""What constraints measure, read from the infos of each step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.data.batch import Batch
from canter.data.constraints import Constraint
from canter.data.group import INFO
from canter.data.infos import as_number
from canter.data.ragged import Array
from canter.errors import UsageError, suggest

_MOST_LENGTHS = 1000


class Tally:
    """Adds up one group's infos, and writes each episode's totals into its last info, under their measures.

    Args:
        may_be_cut: Whether a lost worker may cut episodes short. Their last steps then have no info, and do not count.
    """

    def __init__(self, constraints: Sequence[Constraint], columns: int, may_be_cut: bool = False) -> None:
        self._constraints, self._may_be_cut = constraints, may_be_cut
        self._sums, self._steps = np.zeros((columns, len(constraints))), np.zeros(columns, int)
        self._lengths: list[int] = []

    def add(self, batch: Batch) -> tuple[Array, Array]:
        """Gives each constraint's key at each step, `[T, N, K]`, and its sum over the episode up to that step.

        The key is 0 where it is not read, and NaN at a cut.
        """
        done, last_infos = batch.trajectory.done, batch.trajectory.finals[INFO]
        values = np.zeros((*done.shape, len(self._constraints)))
        for at, constraint in enumerate(self._constraints):
            if constraint.over == "end":
                values[done, at] = [_number(info, constraint.key) for info in last_infos]
            else:
                values[..., at] = batch.step_numbers(constraint.key)
            is_missing = ~np.isfinite(values[..., at]) & ~(batch.truncated & self._may_be_cut)
            if is_missing.any():
                raise _no_number(constraint, values[is_missing, at][0], last_infos[is_missing[done]])
        self._sums[~batch.continues], self._steps[~batch.continues] = 0, 0
        starts, totals = np.zeros(done.shape[1], int), self._sums + np.nan_to_num(values).cumsum(0)
        for (step, column), info in zip(np.argwhere(done).tolist(), last_infos, strict=True):
            self._sums[column] += values[starts[column] : step + 1, column].sum(0)
            self._steps[column] += step + 1 - starts[column]
            totals[step + 1 :, column] -= totals[step, column]
            if info is not None:
                info.update(self.totals(column))
            self._lengths.append(int(self._steps[column]))
            self._sums[column], self._steps[column], starts[column] = 0, 0, step + 1
        del self._lengths[:-_MOST_LENGTHS]
        is_open = batch.active & (np.arange(len(done))[:, None] >= starts)
        self._sums += np.where(is_open[..., None], values, 0).sum(0)
        self._steps += is_open.sum(0)
        return values, totals

    def usual_length(self, count: int) -> float:
        """The mean steps of that many last episodes or, before any has ended, the most that an open one has taken."""
        return float(np.mean(self._lengths[-count:]) if self._lengths else self._steps.max())

    def totals(self, column: int) -> dict[str, float]:
        """Of that column's episode so far."""
        divisors = {"sum": 1, "mean": max(int(self._steps[column]), 1)}
        pairs = zip(self._constraints, self._sums[column].tolist(), strict=True)
        return {one.measure: total / divisors[one.over] for one, total in pairs if one.over in divisors}


def with_totals(info: Any, constraints: Sequence[Constraint]) -> Any:
    """An agent's last info. If the agent never moved, no `Tally` has seen it, and the info holds all that it cost."""
    lacking = [one for one in constraints if one.over != "end" and info is not None and one.measure not in info]
    return (
        info | {one.measure: _number(info, one.key) if one.key in info else 0.0 for one in lacking} if lacking else info
    )


def _number(info: Any, key: str) -> float:
    return as_number(info.get(key) if info else None)


def _no_number(constraint: Constraint, number: float, last_infos: Array) -> UsageError:
    """`last_infos` are those of the episodes whose last step lacks the number. Other steps' infos are not kept."""
    key, when = constraint.key, "the last step of every episode" if constraint.over == "end" else "every step"
    need = f"The constraint {constraint.text!r} needs a finite number in info[{key!r}] on {when}"
    info = next(iter(last_infos), None)
    if info and key in info:
        return UsageError(f"{need}, and the env gave {info[key]!r}.")
    if known := getattr(info, "all_keys", ()):
        return UsageError(f"{need}, and the env gave none. Its infos have {known}.{suggest(key, known)}")
    return UsageError(f"{need}, and the env gave {'none' if np.isnan(number) else number}.")
