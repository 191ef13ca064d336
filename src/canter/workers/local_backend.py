"""Workers as processes on this machine."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from canter.data.ragged import Array
from canter.envs.build import Factory
from canter.envs.env_batch import CALLS, COUNTERS, CURRENT_ENV
from canter.machine import usable_cores
from canter.workers.backend import ClosingWatch, WorkerLost
from canter.workers.channel import MESSAGE, NOTHING, wait_for_any
from canter.workers.pickling import PickledFactories
from canter.workers.process import Process
from canter.workers.process_main import SHORTCUTS, TablePlace
from canter.workers.shared_memory import Allocator, aligned
from canter.workers.system import Launcher, anonymous_file, map_file
from canter.workers.worker import Worker

_CHECK_SECONDS = 0.1
_SIGNALS = {function: signal for signal, function in SHORTCUTS.items()}


class LocalBackend:
    """Implements `Backend`. A worker is hung if its count of env calls stands still for `timeout` seconds."""

    def __init__(self, factories: Sequence[Factory], workers: int, timeout: float | None) -> None:
        pickled = PickledFactories(factories)
        self._launcher = Launcher(workers, self.close_files)
        self._pickles, self._registrations = pickled.pickles, pickled.registrations
        self._shared, self._tables = self._files = [anonymous_file(), anonymous_file()]
        self._places = _store_tables(self._tables, pickled.tables)
        self._size, self._timeout, self._owner = workers, timeout, os.getpid()
        self.processes: dict[int, Process] = {}
        self._counters = np.zeros((workers, COUNTERS))
        self._stepping, self._spins = [False] * workers, workers <= usable_cores()
        self._sent_at, self._next_check = [0.0] * workers, 0.0
        self._last_progress: dict[int, tuple[float, float]] = {}
        self._building: set[int] = set()

    def pickled_factories(self, envs: range) -> Any:
        return self._pickles[envs.start : envs.stop], self._places, self._registrations

    def map_shared(self, size: int) -> Any:
        shared = map_file(self._shared, size)
        self._counters = Allocator(shared)((self._size, COUNTERS), np.float64)
        return shared

    def start(self, worker: int) -> None:
        if worker in self.processes:
            self.processes[worker].kill()
        self.processes[worker] = Process(self._launcher, self._spins, self._core_of(worker), self._shared, self._tables)

    def _core_of(self, worker: int) -> int | None:
        """With a worker for each core that is allowed, each keeps to one."""
        return worker if hasattr(os, "sched_getaffinity") and self._size == len(os.sched_getaffinity(0)) else None

    def keep(self, workers: int) -> None:
        self._size = workers
        _end([self.processes.pop(worker) for worker in list(self.processes) if worker >= workers], self._timeout)

    def send(self, worker: int, function: Callable[..., Any], *args: Any) -> None:
        process = self.processes[worker]
        if process.busy:
            self._drain(worker)
        # Imports and simulators can take long to start, so `timeout` does not cover that.
        (self._building.add if function is Worker.build else self._building.discard)(worker)
        self._stepping[worker], self._sent_at[worker] = False, time.perf_counter()
        self._last_progress.pop(worker, None)
        process.channel.write((function, args))
        process.channel.send(MESSAGE)

    def send_step(self, worker: int, function: Callable[..., Any]) -> None:
        channel = self.processes[worker].channel
        if not channel.is_ready():
            self._drain(worker)
        self._stepping[worker], self._sent_at[worker] = True, time.perf_counter()
        if self._last_progress:
            self._last_progress.pop(worker, None)
        channel.send(_SIGNALS[function])

    def receive(self, among: Sequence[int], deadline: float | None = None, copy: bool = True) -> tuple[int, Any]:
        worker = among[0]
        process = self.processes[worker]
        # Among several it sleeps, so that the first to finish wakes it on a core that is then free.
        is_brief = self._stepping[worker] and deadline is None and len(among) == 1
        if not (is_brief and ((self._spins and process.channel.spin()) or process.channel.wait(_CHECK_SECONDS))):
            worker = self._wait(among, deadline)
            process = self.processes[worker]
        if (signal := process.channel.receive()) == NOTHING:
            return worker, None
        if signal != MESSAGE:
            raise WorkerLost(worker, process.cause_of_death())
        return worker, process.read_message(copy)

    def _wait(self, among: Sequence[int], deadline: float | None) -> int:
        """Sleeps until one of `among` has something to read, and checks on all the workers meanwhile."""
        channels = [self.processes[worker].channel for worker in among]
        while True:
            patience = _CHECK_SECONDS if deadline is None else min(_CHECK_SECONDS, deadline - time.monotonic())
            ready = [among[at] for at in wait_for_any(channels, patience)]
            if not ready or time.monotonic() > self._next_check:
                self._check()
            if ready:
                return min(ready, key=self._sent_at.__getitem__)  # So that none starves.
            if deadline is not None and time.monotonic() >= deadline:
                raise multiprocessing.TimeoutError

    def _check(self) -> None:
        now = time.monotonic()
        self._next_check = now + _CHECK_SECONDS
        for worker, process in self.processes.items():
            if not process.busy:
                continue
            # A process that the env forked can hold the pipe open, so its end-of-file is not enough.
            if not process.is_alive():
                raise WorkerLost(worker, process.cause_of_death())
            if self._timeout is None or worker in self._building:
                continue
            calls = self._counters[worker, CALLS]
            seen, since = self._last_progress.get(worker, (None, now))
            if calls != seen:
                self._last_progress[worker] = calls, now
            elif now - since > self._timeout:
                env = int(self._counters[worker, CURRENT_ENV])
                raise WorkerLost(
                    worker, f"hung in env {env} for more than timeout={self._timeout} s{process.current_stack()}"
                )

    def _drain(self, worker: int) -> None:
        """Waits for a reply that nobody wants any more."""
        process = self.processes[worker]
        process.channel.wake()  # Ctrl-C may have come between posting the request and waking the worker.
        self._wait([worker], None)
        if process.busy:
            raise WorkerLost(worker, process.cause_of_death())

    def close(self) -> None:
        processes, self.processes = list(self.processes.values()), {}
        if os.getpid() != self._owner:
            return
        try:
            _end(processes, self._timeout)
        finally:
            self.close_files()

    def close_files(self) -> None:
        for process in self.processes.values():
            process.close_files()
        self._launcher.close()
        while self._files:
            os.close(self._files.pop())


class CallerAndProcesses(LocalBackend):
    """Implements `Backend`, with the caller as worker 0. It serves a request while it would otherwise wait."""

    def __init__(self, factories: Sequence[Factory], workers: int) -> None:
        super().__init__(factories, workers, None)
        self._factories, self._own = factories, Worker(list, self.map_shared, own_process=False)
        self._request: tuple[Callable[..., Any], tuple[Any, ...]] = Worker.export, ()

    def pickled_factories(self, envs: range) -> Any:
        return super().pickled_factories(envs) if envs.start else self._factories[: envs.stop]

    def _core_of(self, worker: int) -> None:
        """With as many processes as cores, the scheduler spreads them well."""

    def start(self, worker: int) -> None:
        if worker:
            super().start(worker)

    def send(self, worker: int, function: Callable[..., Any], *args: Any) -> None:
        if worker:
            super().send(worker, function, *args)
        else:
            self._request, self._sent_at[0] = (function, args), time.perf_counter()

    def send_step(self, worker: int, function: Callable[..., Any]) -> None:
        if worker:
            LocalBackend.send_step(self, worker, function)
        else:
            self._request, self._sent_at[0] = (function, ()), time.perf_counter()

    def receive(self, among: Sequence[int], deadline: float | None = None, copy: bool = True) -> tuple[int, Any]:
        if 0 not in among:
            return LocalBackend.receive(self, among, deadline, copy)
        if len(among) > 1 and (done := list(filter(self._is_ahead, among))):
            return LocalBackend.receive(self, done, deadline, copy)
        if len(among) > 1 and time.monotonic() > self._next_check:
            self._check()
        function, args = self._request
        return 0, function(self._own, *args)

    def _is_ahead(self, worker: int) -> bool:
        """Whether it has answered a request that is older than the caller's own."""
        return self._sent_at[worker] < self._sent_at[0] and not self.processes[worker].busy

    def close(self) -> None:
        try:
            self._own.close()
        finally:
            super().close()


def _end(processes: Sequence[Process], timeout: float | None) -> None:
    watch = ClosingWatch(timeout)
    try:
        for process in processes:
            process.begin_closing()
        for process in processes:
            process.finish_closing(watch)
    finally:
        for process in processes:
            process.kill()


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
