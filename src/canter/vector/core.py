"""What the Gymnasium and Stable-Baselines3 vector envs share: envs in lockstep, with whole infos."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from canter.data.ragged import Array, Tree
from canter.envs.buffers import BatchConfig
from canter.envs.build import Factory
from canter.envs.env_batch import EnvDescription
from canter.envs.single_agent import GymnasiumBatch
from canter.errors import ContractError, UsageError
from canter.workers.lockstep import Lockstep
from canter.workers.pool import Request, WorkerPool
from canter.workers.worker import Worker


class VectorCore:
    """Gymnasium envs in a pool of workers, stepped together.

    Attributes:
        buffers: The envs' present observations, rewards and flags.
        infos: Each env's latest info.
        final_infos: Under same-step autoreset, the last info of the episodes in `buffers.ended`.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        autoreset: AutoresetMode,
        check: Callable[[list[EnvDescription]], None],
        *,
        workers: int | None,
        timeout: float | None,
        restarts: int,
        step_in_caller: bool,
    ) -> None:
        if not factories or not all(map(callable, factories)):
            raise UsageError("env_fns must be a list of callables that each make an env, and cannot be empty.")
        if not isinstance(workers, int | np.integer | None):
            raise UsageError(f"A vector env's workers must be a number or None, not {workers!r}.")

        def check_all(descriptions: list[EnvDescription]) -> None:
            if any(description.groups[0].multi_agent for description in descriptions):
                raise UsageError("A vector env takes Gymnasium envs. For a PettingZoo env, use Collector or Trainer.")
            check(descriptions)

        config = BatchConfig(autoreset=autoreset, infos=True, heartbeat=timeout is not None)
        self.pool = WorkerPool(
            factories,
            config,
            workers=workers,
            seeds=None,
            timeout=timeout,
            restarts=restarts,
            check=check_all,
            step_in_caller=step_in_caller,
        )
        self._lockstep, self._resets_itself = Lockstep(self.pool), autoreset is AutoresetMode.SAME_STEP
        [self.buffers] = self._lockstep.group_buffers
        self.infos, self.final_infos = self.buffers.tables
        action = self.buffers.group.action
        self.batched_action_space = batch_space(action.space, len(factories))
        self._action_cells = [(leaf, self.buffers.action[leaf.name]) for leaf in action.dense]
        self._actions_are_dense = len(action.dense) == len(action.leaves)
        self._resetting: dict[int, Request] = {}
        # What a restart needs: a dying worker may leave its part of the buffers half written.
        self._last_seen: dict[str, Array] = {}
        self._is_open = np.zeros(len(factories), bool)

    def reset_async(self, requests: Mapping[int, tuple[int | None, Any]]) -> None:
        """`requests` has a seed and options for each env to reset."""
        self._lockstep.catch_up()
        seeds = [seed for seed, _ in requests.values() if isinstance(seed, int) and seed >= 0]
        if seeds:
            self.pool.seed_restarts(seeds)
        self._reset_envs = list(requests)
        self._resetting = {worker: (Worker.reset, request) for worker, request in self.pool.by_worker(requests).items()}
        self._lockstep.begin(self._resetting)

    def reset_wait(self, deadline: float | None = None) -> None:
        self._lockstep.finish(self._resetting, deadline)
        if self.pool.may_restart:
            for worker in list(self.pool.restarted):
                if set(self.pool.spans[worker]) <= set(self._reset_envs):
                    self.pool.restarted.remove(worker)
            self._remember(self._reset_envs, True)

    def step_async(self, actions: Any, per_env: bool = False) -> None:
        """`actions` are batched as Gymnasium batches them or, if `per_env`, a sequence of each env's."""
        self._lockstep.catch_up()
        requests = None
        if per_env or not self._share(actions):
            requests = self._carrying(list(actions if per_env else iterate(self.batched_action_space, actions)))
        if self.pool.restarted:
            requests = (requests or {}) | self._cuts()
        self._lockstep.send(requests)

    def step_wait(self, deadline: float | None = None) -> None:
        self._lockstep.wait(deadline)
        if self.pool.may_restart:
            while self.pool.restarted:
                self._lockstep.begin(cuts := self._cuts())
                self._lockstep.finish(cuts, None)
            self._remember(slice(None), self._resets_itself | ~(self.buffers.terminated | self.buffers.truncated))

    def final_obs(self, env: int) -> Tree:
        return self.buffers.group.obs.value(self.buffers.finals, env)

    def _share(self, actions: Any) -> bool:
        """Puts the actions in shared memory, if that changes nothing of what the envs get."""
        for leaf, cells in self._action_cells:
            try:
                part = leaf.pick(actions) if leaf.path else actions
            except ContractError as error:
                raise UsageError(str(error)) from None
            if type(part) is not np.ndarray or part.dtype != cells.dtype or part.shape != cells.shape:
                return False
            cells[...] = part
        return self._actions_are_dense

    def _carrying(self, each: list[Any]) -> dict[int, Request]:
        if len(each) != self.pool.num_envs:
            raise UsageError(f"step needs an action for each of {self.pool.num_envs} envs, and got {len(each)}.")
        return {worker: (Worker.step_each, each[span.start : span.stop]) for worker, span in enumerate(self.pool.spans)}

    def _cuts(self) -> dict[int, Request]:
        """In place of a step, each rebuilt worker reports the episodes that its envs had open as truncated."""
        cuts, layout = {}, self.buffers.group.obs
        while self.pool.restarted:
            span = self.pool.spans[worker := self.pool.restarted.pop()]
            cuts[worker] = (
                _cut,
                {env - span.start: layout.value(self._last_seen, env) for env in span if self._is_open[env]},
            )
        return cuts

    def _remember(self, envs: Any, is_open: Any) -> None:
        for name, cells in self.buffers.inputs.items():
            self._last_seen.setdefault(name, cells.copy())[envs] = cells[envs]
        self._is_open[envs] = is_open


def _cut(worker: Worker, last_obs: Mapping[int, Any]) -> list[Any] | None:
    assert isinstance(worker.env_batch, GymnasiumBatch)
    worker.env_batch.cut(last_obs)
    return worker.export()
