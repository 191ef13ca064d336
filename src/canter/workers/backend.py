"""The contract between a pool and wherever its workers run, and the simplest such place: this process."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from canter.envs.build import Factory
from canter.workers.worker import Worker


class WorkerLost(Exception):
    """A worker has died or hung. `reason` completes the sentence "The worker ..."."""

    def __init__(self, worker: int, reason: str) -> None:
        self.worker, self.reason = worker, reason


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
