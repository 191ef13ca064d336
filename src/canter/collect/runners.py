"""The three ways to run rollouts: all in this process, the caller acting for the workers, or the workers alone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from time import perf_counter

from canter.collect.batch_builder import BatchBuilder, truncated
from canter.collect.rollout import ActorSpec, Envs, RolloutLoop
from canter.collect.weights import PolicySet, WeightUpdate
from canter.data.timings import Timings
from canter.data.trajectory import Trajectory, join_columns, join_steps
from canter.workers.lockstep import Lockstep
from canter.workers.pool import RESTARTED, Request, WorkerPool
from canter.workers.worker import Worker

_PIECE_SECONDS = 0.2


class Runner(ABC):
    """Runs one set of actors. Results have a trajectory for each group."""

    @abstractmethod
    def run(self, steps: int) -> list[Trajectory]:
        """The next steps of all envs, taken with the latest weights."""

    @abstractmethod
    def take_timings(self) -> dict[str, float]:
        """The seconds in each phase since the last call."""

    def wait_until_idle(self) -> None:  # noqa: B027 (only workers that act are ever busy between calls)
        """Waits for the rollouts under way and keeps them, so that the workers are free for other requests."""

    def drop_unread(self) -> None:  # noqa: B027
        """Gives up any steps that have been taken and not handed out, since other actors are to take over."""


class InProcessRunner(Runner):
    """Acts in this process, on envs whose buffers are here too."""

    def __init__(self, envs: Envs, spec: ActorSpec, policies: PolicySet) -> None:
        self.loop, self._policies, self._version = RolloutLoop(envs, spec), policies, -1
        self._envs = envs.group_buffers[0].envs

    def run(self, steps: int) -> list[Trajectory]:
        if self._version != self._policies.version:
            self.catch_up()
        return self.loop.run(steps)

    def catch_up(self) -> None:
        if self._version != self._policies.version:
            self.loop.set_weights(self._policies.updates(self._version, self._envs))
            self._version = self._policies.version

    def take_timings(self) -> dict[str, float]:
        return self.loop.take_timings()


class WorkerQueue:
    """The steps that one worker has taken and the caller has not yet handed out.

    Attributes:
        steps: How many there are.
        version: Of the weights that took the oldest of them.
    """

    def __init__(self) -> None:
        self._pieces: list[Sequence[Trajectory]] = []
        self.steps = self.version = 0

    def add(self, trajectories: Sequence[Trajectory], version: int) -> None:
        if not self.steps:
            self.version = version
        self._pieces.append(trajectories)
        self.steps += trajectories[0].steps

    def take(self, steps: int) -> list[Trajectory]:
        joined = [join_steps(pieces) for pieces in zip(*self._pieces, strict=True)]
        held, self.steps = self.steps, self.steps - steps
        self._pieces = [[trajectory.part(steps, held) for trajectory in joined]] if self.steps else []
        return [trajectory.part(0, steps) for trajectory in joined] if self.steps else joined

    def truncate(self) -> None:
        """Ends the open episodes at the last step."""
        self._pieces[-1] = [truncated(trajectory, slice(None)) for trajectory in self._pieces[-1]]


class _PoolRunner(Runner):
    """Keeps a queue for each worker, since one may get ahead of the others: in a stream, or when another is lost."""

    def __init__(self, pool: WorkerPool, policies: PolicySet, builder: BatchBuilder) -> None:
        self._pool, self._policies, self._builder = pool, policies, builder
        self.queues = [WorkerQueue() for _ in pool.spans]

    def drop_unread(self) -> None:
        self._drop_older_than(self._policies.version + 1)

    def _drop_older_than(self, version: int) -> None:
        self._note_restarts()
        for worker, queue in enumerate(self.queues):
            if queue.steps and queue.version < version:
                self._builder.skip(queue.take(queue.steps), worker)

    def _take(self, steps: int) -> list[Trajectory]:
        return [join_columns(parts) for parts in zip(*(queue.take(steps) for queue in self.queues), strict=True)]

    def _note_restarts(self) -> None:
        while self._pool.restarted:
            worker = self._pool.restarted.pop()
            if self.queues[worker].steps:
                self.queues[worker].truncate()
            else:
                self._builder.truncate(worker)
            self._resume(worker)

    @abstractmethod
    def _resume(self, worker: int) -> None:
        """Takes up again with a worker that the pool has rebuilt."""


class LockstepRunner(_PoolRunner):
    """Acts in the caller, for all the workers' envs at once, and has the workers take each step together."""

    def __init__(self, pool: WorkerPool, spec: ActorSpec, policies: PolicySet, builder: BatchBuilder) -> None:
        super().__init__(pool, policies, builder)
        pool.set_actors(None)
        self._lockstep = Lockstep(pool)
        self._lockstep.refresh()
        self._local = InProcessRunner(self._lockstep, spec, policies)

    def run(self, steps: int) -> list[Trajectory]:
        pool = self._pool
        self._drop_older_than(self._policies.version)
        self._local.catch_up()
        while (lacking := steps - min(queue.steps for queue in self.queues)) > 0:
            trajectories = self._local.loop.run(lacking, pool.restarted.__len__)
            if not (pool.restarted or any(queue.steps for queue in self.queues)):
                return trajectories
            for worker, (queue, span) in enumerate(zip(self.queues, pool.spans, strict=True)):
                if taken := trajectories[0].steps - (worker in pool.restarted):
                    parts = zip(trajectories, pool.layout.groups, strict=True)
                    queue.add([own.part(0, taken, group.columns(span)) for own, group in parts], self._policies.version)
            self._note_restarts()
        return self._take(steps)

    def take_timings(self) -> dict[str, float]:
        return self._local.take_timings()

    def _resume(self, worker: int) -> None:
        self._lockstep.refresh()
        for actor in self._local.loop.actors:
            actor.restart(actor.buffers.group.columns(self._pool.spans[worker]))


class WorkerRunner(_PoolRunner):
    """Has each worker act for its own envs, so that processes meet once per rollout.

    Args:
        copy: If False, a result may be a view of memory that the next call overwrites.
    """

    def __init__(
        self, pool: WorkerPool, spec: ActorSpec, policies: PolicySet, builder: BatchBuilder, copy: bool
    ) -> None:
        super().__init__(pool, policies, builder)
        self._copy, self._timings = copy, Timings()
        self._sent_version = [policies.version] * len(pool.spans)
        self._busy_since: dict[int, float] = {}
        # Where a worker may be lost, it is asked for pieces that start small and grow, so that it loses little.
        self._piece = [1] * len(pool.spans)
        pool.set_actors(partial(_actors_request, spec, policies))

    def run(self, steps: int) -> list[Trajectory]:
        version = self._policies.version
        for worker in [worker for worker in self._busy_since if self._sent_version[worker] != version]:
            self._receive([worker])
        self._drop_older_than(version)
        self._piece = [1] * len(self.queues)
        # Joining columns copies them anyway, so a worker's only reply can stay in shared memory until then.
        in_pieces = self._pool.may_restart or bool(self._busy_since)
        copy = in_pieces or (len(self.queues) == 1 and (self._copy or steps == 1))
        while min(queue.steps for queue in self.queues) < steps:
            self._receive(self._start_idle(steps), copy)
        return self._take(steps)

    def run_first(self, steps: int) -> tuple[int, list[Trajectory]]:
        """The first worker to have that many steps, and those steps. It is set going again before they are returned."""
        self._note_restarts()
        while not (full := [worker for worker, queue in enumerate(self.queues) if queue.steps >= steps]):
            self._receive(self._start_idle(steps))
        trajectories = self.queues[full[0]].take(steps)
        self._start_idle(steps)
        return full[0], trajectories

    def take_timings(self) -> dict[str, float]:
        timings, self._timings = self._timings, Timings()
        return timings.seconds

    def wait_until_idle(self) -> None:
        while self._busy_since:
            self._receive(list(self._busy_since))

    def _start_idle(self, steps: int) -> list[int]:
        """Sets going each idle worker that has fewer than `steps` in its queue. Returns all that are busy."""
        for worker, (queue, span) in enumerate(zip(self.queues, self._pool.spans, strict=True)):
            if worker not in self._busy_since and queue.steps < steps:
                sent, version = self._sent_version[worker], self._policies.version
                wanted = min(steps - queue.steps, self._piece[worker] if self._pool.may_restart else steps)
                self._pool.send(worker, _run, self._policies.updates(sent, span) if sent != version else [], wanted)
                self._sent_version[worker], self._busy_since[worker] = version, perf_counter()
        return list(self._busy_since)

    def _receive(self, among: list[int], copy: bool = True) -> None:
        worker, reply = self._pool.receive(among, copy=copy)
        since = self._busy_since.pop(worker, None)
        if reply is not RESTARTED and since is not None:
            trajectories, timings = reply
            self.queues[worker].add(trajectories, self._sent_version[worker])
            self._timings.add(timings, 1 / len(self.queues))
            if perf_counter() - since < _PIECE_SECONDS and self._piece[worker] <= trajectories[0].steps:
                self._piece[worker] *= 2
        self._note_restarts()

    def _resume(self, worker: int) -> None:
        self._busy_since.pop(worker, None)
        self._piece[worker] = 1


def _actors_request(spec: ActorSpec, policies: PolicySet, envs: range, restarts: int) -> Request:
    return _start_actors, spec._replace(entropy=(*spec.entropy[:-1], restarts)), policies.updates(-1, envs)


def _start_actors(worker: Worker, spec: ActorSpec, updates: Sequence[WeightUpdate]) -> None:
    """Runs in a worker."""
    worker.kept["loop"] = loop = RolloutLoop(worker.env_batch, spec)
    loop.set_weights(updates)


def _run(worker: Worker, updates: Sequence[WeightUpdate], steps: int) -> tuple[list[Trajectory], dict[str, float]]:
    """Runs in a worker."""
    loop: RolloutLoop = worker.kept["loop"]
    loop.set_weights(updates)
    return loop.run(steps), loop.take_timings()
