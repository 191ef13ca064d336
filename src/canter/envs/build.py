"""From env factories to the block that fits what they make."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from canter.envs.block import Block, Description, blame
from canter.envs.frame import Plan
from canter.envs.global_random import seeded_globals
from canter.envs.multi_agent import ParallelBlock, TurnBlock
from canter.envs.single_agent import GymnasiumBlock
from canter.errors import ContractError, UsageError

Factory = Callable[[], Any]

_ONE_PER_PROCESS = (
    "An earlier env in the same process started well. If the simulator allows only one instance per process, "
    "set workers=num_envs."
)


def build_block(
    factories: Sequence[Factory], indices: range, plan: Plan, seeds: Sequence[int] | None, *, own_process: bool
) -> tuple[Block, list[Description]]:
    """Makes the envs and, given `seeds`, resets them. If that fails, those already made are closed."""
    envs: list[Any] = []
    try:
        with seeded_globals(seeds[0] if seeds else None, borrowed=not own_process):
            for index, factory in zip(indices, factories, strict=True):
                envs.append(_make(factory, index, envs))
        block = _block_type(envs[0])(envs, indices, plan, own_process=own_process)
        return block, block.describe(seeds)
    except Exception:
        for env in envs:
            with contextlib.suppress(Exception):
                env.close()
        raise


def _make(factory: Factory, index: int, earlier: list[Any]) -> Any:
    try:
        env = factory()
    except Exception as error:
        blame(error, index, "its constructor")
        if earlier and not isinstance(error, ContractError | UsageError):
            error.add_note(_ONE_PER_PROCESS)
        raise
    if _block_type(env) is not _block_type(earlier[0] if earlier else env):
        raise UsageError(f"env {index} is a {type(env).__name__}, which has another API than the envs before it.")
    if any(env.unwrapped is other.unwrapped for other in earlier):
        raise UsageError(f"The factory of env {index} returned an env that is already in use: it must make a new one.")
    return env


def _block_type(env: Any) -> type[GymnasiumBlock | ParallelBlock | TurnBlock]:
    if isinstance(env, gymnasium.Env):
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gymnasium.Space):
                raise UsageError(f"{type(env).__name__} must set {name} to a space from gymnasium.spaces.")
        return GymnasiumBlock
    # By name, so that PettingZoo is imported only by those who use it.
    ancestors = {kind.__name__ for kind in type(env).__mro__ if kind.__module__.startswith("pettingzoo.")}
    if "ParallelEnv" in ancestors:
        return ParallelBlock
    if "AECEnv" in ancestors:
        return TurnBlock
    raise UsageError(
        f"Expected a gymnasium.Env or a PettingZoo env, got {type(env).__module__}.{type(env).__qualname__}. "
        "A factory must return one env; num_envs makes the copies."
    )
