"""A crew of processes on this machine."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from canter.data.ragged import Array
from canter.envs.block import CALLS, CURRENT_ENV, GAUGES
from canter.envs.build import Factory
from canter.workers.cores import usable_cores
from canter.workers.crew import Lost
from canter.workers.host import Host
from canter.workers.memory import Carver, aligned, anonymous_file, map_file
from canter.workers.process import Process
from canter.workers.serve import TablePlace
from canter.workers.shipping import Shipment
from canter.workers.signals import MESSAGE, NOTHING, PING, STEP, Doorbell

_CHECK_SECONDS = 0.1


class Processes:
    """Implements `Crew`. A worker is hung if its count of env calls stands still for `timeout` seconds."""

    def __init__(self, factories: Sequence[Factory], workers: int, timeout: float | None) -> None:
        shipment = Shipment(factories)
        self._pickles, self._registrations = shipment.pickles, shipment.registrations
        self._floor, self._tables = self._files = [anonymous_file(), anonymous_file()]
        self._places = _store_tables(self._tables, shipment.tables)
        self._size, self._timeout, self._owner = workers, timeout, os.getpid()
        self.processes: dict[int, Process] = {}
        self._gauges = np.zeros((workers, GAUGES))
        self._stepping, self._spins = [False] * workers, workers <= usable_cores()
        self._sent_at = [0.0] * workers
        self._last_progress: dict[int, tuple[float, float]] = {}
        self._building: set[int] = set()

    def ship(self, envs: range) -> Any:
        return self._pickles[envs.start : envs.stop], self._places, self._registrations

    def map_floor(self, size: int) -> Any:
        floor = map_file(self._floor, size)
        self._gauges = Carver(floor)((self._size, GAUGES), np.float64)
        return floor

    def start(self, worker: int) -> None:
        if worker in self.processes:
            self.processes[worker].kill()
        self.processes[worker] = Process(worker, self._size, self._floor, self._tables)

    def send(self, worker: int, function: Callable[..., Any], *args: Any) -> None:
        process = self.processes[worker]
        if process.busy:
            self._drain(worker)
        # Imports and simulators can take long to start, so `timeout` does not cover that.
        (self._building.add if function is Host.build else self._building.discard)(worker)
        self._stepping[worker], self._sent_at[worker] = False, time.monotonic()
        self._last_progress.pop(worker, None)
        process.send(function, args)

    def send_step(self, worker: int) -> None:
        process = self.processes[worker]
        if process.busy:
            self._drain(worker)
        self._stepping[worker] = True
        if self._last_progress:
            self._last_progress.pop(worker, None)
        process.ring(STEP)

    def receive(self, among: Sequence[int], deadline: float | None = None, copy: bool = True) -> tuple[int, Any]:
        worker = among[0]
        process = self.processes[worker]
        is_brief = self._stepping[worker] and deadline is None
        if not (is_brief and ((self._spins and process.doorbell.spin()) or process.doorbell.wait(_CHECK_SECONDS))):
            worker = self._wait(among, deadline)
            process = self.processes[worker]
        byte = os.read(process.replies, 1)
        if byte == NOTHING:
            process.busy = False
            return worker, None
        if byte != MESSAGE:
            raise Lost(worker, process.cause_of_death())
        process.busy = False
        return worker, process.read_message(copy)

    def _wait(self, among: Sequence[int], deadline: float | None) -> int:
        """Sleeps until one of `among` has something to read, and checks on all the workers meanwhile."""
        by_pipe = {self.processes[worker].replies: worker for worker in among}
        doorbell = Doorbell(by_pipe)
        while True:
            patience = _CHECK_SECONDS if deadline is None else min(_CHECK_SECONDS, deadline - time.monotonic())
            ready = [by_pipe[pipe] for pipe, _ in doorbell.wait(patience)]
            if not ready or len(among) > 1:
                self._check()
            if ready:
                return min(ready, key=self._sent_at.__getitem__)  # So that none starves.
            if deadline is not None and time.monotonic() >= deadline:
                raise multiprocessing.TimeoutError

    def _check(self) -> None:
        now = time.monotonic()
        for worker, process in self.processes.items():
            if not process.busy:
                continue
            # A process that the env forked can hold the pipe open, so its end-of-file is not enough.
            if not process.is_alive():
                raise Lost(worker, process.cause_of_death())
            if self._timeout is None or worker in self._building or process.doorbell.wait(0):
                continue
            calls = self._gauges[worker, CALLS]
            seen, since = self._last_progress.get(worker, (None, now))
            if calls != seen:
                self._last_progress[worker] = calls, now
            elif now - since > self._timeout:
                env = int(self._gauges[worker, CURRENT_ENV])
                raise Lost(worker, f"hung in env {env} for more than timeout={self._timeout} s{process.whereabouts()}")

    def _drain(self, worker: int) -> None:
        """Drops an unread reply. Ctrl-C may have left it unclear whether one is still to come, so ask for an echo."""
        process = self.processes[worker]
        process.ring(PING)
        while True:
            byte = os.read(process.replies, 1) if self._wait([worker], None) == worker else b""
            if not byte:
                raise Lost(worker, process.cause_of_death())
            if byte == PING and not process.doorbell.wait(0.01):  # An interrupted drain leaves an echo of its own.
                process.busy = False
                return

    def close(self) -> None:
        processes, self.processes = list(self.processes.values()), {}
        if os.getpid() != self._owner:
            return
        try:
            for process in processes:
                process.begin_closing()
            for process in processes:
                process.finish_closing()
        finally:
            for process in processes:
                process.kill()
            while self._files:
                os.close(self._files.pop())


def _store_tables(descriptor: int, tables: list[Array]) -> list[TablePlace]:
    if not tables:
        return []
    file = map_file(descriptor, sum(aligned(table.nbytes) for table in tables))
    places: list[TablePlace] = []
    offset = 0
    for table in tables:
        order: Literal["C", "F"] = "F" if table.flags.f_contiguous else "C"
        np.ndarray(table.shape, table.dtype, file, offset, order=order)[...] = table
        places.append((offset, table.shape, table.dtype, order))
        offset += aligned(table.nbytes)
    return places
