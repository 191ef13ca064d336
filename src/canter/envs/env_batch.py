"""`EnvBatch`: the envs of one worker, stepped together, whichever API they speak."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from canter.data.group import MASK_KEY, Group, MaskSource
from canter.data.ragged import Array
from canter.envs.buffers import BatchConfig, StepBuffers
from canter.envs.bypass import bypassed
from canter.envs.contract import name_env_in
from canter.envs.global_random import seeded_globals
from canter.envs.observation_writer import ObservationWriter, has_mask, observation_writer
from canter.envs.step_timer import Step, StepTimer
from canter.errors import ContractError
from canter.profiling.sampler import Call, Samples

Actions = Sequence[Mapping[str, Array]]
"""For each group, each action leaf `[N, ...]`."""

STEP_SECONDS, RESET_SECONDS, CALLS, CURRENT_ENV = range(4)
COUNTERS = 8
"""An env batch's counters are one row of floats, a cache line long, that another process may read at any time."""


class EnvDescription(NamedTuple):
    """What the caller needs to know of one env."""

    groups: list[Group]
    metadata: dict[str, Any]
    render_mode: str | None


class EnvBatch(ABC):
    """Envs `indices` of a pool, stepped in turn into buffers, and reset when their episodes end.

    Buffers can be laid out only once the spaces and masks are known, so an env batch starts in two
    stages: `describe`, then `attach`.
    """

    def __init__(self, envs: list[Any], indices: range, config: BatchConfig, *, own_process: bool) -> None:
        self.envs, self.indices, self.config = envs, indices, config
        self.group_buffers: list[StepBuffers] = []
        self._own_process = own_process
        self._counters: Any = np.zeros(COUNTERS).data
        self._first_resets: list[Any] = []
        self._unused_seed: int | None = None
        self.timer, self._began = StepTimer(envs, self._beat), 0.0
        self._still_checked = set(range(len(envs)) if config.bypass_checks and not config.batch_size else ())
        self.steps: list[Step] = list(map(self._stepper, range(len(envs))))
        """Each env's `step`. A timeout or an autoreset mode replaces an entry, so the loop tests for neither."""

    def describe(self, seeds: Sequence[int] | None) -> list[EnvDescription]:
        """With `seeds` the envs are reset now, since only a first info shows whether masks come with it."""
        descriptions = []
        with self._seeding(seeds[0] if seeds else None):
            for at, env in enumerate(self.envs):
                with self.visiting(at, "reset"):
                    groups = self._groups(env)
                    if seeds:
                        self._first_resets.append(self._reset(env, seeds[at], None))
                    if seeds and self.config.masks:
                        result = self._first_resets[at]
                        groups = [group.replace(mask_source=self._find_mask(group, env, result)) for group in groups]
                metadata = dict(getattr(env, "metadata", {}))
                descriptions.append(EnvDescription(groups, metadata, getattr(env, "render_mode", None)))
        return descriptions

    def attach(self, group_buffers: list[StepBuffers], counters: Array) -> None:
        self.group_buffers, self._counters = group_buffers, counters.data
        self._prepare()
        self._clear()
        for at, result in enumerate(self._first_resets):
            with self.visiting(at, "reset"):
                self._open(at, result)
        self._first_resets.clear()

    def first_alone(self, seed: int) -> "EnvBatch":
        """The first env as an env batch with buffers of its own, reset with that seed. Reset it here afterwards."""
        indices = self.indices[: self.config.batch_size or 1]
        alone = type(self)(self.envs[:1], indices, self.config, own_process=self._own_process)
        alone.describe([seed])
        size = len(indices)
        buffers = [StepBuffers(one.group, self.config, size, range(size)) for one in self.group_buffers]
        alone.attach(buffers, np.asarray(self._counters))  # With the same counters, a hang is still noticed.
        return alone

    def reset(self, requests: Mapping[int, tuple[int | None, Any]], *, seed_globals: bool = True) -> None:
        """Resets the envs that `requests` names by their place in the env batch, each with a seed and options."""
        self._clear()
        with self._seeding(next((seed for seed, _ in requests.values() if seed is not None and seed_globals), None)):
            for at, (seed, options) in requests.items():
                has_played, self.timer.began[at] = self.timer.steps > self.timer.began[at], self.timer.steps
                with self.visiting(at, "reset"):
                    self._open(at, self._reset(self.envs[at], seed, _own_copy(options)))
                if has_played and at in self._still_checked:
                    self._bypass_checks(at)

    def step(self, actions: Any, are_split: bool = False) -> None:
        """Steps every env once. What came of it is in the buffers.

        `actions` are `Actions` or, if they `are_split`, an iterable of what each env's `step` takes.
        """
        timer, self._began = self.timer, perf_counter()
        if next(timer.ordinary, False):
            self._step(self.steps, actions if are_split else self._split(actions))
        else:
            self._step_watched(actions if are_split else self._split(actions))
        seconds = perf_counter() - self._began
        self._counters[STEP_SECONDS] += seconds
        if seconds > timer.stall_above:
            timer.note_stall(seconds)

    def _step_watched(self, actions: Any) -> None:
        self.timer.count_watched_step()
        if self._unused_seed is None and self.timer.is_step_to_trace(*self.env_seconds()):
            self._step_traced(actions)
        else:
            self._step_timed(actions)
        self.timer.plan_ordinary_steps()

    def _step_traced(self, actions: Any) -> None:
        steps, at = list(self.steps), self.timer.sampler.any_env()
        if not self._resets_in_step(at):
            steps[at] = partial(self._traced, "step", self.timer.stall_above, steps[at])
        self._step(steps, actions)

    def _traced(self, call: Call, stall_above: float, function: Callable[..., Any], *args: Any) -> Any:
        """What tracing adds is not counted as the env's time."""
        result = self.timer.sampler.run(call, stall_above, function, *args)
        self._began += self.timer.sampler.added
        return result

    def _resets_in_step(self, at: int) -> bool:
        """Whether the env's entry in `steps` will reset it, and not step it."""
        return False

    def samples(self) -> Samples:
        """The profile of the envs' time so far."""
        (stepping, resetting), timer = self.env_seconds(), self.timer
        ordinary = max(stepping - timer.stall_seconds, 0.0)
        seconds = {"step": ordinary, "stall": timer.stall_seconds, "reset": resetting}
        return timer.sampler.samples(seconds, timer.steps * len(self.indices))

    def _step_timed(self, actions: Any) -> None:
        if not self.timer.is_warm() and self._unused_seed is None:
            self._step(self.steps, actions)
            return
        seed, self._unused_seed, shares = self._unused_seed, None, self._fractions_acting()
        with seeded_globals(seed, borrowed=True):
            self._step(self.timer.wrap(self.steps), actions)
        self.timer.note(shares)
        self._refuse_late_masks()

    def _refuse_late_masks(self) -> None:
        """The first steps are timed, and some of the later ones. So looking here costs the others nothing."""
        groups, result = [buffers.group for buffers in self.group_buffers], self.timer.last_result
        is_unmasked = self.config.masks and any(group.has_choices and not group.mask_source for group in groups)
        if is_unmasked and has_mask(self._step_infos(result)):
            raise ContractError(
                f"{MASK_KEY} is in the info that step gives, but not in that of reset. "
                "Give it there too, or pass masks=False to ignore it."
            )

    def _step_infos(self, result: Any) -> Iterable[Any]:
        """The infos that came with what an env's `step` returned, which is None before the first."""
        return result[4:] if result else ()

    @property
    def seconds(self) -> float:
        """The time spent so far in `step`."""
        return sum(self.env_seconds())

    def env_seconds(self) -> tuple[float, float]:
        """The time spent so far in the envs' `step` and in their `reset`."""
        return self._counters[STEP_SECONDS], self._counters[RESET_SECONDS]

    def heartbeat(self) -> tuple[float, int]:
        """How many calls of an env have been counted, and which env the latest was of."""
        return self._counters[CALLS], int(self._counters[CURRENT_ENV])

    def visit(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]], doing: str) -> list[Any]:
        """`function(env, *arguments[place])` for each place named."""
        results = []
        for at, args in arguments.items():
            with self.visiting(at, doing):
                results.append(function(self.envs[at], *(map(_own_copy, args) if len(arguments) > 1 else args)))
        return results

    @contextmanager
    def visiting(self, at: int, doing: str) -> Iterator[None]:
        self._count_call(at)
        try:
            yield
        except Exception as error:
            name_env_in(error, self.indices[at], doing)
            raise

    @contextmanager
    def last_episode(self) -> Iterator[None]:
        """For a block that stops stepping when an episode ends. The env may then be spared the reset that follows."""
        yield

    def _autoreset(self, at: int) -> None:
        """Resets an env in the course of a step."""
        # Time that moves `_began` on is left out of the step that it falls in. So is what tracing adds to a reset.
        timer, start = self.timer, perf_counter() - self._began
        self._count_call(at)
        if timer.tracer and timer.tracer.wants("reset"):
            result = timer.tracer.run(self._next_episode, at)
        elif timer.resets >= timer.profile_reset_at and timer.is_reset_to_trace(*self.env_seconds()):
            result = self._traced("reset", math.inf, self._next_episode, at)
        else:
            result = self._next_episode(at)
        self._open(at, result)
        if at in self._still_checked:
            self._bypass_checks(at)
        timer.began[at] = timer.steps
        timer.count_resets(1)
        seconds = perf_counter() - self._began - start
        self._counters[RESET_SECONDS] += seconds
        self._began += seconds

    def _next_episode(self, at: int) -> Any:
        return self._reset(self.envs[at], None, None)

    def _bypass_checks(self, at: int) -> None:
        self._still_checked.remove(at)
        self.envs[at] = bypassed(self.envs[at])
        self.steps[at] = self._stepper(at)

    def _fractions_acting(self) -> list[float]:
        """For each env, the share of its agents that act in the next step."""
        return [1.0] * len(self.envs)

    def _clear(self) -> None:
        for buffers in self.group_buffers:
            buffers.clear()

    def _seeding(self, seed: int | None) -> Any:
        # In the user's process, an env may first touch the global generators in `step`: offer it the seed again there.
        if seed is not None and not self._own_process:
            self._unused_seed = seed + 1
            self.timer.fall_due()
        return seeded_globals(seed, borrowed=not self._own_process)

    def _count_call(self, at: int) -> None:
        self._counters[CALLS] += 1
        self._counters[CURRENT_ENV] = self.indices[at]

    def _beat(self) -> None:
        self._counters[CALLS] += 1

    def _stepper(self, at: int) -> Step:
        """The env's entry in `steps`."""
        step: Step = self.envs[at].step

        def counted(action: Any) -> Any:
            self._count_call(at)
            return step(action)

        return counted if self.config.heartbeat else step

    def _observation_writers(self, *, final: bool) -> list[ObservationWriter]:
        return [observation_writer(buffers, self.config, self.envs, final=final) for buffers in self.group_buffers]

    @abstractmethod
    def _groups(self, env: Any) -> list[Group]:
        """The env's agents, grouped by their spaces."""

    @abstractmethod
    def _reset(self, env: Any, seed: int | None, options: Any) -> Any:
        """Resets one env, and returns what `_open` and `_find_mask` need."""

    @abstractmethod
    def _find_mask(self, group: Group, env: Any, result: Any) -> MaskSource | None:
        """Where an env that has just been reset keeps the group's action mask."""

    @abstractmethod
    def _prepare(self) -> None:
        """Looks up, once the buffers exist, whatever `_step` would otherwise look up every time."""

    @abstractmethod
    def _open(self, at: int, result: Any) -> None:
        """Writes the start of an episode into the buffers."""

    @abstractmethod
    def _split(self, actions: Actions) -> Any:
        """What `_step` takes: as a rule, an iterable of what each env's `step` takes."""

    @abstractmethod
    def _step(self, steps: list[Step], actions: Any) -> None:
        """The loop over the envs."""


def _own_copy(value: Any) -> Any:
    """An env may change what it is given, and the other envs must not see that."""
    try:
        return copy.deepcopy(value)
    except TypeError:  # A lock or a connection, which only `workers=0` lets through, is meant to be shared.
        return value
