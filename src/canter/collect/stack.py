"""Many policies of one model, held as one array and run together."""

from collections.abc import Callable

import numpy as np

from canter.data.ragged import Array, Field
from canter.nets.model import Forward, Model
from canter.nets.ops import NUMPY

Fields = dict[str, Field]
Team = tuple[Array, Forward]
"""Columns `[R]` or `[P, R]`, and the function that acts for them."""

_FEW = 2
_MOST_REPEATS = 32


class Stack:
    """Flat parameters `[capacity, size]`, a row for each policy. The array doubles when it is full."""

    def __init__(self, model: Model) -> None:
        self._model, self._packing = model, model.packing
        self._rows = np.zeros((1, self._packing.size), np.float32)
        self._constant_places = model.head.constant(np, self._packing.unpack(np.arange(self._packing.size))).astype(int)
        self._free = [0]
        self._row_of: dict[int, int] = {}

    def put(self, number: int, flat: Array) -> None:
        if number not in self._row_of:
            if not self._free:
                self._free = list(range(2 * len(self._rows) - 1, len(self._rows) - 1, -1))
                self._rows = np.concatenate([self._rows, np.zeros_like(self._rows)])
            self._row_of[number] = self._free.pop()
        self._rows[self._row_of[number]] = flat

    def drop(self, number: int) -> None:
        if number in self._row_of:
            self._free.append(self._row_of.pop(number))

    def constants(self, seats: Array) -> Array:
        """`[N, constants]`: the head's constant for each column."""
        rows = np.array([self._row_of.get(number, 0) for number in seats.tolist()])
        return self._rows[rows[:, None], self._constant_places]  # type: ignore[no-any-return]

    def seated(self, seats: Array) -> tuple[Array, Array]:
        """The parameters `[P, size]` of the seated policies, and each column's place among them, or -1."""
        rows = np.array([self._row_of.get(number, -1) for number in seats.tolist()])
        used = np.unique(rows[rows >= 0])
        return self._rows[used], np.where(rows >= 0, used.searchsorted(rows), -1)

    def _params(self, number: int, rows: int | None) -> Fields:
        """If it always acts on `rows` rows, vectors are repeated that often, which spares NumPy a broadcast."""
        params = self._packing.unpack(self._rows[self._row_of[number]])
        if rows is None or rows > _MOST_REPEATS or not self._model.features.stackable:
            return params
        return {name: array[None].repeat(rows, 0) if array.ndim == 1 else array for name, array in params.items()}

    def teams(self, seats: Array, bind: Callable[[Fields], Forward], all_act: bool) -> list[Team]:
        """Divides the seated columns so that few calls serve them all, however many policies there are.

        Policies with about as many columns form one team, padded by repeating a column. Their
        parameters are gathered here, once, and not on every step.
        """
        columns_of: dict[int, list[int]] = {}
        for column, number in enumerate(seats.tolist()):
            if number in self._row_of:
                columns_of.setdefault(number, []).append(column)
        if len(columns_of) <= _FEW or not self._model.features.stackable:
            return [
                (np.array(columns), bind(self._params(number, len(columns) if all_act else None)))
                for number, columns in columns_of.items()
            ]
        by_size: dict[int, list[int]] = {}
        for number, columns in columns_of.items():
            by_size.setdefault((len(columns) - 1).bit_length(), []).append(number)
        teams = []
        for numbers in by_size.values():
            own = [columns_of[number] for number in numbers]
            most = max(map(len, own))
            params = self._packing.unpack_stack(self._rows[[self._row_of[number] for number in numbers]])
            grid = np.array([columns + columns[:1] * (most - len(columns)) for columns in own])
            teams.append((grid, self._model.bind(NUMPY, params)))
        return teams
