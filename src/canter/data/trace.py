"""The bare arrays of a rollout, as workers send them, and how to cut and join them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from canter.data.group import TERMINATED, TRUNCATED
from canter.data.ragged import Array, Field, concatenate, flatten_steps


class Trace(NamedTuple):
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

    def part(self, start: int, stop: int, columns: slice = slice(None)) -> "Trace":
        rows = (slice(start, stop), columns)
        kept = self.final_index()[rows][self.done[rows]]
        return Trace(
            {name: field[start : stop + 1, columns] for name, field in self.inputs.items()},
            {name: field[kept] for name, field in self.finals.items()},
            {name: array[rows] for name, array in self.outputs.items()},
        )

    def cut(self, columns: Array | bool = True) -> "Trace":
        """The same steps, with the episodes still open in `columns` truncated at the last one."""
        truncated = self.outputs[TRUNCATED].copy()
        truncated[-1] |= ~self.done[-1] & columns
        cut = self._replace(outputs={**self.outputs, TRUNCATED: truncated})
        rows = self.next_index()[cut.done]
        return cut._replace(finals={name: self.table(name)[rows] for name in self.finals})


def join_steps(traces: Sequence[Trace]) -> Trace:
    """Consecutive traces of the same columns as one."""
    *earlier, last = traces
    if not earlier:
        return last
    return Trace(
        {name: concatenate([*(t.inputs[name][:-1] for t in earlier), last.inputs[name]]) for name in last.inputs},
        {name: concatenate([trace.finals[name] for trace in traces]) for name in last.finals},
        {name: np.concatenate([trace.outputs[name] for trace in traces]) for name in last.outputs},
    )


def join_columns(traces: Sequence[Trace]) -> Trace:
    """Traces of the same length side by side as one."""
    first, *others = traces
    if not others:
        return first
    order = np.argsort(np.concatenate([trace.done.nonzero()[0] for trace in traces]), kind="stable")
    return Trace(
        {name: concatenate([trace.inputs[name] for trace in traces], 1) for name in first.inputs},
        {name: concatenate([trace.finals[name] for trace in traces])[order] for name in first.finals},
        {name: np.concatenate([trace.outputs[name] for trace in traces], 1) for name in first.outputs},
    )
