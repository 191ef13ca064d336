"""A pool that looks like one env batch: all its envs take one step together."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

from canter.envs.env_batch import RESET_SECONDS, STEP_SECONDS, Actions
from canter.workers.pool import RESTARTED, Request, WorkerPool
from canter.workers.shared_memory import Allocator
from canter.workers.worker import Worker


class Lockstep:
    """The buffers of all of a pool's envs, or of those of some of its `workers`. Each writes its own columns in place.

    Attributes:
        envs: Those that the buffers are of.
        seconds: The time spent so far in `step`.
    """

    def __init__(self, pool: WorkerPool, workers: range | None = None) -> None:
        self.pool, self.workers = pool, workers or range(len(pool.spans))
        self.envs = range(pool.spans[self.workers[0]].start, pool.spans[self.workers[-1]].stop)
        self._counters, self.group_buffers = pool.layout.lay_out(self.envs, Allocator(pool.buffer))
        self._each = [(worker,) for worker in self.workers]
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
        self.pool.step(self.workers, Worker.advance)
        self.wait()

    def send(self, requests: Mapping[int, Request] | None = None) -> None:
        """Starts a step with the actions in the buffers. Workers named in `requests` do that instead."""
        self._in_step = True
        if requests:
            self.pool.send_all({worker: requests.get(worker, (Worker.step,)) for worker in self.workers})
        else:
            self.pool.step(self.workers, Worker.step)

    def wait(self, deadline: float | None = None) -> None:
        receive = self.pool.receive
        for among in self._each:
            worker, exported = receive(among, deadline)
            if exported is not None:
                self._absorb({worker: exported})
        self._settle()

    def begin(self, requests: Mapping[int, Request]) -> None:
        """Starts requests other than a step that change the buffers of some workers."""
        self._in_step = True
        self.pool.send_all(requests)

    def finish(self, requests: Mapping[int, Request], deadline: float | None) -> None:
        self.take(self.pool.receive_all(requests, deadline))

    def take(self, replies: Mapping[int, Any]) -> None:
        """Ends a step or other requests, given what the workers have replied."""
        self._absorb(replies)
        self._settle()

    @property
    def is_idle(self) -> bool:
        return not self._in_step

    def catch_up(self) -> None:
        """Recovers from a step that an error, a timeout or Ctrl-C left unfinished."""
        if self._in_step:
            self.refresh()

    def refresh(self) -> None:
        """Fetches what is not in shared memory, after the envs have been stepped or rebuilt by other requests."""
        self.take(self.pool.ask(dict.fromkeys(self.workers, (Worker.export_all,))))

    def _settle(self) -> None:
        for buffers in self.group_buffers:
            buffers.find_ended()
        self._in_step = False

    def _absorb(self, replies: Mapping[int, list[Any] | None]) -> None:
        for worker, exported in replies.items():
            if exported and exported is not RESTARTED:
                span, first = self.pool.spans[worker], self.envs.start
                for buffers, arrays in zip(self.group_buffers, exported, strict=True):
                    buffers.absorb(arrays, range(span.start - first, span.stop - first))

    def env_seconds(self) -> tuple[float, float]:
        """The mean over workers of the time spent so far in the envs' `step`, and in their `reset`."""
        mean = self._counters.mean(0)
        return float(mean[STEP_SECONDS]), float(mean[RESET_SECONDS])
