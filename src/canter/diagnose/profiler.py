"""Finds the line behind one suspicion: the one that takes the time, or keeps the memory. It runs in a worker."""

import sys
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any, Literal, NamedTuple

from canter.diagnose.patterns import is_rendering
from canter.machine import Idleness
from canter.profiling.sampler import Sampler

_SECONDS, _MOST_CALLS = 0.2, 2000
_SECONDS_TO_AWAIT_A_STALL = 2.0

Measure = Literal["time", "usual_time", "stall", "memory"]
"""`usual_time` leaves out the slowest call, so that one pause of the whole process cannot put the blame on a line.
`stall` is the time of the next stall alone."""
_Costs = defaultdict[tuple[str, int, bool], float]


class Culprit(NamedTuple):
    file: str
    line: int
    is_rendering: bool
    share: float


class Profiler:
    """Implements `Tracer`, for one kind of call. Time in a library is charged to the user's line that called it."""

    def __init__(self, sampler: Sampler, call: str, measure: Measure) -> None:
        self._sampler, self._call, self._measure = sampler, call, measure
        self._memory = measure == "memory" and not tracemalloc.is_tracing()
        self._costs = _Costs(float)
        self._left_out = 0.0, _Costs(float)
        self._spent, self._calls = 0.0, 0

    def is_done(self) -> bool:
        return self._spent > _SECONDS or self._calls > _MOST_CALLS

    def wants(self, call: str) -> bool:
        if self.is_done():
            self._take_allocations()
            return False
        return call == self._call and sys.gettrace() is None  # A debugger has first claim.

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        start, costs = perf_counter(), _Costs(float)
        if self._memory:
            if not tracemalloc.is_tracing():
                tracemalloc.start(16)
            result = function(*args)
        else:
            result = (trace := self._sampler.new_trace()).run(function, *args)
            for node, cost in trace.costs().items():
                if own := [site for site in node.stack() if site.kind == "own"]:
                    costs[own[-1].file, own[-1].line, is_rendering(node.stack())] += cost.seconds
        self._count(perf_counter() - start, costs)
        return result

    def costliest_line(self) -> Culprit | None:
        self._take_allocations()
        if not any((costs := self._costs or self._left_out[1]).values()):
            return None
        place, cost = max(costs.items(), key=lambda item: item[1])
        return Culprit(*place, cost / sum(costs.values()))

    def _count(self, seconds: float, costs: _Costs) -> None:
        if self._measure == "usual_time" and seconds > self._left_out[0]:
            self._left_out, (seconds, costs) = (seconds, costs), self._left_out
        self._spent += seconds
        self._calls += 1
        for line, cost in costs.items():
            self._costs[line] += cost

    def _take_allocations(self) -> None:
        """Charges what has been allocated since tracing began, and is still held, to the user's innermost line."""
        if not (self._memory and tracemalloc.is_tracing()):
            return
        snapshot = tracemalloc.take_snapshot()
        tracemalloc.stop()
        self._memory, self._spent = False, float("inf")
        for statistic in snapshot.statistics("traceback"):
            frames = [frame for frame in statistic.traceback if self._sampler.tree.ownership.is_own(frame.filename)]
            if frames:
                self._costs[frames[-1].filename, frames[-1].lineno, False] += statistic.size


class StallProfiler(Profiler):
    """Waits for a step that takes `least` seconds, and keeps nothing of the ordinary ones before it."""

    def __init__(self, sampler: Sampler, least: float) -> None:
        super().__init__(sampler, "step", "stall")
        self._least, self._idleness = least, Idleness.so_far()

    def is_done(self) -> bool:
        return bool(self._costs) or self._spent > _SECONDS_TO_AWAIT_A_STALL or sys.gettrace() is not None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        self._idleness = Idleness.so_far()
        return super().run(function, *args)

    def _count(self, seconds: float, costs: _Costs) -> None:
        self._spent += seconds
        if sum(costs.values()) > self._least and self._idleness.slept_or_worked(seconds):
            self._costs = costs
