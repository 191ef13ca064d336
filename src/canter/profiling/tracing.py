"""Times one call line by line, and takes off the time that tracing itself adds.

A sampler that uses signals or a thread would cost less. But Python serves those only at calls and loops, so it would
charge `a @ b` to a later line. Signals would also cut short the system calls of a simulator.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from time import perf_counter
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from canter.machine import Idleness
from canter.profiling.ownership import Ownership
from canter.profiling.tree import Node, Tree

_LONG = 1e-4  # After a line that takes longer, the thread's sleeps and its CPU time are read.
_SECONDS_BETWEEN_BEATS = 0.01
_MARGIN = 1.0
_SECONDS, _EVENTS, _SIZE, _ASLEEP, _RUNS = range(5)


class Cost(NamedTuple):
    """The time that a node would have taken untraced, the part of that in which the thread slept, and its runs."""

    seconds: float
    asleep: float
    runs: float


Costs = dict[Node, Cost]


class _Sizes(dict[int, int]):
    """By the offset at which a line starts to run, the bytes of code from there to the line's end."""

    def __init__(self, code: CodeType) -> None:
        self.code = code  # It is kept alive, since nodes know it by its id.

    def __missing__(self, offset: int) -> int:
        last, number = offset, None
        for start, end, line in self.code.co_lines():
            if start <= offset < end or (start == last > offset and line == number):
                last, number = end, line
        self[offset] = last - offset
        return last - offset


class Trace:
    """One traced call.

    Args:
        sizes: A cache, which lasts as long as the tree.
        beat: Is called now and then, since a traced call may take ten times as long and must not seem to hang.

    Attributes:
        seconds_of_setup: Those spent on what later traces find ready.
    """

    def __init__(self, tree: Tree, sizes: dict[int, _Sizes], beat: Callable[[], object] = bool) -> None:
        self._tree, self._sizes, self._beat = tree, sizes, beat
        self._totals: defaultdict[Node, list[float]] = defaultdict(lambda: [0.0] * 5)
        self._idleness, self.seconds_of_setup = Idleness.so_far(), 0.0

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        tree, all_sizes, totals, stack = self._tree, self._sizes, self._totals, list[Any]()
        node, sizes = tree.root, _Sizes(Trace.run.__code__)
        own, beat_at, since = totals[node], 0.0, 0.0

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal node, own, sizes, since, beat_at
            spent = (now := perf_counter()) - since
            own[_SECONDS] += spent if spent < _LONG else self._without_waiting(spent, own)
            own[_EVENTS] += 1
            if event == "line":
                if (lines := node.lines) is not None:
                    own = totals[node := lines.get(frame.f_lineno) or self._new(tree.line, node, frame)]
                    own[_RUNS] += 1
                own[_SIZE] += sizes[frame.f_lasti]
            elif event == "call":
                stack.append((node, own, sizes))
                own = totals[node := node.calls.get(key := id(frame.f_code)) or self._new(tree.enter, node, frame)]
                sizes = all_sizes[key] if key in all_sizes else all_sizes.setdefault(key, _Sizes(frame.f_code))
            elif event == "return" and stack:
                node, own, sizes = stack.pop()
            if now > beat_at:
                beat_at, self._idleness = now + _SECONDS_BETWEEN_BEATS, Idleness.so_far()
                self._beat()
            since = perf_counter()
            return gettrace()  # Naming itself would make a cycle of each call, and collecting those is a pause.

        gettrace = sys.gettrace
        since = perf_counter()
        sys.settrace(on_event)
        try:
            return function(*args)
        finally:
            if gettrace() is on_event:  # Otherwise the env has started a debugger.
                sys.settrace(None)
            own[_SECONDS] += self._without_waiting(perf_counter() - since, own)

    def _new(self, make: Callable[[Node, FrameType], Node], node: Node, frame: FrameType) -> Node:
        began, found = perf_counter(), make(node, frame)
        self.seconds_of_setup += perf_counter() - began
        return found

    def _without_waiting(self, spent: float, own: list[float]) -> float:
        """Time off the CPU is the line's own if the thread went to sleep. Otherwise another process had the core."""
        before, self._idleness = self._idleness, Idleness.so_far()
        off_cpu = min(max(self._idleness.off_cpu - before.off_cpu, 0.0), spent)
        if self._idleness.sleeps > before.sleeps:
            own[_ASLEEP] += off_cpu
            return spent
        return spent - off_cpu

    def sums(self) -> list[float]:
        return [sum(column) for column in zip(*self._totals.values(), strict=True)]

    def costs(self) -> Costs:
        """Tracing slows each line by an amount that follows its size. What a line takes beyond that is its own.

        For plain Python that is a small difference of large numbers, so its size alone sets a floor.
        """
        began, (per_event, per_byte, untraced) = perf_counter(), _rates()
        self.seconds_of_setup += perf_counter() - began
        return {
            node: Cost(
                max(seconds - _MARGIN * (per_event * events + per_byte * size), untraced * size, asleep), asleep, runs
            )
            for node, (seconds, events, size, asleep, runs) in self._totals.items()
        }


class _Yardstick:
    """Plain Python of two kinds, by which the cost of tracing is measured."""

    def __init__(self) -> None:
        self.values, self.total = {"a": 1.5, "b": 2.5}, 0.0

    def short_lines(self) -> None:
        for count in range(150):
            last = count
            if last is None:
                break

    def long_lines(self) -> None:
        for count in range(150):
            self.total = self.values["a"] * count + self.values.get("b", 0.0) / (len(self.values) + self.total * 1e-9)


@cache
def _rates() -> tuple[float, float, float]:
    """The seconds that tracing adds for each event and for each byte of code, and those of a byte untraced."""
    counts, added, plain, tree, sizes = [], [], 0.0, Tree(Ownership([])), dict[int, _Sizes]()
    for function in (yardstick := _Yardstick()).short_lines, yardstick.long_lines:
        traced, untraced = [], []
        for _ in range(6):
            began = perf_counter()
            function()
            untraced.append(perf_counter() - began)
            (trace := Trace(tree, sizes)).run(function)
            traced.append(trace.sums())
        seconds, events, size, *_ = min(traced)
        counts.append([events, size])
        added.append(seconds - min(untraced))
        plain = min(untraced) / size
    per_event, per_byte = np.maximum(np.linalg.solve(counts, added), 0.0).tolist()
    return per_event, per_byte, plain
