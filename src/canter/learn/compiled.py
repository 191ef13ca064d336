"""Runs one update on jobs of many sizes with few compiles."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np

from canter.data.ragged import Array, Ragged
from canter.data.timings import Timings
from canter.machine import usable_cores

State = dict[str, Array]
Update = Callable[[State, Any], tuple[State, Any]]
Sizes = tuple[int, ...]

# The first compile nearly fits. If sizes then grow, each new one allows for more growth.
_HEADROOM = (1.1, 1.5, 2.0, 3.0, 4.0)
_MOST_WASTE, _SMALL = 8, 4096
# XLA would split each elementwise operation over the cores. On small arrays, waking them costs more than it saves.
_ONE_CORE_PER_OPERATION: Any = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_SMALL_WORK, _TINY_BYTES = 1 << 28, 1 << 16
_narrowed = cache(jax.dtypes.canonicalize_dtype)


class Compiled:
    """Applies `update(state, job)` to each of many pairs.

    A job is a tree of arrays whose first axes vary, and `update` must not mind zeros added along
    them. Its arrays are padded to sizes that have been compiled for before, if there are any that fit.

    Args:
        work: The multiplications in one minibatch's forward pass.
        chunk: How many pairs one call takes, stacked. A CPU gains nothing from more than one, and
            runs separate calls on separate cores instead.

    Attributes:
        compiles: How often it has compiled.
    """

    def __init__(self, update: Update, device: Any, timings: Timings, *, work: int, chunk: int | None = None) -> None:
        self._update, self.device, self._timings = update, device, timings
        self._chunk = chunk or (1 if device.platform == "cpu" else 16)
        self._options = _ONE_CORE_PER_OPERATION if device.platform == "cpu" and work < _SMALL_WORK else None
        self._sizes: list[Sizes] = []
        self._programs: dict[tuple[Sizes, int], Any] = {}

    @property
    def compiles(self) -> int:
        return len(self._programs)

    def __call__(self, states: Sequence[State], jobs: Sequence[Any]) -> list[tuple[State, Any]]:
        needs = [tuple(len(array) for array in jax.tree.leaves(job) if array.ndim) for job in jobs]
        by_sizes: dict[Sizes, list[int]] = {}
        largest = tuple(map(max, zip(*needs, strict=True)))
        for at in sorted(range(len(jobs)), key=lambda at: -sum(needs[at])):
            by_sizes.setdefault(
                self._fitting(needs[at]) or self._new_sizes(needs[at], largest, len(jobs) > 1 and _is_tiny(jobs[at])),
                [],
            ).append(at)
        chunk = self._chunk if len(jobs) > 1 else 1
        calls = [(sizes, own[k : k + chunk]) for sizes, own in by_sizes.items() for k in range(0, len(own), chunk)]

        def arguments(sizes: Sizes, places: list[int]) -> Any:
            pairs = [(states[at], _padded(jobs[at], sizes)) for at in places]
            # A chunk that is not full repeats its last pair, and the extra results are dropped.
            pairs += pairs[-1:] * (chunk - len(pairs))
            return pairs[0] if chunk == 1 else jax.tree.map(lambda *arrays: np.stack(arrays), *pairs)

        def run(call: tuple[Sizes, list[int]]) -> list[Any]:
            result = jax.tree.map(np.asarray, self._programs[call[0], chunk](*arguments(*call)))
            return (
                [result]
                if chunk == 1
                else [jax.tree.map(lambda a, k=k: a[k].copy(), result) for k in range(len(call[1]))]
            )

        for sizes, places in calls:
            if (sizes, chunk) not in self._programs:
                self._programs[sizes, chunk] = self._compile(arguments(sizes, places), chunk)
        if len(calls) > 1 and self.device.platform == "cpu":
            with ThreadPoolExecutor(usable_cores()) as threads:
                outcomes = list(threads.map(run, calls))
        else:
            outcomes = list(map(run, calls))
        results = {
            at: one
            for (_, places), own in zip(calls, outcomes, strict=True)
            for at, one in zip(places, own, strict=True)
        }
        return [results[at] for at in range(len(jobs))]

    def _compile(self, arguments: Any, chunk: int) -> Any:
        with self._timings.measure("compiling"):
            here = jax.sharding.SingleDeviceSharding(self.device)
            function = self._update if chunk == 1 else jax.vmap(self._update)
            return jax.jit(function, in_shardings=here, out_shardings=here).lower(*arguments).compile(self._options)

    def _fitting(self, need: Sizes) -> Sizes | None:
        def suits(sizes: Sizes) -> bool:
            return all(n <= size <= max(_MOST_WASTE * n, _SMALL) for n, size in zip(need, sizes, strict=True))

        return min(filter(suits, self._sizes), key=sum, default=None)

    def _new_sizes(self, need: Sizes, largest: Sizes, generous: bool) -> Sizes:
        headroom = _HEADROOM[-1 if generous else min(len(self._sizes), len(_HEADROOM) - 1)]
        # Make room for this round's other jobs too, where that wastes little.
        wanted = [
            most if most * headroom <= max(_MOST_WASTE * n, _SMALL) else n
            for n, most in zip(need, largest, strict=True)
        ]
        self._sizes.append(tuple(math.ceil(n * headroom) + 1 for n in wanted))
        return self._sizes[-1]


def _is_tiny(job: Any) -> bool:
    """Whether padding it costs next to nothing. Room for sets is computed on, and other padding only copied."""
    parts = jax.tree.leaves(job, is_leaf=lambda part: isinstance(part, Ragged))
    return not any(isinstance(part, Ragged) for part in parts) and sum(part.nbytes for part in parts) < _TINY_BYTES


def _padded(job: Any, sizes: Sizes) -> Any:
    lengths = iter(sizes)

    def pad(array: Array) -> Array:
        # JAX computes in 32 bits, so nothing wider needs to cross to the device.
        dtype = _narrowed(array.dtype)
        if not array.ndim:
            return np.asarray(array, dtype)
        padded = np.zeros((next(lengths), *array.shape[1:]), dtype)
        padded[: len(array)] = array
        return padded

    return jax.tree.map(pad, job)
