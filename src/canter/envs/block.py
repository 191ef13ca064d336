"""What every block of envs does, whichever API its envs speak."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from canter.data.group import Group
from canter.data.ragged import Array
from canter.envs.frame import Frame, Plan
from canter.envs.global_random import seeded_globals
from canter.envs.observers import find_mask, observer
from canter.envs.sampler import Sampler, Step
from canter.errors import ContractError

Actions = Sequence[Mapping[str, Array]]
"""For each group, each action leaf `[N, ...]`."""

STEP_SECONDS, RESET_SECONDS, CALLS, CURRENT_ENV = range(4)
GAUGES = 8
"""A block's gauges are one row of floats, a cache line long, that another process may read at any time."""


class Description(NamedTuple):
    """What the caller needs to know of one env."""

    groups: list[Group]
    metadata: dict[str, Any]
    render_mode: str | None


def blame(error: Exception, env: int, doing: str) -> None:
    """Makes an exception say which env it came from, and leaves its type alone."""
    if isinstance(error, ContractError):
        error.args = (f"env {env}, {doing}: {error}",)
    else:
        error.add_note(f"Raised by env {env}, in {doing}.")


class Block(ABC):
    """Envs `indices` of a pool, stepped in turn into frames, and reset when their episodes end.

    Frames can be laid out only once the spaces and masks are known, so a block starts in two
    stages: `describe`, then `attach`.
    """

    def __init__(self, envs: list[Any], indices: range, plan: Plan, *, own_process: bool) -> None:
        self.envs, self.indices, self.plan = envs, indices, plan
        self.frames: list[Frame] = []
        self._own_process = own_process
        self._gauges: Any = np.zeros(GAUGES).data
        self._first_resets: list[Any] = []
        self._unused_seed: int | None = None
        self.sampler, self._began = Sampler(envs), 0.0
        self.steps: list[Step] = [self._watched(env.step, at) for at, env in enumerate(envs)]
        """Each env's `step`. Variations on stepping swap an entry, so the loop never has to ask."""

    def describe(self, seeds: Sequence[int] | None) -> list[Description]:
        """With `seeds` the envs are reset now, since only a first info shows whether masks come with it."""
        descriptions = []
        with self._seeding(seeds[0] if seeds else None):
            for at, env in enumerate(self.envs):
                with self.visiting(at, "reset"):
                    groups = self._groups(env)
                    if seeds:
                        self._first_resets.append(self._reset(env, seeds[at], None))
                    for group in groups if seeds and self.plan.masks else ():
                        group.mask_source = find_mask(group, env, self._infos(env, self._first_resets[at]))
                metadata = dict(getattr(env, "metadata", {}))
                descriptions.append(Description(groups, metadata, getattr(env, "render_mode", None)))
        return descriptions

    def attach(self, frames: list[Frame], gauges: Array) -> None:
        self.frames, self._gauges = frames, gauges.data
        self._observe = [observer(frame, self.plan, self.envs, final=False) for frame in frames]
        self._observe_final = [observer(frame, self.plan, self.envs, final=True) for frame in frames]
        self._prepare()
        self._clear()
        for at, result in enumerate(self._first_resets):
            with self.visiting(at, "reset"):
                self._open(at, result)
        self._first_resets.clear()

    def reset(self, requests: Mapping[int, tuple[int | None, Any]], *, seed_globals: bool = True) -> None:
        """Resets the envs that `requests` names by their place in the block, each with a seed and options."""
        self._clear()
        with self._seeding(next((seed for seed, _ in requests.values() if seed is not None and seed_globals), None)):
            for at, (seed, options) in requests.items():
                self.sampler.began[at] = self.sampler.steps
                with self.visiting(at, "reset"):
                    self._open(at, self._reset(self.envs[at], seed, options))

    def step(self, actions: Any, are_split: bool = False) -> bool:
        """Steps every env once, and says whether any episode ended.

        `actions` are `Actions` or, if they `are_split`, an iterable of what each env's `step` takes.
        """
        each = actions if are_split else self._split(actions)
        sampler = self.sampler
        sampler.steps += 1
        self._began = start = perf_counter()
        ended = self._step(self.steps, each) if start < sampler.due else self._step_watched(each)
        seconds = perf_counter() - self._began
        self._gauges[STEP_SECONDS] += seconds
        if seconds > sampler.stall_above:
            sampler.note_stall(seconds)
        return ended

    def _step_watched(self, actions: Any) -> bool:
        if not self.sampler.is_warm() and self._unused_seed is None:
            return self._step(self.steps, actions)
        seed, self._unused_seed, shares = self._unused_seed, None, self._shares_acting()
        with seeded_globals(seed, borrowed=True):
            ended = self._step(self.sampler.wrap(self.steps), actions)
        self.sampler.note(shares)
        return ended

    @property
    def seconds(self) -> float:
        """The time spent so far in `step`."""
        return sum(self.env_seconds())

    def env_seconds(self) -> tuple[float, float]:
        """The time spent so far in the envs' `step` and in their `reset`."""
        return self._gauges[STEP_SECONDS], self._gauges[RESET_SECONDS]

    def pulse(self) -> tuple[float, int]:
        """How many calls of an env have been counted, and which env the latest was of."""
        return self._gauges[CALLS], int(self._gauges[CURRENT_ENV])

    def visit(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]], doing: str) -> list[Any]:
        """`function(env, *arguments[place])` for each place named."""
        results = []
        for at, own in arguments.items():
            with self.visiting(at, doing):
                results.append(function(self.envs[at], *own))
        return results

    @contextmanager
    def visiting(self, at: int, doing: str) -> Iterator[None]:
        self._beat(at)
        try:
            yield
        except Exception as error:
            blame(error, self.indices[at], doing)
            raise

    def close(self) -> None:
        envs, self.envs = self.envs, []
        for env in envs:
            env.close()

    def _autoreset(self, at: int) -> None:
        """Resets an env in the course of a step."""
        sampler, env, start = self.sampler, self.envs[at], perf_counter()
        self._beat(at)
        tracer = sampler.tracer if sampler.tracer and sampler.tracer.wants("reset") else None
        self._open(at, tracer.run(env, self._reset, env, None, None) if tracer else self._reset(env, None, None))
        sampler.began[at] = sampler.steps
        sampler.resets += 1
        seconds = perf_counter() - start
        self._gauges[RESET_SECONDS] += seconds
        self._began += seconds  # So that it does not count as stepping too.

    def _shares_acting(self) -> list[float]:
        """For each env: of the most agents that can act in one step, the part that will in the next."""
        return [1.0] * len(self.envs)

    def _clear(self) -> None:
        for frame in self.frames:
            frame.ended = []
            frame.terminated.fill(False)
            frame.truncated.fill(False)

    def _seeding(self, seed: int | None) -> Any:
        # In the user's process, an env may first touch the global generators in `step`: offer it the seed again there.
        if seed is not None and not self._own_process:
            self._unused_seed, self.sampler.due = seed + 1, 0.0
        return seeded_globals(seed, borrowed=not self._own_process)

    def _beat(self, at: int) -> None:
        self._gauges[CALLS] += 1
        self._gauges[CURRENT_ENV] = self.indices[at]

    def _watched(self, step: Step, at: int) -> Step:
        def watched(action: Any) -> Any:
            self._beat(at)
            return step(action)

        return watched if self.plan.pulse else step

    @abstractmethod
    def _groups(self, env: Any) -> list[Group]:
        """The env's agents, grouped by their spaces."""

    @abstractmethod
    def _reset(self, env: Any, seed: int | None, options: Any) -> Any:
        """Resets one env, and returns what `_open` and `_infos` need."""

    @abstractmethod
    def _infos(self, env: Any, result: Any) -> list[Any]:
        """The infos that a reset gave."""

    @abstractmethod
    def _prepare(self) -> None:
        """Looks up, once the frames exist, whatever `_step` would otherwise look up every time."""

    @abstractmethod
    def _open(self, at: int, result: Any) -> None:
        """Writes the start of an episode into the frames."""

    @abstractmethod
    def _split(self, actions: Actions) -> Any:
        """An iterable of what each env's `step` takes."""

    @abstractmethod
    def _step(self, steps: list[Step], actions: Any) -> bool:
        """The loop over the envs."""


def as_reward(reward: Any) -> float:
    """A reward that is not a plain number, such as an array of shape `(1,)`."""
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ContractError(f"reward: expected one number, got {reward!r}")
    return float(array.item())


def unpack(result: Any, *names: str) -> Any:
    """`result`, if it has one part for each name."""
    if not isinstance(result, tuple | list) or len(result) != len(names):
        came = f"{len(result)} values" if isinstance(result, tuple | list) else f"one {type(result).__name__}"
        raise ContractError(
            f"expected ({', '.join(names)}), got {came}. "
            "An env written for the old Gym API needs porting: see Gymnasium's migration guide"
        )
    return result
