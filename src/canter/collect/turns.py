"""From one row per env step to one row per transition, for agents who do not act on every step."""

import numpy as np

from canter.data.group import REWARD, STATUS, TERMINATED, TRUNCATED
from canter.data.ragged import Array, blank_row, concatenate, flatten_steps
from canter.data.trace import Trace, join_columns, join_steps
from canter.envs.frame import OPENING, READY

_NEVER = -1


class Turns:
    """One group's transitions that are still open, carried from each rollout into the next.

    A transition opens when its agent acts, gathers every reward that comes meanwhile, and closes
    when the agent next observes or ends.
    """

    def __init__(self, spans: list[slice]) -> None:
        self._spans = spans
        self._carried: dict[int, Trace] = {}
        # For each column, the row of the next trace that follows on from its last closed transition.
        self._successor = np.full(spans[-1].stop, _NEVER)

    def close(self, stepped: Trace, workers: range) -> tuple[Trace, Array, Array]:
        """The transitions of those workers' columns that close in `stepped`, each column's count, and `continues`."""
        first = self._spans[workers[0]].start
        own = {worker: slice(self._spans[worker].start - first, self._spans[worker].stop - first) for worker in workers}
        carried = [_like(stepped.part(0, 1, columns), self._carried.get(worker)) for worker, columns in own.items()]
        trace = join_steps([join_columns(carried), stepped])
        done, status = trace.done, trace.inputs[STATUS]
        rows, width = done.shape
        ready, opening = status & READY > 0, status & OPENING > 0

        def latest(flags: Array) -> Array:
            return np.maximum.accumulate(np.where(flags, np.arange(rows)[:, None], _NEVER))

        # An opening with no end before it is a restarted worker, whose open transitions never close.
        opened = latest(ready[:-1])
        is_open = (opened >= 0) & (opened >= latest(opening[:-1] | np.vstack([np.zeros(width, bool), done[:-1]])))
        closes = is_open & (done | (ready & ~opening)[1:])
        source = opened * width + np.arange(width)
        rewards = np.bincount(source[is_open], trace.outputs[REWARD][is_open], done.size)
        outputs = {name: flatten_steps(array) for name, array in trace.outputs.items()} | {REWARD: rewards}

        column, at = closes.T.nonzero()
        counts = closes.sum(0)
        place = np.arange(len(at)) - (counts.cumsum() - counts)[column]
        is_last = place == counts[column] - 1
        broken = ~is_last & ~done[at, column] & (np.roll(opened[at, column], -1) != at + 1)
        following = trace.next_index()[at, column]

        def grid(values: Array, filler: int | bool, extra: int = 0) -> Array:
            laid = np.full((stepped.steps + extra, width), filler)
            laid[place, column] = values
            return laid

        starts = grid(source[at, column], -1, extra=1)
        closed = {name: _or_blank(array)[starts[:-1]] for name, array in outputs.items()}
        closed[TERMINATED] = grid(trace.outputs[TERMINATED][at, column], False)
        closed[TRUNCATED] = grid(trace.outputs[TRUNCATED][at, column] | broken, False)
        starts[place[is_last] + 1, column[is_last]] = np.where(done[at, column], -1, following)[is_last]
        ends = grid(following, -1)[closed[TERMINATED] | closed[TRUNCATED]]
        tables = {name: _or_blank(trace.table(name)) for name in trace.inputs if name != STATUS}
        inputs, finals = ({name: table[index] for name, table in tables.items()} for index in (starts, ends))

        still_open = is_open[-1] & ~closes[-1]
        kept = np.where(still_open, source[-1], -1)
        carry = Trace(
            {name: table[np.stack([kept, kept])] for name, table in tables.items()}
            | {STATUS: np.stack([still_open * READY] * 2).astype(np.uint8)},
            {name: field[:0] for name, field in trace.finals.items()},
            {name: _or_blank(array)[kept[None]] for name, array in outputs.items()}
            | {name: np.zeros((1, width), bool) for name in (TERMINATED, TRUNCATED)},
        )
        self._carried |= {worker: carry.part(0, 1, columns) for worker, columns in own.items()}

        successor = self._successor[first : first + width]
        successor[opening[1]] = _NEVER
        continues = (counts > 0) & (starts[0] // width == successor)
        successor[column[is_last]] = np.where(done[at, column], _NEVER, at + 1)[is_last]
        successor[:] = np.select([successor == rows, still_open & (successor == opened[-1])], [1, 0], _NEVER)
        return Trace(inputs, finals, closed), counts, continues

    def forget_predecessors(self, worker: int) -> None:
        self._successor[self._spans[worker]] = _NEVER


def _or_blank(table: Array) -> Array:
    """The table, with a blank row for index -1 to find."""
    return concatenate([table, blank_row(table)])  # type: ignore[no-any-return]


def _like(model: Trace, carried: Trace | None) -> Trace:
    """A carried row with just the fields of `model`. Those that another kind of policy did not record are blank."""
    parts = []
    for fields, old in zip(model, carried or ({}, {}, {}), strict=True):
        fitting = {
            name: old[name] for name, field in fields.items() if name in old and old[name].shape[1:] == field.shape[1:]
        }
        parts.append({name: fitting[name] if name in fitting else _blank_like(field) for name, field in fields.items()})
    return Trace(parts[0], {name: field[:0] for name, field in model.finals.items()}, parts[2])


def _blank_like(field: Array) -> Array:
    return np.zeros_like(field) if isinstance(field, np.ndarray) else blank_row(field)[np.zeros(field.shape, int)]
