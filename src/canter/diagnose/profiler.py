"""Finds the line of the user's code that takes the time, or keeps the memory. It runs in a worker, briefly."""

import linecache
import sys
import sysconfig
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import Any, Literal, NamedTuple

from canter.envs.step_timer import Idleness

_SECONDS, _MOST_CALLS = 0.2, 2000
_SECONDS_TO_AWAIT_A_STALL = 2.0
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))

Measure = Literal["time", "usual_time", "stall", "memory"]
"""`usual_time` leaves out the slowest call, so that one pause of the whole process cannot put the blame on a line.
`stall` is the time of the next stall alone."""
_Costs = defaultdict[tuple[str, int], float]


class Line(NamedTuple):
    where: str
    text: str
    share: float


class Profiler:
    """Implements `Tracer`, for one kind of call. Time in a library is charged to the user's line that called it."""

    def __init__(self, call: str, measure: Measure) -> None:
        self._call, self._measure = call, measure
        self._memory = measure == "memory" and not tracemalloc.is_tracing()
        self._costs = _Costs(float)
        self._left_out = 0.0, _Costs(float)
        self._spent, self._calls, self._package = 0.0, 0, ""

    def is_done(self) -> bool:
        return self._spent > _SECONDS or self._calls > _MOST_CALLS

    def wants(self, call: str) -> bool:
        if self.is_done():
            self._take_allocations()
            return False
        return call == self._call and sys.gettrace() is None  # A debugger has first claim.

    def run(self, env: Any, function: Callable[..., Any], *args: Any) -> Any:
        self._package = _package_of(type(env.unwrapped).__module__)
        start, costs = perf_counter(), _Costs(float)
        try:
            if not self._memory:
                return self._time_lines(function, args, costs)
            if not tracemalloc.is_tracing():
                tracemalloc.start(16)
            return function(*args)
        finally:
            self._count(perf_counter() - start, costs)

    def costliest_line(self) -> Line | None:
        self._take_allocations()
        if not (costs := self._costs or self._left_out[1]):
            return None
        (file, number), cost = max(costs.items(), key=lambda item: item[1])
        return Line(f"{file}:{number}", linecache.getline(file, number).strip(), cost / sum(costs.values()))

    def _count(self, seconds: float, costs: _Costs) -> None:
        if self._measure == "usual_time" and seconds > self._left_out[0]:
            self._left_out, (seconds, costs) = (seconds, costs), self._left_out
        self._spent += seconds
        self._calls += 1
        for line, cost in costs.items():
            self._costs[line] += cost

    def _time_lines(self, function: Callable[..., Any], args: tuple[Any, ...], costs: _Costs) -> Any:
        stack: list[tuple[str, int]] = []
        since = 0.0

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal since
            file = frame.f_code.co_filename
            if event == "call" and not _is_users(file, self._package):
                return None
            if stack:
                costs[stack[-1]] += perf_counter() - since
            if event == "call":
                stack.append((file, frame.f_lineno))
            elif event == "return":
                stack.pop()
            else:
                stack[-1] = file, frame.f_lineno
            since = perf_counter()
            return sys.gettrace()  # Naming itself would make a cycle of each call, and collecting those is a pause.

        sys.settrace(on_event)
        try:
            return function(*args)
        finally:
            sys.settrace(None)

    def _take_allocations(self) -> None:
        """Charges what has been allocated since tracing began, and is still held, to the user's innermost line."""
        if not (self._memory and tracemalloc.is_tracing()):
            return
        snapshot = tracemalloc.take_snapshot()
        tracemalloc.stop()
        self._memory, self._spent = False, float("inf")
        for statistic in snapshot.statistics("traceback"):
            frames = [frame for frame in statistic.traceback if _is_users(frame.filename, self._package)]
            if frames:
                self._costs[frames[-1].filename, frames[-1].lineno] += statistic.size


class StallProfiler(Profiler):
    """Waits for a step that takes `least` seconds, and keeps nothing of the ordinary ones before it."""

    def __init__(self, least: float) -> None:
        super().__init__("step", "stall")
        self._least, self._idleness = least, Idleness.so_far()

    def is_done(self) -> bool:
        return bool(self._costs) or self._spent > _SECONDS_TO_AWAIT_A_STALL or sys.gettrace() is not None

    def run(self, env: Any, function: Callable[..., Any], *args: Any) -> Any:
        self._idleness = Idleness.so_far()
        return super().run(env, function, *args)

    def _count(self, seconds: float, costs: _Costs) -> None:
        self._spent += seconds
        if seconds > self._least and self._idleness.slept_or_worked(seconds):
            self._costs = costs


@cache
def _package_of(module: str) -> str:
    """Where the env's own package is. That counts as the user's code even if it is installed."""
    top = sys.modules.get(module.partition(".")[0])
    return next(iter(getattr(top, "__path__", ())), None) or getattr(top, "__file__", None) or "\0"


@cache
def _is_users(file: str, package: str) -> bool:
    return file.startswith(package) or not file.startswith((*_LIBRARIES, "<frozen", "<string>"))
