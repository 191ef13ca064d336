"""Workers as Ray actors. Ray does the scheduling and the transport."""

import io
import multiprocessing
import pickle
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from canter.data.ragged import Array
from canter.envs.build import Factory
from canter.errors import UsageError
from canter.workers import pickling
from canter.workers.backend import SECONDS_TO_STOP, ClosingWatch, WorkerLost
from canter.workers.channel import ReplyPickler
from canter.workers.ray import session
from canter.workers.worker import Failure, Worker

_CHECK_SECONDS, _SECONDS_TO_ANSWER, _SECONDS_TO_PLACE = 0.2, 5.0, 120.0
_SHARED_BYTES = 4096
_LOSSES = (
    ray.exceptions.RayActorError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
)

Heartbeat = tuple[tuple[float, int], str]
"""A worker's count of env calls and its latest env, then its stack."""


class Heartbeats:
    """An actor that keeps each worker's latest heartbeat.

    Workers cannot be asked for it: an actor that serves two calls at once runs neither on the main thread, and envs
    that set signal handlers need that thread.
    """

    def __init__(self) -> None:
        self._latest: dict[int, Heartbeat] = {}

    def put(self, worker: int, heartbeat: Heartbeat) -> None:
        self._latest[worker] = heartbeat

    def latest(self) -> dict[int, Heartbeat]:
        return self._latest


class RayWorker:
    """The actor. Large arrays in a request are references into the object store, and are read in place."""

    def __init__(self, path: list[str], worker: int, heartbeats: Any) -> None:
        session.restore_home()
        sys.path += [entry for entry in path if entry not in sys.path]
        self._worker = Worker(_unpickle_factories, lambda size: np.zeros(size, np.uint8))
        if heartbeats is not None:
            threading.Thread(target=self._report, args=(worker, heartbeats, threading.get_ident()), daemon=True).start()

    def has_started(self) -> None:
        """Answers once Ray has started the actor."""

    def serve(self, request: bytes, references: list[Any]) -> bytes:
        try:
            function, args = pickling.unpickle_with_tables(request, ray.get(references).__getitem__)
            return _pickled(function(self._worker, *args))
        except Exception as error:
            return _pickled(Failure(error))

    def _report(self, worker: int, heartbeats: Any, main_thread: int) -> None:
        while True:
            time.sleep(_CHECK_SECONDS)
            heartbeat = self._worker.env_batch.heartbeat() if hasattr(self._worker, "env_batch") else (0.0, 0)
            stack = traceback.format_stack(sys._current_frames()[main_thread], 8)  # noqa: SLF001
            heartbeats.put.remote(worker, (heartbeat, "".join(stack).rstrip()))


def _unpickle_factories(pickled: tuple[list[bytes], list[Array], list[bytes]]) -> list[Factory]:
    pickles, tables, registrations = pickled
    pickling.register(registrations)
    return [pickling.unpickle_with_tables(pickled, tables.__getitem__) for pickled in pickles]


def _pickled(reply: Any) -> bytes:
    ReplyPickler(file := io.BytesIO(), protocol=5).dump(reply)
    return file.getvalue()


class RayBackend:
    """Implements `Backend`, but for `send_step`: there is no shared memory for a step to go through."""

    def __init__(
        self,
        factories: Sequence[Factory],
        workers: int,
        timeout: float | None,
        *,
        address: str | None,
        cpus: float,
        wait: float,
    ) -> None:
        self._pickled, self._timeout, self._cpus, self._wait = pickling.PickledFactories(factories), timeout, cpus, wait
        self._actors: dict[int, Any] = {}
        self._pending: dict[int, Any] = {}
        self._building: set[int] = set()
        self._stored: dict[int, Any] = {}
        self._reservations: dict[int, Any] = {}
        self._started: dict[int, Any] = {}
        self._heartbeats: Any = None
        self._progress: dict[int, tuple[Any, float]] = {}
        session.join(id(self), address, workers * cpus)
        try:
            self._reserve(range(workers))
            if timeout is not None:
                self._heartbeats = ray.remote(num_cpus=0, max_restarts=-1)(Heartbeats).remote()
                ray.get(self._heartbeats.latest.remote())
        except BaseException:
            self.close()
            raise

    def pickled_factories(self, envs: range) -> Any:
        return self._pickled.pickles[envs.start : envs.stop], self._pickled.tables, self._pickled.registrations

    def map_shared(self, size: int) -> None:
        return None

    def start(self, worker: int) -> None:
        self._pending.pop(worker, None)
        if worker in self._actors:
            ray.kill(self._actors.pop(worker))
            self._reserve([worker])
        place: Any = PlacementGroupSchedulingStrategy(self._reservations[worker]) if self._cpus else "DEFAULT"
        actor = ray.remote(num_cpus=self._cpus, scheduling_strategy=place)(RayWorker)
        self._actors[worker] = actor.remote([str(entry) for entry in sys.path], worker, self._heartbeats)
        self._started[worker] = self._actors[worker].has_started.remote()

    def send(self, worker: int, function: Callable[..., Any], *args: Any) -> None:
        references: list[Any] = []

        def number(array: Array) -> int:
            # The same weights or table go to every worker, and into the store once.
            if id(array) not in self._stored:
                self._stored[id(array)] = ray.put(array)
                weakref.finalize(array, self._stored.pop, id(array), None)
            references.append(self._stored[id(array)])
            return len(references) - 1

        # A visit carries the user's own arrays, which they may change between calls, and which an env may write to.
        least_shared = sys.maxsize if function is Worker.visit else _SHARED_BYTES
        request = pickling.pickle_without_tables((function, args), number, least_shared)
        (self._building.add if function is Worker.build else self._building.discard)(worker)
        self._pending.pop(worker, None)
        self._pending[worker] = self._actors[worker].serve.remote(request, references)
        self._progress[worker] = None, time.monotonic()

    def keep(self, workers: int) -> None:
        self._end([worker for worker in self._actors if worker >= workers])

    def send_step(self, worker: int, function: Callable[..., Any]) -> None:
        raise UsageError("Workers on Ray cannot be stepped from the caller.")

    def receive(self, among: Sequence[int], deadline: float | None = None, copy: bool = True) -> tuple[int, Any]:
        by_reference = {reference: worker for worker, reference in self._pending.items() if worker in among}
        while not (ready := ray.wait(list(by_reference), timeout=_CHECK_SECONDS)[0]):
            self._check(among)
            if deadline is not None and time.monotonic() >= deadline:
                raise multiprocessing.TimeoutError
        del self._pending[worker := by_reference[ready[0]]]
        try:
            reply = pickle.loads(ray.get(ready[0]))
        except _LOSSES as error:
            raise WorkerLost(worker, f"was lost by Ray: {str(error).strip()}") from None
        if type(reply) is Failure:
            raise reply.rebuilt()
        return worker, reply

    def _check(self, among: Sequence[int]) -> None:
        """A worker is hung if its count of env calls stands still for `timeout` seconds."""
        now, latest = time.monotonic(), {}
        if self._heartbeats is not None:
            try:
                latest = ray.get(self._heartbeats.latest.remote(), timeout=_SECONDS_TO_ANSWER)
            except (*_LOSSES, ray.exceptions.GetTimeoutError):  # Its own node has been lost, and Ray starts it again.
                return
        for worker in among:
            seen, since = self._progress[worker]
            if worker in self._building:  # Once it has started, imports and simulators may take as long as they like.
                if now - since > self._wait + _SECONDS_TO_PLACE and not ray.wait([self._started[worker]], timeout=0)[0]:
                    raise WorkerLost(worker, f"was not placed by Ray within {now - since:.0f} s. See `ray status`")
            elif self._timeout is not None:
                heartbeat, stack = latest.get(worker, (None, ""))
                if heartbeat != seen:
                    self._progress[worker] = heartbeat, now
                elif now - since > self._timeout + 2 * _CHECK_SECONDS:
                    where = f" in env {heartbeat[1]}" if heartbeat else ""
                    raise WorkerLost(
                        worker, f"hung{where} for more than timeout={self._timeout} s. It was here:\n{stack}"
                    )

    def _reserve(self, workers: Sequence[int]) -> None:
        """Asks for all their CPUs before it waits for any, since that demand is what makes a cluster scale up."""
        if not self._cpus:
            return
        for worker in workers:
            if worker in self._reservations:
                ray.util.remove_placement_group(self._reservations[worker])
            self._reservations[worker] = ray.util.placement_group([{"CPU": self._cpus}])
        deadline = time.monotonic() + self._wait
        for placed, worker in enumerate(workers):
            if not self._reservations[worker].wait(max(deadline - time.monotonic(), 1)):
                raise UsageError(
                    f"{len(workers)} more workers need {len(workers) * self._cpus:g} CPUs, and after {self._wait:g} s "
                    f"the Ray cluster has given {placed * self._cpus:g} of {ray.cluster_resources().get('CPU', 0):g}. "
                    "Use fewer workers, add nodes, or set canter.Ray's cpus or wait."
                )

    def _end(self, workers: Sequence[int]) -> None:
        actors, request = {worker: self._actors.pop(worker) for worker in workers}, pickle.dumps((Worker.close, ()))
        closing = {worker: actor.serve.remote(request, []) for worker, actor in actors.items()}
        watch = ClosingWatch(self._timeout)
        try:
            if busy := [self._pending[worker] for worker in workers if worker in self._pending]:
                _, stuck = ray.wait(busy, num_returns=len(busy), timeout=SECONDS_TO_STOP)
                closing = {worker: reply for worker, reply in closing.items() if self._pending.get(worker) not in stuck}
                if stuck:
                    watch.give_up_on_busy()
            waiting = list(closing.values())
            while waiting and watch.is_patient():
                _, waiting = ray.wait(waiting, num_returns=len(waiting), timeout=_CHECK_SECONDS)
        finally:
            for actor in actors.values():
                ray.kill(actor)
            for worker in self._reservations.keys() - self._actors.keys():
                ray.util.remove_placement_group(self._reservations.pop(worker))

    def close(self) -> None:
        try:
            if ray.is_initialized():
                self._end(list(self._actors))
        finally:
            self._heartbeats = None
            self._stored.clear()
            session.leave(id(self))
