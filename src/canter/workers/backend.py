"""The contract between a pool and wherever its workers run, and the simplest such place: this process."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from canter.envs.build import Factory
from canter.errors import warn
from canter.workers.worker import Worker

SECONDS_TO_STOP = 5.0
"""How long a worker that is busy gets to leave off, before it closes its envs."""
_SECONDS_IN_SILENCE, _LEAST_SECONDS_TO_CLOSE = 10.0, 30.0


class WorkerLost(Exception):
    """A worker has died or hung. `reason` completes the sentence "The worker ..."."""

    def __init__(self, worker: int, reason: str) -> None:
        self.worker, self.reason = worker, reason


class ClosingWatch:
    """How long to wait for envs to close: as long as they take, since they may be saving, unless `timeout` is set."""

    def __init__(self, timeout: float | None) -> None:
        self._start, self._has_spoken = time.monotonic(), False
        self._limit = math.inf if timeout is None else max(timeout, _LEAST_SECONDS_TO_CLOSE)

    def is_patient(self) -> bool:
        waited = time.monotonic() - self._start
        if waited > self._limit:
            warn(f"An env was still in close after {waited:.0f} s, which is past timeout, so its worker was killed.")
        elif waited > _SECONDS_IN_SILENCE and not self._has_spoken:
            self._has_spoken = True
            warn("Waiting for an env that is still in close. Ctrl-C kills it, and loses whatever it is saving.")
        return waited <= self._limit

    def give_up_on_busy(self) -> None:
        warn(f"A worker did not stop within {SECONDS_TO_STOP:g} s, so it was killed before its envs could close.")


class Backend(Protocol):
    """Workers, numbered from 0. Each serves one request at a time."""

    def pickled_factories(self, envs: range) -> Any:
        """What `Worker.build` needs to make those envs."""

    def map_shared(self, size: int) -> Any:
        """The buffer that the workers share with the caller."""

    def start(self, worker: int) -> None:
        """Starts a worker that has no envs yet, in place of any that had the number."""

    def send(self, worker: int, function: Callable[..., Any], *args: Any) -> None:
        """Has the worker run `function(worker, *args)`. The reply to an earlier request, if unread, is dropped."""

    def send_step(self, worker: int, function: Callable[..., Any]) -> None:
        """`send` for `Worker.step` or `Worker.advance`, as fast as it can be."""

    def keep(self, workers: int) -> None:
        """Ends all but the first so many workers, before `map_shared` has been called."""

    def receive(self, among: Sequence[int], deadline: float | None = None, copy: bool = True) -> tuple[int, Any]:
        """The first of those workers to reply, and its reply.

        Raises what the request raised, `WorkerLost` for any worker that owes a reply and will never give
        it, or `multiprocessing.TimeoutError` at `deadline`, a time by `time.monotonic`. Without
        `copy`, arrays in the reply last only until the worker's next request.
        """

    def close(self) -> None:
        """Closes the envs and ends the workers. It may be called again."""


class InProcessBackend:
    """One worker that is no process at all. A request runs when its reply is asked for."""

    def __init__(self, factories: Sequence[Factory]) -> None:
        self._factories = factories
        self._shared: Any = None
        self.worker = Worker(list, self.map_shared, own_process=False)

    def pickled_factories(self, envs: range) -> Any:
        return self._factories[envs.start : envs.stop]

    def map_shared(self, size: int) -> Any:
        if self._shared is None:
            self._shared = np.zeros(size, np.uint8)
        return self._shared

    def start(self, worker: int) -> None:
        """The worker exists already, and cannot be lost."""

    def send(self, worker: int, function: Callable[..., Any], *args: Any) -> None:
        self._request = function, args

    def send_step(self, worker: int, function: Callable[..., Any]) -> None:
        self._request = function, ()

    def keep(self, workers: int) -> None:
        """There is only one."""

    def receive(self, among: Sequence[int], deadline: float | None = None, copy: bool = True) -> tuple[int, Any]:
        function, args = self._request
        return 0, function(self.worker, *args)

    def close(self) -> None:
        self.worker.close()
