"""Envs spread over workers, and what happens when a worker is lost."""

import itertools
import logging
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, Protocol, TypeAlias, runtime_checkable

import numpy as np

from canter.envs.block import Description
from canter.envs.build import Factory
from canter.envs.frame import Plan
from canter.errors import UsageError, WorkerError, require_count, require_positive
from canter.workers.cores import usable_cores
from canter.workers.crew import Crew, InProcess, Lost
from canter.workers.host import Floor, Host
from canter.workers.processes import Processes

RESTARTED: Final = object()
"""The reply of a worker that was lost and rebuilt before it could give its own."""

Request: TypeAlias = tuple[Any, ...]
"""A function of a `Host`, and its other arguments."""


@runtime_checkable
class Elsewhere(Protocol):
    """A `workers` setting that puts them on other machines, which share no memory with the caller."""

    @property
    def workers(self) -> int: ...

    def crew(self, factories: Sequence[Factory], workers: int, timeout: float | None) -> Crew: ...


Workers: TypeAlias = int | Elsewhere | None


class Pool:
    """Starts the workers, has each build its envs, and passes requests to them.

    Args:
        seeds: If given, each env is reset with its own as soon as it is built.
        check: Sees the description of every env before anything is laid out, and raises if they do not go together.

    Attributes:
        spans: The envs of each worker.
        restarted: Workers that have been rebuilt. Whoever tracks their episodes takes them out again.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        plan: Plan,
        *,
        workers: Workers,
        seeds: Sequence[int] | None,
        timeout: float | None,
        restarts: int,
        check: Callable[[list[Description]], None],
    ) -> None:
        require_count("restarts", restarts, 0)
        if timeout is not None:
            require_positive("timeout", timeout)
        self.num_envs, self._plan, self._restarts_left = len(factories), plan, restarts
        self.may_restart, self.shares_memory = restarts > 0, not isinstance(workers, Elsewhere)
        self.crew, size = _hire(factories, workers, timeout, restarts)
        self._finalizer, self.closed = weakref.finalize(self, self.crew.close), False
        bounds = [-(-worker * self.num_envs // size) for worker in range(size + 1)]
        self.spans = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
        self.restarted: set[int] = set()
        self._owing_restarted: set[int] = set()
        self._settings: dict[int, dict[str, Request]] = {env: {} for env in range(self.num_envs)}
        self.seed_restarts(seeds)
        try:
            self._start(seeds, check)
        except BaseException:
            self.close()
            raise

    def _start(self, seeds: Sequence[int] | None, check: Callable[[list[Description]], None]) -> None:
        everyone = range(len(self.spans))
        try:
            for worker in everyone:
                self._build(worker, seeds and seeds[self.spans[worker].start : self.spans[worker].stop])
            built = self._replies(everyone)
            self.descriptions: list[Description] = [env for worker in everyone for env in built[worker]]
            check(self.descriptions)
            self.floor = Floor(self.descriptions[0].groups, self._plan, self.num_envs, len(everyone))
            self.buffer = self.crew.map_floor(self.floor.size)
            for worker in everyone:
                self.crew.send(worker, Host.attach, self.floor, worker)
            self._replies(everyone)
        except Lost as lost:
            raise WorkerError(self._tell(lost)) from None

    def _build(self, worker: int, seeds: Sequence[int] | None) -> None:
        self.crew.start(worker)
        self.crew.send(worker, Host.build, self.crew.ship(self.spans[worker]), self.spans[worker], self._plan, seeds)

    def _replies(self, workers: Iterable[int]) -> dict[int, Any]:
        waiting, replies = list(workers), {}
        while waiting:
            worker, replies[worker] = self.crew.receive(waiting)
            waiting.remove(worker)
        return replies

    def seed_restarts(self, seeds: Sequence[int] | None) -> None:
        """Derives the seeds of rebuilt envs from `seeds`, or from the system if there are none."""
        self._restart_seeds = np.random.SeedSequence(seeds and [int(seed) for seed in seeds], spawn_key=(1,))

    def send(self, worker: int, *request: Any) -> None:
        """Sends a request, or with none a step. A reply that the worker still owes is dropped."""
        if self.closed:
            raise UsageError("These envs have been closed.")
        try:
            self._owing_restarted.discard(worker)
            self.crew.send(worker, *request) if request else self.crew.send_step(worker)
        except Lost as lost:
            self._restart(lost)
            if lost.worker != worker:
                self.send(worker, *request)

    def receive(self, among: Sequence[int], deadline: float | None = None, copy: bool = True) -> tuple[int, Any]:
        """As `Crew.receive`, but the reply of a lost worker is `RESTARTED` or a `WorkerError`."""
        while True:
            if self._owing_restarted and (rebuilt := self._owing_restarted.intersection(among)):
                self._owing_restarted.remove(worker := min(rebuilt))
                return worker, RESTARTED
            try:
                return self.crew.receive(among, deadline, copy)
            except Lost as lost:
                self._restart(lost)

    def send_all(self, requests: Mapping[int, Request]) -> None:
        for worker, request in requests.items():
            self.send(worker, *request)

    def receive_all(self, requests: Mapping[int, Request], deadline: float | None = None) -> dict[int, Any]:
        """The replies to `send_all(requests)`, in its order. A rebuilt worker is asked again."""
        waiting, replies = list(requests), dict.fromkeys(requests)
        while waiting:
            worker, replies[worker] = self.receive(waiting, deadline)
            if replies[worker] is RESTARTED:
                self.send(worker, *requests[worker])
            else:
                waiting.remove(worker)
        return replies

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        self.send_all(requests)
        return self.receive_all(requests)

    def by_worker(self, per_env: Mapping[int, Any]) -> dict[int, dict[int, Any]]:
        """Sorts something for each of some envs by worker, and by place in the worker's block."""
        blocks = [{env - span.start: per_env[env] for env in span if env in per_env} for span in self.spans]
        return {worker: block for worker, block in enumerate(blocks) if block}

    def visits(self, function: Callable[..., Any], arguments: Mapping[int, Request], doing: str) -> dict[int, Request]:
        """The requests that run `function(env, *arguments[index])` for each index named."""
        return {worker: (Host.visit, function, own, doing) for worker, own in self.by_worker(arguments).items()}

    def visit(self, function: Callable[..., Any], arguments: Mapping[int, Request], doing: str) -> list[Any]:
        """The results of `visits`, by rising index."""
        return [result for results in self.ask(self.visits(function, arguments, doing)).values() for result in results]

    def configure(self, setter: Callable[..., None], name: str, values: Mapping[int, Any]) -> None:
        """Runs `setter(env, name, values[index])` now, and again whenever that env is rebuilt."""
        self.visit(setter, {env: (name, value) for env, value in values.items()}, f"set_attr({name!r})")
        for env, value in values.items() if self.may_restart else ():
            self._settings[env][name] = (setter, name, value)

    def _restart(self, first: Lost) -> None:
        self._charge(first)
        unbuilt = [first.worker]
        while unbuilt:
            try:
                self._rebuild(unbuilt[-1])
            except Lost as lost:
                self._charge(lost)
                # The worker being built is left half done, so it starts again too, but is not charged for.
                unbuilt += [lost.worker] * (lost.worker not in unbuilt)
                self.crew.start(lost.worker)
            except BaseException:
                self.close()
                raise
            else:
                self.restarted.add(unbuilt[-1])
                self._owing_restarted.add(unbuilt.pop())

    def _charge(self, lost: Lost) -> None:
        """Counts a loss against `restarts`."""
        if not self._restarts_left:
            self.close()
            advice = "All restarts are used up." if self.may_restart else "To carry on after a loss, set restarts."
            raise WorkerError(f"{self._tell(lost)}\n{advice}") from None
        self._restarts_left -= 1
        message = f"{self._tell(lost)}\nRestarting it ({self._restarts_left} left); its episodes count as truncated."
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        except RuntimeWarning:  # Warnings are errors here, yet the user asked to carry on.
            logging.getLogger("canter").warning(message)

    def _rebuild(self, worker: int) -> None:
        span = self.spans[worker]
        seeds = self._restart_seeds.spawn(1)[0].generate_state(len(span)) >> 1  # Some envs take only 31 bits.
        self._build(worker, seeds.tolist())
        self.crew.receive([worker])
        settings = [(env, request) for env in span for request in self._settings[env].values()]
        requests: list[Request] = [(Host.attach, self.floor, worker)]
        requests += [(Host.visit, setter, {env - span.start: args}, "set_attr") for env, (setter, *args) in settings]
        for request in requests:
            self.crew.send(worker, *request)
            self.crew.receive([worker])

    def _tell(self, lost: Lost) -> str:
        span = self.spans[lost.worker]
        envs = f"env {span[0]}" if len(span) == 1 else f"envs {span[0]} to {span[-1]}"
        return f"Worker {lost.worker}, with {envs}, {lost.reason}" + ("" if "\n" in lost.reason else ".")

    def close(self) -> None:
        self.closed = True
        self._finalizer()


def _hire(factories: Sequence[Factory], workers: Workers, timeout: float | None, restarts: int) -> tuple[Crew, int]:
    if isinstance(workers, Elsewhere):
        size = min(workers.workers, len(factories))
        return workers.crew(factories, size, timeout), size
    if workers is not None:
        require_count("workers", workers, 0)
    if workers == 0:
        if timeout is not None or restarts:
            raise UsageError("timeout and restarts need worker processes, so they cannot go with workers=0.")
        return InProcess(factories), 1
    size = min(workers or usable_cores(), len(factories))
    return Processes(factories, size, timeout), size
