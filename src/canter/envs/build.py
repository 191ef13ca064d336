"""Making envs from their factories, and choosing the `EnvBatch` that speaks their API."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium

from canter.envs.batched_env import BatchedEnv, batch_size_of
from canter.envs.contract import name_env_in
from canter.envs.multi_agent import AECBatch, ParallelBatch
from canter.envs.single_agent import GymnasiumBatch
from canter.errors import ContractError, UsageError

Factory = Callable[[], Any]

_ONE_PER_PROCESS = (
    "An earlier env in the same process started well. If the simulator allows only one instance per process, "
    "set workers=num_envs."
)


def make_envs(factories: Sequence[Factory], first_index: int) -> list[Any]:
    """An env from each factory or, if the first makes a batched env, just that. If one fails, the rest are closed."""
    envs: list[Any] = []
    in_use: set[int] = set()
    with closing_on_error(envs):
        for index, factory in enumerate(factories, first_index):
            env = _make(factory, index, envs)
            if id(env.unwrapped) in in_use:
                raise UsageError(
                    f"The factory of env {index} returned an env that is already in use: it must make a new one."
                )
            in_use.add(id(env.unwrapped))
            envs.append(env)
            if batch_size_of(env):
                break
    return envs


@contextlib.contextmanager
def closing_on_error(envs: list[Any]) -> Iterator[None]:
    try:
        yield
    except Exception:
        while envs:
            with contextlib.suppress(Exception):
                envs.pop().close()
        raise


def _make(factory: Factory, index: int, earlier: list[Any]) -> Any:
    try:
        env = factory()
    except Exception as error:
        name_env_in(error, index, "its constructor")
        if earlier and not isinstance(error, ContractError | UsageError):
            error.add_note(_ONE_PER_PROCESS)
        raise
    if batch_type(env) is not batch_type(earlier[0] if earlier else env):
        raise UsageError(f"env {index} is a {type(env).__name__}, which has another API than the envs before it.")
    return env


def batch_type(env: Any) -> type[BatchedEnv | GymnasiumBatch | ParallelBatch | AECBatch]:
    if batch_size_of(env):
        return BatchedEnv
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
    name = f"{type(env).__module__}.{type(env).__qualname__}"
    raise UsageError(f"Expected a gymnasium.Env, a gymnasium.vector.VectorEnv or a PettingZoo env, got {name}.")
