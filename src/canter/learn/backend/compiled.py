"""Runs one update on jobs of many sizes with few compiles."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from operator import itemgetter
from typing import Any

import numpy as np

from canter.data.timings import Timings
from canter.learn.backend.deferred import jax, jnp
from canter.learn.backend.disk_cache import enable_compilation_cache
from canter.learn.backend.jax_ops import Lines, is_ragged
from canter.learn.backend.options import SMALL_WORK, Work, cpu_options
from canter.machine import usable_cores, without_garbage_collection
from canter.nets.ops import Tensor

State = dict[str, Tensor]
Update = Callable[[State, Any], tuple[State, Any]]
Sizes = tuple[int, ...]

# The first compile nearly fits. If sizes then grow, each new one allows for more growth.
_HEADROOM = (1.1, 1.5, 2.0, 3.0, 4.0)
_MOST_WASTE, _SMALL = 8, 4096
_TINY_BYTES, _MOST_STACKED = 1 << 16, 16


class Compiled:
    """Applies `update(state, job)` to each of many pairs.

    A job is a tree of arrays whose first axes vary, and `update` must not mind zeros added along
    them. Its arrays are padded to sizes that have been compiled for before, if there are any that fit.
    New states stay on the device, and the rest of each result comes to the host.

    Args:
        devices: Each holds all of every state, and takes a share of the rows of each minibatch.
        chunk: The most pairs that one call takes, stacked. A CPU gains nothing from more than one, and
            runs separate calls on separate cores instead. Nor does a network that fills a GPU by itself.

    Attributes:
        compiles: How often it has compiled.
    """

    def __init__(self, update: Update, devices: Sequence[Any], work: Work, *, chunk: int | None = None) -> None:
        enable_compilation_cache()
        self._update, self.devices = update, devices
        self._is_on_cpu = devices[0].platform == "cpu"
        self._chunk = chunk or (1 if self._is_on_cpu or work.multiplications >= SMALL_WORK else _MOST_STACKED)
        self._options = cpu_options(work) if self._is_on_cpu else {}
        self._mesh = jax.sharding.Mesh(np.array(devices), ("rows",))
        self._whole = jax.sharding.NamedSharding(self._mesh, jax.sharding.PartitionSpec())  # type: ignore[no-untyped-call]
        self._sizes: list[Sizes] = []
        self._programs: dict[tuple[Sizes, int, Any], Any] = {}

    @property
    def compiles(self) -> int:
        return len(self._programs)

    def __call__(self, states: Sequence[State], jobs: Sequence[Any], timings: Timings) -> list[tuple[State, Any]]:
        """The jobs all have one structure. Any compiling is counted in `timings`."""
        structure = jax.tree.structure(jobs[:1])
        needs = [tuple(len(array) for array in jax.tree.leaves(job) if array.ndim) for job in jobs]
        by_sizes: dict[Sizes, list[int]] = {}
        largest = tuple(map(max, zip(*needs, strict=True)))
        for at in sorted(range(len(jobs)), key=lambda at: -sum(needs[at])):
            by_sizes.setdefault(
                self._fitting(needs[at]) or self._new_sizes(needs[at], largest, len(jobs) > 1 and _is_tiny(jobs[at])),
                [],
            ).append(at)
        chunk = min(self._chunk, 1 << (len(jobs) - 1).bit_length())
        calls = [
            (sizes, alike[k : k + chunk]) for sizes, alike in by_sizes.items() for k in range(0, len(alike), chunk)
        ]

        def arguments(sizes: Sizes, places: list[int]) -> Any:
            # A chunk that is not full repeats its last pair, and the extra results are dropped.
            places = places + places[-1:] * (chunk - len(places))
            padded = [self._padded(jobs[at], sizes) for at in places]
            job = padded[0] if chunk == 1 else jax.tree.map(_stacked, *padded)
            return [states[at] for at in places], job

        def run(call: tuple[Sizes, list[int]]) -> list[Any]:
            results = self._programs[call[0], chunk, structure](*arguments(*call))[: len(call[1])]
            return [(state, jax.tree.map(np.asarray, rest)) for state, rest in results]

        for sizes, places in calls:
            if (sizes, chunk, structure) not in self._programs:
                with timings.measure("compiling"):
                    self._programs[sizes, chunk, structure] = self._compile(arguments(sizes, places))
        if len(calls) > 1 and self._is_on_cpu and len(self.devices) == 1:
            with ThreadPoolExecutor(usable_cores()) as threads:
                outcomes = list(threads.map(run, calls))
        else:
            outcomes = list(map(run, calls))
        results = {
            at: one
            for (_, places), results in zip(calls, outcomes, strict=True)
            for at, one in zip(places, results, strict=True)
        }
        return [results[at] for at in range(len(jobs))]

    def _compile(self, arguments: Any) -> Any:
        with without_garbage_collection():
            function = jax.jit(self._update_each, in_shardings=self._whole, out_shardings=self._whole)
            return function.lower(*arguments).compile(self._options)

    def _split(self, part: Any) -> Any:
        """Deals the rows of each minibatch out to the devices. XLA follows them, and adds up their gradients."""
        if not isinstance(part, Lines) or len(self.devices) == 1 or not part.places.size:
            return part
        axes = jax.sharding.PartitionSpec(*[None] * (part.places.ndim - 1), "rows")  # type: ignore[no-untyped-call]
        sharding = jax.sharding.NamedSharding(self._mesh, axes)
        return part._replace(places=jax.lax.with_sharding_constraint(part.places, sharding))  # type: ignore[no-untyped-call]

    def _update_each(self, states: list[State], job: Any) -> list[tuple[State, Any]]:
        job = jax.tree.map(self._split, job, is_leaf=lambda part: isinstance(part, Lines))
        if len(states) == 1:
            return [self._update(states[0], job)]
        results = jax.vmap(self._update)(jax.tree.map(_stacked, *states), job)
        return [jax.tree.map(itemgetter(at), results) for at in range(len(states))]

    def _fitting(self, need: Sizes) -> Sizes | None:
        def suits(sizes: Sizes) -> bool:
            return len(sizes) == len(need) and all(
                n <= size <= max(_MOST_WASTE * n, _SMALL) for n, size in zip(need, sizes, strict=True)
            )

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

    def _padded(self, job: Any, sizes: Sizes) -> Any:
        lengths, on_device = iter(sizes), jax.Array

        def pad(array: Tensor) -> Tensor:
            if isinstance(array, on_device):
                return jax.device_put(jax.jit(_padded_on_device, static_argnums=1)(array, next(lengths)), self._whole)
            dtype = _narrowed(array.dtype)
            if not array.ndim:
                return np.asarray(array, dtype)
            padded = np.zeros((next(lengths), *array.shape[1:]), dtype)
            padded[: len(array)] = array
            return padded

        return jax.tree.map(pad, job)


@cache
def _narrowed(dtype: np.dtype[Any]) -> Any:
    """JAX computes in 32 bits, so nothing wider needs to cross to the device."""
    return jax.dtypes.canonicalize_dtype(dtype)


def _stacked(*arrays: Tensor) -> Tensor:
    return (np if all(isinstance(array, np.ndarray) for array in arrays) else jnp).stack(arrays)


def _is_tiny(job: Any) -> bool:
    """Whether padding it costs next to nothing. Room for sets is computed on, and other padding only copied."""
    parts = jax.tree.leaves(job, is_ragged)
    return not any(map(is_ragged, parts)) and sum(part.nbytes for part in parts) < _TINY_BYTES


def _padded_on_device(array: Tensor, length: int) -> Tensor:
    return jnp.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))
