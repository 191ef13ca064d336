"""Measures how a policy's continuous actions move from step to step, which shows a control that chatters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from canter.data.group import Group
from canter.data.ragged import Array
from canter.data.trajectory import Trajectory


class Movement(NamedTuple):
    """Sums over some steps, `[width]` each. There are no columns unless one agent takes a `Box` action.

    Attributes:
        steps: Those that were counted: all but an episode's first two.
        change: The absolute change from the step before.
        reversals: The changes that went against the one before.
    """

    steps: Array
    change: Array
    reversals: Array

    @classmethod
    def total(cls, parts: Sequence["Movement"]) -> "Movement":
        return cls(*np.sum(parts, 0))


class Movements:
    """Adds up the movement in each of some envs, which all start an episode at the first step."""

    def __init__(self, group: Group, envs: int) -> None:
        space, self._name = group.action.space, group.action.leaves[0].name
        width = int(np.prod(space.shape)) if isinstance(space, spaces.Box) and not group.multi_agent else 0
        self._last, self._sums = np.zeros((0, envs, width)), np.zeros((3, envs, width))

    def add(self, trajectory: Trajectory) -> None:
        if not self._sums.size:
            return
        actions = np.concatenate([self._last, trajectory.outputs[self._name].reshape(-1, *self._last.shape[1:])])
        changes, self._last = np.diff(actions, axis=0), actions[-2:]
        now, before = changes[1:], changes[:-1]
        self._sums = self._sums + np.stack([np.ones_like(now), abs(now), now * before < 0]).sum(1)

    def of(self, env: int) -> Movement:
        """So far. It is asked for when that env's episode ends."""
        return Movement(*self._sums[:, env])
