"""Which rows of a log follow one another, and where its episodes end. What its columns cannot settle is refused."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from canter.data.group import TERMINATED, TRUNCATED
from canter.data.ragged import Array
from canter.datasets.columns import AGENT, DONE, ENV, EPISODE, START, STEP, TIME
from canter.errors import UsageError

SITTING, FOLDED_EPISODE = "sitting", "folded episode"
"""Further columns: the file or repeated header that a row is under, and its episode's label in lower case."""
IS_NUMBER, IS_DATE = "time is a number", "time is a date"
"""What is known of a row's time. A date starts with its year, so that it can be sorted. Any other text cannot."""

_FEW_GAPS, _SELDOM, _RARELY = 2, 0.2, 0.01  # A date rarely goes back, as when summer time ends.


class Structure(NamedTuple):
    """The rows in the order of their episodes. In that order: where an episode ends, and where steps are missing."""

    order: Array
    ends: Array
    gaps: Array
    unused: list[str]
    """The roles of any columns that turned out to say nothing of the structure."""


class Rows:
    """Works out the structure from some columns, by their roles.

    Args:
        where: Says where some rows are, for a message.
        has_agents: Whether the env is known to have several agents.
    """

    def __init__(self, columns: Mapping[str, Array], where: Callable[..., str], has_agents: bool) -> None:
        self._columns, self._where, self._has_agents = dict(columns), where, has_agents
        self._count, self._counts_down = len(columns[SITTING]), False
        flags = [columns[role] for role in (TERMINATED, TRUNCATED, DONE) if role in columns]
        self._is_flagged = np.any(flags, 0) if flags else np.zeros(self._count, bool)

    def structure(self) -> Structure:
        columns = self._columns
        keys, order = self._by_episode_and_step() if EPISODE in columns and STEP in columns else self._by_row()
        ends = self._is_flagged[order] | _differs(keys, order)
        ends |= np.roll(columns[START][order], -1) if START in columns else False
        unused = [role for role in (ENV, AGENT) if role in columns and not any(key is columns[role] for key in keys)]
        if TIME in columns and EPISODE not in columns and columns[IS_NUMBER].all() and not self._counts_down:
            time = columns[TIME][order]
            ends |= (np.roll(time, -1) == time.min()) & (time > time.min())
        if STEP not in columns:
            return Structure(order, ends, np.zeros(self._count, bool), unused)
        step = columns[STEP][order]
        rise = np.diff(step, append=step[-1])
        if EPISODE not in columns:
            ends |= (np.roll(step, -1) == step.min()) | (_differs([columns[SITTING]], order) & (rise != 1))
            if (is_twice := (rise == 0) & ~ends).any():
                raise UsageError(
                    f"{self._where(*order[is_twice.argmax() :][:2])} have the same step. If it is of several envs, "
                    'name the column that tells them apart, as in columns={"env": "machine"}.'
                )
        if 2 * (rise != 1)[~ends].sum() > (~ends).sum() + _FEW_GAPS:
            raise UsageError(
                f"{self._where()}: the step mostly rises by more than 1, or falls. If the log is of several envs, name "
                'the column that tells them apart, as in columns={"env": "machine"}. If the column is a time, map it '
                'with columns={"time": "step"}.'
            )
        return Structure(order, ends | (rise < 0), rise != 1, unused)

    def _by_episode_and_step(self) -> tuple[list[Array], Array]:
        """The rows may be in any order. Further columns join the key only as far as it takes to tell rows apart."""
        columns, step = self._columns, self._columns[STEP]
        keys = [columns[FOLDED_EPISODE], *([columns[AGENT]] if self._has_agents and AGENT in columns else [])]
        order, repeats = _sorted_with_repeats(keys, step)
        for role in (EPISODE, ENV, SITTING, AGENT):
            if repeats.any() and role in columns:
                more = [*keys, columns[role]] if role == AGENT else [columns[role], *keys]
                if (tried := _sorted_with_repeats(more, step))[1].sum() < repeats.sum():
                    keys, (order, repeats) = more, tried
        if repeats.any():
            order, repeats = _sorted_with_repeats(keys := [self._restarts(keys), *keys], step)
        if repeats.any():
            raise UsageError(
                f"{self._where(*order[repeats.argmax() :][:2])} have the same episode and step. "
                "Number each episode once."
            )
        return keys, order

    def _restarts(self, keys: Sequence[Array]) -> Array:
        """For each row, how often its label has begun again from the first step, as in logs that were appended."""
        order, restarts = np.lexsort(keys[::-1]), np.zeros(self._count, np.int64)
        step, is_new = self._columns[STEP][order], np.roll(_differs(keys, order), 1)
        is_again = ~is_new & (step == step.min()) & ((np.roll(step, 1) > step) | np.roll(self._is_flagged[order], 1))
        restarts[order] = (total := is_again.cumsum()) - np.maximum.accumulate(np.where(is_new, total, 0))
        return restarts

    def _by_row(self) -> tuple[list[Array], Array]:
        """The rows are in the order of their steps or the reverse, unless their times say otherwise."""
        columns = self._columns
        if EPISODE in columns and columns[EPISODE].max() != columns[FOLDED_EPISODE].max():
            raise UsageError(
                f"{self._where()} has names of episodes that differ only in letter case. Add a column step, or rename "
                "them, so that it is clear whether they are the same episode."
            )
        keys = [columns[role] for role in (*([] if STEP in columns else [SITTING]), ENV, EPISODE) if role in columns]
        keys = keys or [np.zeros(self._count, np.int8)]
        if AGENT in columns and (self._has_agents or self._shows_agents(keys)):
            keys.append(columns[AGENT])
        order = self._in_time(keys, np.lexsort(keys[::-1]))
        if EPISODE in columns:
            self._require_plain_episodes(keys, order)
        return keys, order

    def _shows_agents(self, keys: list[Array]) -> bool:
        """Whether each agent has its own count of steps or its own end, and so its own episode."""
        columns, orders = self._columns, [np.lexsort(some[::-1]) for some in (keys, [*keys, self._columns[AGENT]])]
        if STEP in columns:
            together, apart = ((abs(np.diff(columns[STEP][order])) == 1).sum() for order in orders)
            return bool(apart > together)
        return EPISODE in columns and bool((self._is_flagged[orders[0]] & ~_differs(keys, orders[0])).any())

    def _in_time(self, keys: Sequence[Array], order: Array) -> Array:
        """A step or a time may start again from its least value. Otherwise it must mostly move one way."""
        columns, role = self._columns, STEP if STEP in self._columns else TIME
        if role not in columns:
            return order
        time, is_within = columns[role][order], ~_differs(keys, order)[:-1]
        before, after, least = time[:-1][is_within], time[1:][is_within], np.nanmin(time, initial=np.inf)
        rises, falls = after > before, after < before
        if role == TIME and columns[IS_DATE].all() and min(rises.sum(), falls.sum()) >= _RARELY * len(after):
            by_date, repeats = _sorted_with_repeats(keys, columns[TIME])
            if not repeats.any() and np.isfinite(time).all():
                return by_date
        at_ends = time[self._is_flagged[order]]
        self._counts_down = bool(
            role == TIME and falls.sum() >= rises.sum() and 2 * (at_ends == least).sum() > len(at_ends)
        )
        against_forward, against_backward = (falls & (after != least)).sum(), (rises & (before != least)).sum()
        is_backward = (against_backward, rises.sum()) < (against_forward, falls.sum())
        if role == STEP or self._counts_down or min(against_forward, against_backward) <= _SELDOM * len(after):
            is_reversed = is_backward and not self._counts_down
            return np.lexsort([-np.arange(self._count), *keys[::-1]]) if is_reversed else order
        order, repeats = _sorted_with_repeats(keys, columns[TIME])
        if repeats.any() or not (columns[IS_NUMBER].all() and np.isfinite(time).all()):
            raise UsageError(
                f"{self._where()} is not in the order of its times, and those do not settle an order. Sort it, or, if "
                'that column is not the time of a row, leave it out with columns={"time": None}.'
            )
        return order

    def _require_plain_episodes(self, keys: Sequence[Array], order: Array) -> None:
        is_last, flagged = _differs(keys, order), self._is_flagged[order]
        if (flagged & np.roll(is_last, 1) & ~is_last).sum() > (flagged & ~np.roll(is_last, 1)).sum():
            raise UsageError(
                f"{self._where()} has its end flags in the first rows of its episodes. If the newest row comes first, "
                'add a column step or time. If the flag marks a start, map it with columns={"episode_start": ...}.'
            )
        jumps = (abs(np.diff(order, append=0)) != 1) & ~is_last
        is_sorted_by_time = len(set(np.sign(np.diff(order)[~is_last[:-1]]).tolist())) > 1
        takes_turns = AGENT in self._columns or ENV in self._columns or 2 * jumps.sum() > (~is_last).sum()
        if (recurs := jumps & ~flagged).any() and not (takes_turns or is_sorted_by_time):
            raise UsageError(
                f"{self._where(*order[recurs.argmax() :][:2])} have the same episode, with others between them. "
                "If that is one episode, add a column step. If two logs were joined, pass them as a list of files."
            )


def _differs(keys: Sequence[Array], order: Array) -> Array:
    """Whether the next row in that order has another key, or there is none."""
    differs = np.zeros(len(order), bool)
    for key in keys:
        in_order = key.take(order)
        differs[:-1] |= in_order[1:] != in_order[:-1]
    differs[-1] = True
    return differs


def _sorted_with_repeats(keys: Sequence[Array], step: Array) -> tuple[Array, Array]:
    """The rows by key and step, and in that order whether the next row has the same of both."""
    rises = step[1:] > step[:-1]
    for key in reversed(keys):
        rises = (key[1:] > key[:-1]) | ((key[1:] == key[:-1]) & rises)
    if rises.all():  # Most logs are in order already, and sorting would take a tenth of the time to read them.
        return np.arange(len(step)), np.zeros(len(step), bool)
    order = np.lexsort([step, *keys[::-1]])
    return order, ~_differs([*keys, step], order)
