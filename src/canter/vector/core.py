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


def open_envs(
    factories: Sequence[Factory],
    autoreset: AutoresetMode,
    check: Callable[[list[EnvDescription]], None],
    *,
    workers: int | None,
    timeout: float | None,
    restarts: int,
    step_in_caller: bool,
    bypass_checks: bool,
) -> "VectorCore":
    """Starts the workers. The arguments are `WorkerPool`'s."""
    if not factories or not all(map(callable, factories)):
        raise UsageError("env_fns must be a list of callables that each make an env, and cannot be empty.")
    if not isinstance(workers, int | np.integer | None):
        raise UsageError(f"A vector env's workers must be a number or None, not {workers!r}.")

    def check_all(descriptions: list[EnvDescription]) -> None:
        if any(description.groups[0].multi_agent for description in descriptions):
            raise UsageError("A vector env takes Gymnasium envs. For a PettingZoo env, use Collector or Trainer.")
        check(descriptions)

    config = BatchConfig(autoreset=autoreset, infos=True, heartbeat=timeout is not None, bypass_checks=bypass_checks)
    pool = WorkerPool(
        factories,
        config,
        workers=workers,
        seeds=None,
        timeout=timeout,
        restarts=restarts,
        check=check_all,
        step_in_caller=step_in_caller,
    )
    return VectorCore(Lockstep(pool))


class VectorCore:
    """Gymnasium envs in some or all of a pool's workers, stepped together. Its arrays count from the first of them.

    Attributes:
        buffers: The envs' present observations, rewards and flags.
        infos: Each env's latest info.
        final_infos: Under same-step autoreset, the last info of the episodes in `buffers.ended`.
    """

    def __init__(self, lockstep: Lockstep) -> None:
        self.lockstep, self.pool, self.num_envs = lockstep, lockstep.pool, len(lockstep.envs)
        self._resets_itself = self.pool.layout.config.autoreset is AutoresetMode.SAME_STEP
        [self.buffers] = lockstep.group_buffers
        self.infos, self.final_infos = self.buffers.tables
        action, first = self.buffers.group.action, lockstep.envs.start
        self._places = {
            worker: range(span.start - first, span.stop - first)
            for worker, span in enumerate(self.pool.spans)
            if worker in lockstep.workers
        }
        self.batched_action_space = batch_space(action.space, self.num_envs)
        self._action_cells = [(leaf, self.buffers.action[leaf.name]) for leaf in action.dense]
        self._actions_are_dense = len(action.dense) == len(action.leaves)
        self._resetting: dict[int, Request] = {}
        # What a restart needs: a dying worker may leave its part of the buffers half written.
        self._last_seen = {name: cells.copy() for name, cells in self.buffers.inputs.items() if self.pool.may_restart}
        self._is_open = np.zeros(self.num_envs, bool)

    def part(self, worker: int) -> "VectorCore":
        """One worker's envs, to be stepped by themselves. Whichever of the two has not stepped last is out of date."""
        part, place = VectorCore(Lockstep(self.pool, range(worker, worker + 1))), self._places[worker]
        rows = slice(place.start, place.stop)
        part.share_state({name: cells[rows] for name, cells in self._last_seen.items()}, self._is_open[rows])
        return part

    def share_state(self, last_seen: dict[str, Array], is_open: Array) -> None:
        """Keeps what it knows of its envs in those arrays, which are views of a larger core's."""
        self._last_seen, self._is_open = last_seen, is_open

    def reset_async(self, requests: Mapping[int, tuple[int | None, Any]]) -> None:
        """`requests` has a seed and options for each env to reset. Only the whole pool can be reset."""
        self.lockstep.catch_up()
        seeds = [seed for seed, _ in requests.values() if isinstance(seed, int) and seed >= 0]
        if seeds:
            self.pool.seed_restarts(seeds)
        self._reset_envs = list(requests)
        self._resetting = {worker: (Worker.reset, request) for worker, request in self.pool.by_worker(requests).items()}
        self.lockstep.begin(self._resetting)

    def reset_wait(self, deadline: float | None = None) -> None:
        self.lockstep.finish(self._resetting, deadline)
        if self.pool.may_restart:
            for worker in list(self.pool.restarted):
                if set(self.pool.spans[worker]) <= set(self._reset_envs):
                    self.pool.restarted.remove(worker)
            self._remember(self._reset_envs, True)

    def step_async(self, actions: Any, per_env: bool = False) -> None:
        """`actions` are batched as Gymnasium batches them or, if `per_env`, a sequence of each env's."""
        self.lockstep.catch_up()
        requests = None
        if per_env or not self._share(actions):
            requests = self._carrying(list(actions if per_env else iterate(self.batched_action_space, actions)))
        if self.pool.restarted:
            requests = (requests or {}) | self._cuts()
        self.lockstep.send(requests)

    def step_wait(self, deadline: float | None = None) -> None:
        self.lockstep.wait(deadline)
        if self.pool.may_restart:
            self.mend()

    def mend(self) -> None:
        """After a step, stands in for that of any worker that was lost."""
        while cuts := self._cuts():
            self.lockstep.begin(cuts)
            self.lockstep.finish(cuts, None)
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
        if len(each) != self.num_envs:
            raise UsageError(f"step needs an action for each of {self.num_envs} envs, and got {len(each)}.")
        return {worker: (Worker.step_each, each[place.start : place.stop]) for worker, place in self._places.items()}

    def _cuts(self) -> dict[int, Request]:
        """In place of a step, each rebuilt worker reports the episodes that its envs had open as truncated."""
        cuts, layout = {}, self.buffers.group.obs
        for worker in self.pool.restarted & self._places.keys():
            self.pool.restarted.remove(worker)
            span = self._places[worker]
            cuts[worker] = (
                _cut,
                {env - span.start: layout.value(self._last_seen, env) for env in span if self._is_open[env]},
            )
        return cuts

    def _remember(self, envs: Any, is_open: Any) -> None:
        for name, cells in self.buffers.inputs.items():
            self._last_seen[name][envs] = cells[envs]
        self._is_open[envs] = is_open


def _cut(worker: Worker, last_obs: Mapping[int, Any]) -> list[Any] | None:
    assert isinstance(worker.env_batch, GymnasiumBatch)
    worker.env_batch.cut(last_obs)
    return worker.export()
