"""The envs that a run trains on: sending them weights, sampling from them, and opening them again."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from canter.collect.reuse import reusable
from canter.collect.sampler import Place, RolloutSampler
from canter.data.batch import Batch
from canter.data.timings import Timings
from canter.diagnose.monitor import Monitor
from canter.envs import attributes
from canter.envs.global_random import restoring_globals
from canter.envs.lookup import asked_for
from canter.errors import UsageError
from canter.learn.backend.deferred import import_jax
from canter.learn.backend.device import device_binder, find_devices, share_device_memory
from canter.learn.interface.off_policy import OffPolicyAlgorithm
from canter.store.run import Purpose, Run
from canter.train.interrupts import uninterrupted
from canter.train.policies import PolicyMap

T = TypeVar("T")

_MOST_STEPS_TIMED, _SECONDS_TIMED = 7, 0.2


class TrainingEnvs:
    """Opens the envs. Once the policies have been built for their spaces, `attach` lets those act.

    Wherever `steps` is passed, it is how far the run has come, so that new envs do not repeat its first episodes.

    Attributes:
        workers: How many there are, or 0 if the envs are in this process.
        goal_env: With `her`, an env in this process that computes rewards.
        attributes: Those that the user has set in them.
        overlaps: Whether they step on while the learner updates.
        is_local: Whether they are on this machine.
        is_altered: Whether the user has changed them, so that a new copy would not be the same task.
    """

    def __init__(self, run: Run, steps: int, timings: Timings, default_num_envs: int) -> None:
        self._run, self._timings, self.reusable, self.is_closed = run, timings, reusable(), False
        self._factories = run.factories(default_num_envs)
        self._matchmaking = np.random.default_rng(run.seeds(Purpose.MATCHMAKING, 1, steps))
        self.attributes: dict[str, Any] = {}
        self.goal_env: Any = None
        self.is_altered = False
        self._open(steps)
        self.workers = 0 if run.workers == 0 else len(self.pool.spans)
        self.groups, self.num_envs, self.is_local = self.pool.layout.groups, self.pool.num_envs, self.pool.shares_memory
        if getattr(run.algorithm, "her", 0):
            with restoring_globals():
                self.goal_env = self._factories[0]()

    def _open(self, steps: int) -> None:
        run = self._run
        share_device_memory()
        self.pool = self.reusable.pool(
            self._factories,
            partial(run.seeds, Purpose.ENVS, steps=steps),
            meanwhile=import_jax,
            num_envs=asked_for(run.env, run.num_envs),
            workers=run.workers,
            masks=run.masks,
            info_keys=run.keys_to_keep,
            final_infos_only=all(limit.over == "end" for limit in run.limits),
            state=getattr(run.algorithm, "central_critic", False),
            timeout=run.timeout,
            restarts=run.restarts,
        )
        self._is_released = False

    def attach(self, run: Run, policies: PolicyMap, monitor: Monitor, steps: int) -> None:
        """Starts the actors in new workers. The next round sends them all the weights."""
        self._policies, self._monitor = policies, monitor
        self.sampler = sampler = RolloutSampler(self.pool, run.seeds(Purpose.ACTING, 1, steps)[0])
        self.start_actors(run)
        monitor.attach(self.pool)
        for name, value in self.attributes.items():
            sampler.set_attr(name, value)

    def start_actors(self, run: Run) -> None:
        """For the run's algorithm and network, which may have changed. Open episodes go on."""
        self._run, place = run, "workers" if run.overlap else run.act_in
        self.sampler.require_room(run.algorithm.rollout_steps, "rollout_steps")
        self.sampler.set_actors(self._policies.models, place, device_binder(find_devices(run.device)[0]))
        # Replay is stale anyway. A policy gradient would learn less from each step, and its workers fill the cores.
        gains = isinstance(run.algorithm, OffPolicyAlgorithm) and self.place == "workers" and self.workers > 0
        self.overlaps = gains if run.overlap is None else run.overlap
        self._are_new = True
        self._sampled_ahead: list[Batch] | None = None
        self._policies.note_gap()

    def time_steps(self, count: Callable[[int, list[Batch]], None]) -> float:
        """The seconds that pass in the envs for each step of them all, from a few steps that `count` is told of."""
        self._send_weights()
        seconds: list[float] = []
        while len(seconds) < _MOST_STEPS_TIMED and (len(seconds) < 2 or sum(seconds) < _SECONDS_TIMED):
            before = self.sampler.timings
            count(self.pool.num_envs, self.sampler.sample(1))
            seconds.append(self.sampler.timings.since(before).seconds["env_step"])
        self._policies.note_gap()
        return max(float(np.median(seconds)), 1e-9) / self.pool.num_envs

    def require_open(self, steps: int) -> None:
        """Opens the envs again if a worker has been lost, or they have made room for an evaluation."""
        if self.is_closed:
            raise UsageError("This trainer has been closed.")
        if self._is_released or self.pool.closed:
            self.release()
            self._open(steps)
            self._timings.add(self.sampler.timings.seconds)
            self.attach(self._run, self._policies, self._monitor, steps)

    def round(
        self,
        learn: Callable[[list[Batch], Sequence[Mapping[str, int]]], T],
        find_fault: Callable[[list[Batch]], Exception | None],
        steps: int,
        is_last: bool,
    ) -> tuple[list[Batch], T]:
        """Samples a rollout, and has `learn(batches, policy ids)` take it. With `overlap`, samples on meanwhile."""
        self.require_open(steps)
        sampler, length = self.sampler, self._run.algorithm.rollout_steps
        batches, self._sampled_ahead = self._sampled_ahead, None
        try:
            if batches is None:
                self._send_weights()
                batches = sampler.sample(length)
            if error := find_fault(batches):
                sampler.discard_episodes()
                raise error
            if not self.overlaps or is_last:
                return batches, learn(batches, sampler.policy_ids)
            self._send_weights()
            # The learner takes the other thread, so that this one can supervise the workers and hear Ctrl-C.
            thread = ThreadPoolExecutor(1)
            try:
                learning = thread.submit(learn, batches, sampler.policy_ids)
                self._sampled_ahead = sampler.sample(length)
            finally:
                with uninterrupted():  # Whoever hears of Ctrl-C saves the run, which must have stopped changing.
                    thread.shutdown()
            return batches, learning.result()
        except BaseException:
            self._policies.note_gap()
            raise

    def _send_weights(self) -> None:
        policies, matchmaker, envs = (
            self._policies,
            self._run.matchmaker or self._policies.matchmaker,
            range(self.pool.num_envs),
        )
        with self._timings.measure("acting"):
            self.sampler.set_weights(*policies.take_changes(everything=self._are_new))
            if matchmaker:
                chosen = [matchmaker(list(policies.default_lineup), self._matchmaking) for _ in envs]
                self.sampler.set_lineups(list(map(policies.lineup, chosen)))
            elif self._are_new:
                self.sampler.set_lineups([policies.lineup({})] * len(envs))
            self._are_new = False

    def fewest_episodes(self) -> int:
        """That an evaluation pays for, however few it plays: one for each worker, different env or sub-env."""
        if self.pool.is_batched:
            return self.pool.num_envs
        return max(self.workers, len(set(map(id, self._factories))))

    @property
    def place(self) -> Place:
        return self.sampler.place

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        self.is_altered |= bool(args or kwargs)
        return self.sampler.call(name, args, kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        self.sampler.set_attr(name, value)
        self.attributes[name], self.is_altered = value, True
        if self.goal_env is not None:
            attributes.put(self.goal_env, name, value)

    def timings(self) -> Timings:
        """Those of sampling, added to the rest of the run's."""
        timings = self.sampler.timings
        timings.add(self._timings.seconds)
        return timings

    def release(self) -> None:
        """Closes the envs until they are next needed."""
        if not self._is_released:
            self._is_released = True
            self.reusable.release(self.pool)

    def close(self) -> None:
        self.is_closed = True
        self.release()
        if self.goal_env is not None:
            self.goal_env.close()
