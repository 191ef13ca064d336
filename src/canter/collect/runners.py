"""The three ways to run rollouts: all in this process, the caller acting for the workers, or the workers alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

from canter.collect.batch_builder import BatchBuilder, truncated
from canter.collect.rollout_loop import ActorSpec, Envs, RolloutLoop
from canter.collect.weights import PolicySet, WeightUpdate
from canter.data.timings import Timings
from canter.data.trajectory import Trajectory, join_columns, join_steps
from canter.envs.buffers import StepBuffers
from canter.workers.lockstep import Lockstep
from canter.workers.pool import RESTARTED, Request, WorkerPool
from canter.workers.worker import Worker

_PIECE_SECONDS = 0.2


class Runner(ABC):
    """Runs one set of actors. Results have a trajectory for each group."""

    @abstractmethod
    def run(self, steps: int) -> list[Trajectory]:
        """The next steps of all envs, taken with the latest weights."""

    def run_episodes(self, steps: int, episodes: int) -> list[Trajectory]:
        """As `run`, but it may take fewer steps, and takes none after that many episodes have ended."""
        return self.run(1)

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
        self._buffers = envs.group_buffers[0]

    def run(self, steps: int) -> list[Trajectory]:
        self.catch_up()
        return self.loop.run(steps)

    def run_episodes(self, steps: int, episodes: int) -> list[Trajectory]:
        self.catch_up()
        return self.loop.run(steps, _after_episodes(self._buffers, episodes))

    def catch_up(self) -> None:
        if self._version != self._policies.version:
            self.loop.set_weights(self._policies.updates(self._version, self._buffers.envs))
            self._version = self._policies.version

    def take_timings(self) -> dict[str, float]:
        return self.loop.take_timings()


def _after_episodes(buffers: StepBuffers, episodes: int) -> Callable[[], bool]:
    """A function to call after each step, which says whether that many episodes have ended by then."""

    def stop() -> bool:
        nonlocal episodes
        episodes -= buffers.count_episodes_ended()
        return episodes <= 0

    return stop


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
            self._divide(trajectories)
            self._note_restarts()
        return self._take(steps)

    def run_episodes(self, steps: int, episodes: int) -> list[Trajectory]:
        if self._pool.restarted or any(queue.steps for queue in self.queues):
            return self.run(1)
        self._local.catch_up()
        have_ended, restarted = _after_episodes(self._lockstep.group_buffers[0], episodes), self._pool.restarted
        trajectories = self._local.loop.run(steps, lambda: restarted or have_ended())
        if not restarted:
            return trajectories
        whole = trajectories[0].steps - 1  # The last step waits in the queues, until the lost worker has taken it too.
        self._divide([trajectory.part(whole, whole + 1) for trajectory in trajectories])
        return [trajectory.part(0, whole) for trajectory in trajectories] if whole else self.run(1)

    def _divide(self, trajectories: Sequence[Trajectory]) -> None:
        """Gives each worker's queue its columns, without the last step if the worker was lost in it."""
        for worker, (queue, span) in enumerate(zip(self.queues, self._pool.spans, strict=True)):
            if taken := trajectories[0].steps - (worker in self._pool.restarted):
                parts = zip(trajectories, self._pool.layout.groups, strict=True)
                queue.add([whole.part(0, taken, group.columns(span)) for whole, group in parts], self._policies.version)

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

    def run_episodes(self, steps: int, episodes: int) -> list[Trajectory]:
        """Each worker records a rollout of its own, but takes each step only when it is signalled to."""
        pool, version = self._pool, self._policies.version
        if pool.may_restart or not pool.shares_memory or self._busy_since or any(queue.steps for queue in self.queues):
            return self.run(1)
        lockstep, workers = Lockstep(pool), range(len(self.queues))
        pool.ask({worker: (_begin, self._updates(worker), steps) for worker in workers})
        self._sent_version = [version] * len(workers)
        have_ended = _after_episodes(lockstep.group_buffers[0], episodes)
        for _ in range(steps):
            lockstep.advance()
            if have_ended():
                break
        for worker, (trajectories, timings) in pool.ask(dict.fromkeys(workers, (_finish,))).items():
            self.queues[worker].add(trajectories, version)
            self._timings.add(timings, 1 / len(workers))
        return self._take(self.queues[0].steps)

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
        for worker, queue in enumerate(self.queues):
            if worker not in self._busy_since and queue.steps < steps:
                wanted = min(steps - queue.steps, self._piece[worker] if self._pool.may_restart else steps)
                self._pool.send(worker, _run, self._updates(worker), wanted)
                self._sent_version[worker], self._busy_since[worker] = self._policies.version, perf_counter()
        return list(self._busy_since)

    def _updates(self, worker: int) -> list[WeightUpdate]:
        sent = self._sent_version[worker]
        return [] if sent == self._policies.version else self._policies.updates(sent, self._pool.spans[worker])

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


# The requests that a `WorkerRunner` sends. They run in the worker.


def _start_actors(worker: Worker, spec: ActorSpec, updates: Sequence[WeightUpdate]) -> None:
    worker.kept["loop"] = loop = RolloutLoop(worker.env_batch, spec._replace(own_process=worker.own_process))
    loop.set_weights(updates)


def _begin(worker: Worker, updates: Sequence[WeightUpdate], steps: int) -> None:
    worker.kept["loop"].set_weights(updates)
    worker.kept["loop"].begin(steps)


def _finish(worker: Worker) -> tuple[list[Trajectory], dict[str, float]]:
    return worker.kept["loop"].finish(), worker.kept["loop"].take_timings()


def _run(worker: Worker, updates: Sequence[WeightUpdate], steps: int) -> tuple[list[Trajectory], dict[str, float]]:
    _begin(worker, updates, steps)
    worker.kept["loop"].advance(steps)
    return _finish(worker)
