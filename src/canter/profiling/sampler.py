"""Decides which calls of a worker's envs are traced, and adds them up to a profile of all their time."""

import random
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from time import perf_counter
from typing import Any, Literal, NamedTuple

from canter.profiling.ownership import Ownership
from canter.profiling.tracing import Cost, Costs, Trace
from canter.profiling.tree import Site, Tree

Call = Literal["step", "reset"]

_SHARE, _SHARE_AT_FIRST, _FIRST_SAMPLES = 0.001, 0.1, 3  # Of the envs' time, for what tracing adds.
_SECONDS_BETWEEN_SAMPLES = 0.05
_GUESS_OF_SLOWDOWN = 3.0


class Stack(NamedTuple):
    """The part of the envs' time that was spent at the last of these sites, on the way from the first."""

    call: Call
    sites: tuple[Site, ...]
    cost: Cost


class Samples(NamedTuple):
    """One worker's profile.

    Attributes:
        seconds: All its envs' time. The stacks add up to less if no call of some kind has been traced.
        steps: Over all its envs.
        traced: The number of calls that have been traced.
    """

    stacks: list[Stack]
    wrappers: list[str]
    seconds: float
    steps: int
    traced: int


class _Stratum:
    """The traced calls of one kind. They stand for all the time that calls of that kind have taken."""

    def __init__(self) -> None:
        self.count, self._costs = 0, Costs()

    def add(self, costs: Costs) -> None:
        self.count += 1
        for node, cost in costs.items():
            before = self._costs.get(node)
            self._costs[node] = Cost(*map(float.__add__, before, cost)) if before else cost

    def stacks(self, call: Call, seconds: float) -> list[Stack]:
        scale = seconds / (sum(cost.seconds for cost in self._costs.values()) or 1.0)
        return [
            Stack(call, node.stack(), Cost(*(scale * part for part in cost)))
            for node, cost in self._costs.items()
            if node.parent and scale * cost.seconds
        ]


class Sampler:
    """Traces calls at random, as often as a small share of the envs' time pays for.

    Attributes:
        added: The seconds that the last traced call took beyond its own.
    """

    def __init__(self, envs: Sequence[Any], beat: Callable[[], object]) -> None:
        self._envs, self._beat, self._random, self._sizes = envs, beat, random.Random(), dict[int, Any]()
        self._strata = {name: _Stratum() for name in ("step", "stall", "reset")}
        self._all_added = {"step": 0.0, "reset": 0.0}
        self._traced_at = {"step": -1.0, "reset": -1.0}
        self._traces_all, self.added = False, 0.0

    @cached_property
    def tree(self) -> Tree:
        return Tree(Ownership(self._envs))

    def trace_all(self) -> None:
        """From now on it traces one env in each step, and every reset, whatever that costs."""
        self._traces_all = True

    def any_env(self) -> int:
        return self._random.randrange(len(self._envs))

    def seconds_to_wait(self, call: Call, each: float, env_seconds: float) -> float:
        """The envs' time until a call of that kind may be traced, given what `each` takes. 0 means now."""
        if sys.gettrace() is not None:  # A debugger or a tool for coverage has first claim.
            return _SECONDS_BETWEEN_SAMPLES
        count, added = self._strata[call].count + self._strata["stall"].count * (call == "step"), self._all_added[call]
        expected = added + (added / count if count else _GUESS_OF_SLOWDOWN * each)
        if count < _FIRST_SAMPLES:
            due = expected / _SHARE_AT_FIRST
        else:
            due = max(expected / _SHARE, self._traced_at[call] + _SECONDS_BETWEEN_SAMPLES)
        if self._traces_all or due <= env_seconds:
            self._traced_at[call] = env_seconds
            return 0.0
        return due - env_seconds

    def calls_in(self, seconds: float, each: float) -> int:
        """About as many calls as take that long. Chance decides, so that no period of the env's is always missed."""
        return 1 + int(self._random.uniform(0.5, 1.5) * seconds / max(each, 1e-7))

    def new_trace(self) -> Trace:
        return Trace(self.tree, self._sizes, self._beat)

    def run(self, call: Call, stall_above: float, function: Callable[..., Any], *args: Any) -> Any:
        """Traces one call. Stalls are rare, so they are kept apart, and weigh what the timer has counted of them."""
        began = perf_counter()
        result = (trace := self.new_trace()).run(function, *args)
        costs = trace.costs()
        seconds = sum(cost.seconds for cost in costs.values())
        self._strata["stall" if seconds > stall_above else call].add(costs)
        self.added = max(perf_counter() - began - seconds, 0.0)
        self._all_added[call] += max(self.added - trace.seconds_of_setup, 0.0)
        return result

    def samples(self, seconds: Mapping[str, float], steps: int) -> Samples:
        """`seconds` has the envs' time in ordinary steps, in stalls and in resets."""
        stacks = [
            stack
            for name, stratum in self._strata.items()
            for stack in stratum.stacks("reset" if name == "reset" else "step", seconds[name])
        ]
        wrappers, traced = list(self.tree.ownership.wrappers.values()), sum(one.count for one in self._strata.values())
        return Samples(stacks, wrappers, sum(seconds.values()), steps, traced)
