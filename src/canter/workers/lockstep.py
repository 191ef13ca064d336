"""A pool that looks like one env batch: all its envs take one step together."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

from canter.envs.env_batch import RESET_SECONDS, STEP_SECONDS, Actions
from canter.workers.pool import RESTARTED, Request, WorkerPool
from canter.workers.shared_memory import Allocator
from canter.workers.worker import Worker


class Lockstep:
    """The buffers of all of a pool's envs. Workers write their own columns in place.

    Attributes:
        seconds: The time spent so far in `step`.
    """

    def __init__(self, pool: WorkerPool) -> None:
        self.pool = pool
        self._counters, self.group_buffers = pool.layout.lay_out(range(pool.num_envs), Allocator(pool.buffer))
        self._workers = [(worker,) for worker in range(len(pool.spans))]
        self._in_step = False
        self.seconds = 0.0

    def step(self, actions: Actions) -> None:
        """As `EnvBatch.step`. A worker that is in `pool.restarted` afterwards has not taken the step."""
        start = perf_counter()
        for buffers, fields in zip(self.group_buffers, actions, strict=True):
            for name, cells in buffers.action.items():
                cells[...] = fields[name]
        self.send()
        self.wait()
        self.seconds += perf_counter() - start

    def advance(self) -> None:
        """Has each worker's own actors take one step of the rollout that they have begun."""
        self.pool.step_all(Worker.advance)
        self.wait()

    def send(self, requests: Mapping[int, Request] | None = None) -> None:
        """Starts a step with the actions in the buffers. Workers named in `requests` do that instead."""
        self._in_step = True
        if requests:
            self.pool.send_all({worker: requests.get(worker, (Worker.step,)) for (worker,) in self._workers})
        else:
            self.pool.step_all(Worker.step)

    def wait(self, deadline: float | None = None) -> None:
        receive = self.pool.receive
        for among in self._workers:
            worker, exported = receive(among, deadline)
            if exported is not None and exported is not RESTARTED:
                self._absorb({worker: exported})
        self._settle()

    def begin(self, requests: Mapping[int, Request]) -> None:
        """Starts requests other than a step that change the buffers of some workers."""
        self._in_step = True
        self.pool.send_all(requests)

    def finish(self, requests: Mapping[int, Request], deadline: float | None) -> None:
        self._absorb(self.pool.receive_all(requests, deadline))
        self._settle()

    def catch_up(self) -> None:
        """Recovers from a step that an error, a timeout or Ctrl-C left unfinished."""
        if self._in_step:
            self.refresh()

    def refresh(self) -> None:
        """Fetches what is not in shared memory, after the envs have been stepped or rebuilt by other requests."""
        self._absorb(self.pool.ask({worker: (Worker.export_all,) for (worker,) in self._workers}))
        self._settle()

    def _settle(self) -> None:
        for buffers in self.group_buffers:
            buffers.find_ended()
        self._in_step = False

    def _absorb(self, replies: Mapping[int, list[Any] | None]) -> None:
        for worker, exported in replies.items():
            for buffers, arrays in zip(self.group_buffers, exported, strict=True) if exported else ():
                buffers.absorb(arrays, self.pool.spans[worker])

    def env_seconds(self) -> tuple[float, float]:
        """The mean over workers of the time spent so far in the envs' `step`, and in their `reset`."""
        mean = self._counters.mean(0)
        return float(mean[STEP_SECONDS]), float(mean[RESET_SECONDS])
