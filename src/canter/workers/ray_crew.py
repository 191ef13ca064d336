"""A crew of Ray actors. Ray does the scheduling and the transport."""

import contextlib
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

from canter.data.ragged import Array
from canter.envs.build import Factory
from canter.errors import UsageError
from canter.workers import ray_session, shipping
from canter.workers.crew import Lost
from canter.workers.host import Failure, Host
from canter.workers.mailbox import ReplyPickler

_CHECK_SECONDS, _SECONDS_TO_CLOSE, _SECONDS_TO_PLACE = 0.2, 5.0, 120.0
_SHARED_BYTES = 4096
_LOSSES = (ray.exceptions.RayActorError, ray.exceptions.WorkerCrashedError, ray.exceptions.ObjectLostError)


class RemoteHost:
    """The actor. Large arrays in a request are references into the object store, and are read in place."""

    def __init__(self, path: list[str]) -> None:
        ray_session.restore_home()
        sys.path += [entry for entry in path if entry not in sys.path]
        self._host = Host(_unship, lambda size: np.zeros(size, np.uint8))
        self._thread: int | None = None

    def serve(self, request: bytes, references: list[Any]) -> bytes:
        self._thread = threading.get_ident()
        try:
            function, args = shipping.unpickle_with_tables(request, ray.get(references).__getitem__)
            return _pickled(function(self._host, *args))
        except Exception as error:
            return _pickled(Failure(error))

    @ray.method(concurrency_group="pulse")
    def pulse(self) -> tuple[tuple[float, int], str]:
        """Answered by a thread of its own, while a request is being served."""
        frame = sys._current_frames().get(self._thread or 0)
        pulse = self._host.block.pulse() if hasattr(self._host, "block") else (0.0, 0)
        return pulse, "".join(traceback.format_stack(frame)[-8:]).rstrip() if frame else ""


def _unship(shipped: tuple[list[bytes], list[Array], list[bytes]]) -> list[Factory]:
    pickles, tables, registrations = shipped
    shipping.register(registrations)
    return [shipping.unpickle_with_tables(pickled, tables.__getitem__) for pickled in pickles]


def _pickled(reply: Any) -> bytes:
    ReplyPickler(file := io.BytesIO(), protocol=5).dump(reply)
    return file.getvalue()


class RayCrew:
    """Implements `Crew`, but for `send_step`: there is no shared memory for a step to go through."""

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
        self._shipment, self._timeout, self._cpus, self._wait = shipping.Shipment(factories), timeout, cpus, wait
        self._actors: dict[int, Any] = {}
        self._pending: dict[int, Any] = {}
        self._building: set[int] = set()
        self._stored: dict[int, Any] = {}
        self._pulses: dict[int, Any] = {}
        self._progress: dict[int, tuple[Any, str, float]] = {}
        ray_session.join(id(self), address, workers * cpus)
        try:
            self._require_cpus(workers)
        except BaseException:
            self.close()
            raise

    def ship(self, envs: range) -> Any:
        return self._shipment.pickles[envs.start : envs.stop], self._shipment.tables, self._shipment.registrations

    def map_floor(self, size: int) -> None:
        return None

    def start(self, worker: int) -> None:
        self._pending.pop(worker, None)
        if worker in self._actors:
            ray.kill(self._actors.pop(worker))
            self._require_cpus(1)
        actor = ray.remote(num_cpus=self._cpus, concurrency_groups={"pulse": 1})(RemoteHost)  # type: ignore[call-overload]
        self._actors[worker] = actor.remote([str(entry) for entry in sys.path])

    def send(self, worker: int, function: Callable[..., Any], *args: Any) -> None:
        references: list[Any] = []

        def number(array: Array) -> int:
            # The same weights or table go to every worker, and into the store once.
            if id(array) not in self._stored:
                self._stored[id(array)] = ray.put(array)
                weakref.finalize(array, self._stored.pop, id(array), None)
            references.append(self._stored[id(array)])
            return len(references) - 1

        request = shipping.pickle_without_tables((function, args), number, _SHARED_BYTES)
        (self._building.add if function is Host.build else self._building.discard)(worker)
        self._pending.pop(worker, None)
        self._pending[worker] = self._actors[worker].serve.remote(request, references)
        self._pulses.pop(worker, None)
        self._progress[worker] = None, "", time.monotonic()

    def send_step(self, worker: int) -> None:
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
            raise Lost(worker, f"was lost by Ray: {str(error).strip()}") from None
        if type(reply) is Failure:
            raise reply.rebuilt()
        return worker, reply

    def _check(self, among: Sequence[int]) -> None:
        """A worker is hung if its pulse stands still, or does not answer, for `timeout` seconds."""
        now = time.monotonic()
        for worker in among:
            seen, stack, since = self._progress[worker]
            if worker in self._building and seen is not None:
                continue  # It has been placed. Imports and simulators may take as long as they like.
            if worker not in self._building and self._timeout is None:
                continue
            if worker not in self._pulses:
                self._pulses[worker] = self._actors[worker].pulse.remote()
            if ray.wait([self._pulses[worker]], timeout=0.05)[0]:
                with contextlib.suppress(*_LOSSES):  # Its request fails too, and says why.
                    pulse, stack = ray.get(self._pulses.pop(worker))
                    self._progress[worker] = seen, stack, since = pulse, stack, since if pulse == seen else now
            if worker in self._building:
                if now - since > self._wait + _SECONDS_TO_PLACE:
                    raise Lost(worker, f"was not placed by Ray within {now - since:.0f} s. See `ray status`")
            elif self._timeout is not None and now - since > self._timeout + 2 * _CHECK_SECONDS:
                where = f" in env {seen[1]}" if seen else ""
                raise Lost(worker, f"hung{where} for more than timeout={self._timeout} s. It was here:\n{stack}")

    def _require_cpus(self, workers: int) -> None:
        needed, deadline = workers * self._cpus, time.monotonic() + self._wait
        while (free := ray.available_resources().get("CPU", 0.0)) < needed - 1e-3:
            if time.monotonic() > deadline:
                total = ray.cluster_resources().get("CPU", 0.0)
                raise UsageError(
                    f"{workers} more workers need {needed:g} CPUs, and after {self._wait:g} s the Ray cluster has "
                    f"{free:g} free of {total:g}. Use fewer workers, add nodes, or set canter.Ray's cpus or wait."
                )
            time.sleep(0.1)

    def close(self) -> None:
        actors, self._actors = self._actors, {}
        try:
            if actors and ray.is_initialized():
                request = pickle.dumps((Host.close, ()))
                closing = [
                    actor.serve.remote(request, []) for worker, actor in actors.items() if worker not in self._pending
                ]
                ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
                for actor in actors.values():
                    ray.kill(actor)
        finally:
            self._stored.clear()
            ray_session.leave(id(self))
