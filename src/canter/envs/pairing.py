"""Has groups of envs play the same episodes, so that a learner can tell an episode's luck from an action's effect."""

import contextlib
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from canter.envs.global_random import fingerprint, restoring_globals
from canter.envs.step_timer import Step

GROUP_SIZE = 4


class Pairing(NamedTuple):
    """The envs of a group get the same seed for their n-th reset in a round of `round_steps` steps.

    So envs whose episodes differ in length come together again in each round, and none ever waits for another.
    """

    seed: int
    round_steps: int

    def episode_seed(self, env: int, round_number: int, nth: int) -> int:
        entropy = [self.seed, env // GROUP_SIZE, round_number, nth]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)


class PairedEnv:
    """Seeds one env's resets. While the env is seen to draw on a global generator in `step`, it seeds those too.

    Args:
        own_process: Whether the global generators are a worker's. The user's own get their state back.
    """

    def __init__(self, pairing: Pairing, index: int, own_process: bool) -> None:
        self._pairing, self._index = pairing, index
        self._guard: Callable[[], Any] = contextlib.nullcontext if own_process else restoring_globals
        self._round, self._nth, self._seed, self._age = -1, 0, 0, 0
        self._episodes, self._has_drawn = 0, False

    @property
    def seeds_steps(self) -> bool:
        """Its first paired episode shows whether the env's steps need that."""
        return self._episodes == 1 or self._has_drawn

    def reset(self, steps: int, reset: Callable[[int], Any]) -> Any:
        """`steps` counts those since pairing began, with the one that has just ended the episode."""
        now = (steps - 1) // self._pairing.round_steps
        self._round, self._nth, self._episodes = now, self._nth + 1 if now == self._round else 1, self._episodes + 1
        self._seed, self._age = self._pairing.episode_seed(self._index, now, self._nth), 0
        with self._guard():
            self._seed_globals()
            return reset(self._seed)

    def step(self, step: Step, action: Any) -> Any:
        """Each step has its own seed, so the envs stay together even if one has drawn more numbers than another."""
        self._age += 1
        with self._guard():
            self._seed_globals()
            before = None if self._has_drawn else fingerprint()
            result = step(action)
            self._has_drawn = self._has_drawn or fingerprint() != before
        return result

    def _seed_globals(self) -> None:
        random.seed(self._age << 32 | self._seed)
        np.random.seed([self._seed, self._age, 1])  # Without the 1, the two generators would draw the same numbers.
