"""Envs spread over workers, and what happens when a worker is lost."""

import dataclasses
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, TypeAlias

import numpy as np

from canter.envs.buffers import BatchConfig
from canter.envs.build import Factory
from canter.envs.env_batch import EnvDescription
from canter.errors import UsageError, WorkerError, require_count, require_positive, warn
from canter.workers.backend import WorkerLost
from canter.workers.placement import RemoteWorkers, Workers, make_backend
from canter.workers.worker import SharedLayout, Worker

RESTARTED: Final = object()
"""The reply of a worker that was lost and rebuilt before it could give its own."""

Request: TypeAlias = tuple[Any, ...]
"""A function of a `Worker`, and its other arguments."""


Seeds: TypeAlias = Callable[[int], Sequence[int]]


class WorkerPool:
    """Starts the workers, has each build its envs, and passes requests to them.

    It alone restores a lost worker: its envs with fresh seeds, what `configure` has set on them, and its actors.

    Args:
        seeds: If given, `seeds(count)` has one for each env, which is reset with it as soon as it is built.
        num_envs: The number that the user has asked for, if any. It matters if a factory makes a batch of envs.
        step_in_caller: Whether this process serves as one of the workers.
        meanwhile: Is called while the workers start and build their envs.
        check: Sees the description of every env before anything is laid out, and raises if they do not go together.

    Attributes:
        spans: The envs of each worker.
        is_batched: Whether the factories make batches of envs.
        restarted: Workers that have been rebuilt. Whoever tracks their episodes takes them out again.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        config: BatchConfig,
        *,
        workers: Workers,
        seeds: Seeds | None,
        timeout: float | None,
        restarts: int,
        check: Callable[[list[EnvDescription]], None],
        num_envs: int | None = None,
        step_in_caller: bool = False,
        meanwhile: Callable[[], object] = bool,
    ) -> None:
        require_count("restarts", restarts, 0)
        if timeout is not None:
            require_positive("timeout", timeout)
        self.num_envs, self._config, self._restarts_left = len(factories), config, restarts
        self._has_one_factory = all(factory is factories[0] for factory in factories)
        self.may_restart, self.shares_memory = restarts > 0, not isinstance(workers, RemoteWorkers)
        self.backend, size = make_backend(factories, workers, timeout, restarts, step_in_caller)
        self._finalizer, self.closed = weakref.finalize(self, self.backend.close), False
        bounds = [-(-worker * self.num_envs // size) for worker in range(size + 1)]
        self.spans = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
        self.restarted: set[int] = set()
        self._restarts_to_report: set[int] = set()
        self._settings: defaultdict[int, dict[str, Request]] = defaultdict(dict)
        self._actors: Callable[[range, int], Request] | None = None
        self._preparations: list[Callable[[Worker], None]] = []
        self._restarts = [0] * size
        try:
            self._start(seeds, check, num_envs, meanwhile)
        except BaseException:
            self.close()
            raise

    def _start(
        self,
        seeds: Seeds | None,
        check: Callable[[list[EnvDescription]], None],
        wanted: int | None,
        meanwhile: Callable[[], object],
    ) -> None:
        try:
            for worker in range(len(self.spans)):
                self.backend.start(worker)
            built = self._build_all(seeds, meanwhile)
            sizes = [reply for reply in built.values() if isinstance(reply, int)]
            self.is_batched = bool(sizes)
            if sizes:
                self._arrange_batches(sizes, wanted, is_allowed=seeds is not None)
                built = self._build_all(seeds)
            everyone = range(len(self.spans))
            self.descriptions: list[EnvDescription] = [env for worker in everyone for env in built[worker]]
            check(self.descriptions)
            self.layout = SharedLayout(self.descriptions[0].groups, self._config, self.num_envs, len(everyone))
            self.buffer = self.backend.map_shared(self.layout.size)
            self._attach_all()
        except WorkerLost as lost:
            raise WorkerError(self._describe(lost)) from None

    def close_envs(self) -> None:
        """Leaves the workers idle for `rebuild`. If that fails, it closes the whole pool."""
        try:
            self.ask(dict.fromkeys(range(len(self.spans)), (Worker.close,)))
        except BaseException:
            self.close()
            raise

    def rebuild(self, seeds: Seeds) -> None:
        """After `close_envs`, makes new envs in the same workers, which is quicker than a new pool."""
        try:
            self._actors, self._restarts = None, [0] * len(self.spans)
            for earlier in (self._settings, self.restarted, self._restarts_to_report):
                earlier.clear()
            self._build_all(seeds)
            if self.shares_memory:
                np.frombuffer(self.buffer, np.uint8).fill(0)
            self._attach_all()
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerLost):
                raise WorkerError(self._describe(error)) from None
            raise

    def _build_all(self, seeds: Seeds | None, meanwhile: Callable[[], object] = bool) -> dict[int, Any]:
        each = seeds and seeds(self.num_envs)
        self.seed_restarts(each)
        for worker, span in enumerate(self.spans):
            self._build(worker, each and each[span.start : span.stop])
        meanwhile()
        return self._replies(range(len(self.spans)))

    def _attach_all(self) -> None:
        for worker in range(len(self.spans)):
            self.backend.send(worker, Worker.attach, self.layout, worker)
        self._replies(range(len(self.spans)))

    def _arrange_batches(self, sizes: Sequence[int], wanted: int | None, is_allowed: bool) -> None:
        """Each worker's first factory has made a batch of envs. Keeps as many as are wanted: by default, one."""
        size, workers = sizes[0], len(self.spans)
        if not is_allowed:
            raise UsageError(
                "A factory has made a batch of envs, which is a vector env already. Each must make one env."
            )
        copies, rest = divmod(wanted or size, size)
        if rest or sizes != [size] * workers or not self._has_one_factory:
            raise UsageError(
                f"The factory makes a batch of {size:,} envs. Pass it by itself, and not in a list, "
                "and leave num_envs out or set it to a multiple of that."
            )
        if copies > workers:
            raise UsageError(f"num_envs={wanted} takes {copies} batches of {size:,} envs, so set workers={copies}.")
        self.backend.keep(copies)
        self.num_envs, self._config = copies * size, dataclasses.replace(self._config, batch_size=size)
        self.spans = [range(start, start + size) for start in range(0, self.num_envs, size)]

    def _build(self, worker: int, seeds: Sequence[int] | None) -> None:
        span = self.spans[worker]
        factories = self.backend.pickled_factories(range(worker, worker + 1) if self._config.batch_size else span)
        self.backend.send(worker, Worker.build, factories, span, self._config, seeds)

    def _replies(self, workers: Iterable[int]) -> dict[int, Any]:
        waiting, replies = list(workers), {}
        while waiting:
            worker, replies[worker] = self.backend.receive(waiting)
            waiting.remove(worker)
        return replies

    def seed_restarts(self, seeds: Sequence[int] | None) -> None:
        """Derives the seeds of rebuilt envs from `seeds`, or from the system if there are none."""
        self._restart_seeds = np.random.SeedSequence(seeds and [int(seed) for seed in seeds], spawn_key=(1,))

    def send(self, worker: int, *request: Any) -> None:
        """Sends a request. A reply that the worker still owes is dropped."""
        if self.closed:
            raise UsageError("These envs have been closed.")
        try:
            self._restarts_to_report.discard(worker)
            self.backend.send(worker, *request)
        except WorkerLost as lost:
            self._restart(lost)
            if lost.worker != worker:
                self.send(worker, *request)

    def step(self, workers: range, function: Callable[..., Any]) -> None:
        """As `send` of `Worker.step` or `Worker.advance` to each of those workers."""
        if self.closed or self._restarts_to_report:
            return self.send_all(dict.fromkeys(workers, (function,)))
        send_step = self.backend.send_step
        for worker in workers:
            try:
                send_step(worker, function)
            except WorkerLost as lost:
                self._restart(lost)
                if lost.worker != worker:
                    self.send(worker, function)
        return None

    def receive(self, among: Sequence[int], deadline: float | None = None, copy: bool = True) -> tuple[int, Any]:
        """As `Backend.receive`, but the reply of a lost worker is `RESTARTED` or a `WorkerError`."""
        while True:
            if self._restarts_to_report and (rebuilt := self._restarts_to_report.intersection(among)):
                self._restarts_to_report.remove(worker := min(rebuilt))
                return worker, RESTARTED
            try:
                return self.backend.receive(among, deadline, copy)
            except WorkerLost as lost:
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
        """Sorts something for each of some envs by worker, and by place in the worker's env batch."""
        parts = [{env - span.start: per_env[env] for env in span if env in per_env} for span in self.spans]
        return {worker: part for worker, part in enumerate(parts) if part}

    def visits(self, function: Callable[..., Any], arguments: Mapping[int, Request], doing: str) -> dict[int, Request]:
        """The requests that run `function(env, *arguments[index])` for each index named."""
        return {worker: (Worker.visit, function, args, doing) for worker, args in self.by_worker(arguments).items()}

    def visit(self, function: Callable[..., Any], arguments: Mapping[int, Request], doing: str) -> list[Any]:
        """The results of `visits`, by rising index."""
        return [result for results in self.ask(self.visits(function, arguments, doing)).values() for result in results]

    def configure(self, setter: Callable[..., None], name: str, values: Mapping[int, Any]) -> None:
        """Runs `setter(env, name, values[index])` now, and again whenever that env is rebuilt."""
        self.visit(setter, {env: (name, value) for env, value in values.items()}, f"set_attr({name!r})")
        self.remember(setter, name, values)

    def remember(self, setter: Callable[..., None], name: str, values: Mapping[int, Any]) -> None:
        """As `configure`, but only for an env that is rebuilt. It gets its settings in the order of their last use."""
        for env, value in values.items() if self.may_restart else ():
            self._settings[env].pop(name, None)
            self._settings[env][name] = (setter, name, value)

    @property
    def restarts_made(self) -> int:
        return sum(self._restarts)

    def prepare(self, function: Callable[[Worker], None]) -> None:
        """Runs `function` in each worker now, and again whenever that worker is rebuilt."""
        if function not in self._preparations:
            self.ask(dict.fromkeys(range(len(self.spans)), (function,)))
            self._preparations.append(function)

    def set_actors(self, request: Callable[[range, int], Request] | None) -> None:
        """Runs `request(envs, restarts so far)` in each worker now, and again whenever that worker is rebuilt."""
        self._actors = request
        if request:
            self.ask({worker: request(span, self._restarts[worker]) for worker, span in enumerate(self.spans)})

    def _restart(self, first: WorkerLost) -> None:
        self._count_loss(first)
        unbuilt = [first.worker]
        while unbuilt:
            try:
                self._rebuild(unbuilt[-1])
            except WorkerLost as lost:
                self._count_loss(lost)
                # The worker being built is left half done, so it starts again too, but is not charged for.
                if lost.worker not in unbuilt:
                    unbuilt.append(lost.worker)
                self.backend.start(lost.worker)
            except BaseException:
                self.close()
                raise
            else:
                self.restarted.add(unbuilt[-1])
                self._restarts_to_report.add(unbuilt.pop())

    def _count_loss(self, lost: WorkerLost) -> None:
        """Counts a loss against `restarts`."""
        if not self._restarts_left:
            self.close()
            advice = "All restarts are used up." if self.may_restart else "To carry on after a loss, set restarts."
            raise WorkerError(f"{self._describe(lost)}\n{advice}") from None
        self._restarts_left -= 1
        warn(f"{self._describe(lost)}\nRestarting it ({self._restarts_left} left); its episodes count as truncated.")

    def _rebuild(self, worker: int) -> None:
        span = self.spans[worker]
        seeds = self._restart_seeds.spawn(1)[0].generate_state(len(span)) >> 1  # Some envs take only 31 bits.
        self.backend.start(worker)
        self._build(worker, seeds.tolist())
        self.backend.receive([worker])
        settings = [(env, request) for env in span for request in self._settings[env].values()]
        requests: list[Request] = [(Worker.attach, self.layout, worker), *zip(self._preparations)]
        requests += [(Worker.visit, setter, {env - span.start: args}, "set_attr") for env, (setter, *args) in settings]
        self._restarts[worker] += 1
        requests += [self._actors(span, self._restarts[worker])] if self._actors else []
        for request in requests:
            self.backend.send(worker, *request)
            self.backend.receive([worker])

    def _describe(self, lost: WorkerLost) -> str:
        span = self.spans[lost.worker]
        envs = f"env {span[0]}" if len(span) == 1 else f"envs {span[0]} to {span[-1]}"
        return f"Worker {lost.worker}, with {envs}, {lost.reason}" + ("" if "\n" in lost.reason else ".")

    def close(self) -> None:
        self.closed = True
        self._finalizer()
