"""The bare arrays of a rollout, as workers send them, and how to cut and join them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from canter.data.group import RESETTING, REWARD, TERMINATED, TRUNCATED
from canter.data.ragged import Array, Field, Ragged, concatenate, flatten_steps, tree_leaves


class Trajectory(NamedTuple):
    """T steps of N columns. No observation is held twice.

    Attributes:
        inputs: `[T + 1, N, ...]`, what each column had in hand before each step, and after the last.
        finals: `[K, ...]`, the same fields at the K episode ends, in C order of `done`.
        outputs: `[T, N, ...]`, the action, reward, flags and extras of each step.
    """

    inputs: dict[str, Field]
    finals: dict[str, Field]
    outputs: dict[str, Array]

    @property
    def steps(self) -> int:
        return len(self.outputs[TERMINATED])

    @property
    def done(self) -> Array:
        return self.outputs[TERMINATED] | self.outputs[TRUNCATED]

    def final_index(self) -> Array:
        """`[T, N]`: where in `finals` each episode end is. Meaningless where no episode ended."""
        done = self.done
        return np.cumsum(done).reshape(done.shape) - 1  # type: ignore[no-any-return]

    def next_index(self) -> Array:
        """`[T, N]`: the row of `table` that truly follows each step."""
        done = self.done
        following = np.arange(done.size).reshape(done.shape) + done.shape[1]
        return np.where(done, self.final_index() + done.size + done.shape[1], following)  # type: ignore[no-any-return]

    def table(self, name: str) -> Field:
        """`[(T + 1) * N + K, ...]`: an input's rows, then its finals."""
        return concatenate([flatten_steps(self.inputs[name]), self.finals[name]])

    def first_not_finite(self, inputs: Iterable[str]) -> tuple[int, int, str] | None:
        """The step, column and name of the first NaN or infinity among those inputs and the rewards."""
        found = [(REWARD, _bad_rows(self.outputs[REWARD], 2), 1)]
        for name in inputs:
            found.append((name, _bad_rows(self.inputs[name], 2), 0))
            if (bad := _bad_rows(self.finals[name], 1)) is not None:
                at_ends = np.zeros(self.done.shape, bool)
                at_ends[self.done] = bad
                found.append((name, at_ends, 1))
        places = [(np.argwhere(bad)[0].tolist(), later, name) for name, bad, later in found if bad is not None]
        return min(((step + later, column, name) for (step, column), later, name in places), default=None)

    def part(self, start: int, stop: int, columns: slice = slice(None)) -> "Trajectory":
        rows = (slice(start, stop), columns)
        kept = self.final_index()[rows][self.done[rows]]
        return Trajectory(
            {name: field[start : stop + 1, columns] for name, field in self.inputs.items()},
            {name: field[kept] for name, field in self.finals.items()},
            {name: array[rows] for name, array in self.outputs.items()},
        )

    def without_resets(self) -> tuple["Trajectory", Array]:
        """The same without the steps that only reset, each column's later rows moved up. Returns their counts too."""
        steps, width = self.outputs[REWARD].shape
        row, column = np.divmod(np.flatnonzero(self.inputs[RESETTING][:-1].T), steps)[::-1]
        counts = np.bincount(column, minlength=width)
        # Row i of the result comes from i, plus the number of resets that have been passed by then.
        source = np.full((steps + 1, width), width)
        source[0] = np.arange(width)
        source[row - np.arange(len(row)) + (counts.cumsum() - counts)[column], column] += width
        accumulate(source)
        inputs = {name: _rows(field, source) for name, field in self.inputs.items() if name != RESETTING}
        outputs = {name: _rows(array, source[:-1]) for name, array in self.outputs.items()}
        lengths, top = steps - counts, steps - counts.max()
        is_unused = np.arange(top, steps)[:, None] >= lengths
        for array in outputs.values():
            array[top:][is_unused] = 0
        ends = source.ravel()[np.flatnonzero(outputs[TERMINATED] | outputs[TRUNCATED])]
        order = np.empty(steps * width, np.int32)
        order[np.flatnonzero(self.done)] = np.arange(len(ends))
        return Trajectory(inputs, {name: self.finals[name][order[ends]] for name in inputs}, outputs), lengths

    def cut(self, columns: Array | bool = True) -> "Trajectory":
        """The same steps, with the episodes still open in `columns` truncated at the last one."""
        truncated = self.outputs[TRUNCATED].copy()
        truncated[-1] |= ~self.done[-1] & columns
        cut = self._replace(outputs={**self.outputs, TRUNCATED: truncated})
        rows = self.next_index()[cut.done]
        return cut._replace(finals={name: self.table(name)[rows] for name in self.finals})


def join_steps(trajectories: Sequence[Trajectory]) -> Trajectory:
    """Consecutive trajectories of the same columns as one."""
    *earlier, last = trajectories
    if not earlier:
        return last
    return Trajectory(
        {name: concatenate([*(t.inputs[name][:-1] for t in earlier), last.inputs[name]]) for name in last.inputs},
        {name: concatenate([trajectory.finals[name] for trajectory in trajectories]) for name in last.finals},
        _joined_outputs(trajectories, 0),
    )


def join_columns(trajectories: Sequence[Trajectory]) -> Trajectory:
    """Trajectories of the same length side by side as one."""
    first, *others = trajectories
    if not others:
        return first
    order = np.argsort(np.concatenate([trajectory.done.nonzero()[0] for trajectory in trajectories]), kind="stable")
    return Trajectory(
        {name: concatenate([trajectory.inputs[name] for trajectory in trajectories], 1) for name in first.inputs},
        {name: concatenate([trajectory.finals[name] for trajectory in trajectories])[order] for name in first.finals},
        _joined_outputs(trajectories, 1),
    )


def _joined_outputs(trajectories: Sequence[Trajectory], axis: int) -> dict[str, Array]:
    """An extra that a function has given in only some of them is zero in the others."""
    every = {name: array for trajectory in trajectories for name, array in trajectory.outputs.items()}

    def own(outputs: dict[str, Array], name: str) -> Array:
        if name in outputs:
            return outputs[name]
        return np.zeros(outputs[REWARD].shape + every[name].shape[2:], every[name].dtype)

    return {name: np.concatenate([own(one.outputs, name) for one in trajectories], axis) for name in every}


def accumulate(grid: Array) -> None:
    """Sums down each column of `[T, N]`, in place. On wide rows a loop is several times faster than `cumsum`."""
    if grid.shape[1] < 256:
        grid.cumsum(0, out=grid)
    else:
        for earlier, later in itertools.pairwise(grid):
            later += earlier


def _rows(field: Field, index: Array) -> Field:
    """The rows of `[T, N, ...]` that flat indices name, or the last for those past the end."""
    flat = flatten_steps(field)
    return flat[np.minimum(index, len(flat) - 1)] if isinstance(flat, Ragged) else flat.take(index, 0, mode="clip")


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
