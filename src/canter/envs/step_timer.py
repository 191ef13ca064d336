"""Times a few steps of each env closely, all the time, at a cost too small to see."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Protocol, Self

from canter.machine import thread_seconds, thread_sleeps

Step = Callable[[Any], Any]

_SECONDS_BETWEEN_SAMPLES = 0.05
_STEPS_TO_WARM_UP = 2
_FIRST_STEPS = 32  # All of these are sampled: they are the baseline, and may be over within a millisecond.
_KEPT = 32
_ALIKE = 1.5
_SHORTEST_STALL = 0.01


class Tracer(Protocol):
    """Runs an env's `"step"` or `"reset"` under a profiler, for as long as it wants to."""

    def wants(self, call: str) -> bool: ...

    def run(self, env: Any, function: Callable[..., Any], *args: Any) -> Any: ...


class Idleness(NamedTuple):
    """Two running totals for this thread: its seconds off the CPU, and the times that it has gone to sleep."""

    off_cpu: float
    sleeps: int

    @classmethod
    def so_far(cls) -> Self:
        return cls(perf_counter() - thread_seconds(), thread_sleeps())

    def slept_or_worked(self, seconds: float) -> bool:
        """Whether `seconds` spent since then were the thread's own, and not just lost to another process."""
        now = self.so_far()
        return now.sleeps > self.sleeps or now.off_cpu - self.off_cpu < 0.2 * seconds


class StepTimer:
    """Keeps samples of how long each env's `step` takes, for the diagnosis.

    A sample is the time that one `step` took by itself: its CPU time, which a busy machine does not change, or
    its wall time if it slept.

    Attributes:
        steps: Of the whole env batch.
        began: The value of `steps` when each env's episode began.
        due: When the env batch should next go through `wrap` and `note`.
        by_age: Recent samples, by the bit length of the number of steps into the episode.
        by_life: The same, by that of the number of steps that the env has ever taken.
        by_env: Recent samples of each env.
        stalls: How many steps of the env batch have taken longer than `stall_above`, which is far longer than usual.
        traced_seconds: The time in steps that ran under the tracer, among which stalls are not counted.
        last_result: What the latest sampled `step` returned.
    """

    def __init__(self, envs: list[Any]) -> None:
        self._envs = envs
        self.steps = self.resets = self.stalls = 0
        self.began = [0] * len(envs)
        self.due, self.stall_above = 0.0, math.inf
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
        self._idleness = Idleness.so_far()

    def count_step(self) -> None:
        self.steps += 1

    def count_resets(self, count: int) -> None:
        self.resets += count

    def fall_due(self) -> None:
        """Has the next step timed."""
        self.due = 0.0

    def set_tracer(self, tracer: Tracer | None) -> None:
        self.tracer = tracer

    def is_warm(self) -> bool:
        """A step that falls due is often the first after a pause, and runs on cold caches. So a few are let pass."""
        self._warming += 1
        self._idleness = Idleness.so_far()
        must_time = self.steps <= _FIRST_STEPS or self._usual > _SECONDS_BETWEEN_SAMPLES
        return self._warming > _STEPS_TO_WARM_UP or must_time

    def wrap(self, steps: list[Step]) -> list[Step]:
        """The envs' `step` functions for a step that is due: timed or traced."""
        self._timed.clear()
        if self.tracer and self.tracer.wants("step"):
            self.stall_above = math.inf
            return [partial(self._trace, self.tracer, env, step) for env, step in zip(self._envs, steps, strict=True)]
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
            self.due = perf_counter() + min(_SECONDS_BETWEEN_SAMPLES, self._usual * self.steps / 8)

    def note_stall(self, seconds: float) -> None:
        if self._idleness.slept_or_worked(seconds):
            self.stalls += 1
            self.stall_seconds += seconds

    def _time(self, at: int, step: Step, action: Any) -> Any:
        wall, cpu = perf_counter(), thread_seconds()
        self.last_result = result = step(action)
        cpu, wall = thread_seconds() - cpu, perf_counter() - wall
        self._timed.append((at, self.steps - self.began[at], wall, cpu))
        return result

    def _trace(self, tracer: Tracer, env: Any, step: Step, action: Any) -> Any:
        start = perf_counter()
        result = tracer.run(env, step, action)
        self.traced_seconds += perf_counter() - start
        return result
