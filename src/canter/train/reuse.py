"""What one run leaves for the next in a study: its worker processes and its compiled updates."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from canter.learn.compiled import Compiled
from canter.workers.pool import Seeds, WorkerPool

_MOST_IDLE_POOLS, _MOST_UPDATES = 2, 16


class Spares:
    """Outside `reusing`, it keeps nothing."""

    def __init__(self, keeps: bool = False) -> None:
        self._keeps = keeps
        self._idle: dict[Hashable, WorkerPool] = {}
        self._in_use: dict[WorkerPool, Hashable] = {}
        self._updates: dict[Hashable, Compiled] = {}

    def pool(self, key: Hashable, seeds: Seeds, start: Callable[[], WorkerPool]) -> WorkerPool:
        """New envs, in the workers of an idle pool with that key if there is one."""
        if pool := self._idle.pop(key, None):
            pool.rebuild(seeds)
        self._in_use[pool := pool or start()] = key
        return pool

    def release(self, pool: WorkerPool) -> None:
        key = self._in_use.pop(pool, None)
        if key is None or pool.closed or key in self._idle or not self._keeps:
            return pool.close()
        self._idle[key] = pool
        return self._idle.pop(next(iter(self._idle))).close() if len(self._idle) > _MOST_IDLE_POOLS else None

    def update(self, key: Hashable, new: Compiled) -> Compiled:
        """An update with that key that has been compiled already, or else the new one."""
        if not self._keeps:
            return new
        self._updates[key] = found = self._updates.pop(key, new)
        found.timings = new.timings
        if len(self._updates) > _MOST_UPDATES:
            del self._updates[next(iter(self._updates))]
        return found

    def close(self) -> None:
        self._keeps = False
        while self._idle:
            self._idle.popitem()[1].close()


_spares: ContextVar[Spares | None] = ContextVar("spares", default=None)


def spares() -> Spares:
    return _spares.get() or Spares()


@contextmanager
def reusing() -> Iterator[None]:
    """Has the trainers that are built in the block share workers and compiled updates, where their settings allow."""
    token = _spares.set(own := Spares(keeps=True))
    try:
        yield
    finally:
        _spares.reset(token)
        own.close()
