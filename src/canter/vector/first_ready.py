"""Each worker's envs at their own pace: none waits for a slower one."""

import copy
import multiprocessing
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector.utils import batch_space, iterate

from canter.errors import UsageError
from canter.vector.core import VectorCore


class FirstReady:
    """Takes over the envs of `whole`, until `hand_back`.

    Args:
        read: Gives what a step of some envs returns.

    Attributes:
        env_ids: The numbers of each worker's envs. They cannot be changed, so `send` can know them by their identity.
    """

    def __init__(self, whole: VectorCore, read: Callable[[VectorCore], Any]) -> None:
        self._whole, self._pool, self._read = whole, whole.pool, read
        self._parts = [whole.part(worker) for worker in range(len(self._pool.spans))]
        self.env_ids = [np.frombuffer(np.array(span, np.int32).tobytes(), np.int32) for span in self._pool.spans]
        self._workers = {id(env_ids): worker for worker, env_ids in enumerate(self.env_ids)}
        self._stepping: list[int] = []
        self._unread: dict[int, Any] = {}
        for part in self._parts:
            part.lockstep.refresh()

    @property
    def is_idle(self) -> bool:
        return not (self._stepping or self._unread)

    def offer_all(self) -> None:
        """Has `receive` give the envs as they now are, after a reset."""
        self._whole.buffers.reward.fill(0.0)
        for worker in range(len(self._parts)):
            self._keep(worker)

    def send(self, actions: Any, env_ids: Any) -> None:
        worker = self._workers.get(id(env_ids))
        is_divided = worker is None
        shares = self._shares(actions, env_ids) if worker is None else {worker: actions}
        for worker in shares:
            if worker in self._stepping or worker in self._unread:
                first = self.env_ids[worker][0]
                raise AlreadyPendingCallError(f"Env {first} cannot be sent an action before recv has given it.", "send")
        for worker, share in shares.items():
            self._parts[worker].step_async(share, per_env=is_divided)
            self._stepping.append(worker)

    def _shares(self, actions: Any, env_ids: Any) -> dict[int, Any]:
        """Each worker's actions, for envs in any order."""
        envs = list(range(self._pool.num_envs)) if env_ids is None else np.ravel(env_ids).tolist()
        spans = {worker: span for worker, span in enumerate(self._pool.spans) if span.start in envs}
        if not envs or sorted(envs) != [env for span in spans.values() for env in span]:
            groups = ", ".join(f"{span.start} to {span[-1]}" for span in self._pool.spans)
            raise UsageError(f"env_id must name whole workers' envs, once each, as recv does ({groups}), not {envs}.")
        space = self._whole.buffers.group.action.space
        each = list(iterate(batch_space(space, len(envs)), actions))
        if len(each) != len(envs):
            raise UsageError(f"send needs an action for each of {len(envs)} envs, and got {len(each)}.")
        by_env = dict(zip(envs, each, strict=True))
        return {worker: [by_env[env] for env in span] for worker, span in spans.items()}

    def receive(self, deadline: float | None) -> tuple[Any, Any]:
        """The results of the worker that was sent its actions first of those that are ready, and its envs' numbers."""
        if self.is_idle:
            raise NoAsyncCallError("recv needs a send or an async_reset before it.", "recv")
        if self._unread:
            return self._unread.pop(worker := next(iter(self._unread))), self.env_ids[worker]
        return self._read(self._parts[worker := self._next(deadline)]), self.env_ids[worker]

    def _next(self, deadline: float | None) -> int:
        try:
            worker, reply = self._pool.receive(self._stepping, deadline)
        except multiprocessing.TimeoutError:
            raise
        except Exception:
            self._stepping.clear()  # As after an error in `step`, the envs must be reset.
            self._unread.clear()
            raise
        self._stepping.remove(worker)
        part = self._parts[worker]
        part.lockstep.take({worker: reply})
        if self._pool.may_restart:
            part.mend()
        return worker

    def finish_steps(self) -> None:
        """Waits until the workers can serve other requests. `receive` gives their results later."""
        while self._stepping:
            self._keep(self._next(None))

    def _keep(self, worker: int) -> None:
        """The results are copied, since a worker that is rebuilt before they are received overwrites its buffers."""
        self._unread[worker] = copy.deepcopy(self._read(self._parts[worker]))

    def hand_back(self) -> None:
        """Drops any results that have not been received."""
        self._whole.lockstep.refresh()
