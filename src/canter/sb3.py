"""A drop-in replacement for Stable-Baselines3's `SubprocVecEnv`. Importing it imports PyTorch; workers do not."""

import warnings
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import base_vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from canter.data.spaces import same_form
from canter.diagnose.watch import Watched
from canter.envs import attributes
from canter.envs.env_batch import EnvDescription
from canter.errors import UsageError
from canter.vector.core import open_envs
from canter.vector.watch import VectorWatch

__all__ = ["VecEnv"]


class VecEnv(base_vec_env.VecEnv, Watched):
    """A faster replacement for Stable-Baselines3's `SubprocVecEnv`. `docs/vector-envs.md` lists the differences.

    Args:
        env_fns: A function that makes each env.
        start_method: Accepted, as `SubprocVecEnv` takes it, and has no effect.
        workers: By default one per usable core, and at most one per env. 0 runs the envs in this process.
        timeout: Seconds after which one call of an env counts as hung.
        restarts: How many times in all a dead or hung worker is rebuilt.
        step_in_caller: Have this process step one worker's share of the envs, which is faster. Those envs can then
            crash or hang it, and share its globals.
        bypass_checks: Step past the wrappers of Gymnasium and PettingZoo that only check, after the first episode.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]]],
        start_method: str | None = None,
        *,
        workers: int | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        step_in_caller: bool = False,
        bypass_checks: bool = True,
    ) -> None:
        self._core = core = open_envs(
            list(env_fns),
            AutoresetMode.SAME_STEP,
            _require_alike,
            workers=workers,
            timeout=timeout,
            restarts=restarts,
            step_in_caller=step_in_caller,
            bypass_checks=bypass_checks,
        )
        self._watch: VectorWatch = VectorWatch(core, lambda: core.lockstep.is_idle, step_in_caller)
        self.num_envs, group = core.pool.num_envs, core.buffers.group
        super().__init__(self.num_envs, group.obs.space, group.action.space)
        self.metadata = core.pool.descriptions[0].metadata

    def reset(self) -> VecEnvObs:
        self._core.reset_async({env: (self._seeds[env], self._options[env] or None) for env in range(self.num_envs)})
        self._core.reset_wait()
        self.reset_infos = [self._core.infos.read(env) for env in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return self._observations()

    def step_async(self, actions: Any) -> None:
        start = perf_counter()
        self._core.step_async(actions, per_env=not self._core.buffers.group.action.is_leaf)
        self._watch.count_sending(start)

    def step_wait(self) -> VecEnvStepReturn:
        core, buffers, start = self._core, self._core.buffers, perf_counter()
        core.step_wait()
        received, infos = perf_counter(), [core.infos.read(env) for env in range(self.num_envs)]
        for env in buffers.ended:
            self.reset_infos[env], infos[env] = infos[env], core.final_infos.read(env)
            infos[env]["terminal_observation"] = core.final_obs(env)
        for info, cut_short in zip(infos, (buffers.truncated > buffers.terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = cut_short
        result = self._observations(), buffers.reward.astype(np.float32), buffers.terminated | buffers.truncated, infos
        self._watch.count(start, start, received)
        return result

    def _seconds(self) -> dict[str, float]:
        return self._watch.seconds()

    def _observations(self) -> VecEnvObs:
        buffers = self._core.buffers
        return buffers.group.obs.join(buffers.pack({name: cells.copy() for name, cells in buffers.inputs.items()}))  # type: ignore[no-any-return]

    def has_attr(self, attr_name: str) -> bool:
        return all(self._visit(attributes.has, None, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._visit(attributes.get, indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Sets it on the outermost wrapper, as Stable-Baselines3 does."""
        self._core.pool.configure(setattr, attr_name, dict.fromkeys(self._envs(indices), value))

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._visit(attributes.call_method, indices, method_name, args, kwargs)

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        return self._visit(attributes.is_wrapped, indices, wrapper_class)

    def get_images(self) -> Sequence[np.ndarray[Any, Any] | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"Images need render_mode='rgb_array', not {self.render_mode!r}.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def close(self) -> None:
        self._watch.close(are_workers_idle=True)
        self._core.pool.close()

    def _envs(self, indices: VecEnvIndices) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def _visit(self, function: Callable[..., Any], indices: VecEnvIndices, *args: Any) -> list[Any]:
        envs = self._envs(indices)
        results = self._core.pool.visit(function, dict.fromkeys(envs, args), repr(args[0]))
        by_env = dict(zip(sorted(set(envs)), results, strict=True))
        return [by_env[env] for env in envs]


def _require_alike(descriptions: list[EnvDescription]) -> None:
    first = descriptions[0].groups[0]
    for index, (groups, _, _) in enumerate(descriptions):
        if not (
            same_form(groups[0].obs.space, first.obs.space) and same_form(groups[0].action.space, first.action.space)
        ):
            raise UsageError(f"The spaces of env {index} differ from those of env 0 in shape or dtype.")
