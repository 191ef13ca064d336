"""Policies' weights on their way to acting: as the caller sends them, and as an actor holds them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.data.group import RANDOM_POLICY, Group
from canter.data.ragged import Array
from canter.nets.model import Forward, Model
from canter.nets.ops import NUMPY, Params

RANDOM = 0
"""The id of the policy that acts at random, and of a function that acts in place of any policy."""

Lineup = Mapping[Any, str | None]
"""The name of each agent's policy. None acts at random."""
ForwardPass = tuple[Array, Forward]
"""Columns `[R]` or `[P, R]`, and the function that acts for them."""

_FEW = 2
_MOST_REPEATS = 32


class WeightUpdate(NamedTuple):
    """What one group's actor lacks."""

    weights: dict[int, Array]
    """Flat, by id, of the policies that have changed. An array of bytes is a pickled callable or fixed player."""
    removed: list[int]
    policy_ids: Array | None
    """`[N]`: the policy for each column, from its env's next reset. None before the first lineups."""


class PolicySet:
    """In the caller, the weights that have been sent to act, and who plays which. Its lists have an entry per group.

    Attributes:
        names: The name of each id. An id is never used again, so any batch can name its policies.
        ids: Of the policies that there now are, by name.
        version: Rises with every change.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups, self.version = groups, 0
        self.names = [[RANDOM_POLICY] for _ in groups]
        self.clear()

    def clear(self) -> None:
        self.ids: list[dict[str, int]] = [{} for _ in self._groups]
        self._weights: list[dict[int, tuple[int, Array]]] = [{} for _ in self._groups]
        self._removed: list[dict[int, int]] = [{} for _ in self._groups]
        self._policy_ids: list[Array] = []

    def set_weights(self, weights: Sequence[Mapping[str, Array]], removed: Iterable[tuple[int, str]] = ()) -> None:
        """Removes some policies, each given by group and name. Then adds or replaces others."""
        for group, name in removed:
            if (policy_id := self.ids[group].pop(name, None)) is not None:
                self.version += 1
                del self._weights[group][policy_id]
                self._removed[group][policy_id] = self.version
        for changed, names, ids, kept in zip(weights, self.names, self.ids, self._weights, strict=True):
            for name, flat in changed.items():
                if name not in ids:
                    ids[name] = len(names)
                    names.append(name)
                self.version += 1
                kept[ids[name]] = self.version, flat

    def set_lineups(self, lineups: Sequence[Lineup]) -> None:
        """One for each env."""
        self.version += 1
        self._policy_ids = [
            np.array(
                [RANDOM if (name := lineup[a]) is None else ids[name] for lineup in lineups for a in group.agents],
                np.int32,
            )
            for group, ids in zip(self._groups, self.ids, strict=True)
        ]

    def updates(self, since: int, envs: range) -> list[WeightUpdate]:
        """For the actors of `envs`, which have version `since`."""
        return [
            WeightUpdate(
                {policy_id: flat for policy_id, (version, flat) in self._weights[at].items() if version > since},
                [policy_id for policy_id, version in self._removed[at].items() if version > since],
                self._policy_ids[at][group.columns(envs)] if self._policy_ids else None,
            )
            for at, group in enumerate(self._groups)
        ]


class WeightStack:
    """In an actor, flat weights `[capacity, size]`, a row for each policy. The array doubles when it is full."""

    def __init__(self, model: Model) -> None:
        self._model, self._packing = model, model.packing
        self._rows = np.zeros((1, self._packing.size), np.float32)
        self._constant_places = model.head.constant(np, self._packing.unpack(np.arange(self._packing.size))).astype(int)
        self._free = [0]
        self._row_of: dict[int, int] = {}

    def put(self, policy_id: int, flat: Array) -> None:
        if policy_id not in self._row_of:
            if not self._free:
                self._free = list(range(2 * len(self._rows) - 1, len(self._rows) - 1, -1))
                self._rows = np.concatenate([self._rows, np.zeros_like(self._rows)])
            self._row_of[policy_id] = self._free.pop()
        self._rows[self._row_of[policy_id]] = flat

    def drop(self, policy_id: int) -> None:
        if policy_id in self._row_of:
            self._free.append(self._row_of.pop(policy_id))

    def constants(self, policy_ids: Array) -> Array:
        """`[N, constants]`: the head's constant for each column."""
        rows = np.array([self._row_of.get(policy_id, 0) for policy_id in policy_ids.tolist()])
        return self._rows[rows[:, None], self._constant_places]  # type: ignore[no-any-return]

    def in_use(self, policy_ids: Array) -> tuple[Array, Array]:
        """The parameters `[P, size]` of the policies in use, and each column's place among them, or -1."""
        rows = np.array([self._row_of.get(policy_id, -1) for policy_id in policy_ids.tolist()])
        used = np.unique(rows[rows >= 0])
        return self._rows[used], np.where(rows >= 0, used.searchsorted(rows), -1)

    def _params(self, policy_id: int, rows: int | None) -> Params:
        """If it always acts on `rows` rows, vectors are repeated that often, which spares NumPy a broadcast."""
        params = self._packing.unpack(self._rows[self._row_of[policy_id]])
        if rows is None or rows > _MOST_REPEATS or not self._model.features.stackable:
            return params
        return {name: array[None].repeat(rows, 0) if array.ndim == 1 else array for name, array in params.items()}

    def forward_passes(self, policy_ids: Array, bind: Callable[[Params], Forward], all_act: bool) -> list[ForwardPass]:
        """Divides the columns that have a policy so that few calls serve them all, however many policies there are.

        Policies with about as many columns share one pass, padded by repeating a column. Their
        parameters are gathered here, once, and not on every step.
        """
        columns_of: dict[int, list[int]] = {}
        for column, policy_id in enumerate(policy_ids.tolist()):
            if policy_id in self._row_of:
                columns_of.setdefault(policy_id, []).append(column)
        if len(columns_of) <= _FEW or not self._model.features.stackable:
            return [
                (np.array(columns), bind(self._params(policy_id, len(columns) if all_act else None)))
                for policy_id, columns in columns_of.items()
            ]
        by_size: dict[int, list[int]] = {}
        for policy_id, columns in columns_of.items():
            by_size.setdefault((len(columns) - 1).bit_length(), []).append(policy_id)
        passes = []
        for ids in by_size.values():
            played = [columns_of[policy_id] for policy_id in ids]
            most = max(map(len, played))
            params = self._packing.unpack_stack(self._rows[[self._row_of[policy_id] for policy_id in ids]])
            grid = np.array([columns + columns[:1] * (most - len(columns)) for columns in played])
            passes.append((grid, self._model.bind(NUMPY, params)))
        return passes
