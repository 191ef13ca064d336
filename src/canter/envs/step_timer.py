"""Times a few steps of each env closely, all the time, at a cost too small to see."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import length_hint
from time import perf_counter
from typing import Any, Protocol

from canter.machine import Idleness, thread_seconds
from canter.profiling.sampler import Sampler

Step = Callable[[Any], Any]

_SECONDS_BETWEEN_SAMPLES = 0.1
_STEPS_TO_WARM_UP = 2
_FIRST_STEPS = 32  # All of these are sampled: they are the baseline, and may be over within a millisecond.
_KEPT = 32
_ALIKE = 1.5
_SHORTEST_STALL = 0.01


class Tracer(Protocol):
    """Runs an env's `"step"` or `"reset"` under a profiler, for as long as it wants to."""

    def wants(self, call: str) -> bool: ...

    def run(self, function: Callable[..., Any], *args: Any) -> Any: ...


class StepTimer:
    """Keeps samples of how long each env's `step` takes, for the diagnosis.

    A sample is the time that one `step` took by itself: its CPU time, which a busy machine does not change, or
    its wall time if it slept.

    Attributes:
        ordinary: Yields True once for each coming step that is to be neither timed nor traced. Taking an item counts
            the step, at a fraction of the cost of a method.
        began: The value of `steps` when each env's episode began.
        by_age: Recent samples, by the bit length of the number of steps into the episode.
        by_life: The same, by that of the number of steps that the env has ever taken.
        by_env: Recent samples of each env.
        stalls: How many steps of the env batch have taken longer than `stall_above`, which is far longer than usual.
        traced_seconds: The time in steps that ran under the tracer, among which stalls are not counted.
        profile_at: The value of `steps` from which the `sampler` may trace one. `profile_reset_at` is that of `resets`.
        busy_seconds: The length of the stretches between samples in which the thread never slept.
        core_wait_seconds: The part of those in which it had no core.
        last_result: What the latest sampled `step` returned.
    """

    def __init__(self, envs: list[Any], beat: Callable[[], object]) -> None:
        self.sampler, self.profile_at, self.profile_reset_at = Sampler(envs, beat), _STEPS_TO_WARM_UP + 1, 1
        self.busy_seconds = self.core_wait_seconds = 0.0
        self._planned = self._time_at = self.resets = self.stalls = 0
        self.began = [0] * len(envs)
        self.ordinary, self.stall_above = repeat(True, 0), math.inf
        self.by_age: defaultdict[int, deque[float]] = defaultdict(partial(deque, maxlen=_KEPT))
        self.by_life: defaultdict[int, deque[float]] = defaultdict(partial(deque, maxlen=_KEPT))
        self.by_env: list[deque[float]] = [deque(maxlen=_KEPT) for _ in envs]
        self.sampled_seconds = self.sampled_cpu_seconds = self.stall_seconds = self.traced_seconds = 0.0
        self.last_result: Any = None
        self.tracer: Tracer | None = None
        self._timed: list[tuple[int, int, float, float]] = []
        self._first_shares: list[float] = []
        self._least_share = 1.0  # A step of all agents may cost that much more than the usual, and be no stall.
        self._warming, self._usual = 0, 0.0
        self._idleness, self._read_at = Idleness.so_far(), perf_counter()

    @property
    def steps(self) -> int:
        """Of the whole env batch."""
        return self._planned - length_hint(self.ordinary)

    def count_watched_step(self) -> None:
        self._planned += 1

    def plan_ordinary_steps(self) -> None:
        """Lets the steps pass until one is to be timed or traced."""
        steps = self.steps
        self._planned = max(min(self._time_at, self.profile_at) - 1, steps)
        self.ordinary = repeat(True, self._planned - steps)

    def is_step_to_trace(self, step_seconds: float, reset_seconds: float) -> bool:
        """Whether the sampler is to trace one env in this step. The arguments are the envs' totals so far."""
        if self.steps < self.profile_at:
            return False
        each = step_seconds / self.steps
        wait = self.sampler.seconds_to_wait("step", each / len(self.began), step_seconds + reset_seconds)
        self.profile_at = self.steps + self.sampler.calls_in(wait, (step_seconds + reset_seconds) / self.steps)
        return not wait and self.tracer is None

    def is_reset_to_trace(self, step_seconds: float, reset_seconds: float) -> bool:
        wait = self.sampler.seconds_to_wait("reset", reset_seconds / self.resets, step_seconds + reset_seconds)
        self.profile_reset_at = self.resets + self.sampler.calls_in(wait, (step_seconds + reset_seconds) / self.resets)
        return not wait

    def trace_all(self) -> None:
        self.sampler.trace_all()
        self.profile_at, self.profile_reset_at, self.tracer = 0, 1, None
        self.plan_ordinary_steps()

    def count_resets(self, count: int) -> None:
        self.resets += count

    def fall_due(self) -> None:
        """Has the next step timed."""
        self._time_at = 0
        self.plan_ordinary_steps()

    def set_tracer(self, tracer: Tracer | None) -> None:
        self.tracer = tracer

    def is_warm(self) -> bool:
        """A step that falls due is often the first after a pause, and runs on cold caches. So a few are let pass."""
        self._warming += 1
        before, self._idleness, read_at, self._read_at = (
            self._idleness,
            Idleness.so_far(),
            self._read_at,
            perf_counter(),
        )
        if self._idleness.sleeps == before.sleeps:
            self.busy_seconds += self._read_at - read_at
            self.core_wait_seconds += self._idleness.off_cpu - before.off_cpu
        must_time = self.steps <= _FIRST_STEPS or self._usual > _SECONDS_BETWEEN_SAMPLES
        return self._warming > _STEPS_TO_WARM_UP or must_time

    def wrap(self, steps: list[Step]) -> list[Step]:
        """The envs' `step` functions for a step that is due: timed or traced."""
        self._timed.clear()
        if self.tracer and self.tracer.wants("step"):
            self.stall_above = math.inf
            return [partial(self._trace, self.tracer, step) for step in steps]
        return [partial(self._time, at, step) for at, step in enumerate(steps)]

    def note(self, shares: list[float]) -> None:
        """Files the samples of the step just taken, if there are any. `shares` of each env's agents acted in it."""
        if not self._timed:
            return
        slept, total = Idleness.so_far().sleeps > self._idleness.sleeps, 0.0
        self._first_shares = self._first_shares or shares
        for at, age, wall, cpu in self._timed:
            seconds = max(wall, cpu) if slept else cpu
            # Agents that learn to stay alive make steps dearer, so only steps of about as many are compared.
            if 1 / _ALIKE <= shares[at] / self._first_shares[at] <= _ALIKE:
                self.by_age[age.bit_length()].append(seconds)
                self.by_life[self.steps.bit_length()].append(seconds)
                self.by_env[at].append(seconds)
            self.sampled_cpu_seconds += cpu
            total += seconds
        self.sampled_seconds += total
        # It falls at once and rises slowly, so stalls do not become the usual.
        self._usual, self._warming = min(total, 1.1 * self._usual or total), 0
        self._least_share = min(sum(shares) / len(shares), self._least_share)
        self.stall_above = max(20 * self._usual / self._least_share, _SHORTEST_STALL)
        if self.steps >= _FIRST_STEPS:
            # Sooner while the env is young, so that each doubling of its age gets some samples.
            self._time_at = self.steps + int(min(_SECONDS_BETWEEN_SAMPLES / (total or 1.0), self.steps / 8))

    def note_stall(self, seconds: float) -> None:
        self.fall_due()  # The steps until the next sample were counted for a faster env.
        if self._idleness.slept_or_worked(seconds):
            self.stalls += 1
            self.stall_seconds += seconds

    def _time(self, at: int, step: Step, action: Any) -> Any:
        wall, cpu = perf_counter(), thread_seconds()
        self.last_result = result = step(action)
        cpu, wall = thread_seconds() - cpu, perf_counter() - wall
        self._timed.append((at, self.steps - self.began[at], wall, cpu))
        return result

    def _trace(self, tracer: Tracer, step: Step, action: Any) -> Any:
        start = perf_counter()
        result = tracer.run(step, action)
        self.traced_seconds += perf_counter() - start
        return result
