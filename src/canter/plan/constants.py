"""Tries constant actions, to find the best of them and whether a new policy should start near it."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.data.group import Group
from canter.data.ragged import Array
from canter.nets.actions.distributions import has_bounds, idle_action
from canter.plan.trials import Around, Course, Part, Trials, TrialsEndedError, at_random

_SHARES, _FINER = (1 / 512, 1 / 64, 1 / 8, 1 / 2, 1), (1 / 4, 1 / 2, 2, 4)
_LARGEST_START, _LARGEST_SIGNED_START = 1 / 8, 1 / 32
_MOST_CHOICES, _CONFIRMATIONS = 8, 3
_ERRORS, _LEAST_GAIN, _HARM_OF_NOISE = 3, 0.1, 10


class Constant(NamedTuple):
    """The best of the constant actions.

    Attributes:
        course: Its trial.
        is_start: Whether it is a small part of the action's range, and clearly beats random play and idling.
    """

    action: Array
    course: Course
    is_start: bool = False


def can_try(group: Group) -> bool:
    space = group.action.space
    if isinstance(space, spaces.Discrete):
        return space.n <= _MOST_CHOICES and not group.mask_source
    return isinstance(space, spaces.Box) and bool(has_bounds(space).all())


def best_constant(trials: Trials, seed: int, steps: int) -> Constant | None:
    """Each plays the first `steps` of the same episode. None if the trials end before each has played."""
    try:
        return _Search(trials, seed, steps).best()
    except TrialsEndedError:
        return None


class _Search:
    """A `Box`'s constants are shares of the way from the idle action to a bound. A negative share is to the lower."""

    def __init__(self, trials: Trials, seed: int, steps: int) -> None:
        self._trials, self._seed, self._steps = trials, seed, steps
        self._space: Any = trials.group.action.space
        self._tried: dict[float, Constant] = {}

    def best(self) -> Constant:
        space = self._space
        if isinstance(space, spaces.Discrete):
            return self._tried[self._best_of(range(int(space.start), int(space.start + space.n)))]
        idle = idle_action(space)
        signs = [sign for sign, bound in ((1, space.high), (-1, space.low)) if (bound != idle).any()]
        share = self._best_of([0, *(sign * share for sign in signs for share in _SHARES)])
        # With two sides, the usual start is already centred on idling, and only its noise can be too wide.
        largest = _LARGEST_START if len(signs) == 1 else _LARGEST_SIGNED_START
        if not 0 < abs(share) <= largest:
            return self._tried[share]
        try:
            share = self._best_of([share * factor for factor in _FINER])
            is_start = abs(share) <= largest and self._is_clearly_best(share, has_two_sides=len(signs) == 2)
        except TrialsEndedError:
            is_start = False
        return self._tried[share]._replace(is_start=is_start)

    def _action(self, share: float) -> Array:
        space = self._space
        if isinstance(space, spaces.Discrete):
            return np.asarray(share, space.dtype)
        idle = idle_action(space)
        action = idle + abs(share) * ((space.high if share > 0 else space.low) - idle)
        return np.asarray(action if space.dtype.kind == "f" else action.round(), space.dtype)

    def _play(self, share: float | None, seed: int) -> Course:
        """None plays at random."""
        actor = at_random if share is None else Around(self._space, self._action(share))
        return self._trials.play(seed, Part(self._steps, seed, actor))

    def _best_of(self, shares: Any) -> float:
        """Of these and of all that have been tried. The earlier wins a tie."""
        for share in shares:
            self._tried[share] = Constant(self._action(share), self._play(share, self._seed))
        return max(self._tried, key=lambda share: self._tried[share].course.rewards.sum())

    def _is_clearly_best(self, share: float, has_two_sides: bool) -> bool:
        """On other episodes than the one that chose it."""
        returns = []
        for seed in range(self._seed + 1, self._seed + 1 + _CONFIRMATIONS):
            returns.append(row := [self._play(one, seed).rewards.sum() for one in (share, 0, None)])
            if row[0] <= max(row[1:]):
                return False
        best, idle, random = np.transpose(returns)
        if (best - random).mean() < _ERRORS * (best - random).std(ddof=1) / np.sqrt(_CONFIRMATIONS):
            return False
        # Where actions only cost, as a robot's torques do at first, small ones win too. But they gain next to nothing.
        gain = (best - idle).mean()
        matters = gain > max(_LEAST_GAIN * abs(idle.mean()), _ERRORS * (best - idle).std(ddof=1))
        return not has_two_sides or bool(matters and (idle - random).mean() > _HARM_OF_NOISE * gain)
