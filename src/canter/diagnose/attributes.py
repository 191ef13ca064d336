"""Finds the lists, dicts and arrays of an env that grow as it runs."""

import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from canter.profiling.ownership import inner_name, layers

_SIZED = (list, dict, set, deque, str, bytes, bytearray, tuple)
_DEPTH, _MOST_PER_OBJECT, _LEAST_GROWTH = 2, 200, 16


class Growth:
    """The sizes of an env's attributes, each time that they were looked at."""

    def __init__(self) -> None:
        self._history: deque[tuple[int, int, dict[str, int]]] = deque(maxlen=16)

    def look(self, env: Any, age: int, life: int) -> None:
        self._history.append((age, life, dict(_sizes(env))))

    def growing(self) -> tuple[str, int] | None:
        """The largest attribute whose size rises in step with the episode's length or the env's life, and its size."""
        found = []
        for name, size in self._history[-1][2].items() if self._history else ():
            for clock in range(2):
                by_clock = {(age, life)[clock]: seen[name] for age, life, seen in self._history if name in seen}
                sizes = [by_clock[time] for time in sorted(by_clock)]
                if sizes == sorted(sizes) and sizes[-1] - sizes[0] >= _LEAST_GROWTH:
                    found.append((max(size, sizes[-1]), name))
        return max(found)[::-1] if found else None


def _sizes(env: Any) -> Iterator[tuple[str, int]]:
    """Through the wrappers, and the env's class and module. Only well-known containers are measured."""
    kind = type(env.unwrapped)
    # Through its methods, since a class that came from the user's script has no module here.
    methods = (
        method for base in kind.__mro__[:2] for method in vars(base).values() if isinstance(method, FunctionType)
    )
    for namespace in {id(method.__globals__): method.__globals__ for method in methods}.values():
        yield from _walk("", namespace, 0)
    yield from _walk(f"{kind.__name__}.", vars(kind), 0)
    for layer in layers(env):
        if not type(layer).__module__.startswith("canter."):
            own = {name: value for name, value in getattr(layer, "__dict__", {}).items() if name != inner_name(layer)}
            yield from _walk("self.", own, _DEPTH)


def _walk(prefix: str, namespace: Any, depth: int) -> Iterator[tuple[str, int]]:
    for key, value in islice(list(namespace.items()), _MOST_PER_OBJECT):
        name = f"{prefix}{key}" if prefix.endswith(".") or not prefix else f"{prefix}[{key!r}]"
        if str(key).startswith("__"):
            continue
        is_frame = "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)
        if isinstance(value, _SIZED) or is_frame or (isinstance(value, np.ndarray) and value.ndim):
            yield name, len(value)
            if depth and isinstance(value, dict) and len(value) <= _MOST_PER_OBJECT:
                yield from _walk(name, value, depth - 1)
        elif depth and not isinstance(value, type | ModuleType) and hasattr(value, "__dict__"):
            yield from _walk(f"{name}.", vars(value), depth - 1)
