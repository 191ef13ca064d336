"""From env factories to the env batch that fits what they make."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from canter.envs.batch import EnvBatch, EnvDescription, name_env_in
from canter.envs.buffers import BatchConfig
from canter.envs.global_random import seeded_globals
from canter.envs.multi_agent import AECBatch, ParallelBatch
from canter.envs.single_agent import GymnasiumBatch
from canter.errors import ContractError, UsageError

Factory = Callable[[], Any]

_ONE_PER_PROCESS = (
    "An earlier env in the same process started well. If the simulator allows only one instance per process, "
    "set workers=num_envs."
)


def build_env_batch(
    factories: Sequence[Factory], indices: range, config: BatchConfig, seeds: Sequence[int] | None, *, own_process: bool
) -> tuple[EnvBatch, list[EnvDescription]]:
    """Makes the envs and, given `seeds`, resets them. If that fails, those already made are closed."""
    envs: list[Any] = []
    in_use: set[int] = set()
    try:
        with seeded_globals(seeds[0] if seeds else None, borrowed=not own_process):
            for index, factory in zip(indices, factories, strict=True):
                env = _make(factory, index, envs)
                if id(env.unwrapped) in in_use:
                    raise UsageError(
                        f"The factory of env {index} returned an env that is already in use: it must make a new one."
                    )
                in_use.add(id(env.unwrapped))
                envs.append(env)
        env_batch = _batch_type(envs[0])(envs, indices, config, own_process=own_process)
        return env_batch, env_batch.describe(seeds)
    except Exception:
        for env in envs:
            with contextlib.suppress(Exception):
                env.close()
        raise


def _make(factory: Factory, index: int, earlier: list[Any]) -> Any:
    try:
        env = factory()
    except Exception as error:
        name_env_in(error, index, "its constructor")
        if earlier and not isinstance(error, ContractError | UsageError):
            error.add_note(_ONE_PER_PROCESS)
        raise
    if _batch_type(env) is not _batch_type(earlier[0] if earlier else env):
        raise UsageError(f"env {index} is a {type(env).__name__}, which has another API than the envs before it.")
    return env


def _batch_type(env: Any) -> type[GymnasiumBatch | ParallelBatch | AECBatch]:
    if isinstance(env, gymnasium.Env):
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gymnasium.Space):
                raise UsageError(f"{type(env).__name__} must set {name} to a space from gymnasium.spaces.")
        return GymnasiumBatch
    # By name, so that PettingZoo is imported only by those who use it.
    ancestors = {kind.__name__ for kind in type(env).__mro__ if kind.__module__.startswith("pettingzoo.")}
    if "ParallelEnv" in ancestors:
        return ParallelBatch
    if "AECEnv" in ancestors:
        return AECBatch
    raise UsageError(
        f"Expected a gymnasium.Env or a PettingZoo env, got {type(env).__module__}.{type(env).__qualname__}. "
        "A factory must return one env; num_envs makes the copies."
    )
