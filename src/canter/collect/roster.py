"""The policies that act for one group of agents, and who sits where."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from canter.data.ragged import Array
from canter.nets.model import Model

RANDOM, RANDOM_POLICY = 0, "random"
"""The number and the name of the policy that acts at random."""

DEFAULT_POLICY = "default"


class News(NamedTuple):
    """What an actor needs to catch up with a roster."""

    params: dict[int, Array]
    """Flat parameters, by number, of the policies that have changed."""
    removed: list[int]
    seats: Array
    """`[N]`: the policy for each column, from its env's next reset."""


class Roster:
    """Policies of one model. A policy's number is never used again, so any batch can name its policies.

    Attributes:
        version: Rises with every change.
    """

    def __init__(self, model: Model, columns: int) -> None:
        self.model = model
        self.names = [RANDOM_POLICY]
        self.numbers: dict[str, int] = {}
        self._params: dict[int, tuple[int, Array]] = {}
        self._removed: dict[int, int] = {}
        self._seats = np.zeros(columns, np.int32)
        self.version = 0

    def put(self, name: str, flat: Array) -> None:
        if name not in self.numbers:
            self.numbers[name] = len(self.names)
            self.names.append(name)
        self.version += 1
        self._params[self.numbers[name]] = self.version, flat

    def remove(self, name: str) -> None:
        self.version += 1
        number = self.numbers.pop(name)
        del self._params[number]
        self._removed[number] = self.version
        self._seats = np.where(self._seats == number, RANDOM, self._seats)

    def seat(self, names: Sequence[str | None]) -> None:
        """A policy for every column. None acts at random."""
        self.version += 1
        self._seats = np.array([RANDOM if name is None else self.numbers[name] for name in names], np.int32)

    def news(self, since: int, columns: slice) -> News:
        return News(
            {number: flat for number, (version, flat) in self._params.items() if version > since},
            [number for number, version in self._removed.items() if version > since],
            self._seats[columns],
        )
