"""Short, repeatable episodes with chosen actions, from which the pilot learns what actions do. It runs in a worker."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from canter.collect.rollout_loop import Acting, ActorSpec, RolloutLoop
from canter.data.group import REWARD
from canter.data.ragged import Array, are_close, arrays_of
from canter.data.trajectory import Trajectory, join_steps
from canter.envs.base_action import base_action
from canter.envs.env_batch import EnvBatch
from canter.nets.actions.correction import Trim

_MOST_BYTES = 8192


class Course(NamedTuple):
    """The first T steps of an episode, in rows of floats.

    Attributes:
        rewards: `[T]`.
        actions: `[T, width]`.
        observations: `[T, size]`, before each action. It has no columns if they are large or are not arrays.
        has_ended: Whether the last of the steps ended the episode.
    """

    rewards: Array
    actions: Array
    observations: Array
    has_ended: bool

    def first(self, steps: int) -> "Course":
        has_ended = self.has_ended and steps >= len(self.rewards)
        return Course(self.rewards[:steps], self.actions[:steps], self.observations[:steps], has_ended)


class Part(NamedTuple):
    """Some steps of a trial. `actor(entropy)` makes what acts in them, and equal entropy gives equal noise."""

    steps: int
    entropy: int
    actor: Callable[[int], Acting]


class TrialsEndedError(Exception):
    """The trials have used up their steps or their time, or the env has failed on their actions."""


def at_random(entropy: int) -> Acting:
    """Uniformly random legal actions."""
    return None


@dataclass(frozen=True)
class Around:
    """Actions of a space with normal noise, around `centre` or, if that is None, around the base policy's action."""

    space: Any
    centre: Array | None
    deviation: Array | float = 0.0

    def __call__(self, entropy: int) -> Acting:
        rng, space = np.random.default_rng(entropy), self.space

        def act(obs: Any) -> Array:
            action = np.asarray(base_action(obs) if self.centre is None else self.centre[None])
            if not np.any(self.deviation):
                return action
            action = np.clip(action + self.deviation * rng.standard_normal(space.shape), space.low, space.high)
            return np.asarray(action if space.dtype.kind == "f" else action.round(), space.dtype)

        return act


@dataclass(frozen=True)
class Trimmed:
    """The base policy's action with a gain and an offset."""

    space: Any
    trim: Trim

    def __call__(self, entropy: int) -> Acting:
        corrected = self.trim.bind(self.space)
        return lambda obs: corrected(base_action(obs), np.float32(0))


class Trials:
    """Plays one single-agent env, within a limit of steps and seconds."""

    def __init__(self, envs: EnvBatch) -> None:
        self._envs, self.group = envs, envs.group_buffers[0].group
        self.allow(math.inf, math.inf)

    def allow(self, steps: float, seconds: float) -> None:
        """Sets the limits from now on."""
        self.steps_left, self._deadline = steps, perf_counter() + seconds

    def play(self, seed: int | None, *parts: Part) -> Course:
        """One episode, until it ends or the parts do."""
        trajectory = self.trajectory(seed, parts)
        steps, group = trajectory.steps, self.group

        def rows(fields: Sequence[Array]) -> Array:
            return np.column_stack([np.zeros((steps, 0)), *(field[:steps].reshape(steps, -1) for field in fields)])

        is_small = group.obs.dense == group.obs.leaves and group.obs.nbytes <= _MOST_BYTES
        course = Course(
            trajectory.outputs[REWARD][:, 0],
            rows([trajectory.outputs[leaf.name] for leaf in group.action.leaves]),
            rows([trajectory.inputs[leaf.name] for leaf in group.obs.leaves if is_small]),
            bool(trajectory.done[-1, 0]),
        )
        if not (np.isfinite(course.rewards).all() and np.isfinite(course.observations).all()):
            raise TrialsEndedError  # Training reports a NaN, with its place.
        return course

    def trajectory(self, seed: int | None, parts: Sequence[Part]) -> Trajectory:
        if sum(part.steps for part in parts) > self.steps_left or self._is_late():
            raise TrialsEndedError
        envs, pieces = self._envs, list[Trajectory]()
        try:
            envs.reset({0: (seed, None)})
            resets = envs.timer.resets
            with envs.last_episode():
                for steps, entropy, actor in parts:
                    loop = RolloutLoop(envs, ActorSpec([actor(entropy)], (entropy,)))
                    pieces += loop.run(steps, lambda: envs.timer.resets > resets or self._is_late())
                    if pieces[-1].done.any():
                        break
        except Exception as error:  # An env may fail on actions that training would never take.
            raise TrialsEndedError from error
        self.steps_left -= sum(piece.steps for piece in pieces)
        if self._is_late():
            raise TrialsEndedError
        return join_steps(pieces)

    def _is_late(self) -> bool:
        return perf_counter() > self._deadline

    def seeds_decide(self, seed: int, opening: Part) -> bool:
        """Whether a seed repeats an episode, and seeded episodes vary if unseeded ones do.

        Some envs go back to their first recorded day on any seed, and pairing would then show only that day.
        """

        def seen(seed: int | None) -> list[Array]:
            played = self.trajectory(seed, [opening])
            fields = [played.outputs[REWARD], *(played.inputs[leaf.name][:-1] for leaf in self.group.obs.leaves)]
            return [array for field in fields for array in arrays_of(field)]

        try:
            is_same = partial(are_close, seen(seed))
            if not is_same(seen(seed)):
                return False
            do_seeds_differ = not all(is_same(seen(seed + more)) for more in (1, 2))
            return do_seeds_differ or all(is_same(seen(None)) for _ in range(2))
        except TrialsEndedError:
            return False
