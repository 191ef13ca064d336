"""The envs that a run trains on: opening them, changing them, and opening them again."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

from canter.collect.reuse import Reusable
from canter.envs import attributes
from canter.envs.global_random import restoring_globals
from canter.envs.lookup import asked_for
from canter.errors import warn
from canter.learn.backend.deferred import import_jax
from canter.learn.backend.device import share_device_memory
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.machine import usable_cores
from canter.plan.pilot import Budget, EnvFacts, pilot
from canter.store.run import Purpose, Run
from canter.train.env_changes import EnvChanges


class TrainingEnvs:
    """Wherever `steps` is passed, it is how far the run has come, so that new envs do not repeat its first episodes.

    Attributes:
        generation: Rises whenever the envs have been opened or reset, so that whatever holds on to them starts again.
        workers: The number of worker processes, or 0 if the envs are in this process.
        is_local: Whether they are on this machine.
        goal_env: With `her`, an env in this process that computes rewards.
    """

    def __init__(self, run: Run, steps: int, changes: EnvChanges, reusable: Reusable) -> None:
        self._run, self._changes, self._reusable, self.generation = run, changes, reusable, 0
        self._factories = run.factories((run.algorithm or OnPolicyAlgorithm).default_num_envs)
        self._open(steps)
        self.groups, self.is_local = self.pool.layout.groups, self.pool.shares_memory
        self.goal_env: Any = None
        if getattr(run.algorithm, "her", 0):
            with restoring_globals():
                self.goal_env = self._factories[0]()
            for name, value in changes.attributes.items():
                attributes.put(self.goal_env, name, value)

    def _open(self, steps: int) -> None:
        run = self._run
        share_device_memory()
        self.pool = self._reusable.pool(
            self._factories,
            partial(run.seeds, Purpose.ENVS, steps=steps),
            meanwhile=import_jax,
            num_envs=asked_for(run.env, run.num_envs),
            workers=run.workers,
            masks=run.masks,
            info_keys=run.keys_to_keep,
            final_infos_only=True,
            number_keys=run.keys_of_each_step,
            state=getattr(run.algorithm, "central_critic", False),
            timeout=run.timeout,
            restarts=run.restarts,
            bypass_checks=run.bypass_checks,
        )
        self._is_released, self._restarts_seen, self.generation = False, 0, self.generation + 1
        self.workers = 0 if run.workers == 0 else len(self.pool.spans)
        try:
            self._changes.apply(self.pool)
        except BaseException:
            self.release()
            raise
        self._warn_of_lost_calls()

    def facts(self, run: Run) -> EnvFacts:
        """What is known without a pilot, for a run with the user's settings."""
        pool, asked = self.pool, self._run.workers
        is_fixed = asked_for(run.env, run.num_envs) is not None or pool.is_batched or self._changes.unrepeatable
        workers = usable_cores() if asked is None else asked if isinstance(asked, int) else len(pool.spans)
        parallel = pool.num_envs if pool.is_batched else max(workers, 1)
        return EnvFacts(groups=self.groups, fixed_num_envs=pool.num_envs if is_fixed else None, parallel=parallel)

    def measured(self, run: Run, budget: Budget, steps: int) -> EnvFacts:
        """Runs the pilot."""
        self.generation += 1
        seeds = run.seeds(Purpose.ENVS, self.pool.num_envs, steps)
        try:
            return pilot(self.pool, run, self.facts(run), budget, seeds)
        except BaseException:
            self.release()  # Some envs are in the middle of the pilot's episodes.
            raise

    def resize(self, num_envs: int, steps: int) -> None:
        if num_envs != self.pool.num_envs:
            self.release()
            self._factories = dataclasses.replace(self._run, num_envs=num_envs).factories()
            self._open(steps)

    @property
    def is_open(self) -> bool:
        return not (self._is_released or self.pool.closed)

    def require_open(self, steps: int) -> None:
        if not self.is_open:
            self.release()
            self._open(steps)
        elif self.pool.restarts_made > self._restarts_seen:
            self._restarts_seen = self.pool.restarts_made
            self._warn_of_lost_calls()

    def _warn_of_lost_calls(self) -> None:
        if names := ", ".join(self._changes.unrepeatable):
            warn(
                f"Some envs have been built again, and the calls of {names} were not repeated in them. "
                "canter repeats only set_attr, and calls of methods whose names start with set_."
            )

    def fewest_episodes(self) -> int:
        """The smallest useful number of evaluation episodes: one for each worker, different env or env of a batch."""
        if self.pool.is_batched:
            return self.pool.num_envs
        return max(self.workers, len(set(map(id, self._factories))))

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        arguments = dict.fromkeys(range(self.pool.num_envs), (name, args, kwargs))
        results = tuple(self.pool.visit(attributes.call, arguments, f"call({name!r})"))
        self._changes.note_call(name, args, kwargs, results)
        self._changes.remember_in(self.pool)
        return results

    def set_attr(self, name: str, value: Any) -> None:
        self.pool.configure(attributes.put, name, dict.fromkeys(range(self.pool.num_envs), value))
        self._changes.note_attribute(name, value)
        if self.goal_env is not None:
            attributes.put(self.goal_env, name, value)

    def release(self) -> None:
        """Closes the envs until they are next needed."""
        if not self._is_released:
            self._is_released = True
            self._reusable.release(self.pool)

    def close(self) -> None:
        self.release()
        if self.goal_env is not None:
            self.goal_env.close()
