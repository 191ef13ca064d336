"""What one run leaves for the next in a study: its worker processes, and whatever else is slow to make."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from canter.collect.sampler import open_pool
from canter.envs.build import Factory
from canter.workers.pool import Seeds, WorkerPool

T = TypeVar("T")

_MOST_IDLE_POOLS, _MOST_KEPT = 2, 16


class Reusable:
    """Things are found by what they were made from, which is compared with `==`. Only `reusing` keeps pools."""

    def __init__(self, keeps: bool = False) -> None:
        self._keeps = keeps
        self._recipes: dict[WorkerPool, object] = {}
        self._idle: list[WorkerPool] = []
        self._kept: list[tuple[object, Any]] = []

    def pool(self, factories: Sequence[Factory], seeds: Seeds, **options: Any) -> WorkerPool:
        """As `open_pool`, but in the workers of an idle pool if one was made in the same way."""
        recipe = list(factories), options
        for pool in self._idle:
            if self._recipes[pool] == recipe:
                self._idle.remove(pool)
                pool.rebuild(seeds)
                return pool
        pool = open_pool(factories, seeds, **options)
        self._recipes[pool] = recipe
        return pool

    def release(self, pool: WorkerPool) -> None:
        """Closes the pool's envs, and its workers too unless they are kept. After Ctrl-C they may be far from idle."""
        if self._keeps and not pool.closed and isinstance(sys.exception(), Exception | None):
            pool.close_envs()
            self._idle.append(pool)
        else:
            self._end(pool)
        if len(self._idle) > _MOST_IDLE_POOLS:
            self._end(self._idle.pop(0))

    def _end(self, pool: WorkerPool) -> None:
        self._recipes.pop(pool, None)
        pool.close()

    def shared(self, recipe: object, make: Callable[[], T]) -> T:
        """What was made from an equal recipe before, or else what `make` makes now."""
        for earlier, found in self._kept:
            if earlier == recipe:
                return found  # type: ignore[no-any-return]
        new = make()
        self._kept = [(recipe, new), *self._kept[: _MOST_KEPT - 1]]
        return new

    def close(self) -> None:
        self._keeps = False
        while self._idle:
            self._end(self._idle.pop())


_reusable: ContextVar[Reusable | None] = ContextVar("reusable", default=None)


def reusable() -> Reusable:
    return _reusable.get() or Reusable()


@contextmanager
def reusing() -> Iterator[None]:
    """Has the trainers that are built in the block share workers and compiled updates, where their settings allow."""
    token = _reusable.set(kept := Reusable(keeps=True))
    try:
        yield
    finally:
        _reusable.reset(token)
        kept.close()
