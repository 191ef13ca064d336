"""Which of a log's columns hold what: by canter's names, by those of other libraries, or by the user's `columns`."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from canter.data.group import REWARD, TERMINATED, TRUNCATED, Group
from canter.data.layout import Dense, Leaf
from canter.errors import UsageError, suggest

OBS, NEXT_OBS, ACTION, MASK = "obs", "next_obs", "action", "mask"
EPISODE, ENV, AGENT, STEP, TIME, DONE, START = "episode", "env", "agent", "step", "time", "done", "episode_start"
OUTSIDE_SPACE = "outside_space"
STEP_OR_TIME = "timestep"
"""A column that is the step if it counts in ones, and otherwise the time."""

NAMES = {  # Each role's own name comes first, and the first that a log has is the one that is read.
    OBS: "observation observations state states",
    NEXT_OBS: "next_observation next_observations next_state next_states obs_next new_obs",
    ACTION: "actions act",
    MASK: "action_mask action_masks",
    REWARD: "rewards rew",
    TERMINATED: "terminal terminals termination terminations terminateds is_terminal",
    TRUNCATED: "truncation truncations truncateds timeout timeouts timelimit_truncated episode_terminals is_last",
    DONE: "dones",
    START: "episode_starts is_first",
    EPISODE: "episode_id episode_index episodes eps_id ep trajectory trajectory_id traj_id",
    ENV: "env_id env_index env_idx",
    AGENT: "agent_id",
    STEP: "steps step_id step_index frame_index",
    STEP_OR_TIME: "time_step t",
    TIME: "timestamp datetime date_time date",
    OUTSIDE_SPACE: "",
}
"""For each role, the names that Gym, D4RL, d3rlpy, Stable-Baselines3 and others have for it."""

ColumnMap = Mapping[str, str | Sequence[str] | None]

_MARKS = re.compile(r"[\W_]+")


def _key(name: str) -> str:
    """The same for `obs[0]`, `Obs_0` and `obs.0`."""
    return _MARKS.sub("_", name.casefold()).strip("_")


def _role_of(name: str) -> str | None:
    return role if (role := re.split(r"[.\[]", name)[0]) in NAMES else None


def rank_header(names: Sequence[str], mapping: ColumnMap) -> int:
    """1 if some names have a column for the action, and 2 if they have one for the observation too."""
    keys = {_key(name) for name in names}

    def has(role: str) -> bool:
        pairs = [(ours, one) for ours, theirs in mapping.items() for one in _listed(theirs)]
        mapped = [one for pair in pairs for ours, one in (pair, pair[::-1]) if _role_of(ours) == role]
        stems = re.compile(rf"({'|'.join([role, *NAMES[role].split()])})($|_|\d)")
        return any(map(stems.match, keys)) or any(
            _key(part) in keys for one in mapped for part in (one, *one.split(","))
        )

    return (1 + has(OBS)) if has(ACTION) else 0


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [] if names is None else list(map(str, names)) if isinstance(names, list | tuple) else [str(names)]


class Columns:
    """Finds the places of a log's columns, in time that does not depend on how many it has.

    Attributes:
        used: The places that have been found.
    """

    def __init__(self, source: str, names: Sequence[str], mapping: ColumnMap, group: Group) -> None:
        self._source, self._names, self.used = source, names, set[int]()
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            self._exact.setdefault(name, []).append(place)
            self._loose.setdefault(_key(name), []).append(place)
        self._left_out = {ours for ours, theirs in mapping.items() if theirs is None}
        mapped = {ours: self._place_of(theirs) for ours, theirs in self._pairs(mapping, group)}
        # A column that the user has named means only what they say.
        taken = {*mapped.values(), *(place for name in self._left_out for place in self._exact.get(name, ()))}
        for index in (self._exact, self._loose):
            index.update({name: [one for one in places if one not in taken] for name, places in index.items()})
        self._mapped = mapped

    def _pairs(self, mapping: ColumnMap, group: Group) -> Iterator[tuple[str, str]]:
        """One of canter's names and one of the log's. The user may have written them either way round."""
        for ours, theirs in mapping.items():
            names = _listed(theirs)
            could_be_reversed = len(names) == 1 and _role_of(names[0]) and self._find(ours) is not None
            if could_be_reversed and (not _role_of(ours) or self._find(names[0]) is None):
                ours, names = names[0], [ours]
            if not _role_of(ours) and (names or ours not in self._exact):
                raise UsageError(
                    f"columns has {ours!r}, which is none of canter's names: {', '.join(NAMES)}.{suggest(ours, NAMES)}"
                )
            if len(names) == 1 and self._find(names[0]) is None:  # As a flag gives a list.
                names = [name.strip() for name in names[0].split(",")]
            if len(names) == 1 and ours not in (OBS, NEXT_OBS, ACTION):
                yield ours, names[0]
            elif names:
                yield from zip(self._parts(ours, len(names), group), names, strict=True)

    def _parts(self, ours: str, count: int, group: Group) -> list[str]:
        """The names of the numbers in a whole observation or action, or in one field."""
        if ours not in (OBS, NEXT_OBS, ACTION):
            return [f"{ours}[{at}]" for at in range(count)]
        layout = group.action if ours == ACTION else group.obs
        parts = [ours + name.removeprefix(layout.name) for leaf in layout.leaves for name in leaf.column_names]
        if count == 1 and layout.is_leaf:
            return [ours]
        if count != len(parts):
            raise UsageError(
                f"columns names {count} columns for {ours}, and {layout.space} has {len(parts):,} numbers."
            )
        return parts

    def _place_of(self, name: str) -> int:
        if (place := self._find(name)) is None:
            raise UsageError(f"{self._source} has no column {name!r}, which columns names.{suggest(name, self._names)}")
        return place

    def _find(self, name: str) -> int | None:
        places = self._exact.get(name) or self._loose.get(_key(name), [])
        if len(places) > 1:
            raise UsageError(f"{self._source} has two columns called {name!r}.")
        return places[0] if places else None

    def _at(self, name: str) -> int | None:
        return self._mapped[name] if name in self._mapped else self._find(name)

    def _stems(self, role: str, field: str = "") -> list[str]:
        if role in self._left_out:
            return []
        stems = [name + field for name in (role, *NAMES[role].split())]
        is_own_name = field and role != NEXT_OBS and not field[1:].isdigit() and field[1:] not in NAMES
        return [*stems, field[1:]] if is_own_name else stems

    def single(self, role: str) -> int | None:
        """The place of a column such as the reward's, if the log has one."""
        place = next((place for stem in self._stems(role) if (place := self._at(stem)) is not None), None)
        self.used.update([] if place is None else [place])
        return place

    def field(self, role: str, leaf: Leaf) -> list[int] | None:
        """The place of each of a leaf's numbers, or of the one column that holds all of it. None if there is none."""
        size = math.prod(leaf.shape) if isinstance(leaf, Dense) else 1
        for stem in self._stems(role, f".{leaf.field_name}" if leaf.path else ""):
            whole = self._at(stem)
            places = (
                None
                if stem in self._mapped or (whole is not None and not leaf.shape)
                else self._numbered(stem, size, leaf)
            )
            if places or whole is not None:
                self.used.update(places := places or [whole])  # type: ignore[list-item]
                return places
        return None if size else []

    def _numbered(self, stem: str, size: int, leaf: Leaf) -> list[int] | None:
        for form in ("{}[{}]", "{}{}"):
            first = next((at for at in (0, 1) if self._at(form.format(stem, at)) is not None), None)
            if first is None:
                continue
            # Columns may count from 1, as in R and MATLAB. Then the last of them must be there too.
            first = first if self._at(form.format(stem, size)) is not None else 0
            if self._at(extra := form.format(stem, first + size)) is not None:
                raise UsageError(
                    f"{self._source} has a column {extra!r}, so it is for another space than {leaf.space}."
                )
            names = [form.format(stem, first + at) for at in range(size)]
            return [self.require(name, self._at(name)) for name in names]
        return None

    def require(self, name: str, found: Any) -> Any:
        if found is None:
            shown = ", ".join(map(repr, self._names[:12])) + (" and more" if len(self._names) > 12 else "")
            raise UsageError(
                f"{self._source} has no column {name!r}, which the env's spaces call for. It has {shown}. "
                "To say which of those to read, use columns= (--columns)."
            )
        return found

    @property
    def ignored(self) -> list[str]:
        return [name for place, name in enumerate(self._names) if place not in self.used and name]
