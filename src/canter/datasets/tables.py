"""Logs in the form of tables, as steps: CSV and Parquet files, data frames and dicts of arrays."""

import pickle
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.group import MASK, MASK_KEY, REWARD, TERMINATED, TRUNCATED, Group, mask_size
from canter.data.layout import Dense, Leaf
from canter.data.ragged import Array
from canter.datasets import frames
from canter.datasets.columns import (
    ACTION,
    AGENT,
    DONE,
    ENV,
    EPISODE,
    NEXT_OBS,
    OBS,
    OUTSIDE_SPACE,
    START,
    STEP,
    STEP_OR_TIME,
    TIME,
    ColumnMap,
    Columns,
    rank_header,
)
from canter.datasets.csv_file import CsvFile
from canter.datasets.fields import read_field
from canter.datasets.steps import Account, Steps, from_rows
from canter.datasets.structure import FOLDED_EPISODE, IS_DATE, IS_NUMBER, SITTING, Rows, Structure
from canter.datasets.table import Table
from canter.errors import UsageError

_FLAGS, _LABELS = (TERMINATED, TRUNCATED, DONE, START), (EPISODE, ENV, AGENT)
_SELDOM = 0.02
_ROW, _FILE, _HAS_NEXT, _NEXT = "row", "file", "has next", "next "


def read_tables(
    sources: Sequence[Any], group: Group, needed: Collection[str], mapping: ColumnMap
) -> tuple[Steps, Array, Account]:
    """The steps of some logs, the return of each episode if that can be known, and an account of what was read.

    Of the observation, it reads any mask and the fields that are `needed`.
    """
    seen = [
        leaf for leaf in group.obs.leaves if leaf.name in needed or (group.mask_source and leaf.path[:1] == (MASK_KEY,))
    ]
    reader = _Reader(group, seen, mapping)
    columns = reader.read_all(sources)
    has_next = _HAS_NEXT in columns
    if not (has_next or columns.keys() & {EPISODE, STEP, *_FLAGS}):
        raise UsageError(
            f"{reader.where()} does not say where episodes end. Give it a column episode, step, terminated or "
            f"truncated, or name one with columns= (--columns). Its other columns are {reader.ignored[:12]}."
        )
    dropped = []
    try:
        structure = Rows(columns, reader.where, group.multi_agent).structure()
    except UsageError:
        if not (has_next and columns[_HAS_NEXT].all()):
            raise
        # Each row is a whole transition, so what would only order the rows can be done without.
        dropped = [role for role in (*_LABELS, STEP, TIME) if columns.pop(role, None) is not None]
        structure = Rows(columns, reader.where, has_agents=False).structure()
    order, ends, gaps, unused = structure
    terminated = _terminated(columns)
    own_next, is_ordered = np.zeros(len(order), bool), True
    if has_next:
        ends, gaps, own_next, is_ordered = _with_next_observations(columns, seen, structure)
    elif REWARD in columns and not columns.keys() & {TERMINATED, TRUNCATED, DONE}:
        _require_rewards_in_steps(columns[REWARD][order], ends, reader.where())

    inputs = {leaf.name: leaf.pack(_with_next(columns, leaf.name)) for leaf in seen}
    if MASK in columns:  # The mask of a next observation that no row holds is unknown.
        inputs[MASK] = np.concatenate([columns[MASK], np.ones_like(columns[MASK][: has_next * len(order)])])
    outputs = {
        name: columns[name] for name in (REWARD, *(leaf.name for leaf in group.action.leaves)) if name in columns
    }
    steps = from_rows(inputs, outputs | {TERMINATED: terminated}, order, ends | gaps, own_next)
    has_returns = REWARD in columns and is_ordered
    returns = np.add.reduceat(columns[REWARD][order], np.roll(ends, 1).nonzero()[0]) if has_returns else np.zeros(0)
    ignored = list(dict.fromkeys([*reader.ignored, *(reader.names[role] for role in (*dropped, *unused))]))
    episodes = int(ends.sum()) if is_ordered else None
    return (
        steps,
        returns,
        Account(len(order), episodes, int(terminated.sum()), ignored, len(order) - len(steps.is_last)),
    )


class _Reader:
    """Reads each log's columns, and joins them end to end.

    Attributes:
        ignored: The names of the columns that have no role.
        names: The log's own name for each role that one column fills.
    """

    def __init__(self, group: Group, seen: Sequence[Leaf], mapping: ColumnMap) -> None:
        self._group, self._seen, self._mapping = group, seen, mapping
        self._sources: list[str] = []
        self._codes: dict[str, dict[Any, int]] = {role: {} for role in (*_LABELS, FOLDED_EPISODE)}
        self.ignored: list[str] = []
        self.names: dict[str, str] = {}

    def read_all(self, sources: Sequence[Any]) -> dict[str, Array]:
        parts: list[dict[str, Array]] = []
        for source in sources:
            parts.append(part := self._read(source))
            part[SITTING] = part[SITTING] + (parts[-2][SITTING][-1] + 1 if len(parts) > 1 else 0)
            for role in sorted(part.keys() ^ parts[0].keys())[:1]:
                raise UsageError(f"Of {self._sources[0]} and {self._sources[-1]}, only one has the column {role!r}.")
        columns = {name: _joined([part.pop(name) for part in parts]) for name in list(parts[0])}
        self._rows, self._files = columns[_ROW], columns[_FILE]
        return columns

    def where(self, *rows: int) -> str:
        if not rows:
            return self._sources[0] if len(self._sources) == 1 else f"The log in {self._sources[0]} and the others"
        (file, row), (other_file, other) = ((self._sources[self._files[at]], self._rows[at]) for at in rows)
        return f"{file}: rows {row:,} and {other:,}" + ("" if other_file == file else f" of {other_file}")

    def _read(self, source: Any) -> dict[str, Array]:
        is_csv = isinstance(source, Path) and source.suffix.lower() not in frames.SUFFIXES
        log = CsvFile(source, partial(rank_header, mapping=self._mapping)) if is_csv else frames.Frame(source)
        found = Columns(log.source, log.names, self._mapping, self._group)
        fields = self._find_fields(found)
        singles = {
            role: found.single(role) for role in (REWARD, STEP, STEP_OR_TIME, TIME, OUTSIDE_SPACE, *_FLAGS, *_LABELS)
        }
        places = {role: place for role, place in singles.items() if place is not None}
        known = fields[self._group.action.leaves[0].name][1][0]
        floats = {place for leaf, at in fields.values() if len(at) > 1 and leaf.dtype.kind == "f" for place in at}
        floats |= {places[role] for role in (REWARD, STEP) if role in places}
        table = log.table(found.used, known, floats - {known})
        self.ignored += found.ignored + [log.names[place] for place in _keep_one_clock(table, places)]
        self.names |= {role: log.names[place] for role, place in places.items()}

        count = len(table.rows)
        columns = {_ROW: table.rows, _FILE: np.full(count, len(self._sources), np.int32), SITTING: table.sittings}
        self._sources.append(log.source)
        is_excused = table.flags(places[OUTSIDE_SPACE]) if OUTSIDE_SPACE in places else np.zeros(count, bool)
        for name, (leaf, at) in fields.items():
            columns[name], is_present = read_field(table, leaf, at, is_excused, may_lack=name.startswith(_NEXT))
            if name.startswith(_NEXT):
                columns[_HAS_NEXT] = columns.get(_HAS_NEXT, True) & is_present
        for role, place in places.items():
            if role in _LABELS:
                columns |= self._numbered(role, *table.labels(place))
            elif role == TIME:
                columns[TIME], *kind = table.times(place)
                columns |= {name: np.full(count, is_so) for name, is_so in zip((IS_NUMBER, IS_DATE), kind, strict=True)}
            elif role != OUTSIDE_SPACE:
                columns[role] = table.flags(place) if role in _FLAGS else table.numbers(place)
        table.require_one_decimal_mark()
        return columns

    def _find_fields(self, found: Columns) -> dict[str, tuple[Leaf, list[int]]]:
        fields = {}
        for role, leaves in ((OBS, self._seen), (ACTION, self._group.action.leaves)):
            for leaf in leaves:
                places = found.field(role, leaf)
                fields[leaf.name] = leaf, [] if places == [] else found.require(leaf.column_names[0], places)
        following = {leaf: found.field(NEXT_OBS, leaf) for leaf in self._seen}
        for leaf, places in following.items() if any(following.values()) else ():
            fields[_NEXT + leaf.name] = leaf, found.require(f"next_{''.join(leaf.column_names[:1])}", places)
        if (size := mask_size(self._group.action)) and self._group.mask_source != "observation":
            mask = Dense(MASK, (), spaces.Box(0, 1, (size,), bool))
            fields |= {MASK: (mask, places)} if (places := found.field(MASK, mask)) else {}
        return fields

    def _numbered(self, role: str, codes: Array, labels: Sequence[bytes]) -> dict[str, Array]:
        """Labels as numbers, in the order in which they first come. Their bytes count, whatever their encoding."""
        kinds: dict[str, Sequence[Any]] = {role: labels}
        if role == EPISODE:
            kinds[FOLDED_EPISODE] = [label.decode(errors="surrogateescape").casefold() for label in labels]
        return {
            kind: np.fromiter((self._code(kind, one) for one in names), np.int32).take(codes)
            for kind, names in kinds.items()
        }

    def _code(self, kind: str, label: Any) -> int:
        return self._codes[kind].setdefault(label, len(self._codes[kind]))


def _keep_one_clock(table: Table, places: dict[str, int]) -> list[int]:
    """Leaves the place of the step among the roles, or else that of the time. Gives the places of any others."""
    clocks = {role: places.pop(role) for role in (STEP, TIME, STEP_OR_TIME) if role in places}
    if (
        STEP_OR_TIME in clocks
        and STEP not in clocks
        and (counts := table.whole_numbers(clocks[STEP_OR_TIME])) is not None
    ):
        rises = np.diff(np.unique(counts))
        clocks = {STEP: clocks.pop(STEP_OR_TIME)} | clocks if 2 * (rises == 1).sum() > len(rises) else clocks
    for role, place in list(clocks.items())[:1]:
        places[STEP if role == STEP else TIME] = place
    return list(clocks.values())[1:]


def _joined(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _terminated(columns: Mapping[str, Array]) -> Array:
    """`done` marks either kind of end. It is taken for termination unless another column says otherwise."""
    never = np.zeros(len(columns[_ROW]), bool)
    return columns.get(TERMINATED, columns.get(DONE, never) & ~columns.get(TRUNCATED, never))


def _with_next(columns: Mapping[str, Array], name: str) -> Array:
    return _joined([columns[one] for one in (name, _NEXT + name) if one in columns])


def _with_next_observations(
    columns: Mapping[str, Array], seen: Sequence[Leaf], structure: Structure
) -> tuple[Array, Array, Array, bool]:
    """The ends and the gaps, the rows whose own next observation is used, and whether the rows form episodes at all."""
    order, ends, gaps, _ = structure
    is_present, leads_on = columns[_HAS_NEXT][order], _leads_to(columns, seen, order, np.roll(order, -1))
    breaks, has_labels = is_present & ~leads_on & ~ends, EPISODE in columns or STEP in columns
    is_flagged = np.any([columns[role][order] for role in (TERMINATED, TRUNCATED, DONE) if role in columns], 0)
    leads_back = is_present & ~leads_on & ~is_flagged & _leads_to(columns, seen, order, np.roll(order, 1))
    # With no labels, a row that leads nowhere may just end an episode that has no flag.
    is_ordered = {EPISODE, STEP} <= columns.keys() or (
        leads_back.mean() <= _SELDOM and breaks.sum() <= (_SELDOM if has_labels else 0.5) * (~ends).sum()
    )
    # A logger that runs after the env has reset itself records the next episode's start, which is no next observation.
    is_reset = ends & leads_on & (np.arange(len(order)) < len(order) - 1)
    has_reset = is_ordered and is_reset.sum() == ends.sum() - 1 > 0
    own_next = is_present & ~(is_reset & has_reset)
    return (
        (ends, gaps | breaks, own_next, bool(is_ordered))
        if has_labels
        else (ends | breaks, gaps, own_next, bool(is_ordered))
    )


def _leads_to(columns: Mapping[str, Array], seen: Sequence[Leaf], rows: Array, others: Array) -> Array:
    """Whether each row's next observation is the other row's observation."""
    is_same = np.ones(len(rows), bool)
    for leaf in seen:
        after, theirs = columns[_NEXT + leaf.name][rows], columns[leaf.name][others]
        if after.dtype == object:
            is_same &= [pickle.dumps(one) == pickle.dumps(other) for one, other in zip(after, theirs, strict=True)]
        else:
            is_same &= np.isclose(after, theirs, rtol=1e-6, atol=0).reshape(len(rows), -1).all(1)
    return is_same


def _require_rewards_in_steps(rewards: Array, ends: Array, where: str) -> None:
    if rewards[ends].any() and not rewards[~ends].any():
        raise UsageError(
            f"{where} has no end flag, and all of its rewards are in the last rows of its episodes. Such a row is a "
            "step only if its episode terminated there, or if it has a next observation. Add a column terminated or "
            'next_obs, or name one with columns=. For BC, which needs no rewards, columns={"reward": None} also does.'
        )
