"""From one row per env step to one row per transition, for agents who do not act on every step."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from canter.data.group import REWARD, STATUS, TERMINATED, TRUNCATED, TURN, Group
from canter.data.ragged import Array, Field, blank_row, concatenate, flatten_steps
from canter.data.trajectory import Trajectory
from canter.envs.buffers import OPENING, READY

_SMALL_GRID, _MOST_WASTE = 1 << 16, 8


class Moves(NamedTuple):
    """M actions, each with what its agent observed and has earned since."""

    column: Array
    inputs: dict[str, Field]
    outputs: dict[str, Array]

    def pick(self, rows: Array) -> "Moves":
        return Moves(self.column[rows], _pick(self.inputs, rows), _pick(self.outputs, rows))


class Transitions(NamedTuple):
    """M moves whose agents have observed again, or ended.

    Attributes:
        follows_on: `[M]`, whether a move starts from the next observation of its column's transition before.
        has_next: `[M]`, whether its next observation is in `next_inputs`. If not, it is that of the next row.
    """

    moves: Moves
    follows_on: Array
    has_next: Array
    next_inputs: dict[str, Field]


class TransitionBuilder:
    """Makes one group's transitions.

    A move stays open, across rollouts if need be, and gathers every reward that its agent is given. It closes on the
    first step after which that agent must act again or has ended. It is dropped if the env is reset before either.
    """

    def __init__(self, group: Group, num_envs: int) -> None:
        self._group = group
        self._open = Moves(np.zeros(0, int), {}, {})
        self._closed: list[Transitions] = []
        self._turns = np.zeros(num_envs * len(group.agents), np.int64)
        # For each column: whether its open move, or else its next one, follows on from its last transition.
        self._follows_on = np.zeros(num_envs * len(group.agents), bool)

    def add(self, trajectory: Trajectory, envs: range) -> None:
        """Takes in the next steps of those envs."""
        columns, status, steps = self._group.columns(envs), trajectory.inputs[STATUS], trajectory.steps
        was_reset = columns.start + (status[0] & OPENING).nonzero()[0]
        self._follows_on[was_reset] = False
        moves, made_at = self._take_moves(trajectory, columns, was_reset)
        column = moves.column - columns.start

        # A time is `column * steps + step`, so that one sorted array holds each column's events in order.
        made = column * steps + made_at
        stops = np.append(np.flatnonzero((trajectory.done | (status[1:] > 0)).T), status[1:].size)
        stop = stops[stops.searchsorted(made)]
        is_open = stop >= (column + 1) * steps
        step = np.where(is_open, steps - 1, stop - column * steps)
        _add_rewards(moves, made, column * steps + step, trajectory.outputs[REWARD].T.ravel())
        ends = ~is_open & trajectory.done[step, column]
        goes_on = ~is_open & ~ends & (status[step + 1, column] == READY)
        for flag in (TERMINATED, TRUNCATED):
            moves.outputs[flag] = ends & trajectory.outputs[flag][step, column]

        is_first = np.diff(moves.column, prepend=-1) > 0
        is_last, closed = np.roll(is_first, -1), ends | goes_on
        follows_on = np.where(is_first, self._follows_on[moves.column], np.roll(goes_on, 1))
        self._follows_on[moves.column[is_last]] = np.where(is_open, follows_on, goes_on)[is_last]
        has_next = closed & ~(goes_on & ~is_last & np.roll(closed, -1))
        next_rows = trajectory.next_index()[step[has_next], column[has_next]]
        next_inputs = {name: trajectory.table(name)[next_rows] for name in moves.inputs}
        self._closed.append(Transitions(moves.pick(closed), follows_on[closed], has_next[closed], next_inputs))
        self._open = _join([self._open, moves.pick(is_open)])

    def take(self, envs: range, steps: int) -> tuple[Trajectory, Array, Array]:
        """All that has closed, laid out with each column's transitions at its top.

        Returns that, each column's count, and whether its first transition follows on from the last one taken.
        """
        columns, parts, self._closed = self._group.columns(envs), self._closed, []
        moves, width = _join([part.moves for part in parts]), columns.stop - columns.start
        order = np.argsort(moves.column, kind="stable")
        column, counts = moves.column[order] - columns.start, np.bincount(moves.column - columns.start, minlength=width)
        row = np.arange(len(order)) - (counts.cumsum() - counts)[column]
        is_mostly_empty = steps * width > _SMALL_GRID and steps > _MOST_WASTE * counts.max()
        height = max(int(counts.max()), 1) if is_mostly_empty else steps

        def grid(values: Array, chosen: Array | slice = slice(None), below: int = 0) -> Array:
            laid = np.full((height + 1, width), -1)  # The tables end in a blank row, which -1 finds.
            laid[row[chosen] + below, column[chosen]] = values[chosen]
            return laid

        follows_on = np.concatenate([part.follows_on for part in parts])[order]
        is_last = row == counts[column] - 1
        # After a lost worker, the next transition in a column is of another episode.
        done = (moves.outputs[TERMINATED] | moves.outputs[TRUNCATED])[order]
        is_cut = ~done & ~is_last & ~np.roll(follows_on, -1)
        moves.outputs[TRUNCATED][order[is_cut]] = True
        following = (len(order) - 1 + np.concatenate([part.has_next for part in parts]).cumsum())[order]
        starts, finals = grid(order), grid(following, done | is_cut)
        outputs = {name: _with_blank([array])[starts[:-1]] for name, array in moves.outputs.items()}
        starts = np.maximum(starts, grid(following, is_last & ~done, below=1))
        tables = {
            name: _with_blank([field, *(p.next_inputs[name] for p in parts)]) for name, field in moves.inputs.items()
        }
        continues = np.zeros(width, bool)
        continues[column[row == 0]] = follows_on[row == 0]
        return Trajectory(_pick(tables, starts), _pick(tables, finals[finals >= 0]), outputs), counts, continues

    def note_gap(self, envs: range) -> None:
        """The last transitions of those envs have been dropped, so that none can follow on from them."""
        self._follows_on[self._group.columns(envs)] = False

    def _take_moves(self, trajectory: Trajectory, columns: slice, was_reset: Array) -> tuple[Moves, Array]:
        """These columns' open moves and the trajectory's own, by column and then by time, and the step of each."""
        status = trajectory.inputs[STATUS]
        column, step = (status[:-1] & READY).T.nonzero()
        rows = step * status.shape[1] + column
        inputs = {name: flatten_steps(field)[rows] for name, field in trajectory.inputs.items() if name != STATUS}
        outputs = {name: flatten_steps(array)[rows] for name, array in trajectory.outputs.items()}
        if len(self._group.agents) == 2:
            turns = self._turns[columns] + (1 + (status[:-1] & OPENING > 0)).cumsum(0)
            outputs[TURN], self._turns[columns] = turns[step, column], turns[-1]
        new = Moves(columns.start + column, inputs, outputs | {REWARD: np.zeros(len(rows))})

        kept = self._open.column
        old = Moves(
            kept, _like(new.inputs, self._open.inputs, len(kept)), _like(new.outputs, self._open.outputs, len(kept))
        )
        is_here = (columns.start <= kept) & (kept < columns.stop)
        self._open, carried = old.pick(~is_here), old.pick(is_here & ~np.isin(kept, was_reset))
        if not len(carried.column):
            return new, step
        order = np.argsort(np.concatenate([carried.column, new.column]), kind="stable")
        return _join([carried, new]).pick(order), np.concatenate([np.zeros_like(carried.column), step])[order]


def _add_rewards(moves: Moves, made: Array, stopped: Array, rewards: Array) -> None:
    """Gives each move the rewards from the time that it was `made` to the time that it `stopped`, both included."""
    if len(made):
        times = rewards.nonzero()[0]
        owner = made.searchsorted(times, "right") - 1
        counts = (owner >= 0) & (times <= stopped[owner])
        moves.outputs[REWARD] += np.bincount(owner[counts], rewards[times[counts]], len(made))


def _pick(fields: Mapping[str, Field], rows: Array) -> dict[str, Field]:
    return {name: field[rows] for name, field in fields.items()}


def _join(parts: Sequence[Moves]) -> Moves:
    """A field that only some parts have, as when a function gives an extra now and then, is blank in the others."""
    fields = []
    for each in ([part.inputs for part in parts], [part.outputs for part in parts]):
        every = {name: field for arrays in each for name, field in arrays.items()}
        alike = [_like(every, arrays, len(part.column)) for arrays, part in zip(each, parts, strict=True)]
        fields.append({name: concatenate([arrays[name] for arrays in alike]) for name in every})
    return Moves(np.concatenate([part.column for part in parts]), *fields)


def _like(model: Mapping[str, Field], fields: Mapping[str, Field], rows: int) -> dict[str, Field]:
    """`fields`, with just the names and shapes of `model`. What another kind of policy did not record is blank."""
    return {
        name: fields[name]
        if name in fields and fields[name].shape[1:] == field.shape[1:]
        else blank_row(field)[np.zeros(rows, int)]
        for name, field in model.items()
    }


def _with_blank(parts: Sequence[Field]) -> Field:
    return concatenate([*parts, blank_row(parts[0])])
