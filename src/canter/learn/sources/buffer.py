"""One policy's past transitions."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from canter.data.group import TERMINATED, TRUNCATED
from canter.data.layout import Leaf
from canter.data.ragged import Array, Field
from canter.learn.sources.device_table import DeviceTable
from canter.learn.sources.experience import Experience

if TYPE_CHECKING:
    from _typeshed import SupportsGetItem

_ROWS_PER_COPY = 4096
_NONE = np.zeros(0, np.int64)


class Drawn(NamedTuple):
    """K windows of up to L steps each. Past the end of a window, its last step is repeated.

    Attributes:
        inputs: `[2 * K, ...]`: where each starts, then where each ends. If asked for, `[K * (L - 1), ...]` follow:
            the observations on the way. Any others that were asked for come last.
        columns: `[K, L, ...]`, by name.
        valid: `[K, L]`, the real steps: fewer than L where an episode ended, or its next step has not happened yet.
        slots: `[K, L]`, where each step is in the buffer.
    """

    inputs: dict[str, Field]
    columns: dict[str, Array]
    valid: Array
    slots: Array

    @property
    def steps(self) -> Array:
        return self.valid.sum(1)  # type: ignore[no-any-return]

    @property
    def terminated(self) -> Array:
        return np.asarray((self.columns[TERMINATED] & self.valid).any(1))


class ReplayBuffer:
    """A ring of `capacity` transitions that holds each observation once, in its own dtype.

    A transition's next observation is normally that of the slot that `next` points to. Where no
    later transition starts from it, at the end of an episode or of what has been collected, it is
    in a small store of spares, and `next` is the complement of its place there. A slot is always
    overwritten before the one it points to. Sets are held unpadded, one cell each.

    All of it is in the host's memory. Some fields may be on a device as well, and are then drawn there.

    Args:
        columns: The dtype, with any shape, of each output of a step to keep. `TERMINATED` always is.
    """

    def __init__(self, leaves: Sequence[Leaf], columns: Mapping[str, np.dtype[Any]], capacity: int) -> None:
        self._leaves, self.capacity = leaves, capacity
        # The system commits these pages only as they are written. Zeros would touch them, in all but huge arrays.
        self._inputs = {leaf.name: np.empty((capacity, *leaf.shape), leaf.dtype) for leaf in leaves}
        self._spares = {leaf.name: np.zeros((0, *leaf.shape), leaf.dtype) for leaf in leaves}
        self._rows = {
            name: np.empty(capacity, dtype) for name, dtype in {**columns, TERMINATED: np.dtype(bool)}.items()
        }
        self._next = np.empty(capacity, np.int64)
        self._previous = np.empty(capacity, np.int32)  # It holds only while that slot's `next` points back.
        self._run_left = np.empty(capacity, np.int32)  # How many of the slots after each hold its episode's next steps.
        self._free: list[int] = []
        self._tails: dict[int, int] = {}  # For each column with an open episode, the number of its newest transition.
        self._on_device: dict[str, DeviceTable] = {}
        self.added = 0

    def add_column(self, name: str, dtype: np.dtype[Any]) -> None:
        """Keeps one more output of each step. It is 0 in the transitions that are already here."""
        self._rows[name] = np.zeros(self.capacity, dtype)

    def keep_on(self, device: Any, names: Sequence[str]) -> None:
        """Keeps these dense fields on `device` too. The buffer must still be empty."""
        self._on_device = {name: DeviceTable(self._inputs[name], device) for name in names}

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, experience: Experience) -> None:
        first = max(experience.rows - self.capacity, 0)
        rows = np.arange(first, experience.rows)
        numbers = self.added + rows - first
        slots, is_last = numbers % self.capacity, ~experience.linked[rows]
        evicted = self._next[slots[numbers >= self.capacity]]
        self._free += (~evicted[evicted < 0]).tolist()
        self.added += len(rows)
        self._previous[slots] = np.roll(slots, 1)

        for row in rows[experience.continues[rows]].tolist():
            tail = self._tails.get(int(experience.column[row]), -1)
            if tail >= self.added - len(self):
                self._free.append(~int(self._next[tail % self.capacity]))
                self._next[tail % self.capacity] = slots[row - first]
                self._previous[slots[row - first]] = tail % self.capacity
        for column in np.unique(experience.column).tolist():
            self._tails.pop(column, None)
        is_tail = is_last & ~(experience.outputs[TERMINATED] | experience.outputs[TRUNCATED])[rows]
        self._tails.update(zip(experience.column[rows][is_tail].tolist(), numbers[is_tail].tolist(), strict=True))

        spares = self._claim(int(is_last.sum()))
        self._next[slots] = (slots + 1) % self.capacity
        self._next[slots[is_last]] = ~spares
        self._run_left[slots] = _distance_to_next(is_last)
        for name, array in self._rows.items():
            array[slots] = experience.outputs[name][rows]
        for leaf in self._leaves:
            cells = leaf.unpack(experience.inputs[leaf.name])
            self._inputs[leaf.name][slots] = cells[first : experience.rows]
            self._spares[leaf.name][spares] = cells[experience.next[rows][is_last]]
        for name, table in self._on_device.items():
            table.write(slots, self._inputs[name][slots])

    def note_gap(self) -> None:
        """Some experience has been missed, so the next must not be joined on to what is here."""
        self._tails.clear()

    def drop_first(self, count: int) -> None:
        """Forgets the first transitions, to which no others may be joined. A full ring does so as it goes round."""
        if count <= 0 or self.added > self.capacity:
            return
        dropped, size = self._next[:count], self.added - count
        self._free += (~dropped[dropped < 0]).tolist()
        for array in (*self._inputs.values(), *self._rows.values(), self._next, self._previous, self._run_left):
            array[:size] = array[count : self.added]
        self._next[:size] -= count * (self._next[:size] >= 0)
        self._previous[:size] = np.maximum(self._previous[:size] - count, 0)
        self._tails, self.added = {column: tail - count for column, tail in self._tails.items()}, size
        self._copy_to_device()

    def draw(
        self, rng: np.random.Generator, count: int, length: int, between: bool = False, recency: float = 0
    ) -> Drawn:
        """Draws with replacement. The newest share `s` of the buffer gets `s ** (1 / (1 + recency))` of the draws."""
        if not recency:
            return self.windows(rng.integers(len(self), size=count), length, between)
        ages = (len(self) * rng.random(count) ** (1 + recency)).astype(np.int64)
        return self.windows((self.added - 1 - ages) % self.capacity, length, between)

    def windows(self, first: Array, length: int, between: bool = False, more: Array = _NONE) -> Drawn:
        """Those that start at these slots. `between` asks for the observations on the way, and `more` for others."""
        slots, valid = np.empty((len(first), length), np.int64), np.ones((len(first), length), bool)
        slots[:, 0] = last = first
        for step in range(1, length):
            following = self._next[last]
            valid[:, step] = goes_on = following >= 0
            slots[:, step] = last = np.where(goes_on, following, last)
        places = np.concatenate([first, self._next[last], slots[:, 1 : length if between else 1].ravel(), more])
        columns = {name: column.take(slots, 0) for name, column in self._rows.items()}
        return Drawn(self._observations(places), columns, valid, slots)

    def _observations(self, places: Array) -> dict[str, Field]:
        """A place is a slot, or the complement of a spare."""
        slots, spare, inputs = np.maximum(places, 0), (places < 0).nonzero()[0], {}
        for leaf in self._leaves:
            spares = self._spares[leaf.name][~places[spare]]
            if leaf.name in self._on_device:
                inputs[leaf.name] = self._on_device[leaf.name].take(slots, spare, spares)
                continue
            cells = self._inputs[leaf.name].take(slots, 0)
            cells[spare] = spares
            inputs[leaf.name] = leaf.pack(cells)
        return inputs

    def before(self, slots: Array) -> Array:
        """The slot of the step before each, or its own if the buffer has none."""
        earlier = self._previous[slots]
        return np.where(self._next[earlier] == slots, earlier, slots)

    def after(self, places: Array) -> Array:
        """The place of the observation after each. None comes after a spare, which stays as it is."""
        return np.where(places >= 0, self._next[np.maximum(places, 0)], places)

    def following(self, name: str, slots: Array) -> Array:
        """A dense field of the next observation of each."""
        places = self._next[slots]
        values = self._inputs[name].take(np.maximum(places, 0), 0)
        values[places < 0] = self._spares[name][~places[places < 0]]
        return values

    def later(self, rng: np.random.Generator, slots: Array) -> Array:
        """For each, a slot drawn uniformly from itself and the later steps of its episode.

        An episode lies in one run of slots for each round that it lasted. Going through the runs, each replaces the
        choice with the chance of its share of all the steps so far.
        """
        chosen, seen, going, starts = slots.copy(), np.zeros(len(slots), np.int64), np.arange(len(slots)), slots
        while len(going):
            length = self._run_left[starts] + 1
            seen[going] += length
            place = rng.integers(seen[going])
            chosen[going] = np.where(place < length, (starts + place) % self.capacity, chosen[going])
            starts = self._next[(starts + length - 1) % self.capacity]
            going, starts = going[starts >= 0], starts[starts >= 0]
        return chosen

    def _claim(self, count: int) -> Array:
        """Free places among the spares, whose store doubles when it runs out."""
        if (lacking := count - len(self._free)) > 0:
            size = len(self._spares[self._leaves[0].name])
            grown = min(max(size + lacking, 2 * size), self.capacity)
            for name, old in self._spares.items():
                self._spares[name] = np.zeros((grown, *old.shape[1:]), old.dtype)
                self._spares[name][:size] = old
            self._free[:0] = range(grown - 1, size - 1, -1)
        return np.array([self._free.pop() for _ in range(count)], np.int64)

    def tensors(self) -> dict[str, Array]:
        """The contents, as views where they are dense."""
        size, following = len(self), self._next[: len(self)]
        spares = int(~following.min()) + 1 if size else 0
        tensors = {name: array[:size] for name, array in self._rows.items()}
        tensors |= {"next": following, "added": np.array(self.added)}
        for store, arrays, used in (("inputs", self._inputs, size), ("spares", self._spares, spares)):
            for leaf in self._leaves:
                parts = leaf.to_arrays(arrays[leaf.name][:used])
                tensors |= {f"{store}/{leaf.name}/{number}": part for number, part in enumerate(parts)}
        return tensors

    def restore(self, tensors: "SupportsGetItem[str, Array]") -> None:
        """Fills an empty replay from `tensors`. Episodes that were open stay where they stopped."""
        self.added = int(tensors["added"])
        for name, array in (self._rows | {"next": self._next}).items():
            array[: len(self)] = tensors[name]
        following = self._next[: len(self)]
        if len(self) and not -self.capacity <= following.min() <= following.max() < len(self):
            raise ValueError("the replay points outside itself")
        self._previous[: len(self)] = 0
        self._previous[following[following >= 0]] = (following >= 0).nonzero()[0]
        is_last = following != np.arange(1, len(self) + 1)
        self._run_left[: len(self)] = _distance_to_next(is_last)
        taken = set((~following[following < 0]).tolist())
        self._claim(max(taken, default=-1) + 1)
        self._free = sorted(set(range(max(taken, default=-1) + 1)) - taken, reverse=True)
        for store, arrays in (("inputs", self._inputs), ("spares", self._spares)):
            for leaf in self._leaves:
                cells = leaf.from_arrays(tensors[f"{store}/{leaf.name}/{number}"] for number in itertools.count())
                arrays[leaf.name][: len(cells)] = cells
        self._copy_to_device()

    def _copy_to_device(self) -> None:
        for name, table in self._on_device.items():
            for slots in np.split(np.arange(len(self)), range(_ROWS_PER_COPY, len(self), _ROWS_PER_COPY)):
                table.write(slots, self._inputs[name][slots])


def _distance_to_next(marks: Array) -> Array:
    """From each place to the first that is marked, at or after it. The last place must be."""
    places, marked = np.arange(len(marks)), marks.nonzero()[0]
    return marked[marked.searchsorted(places)] - places
