"""Reaching into one env from outside. These run where the env lives."""

from typing import Any

import gymnasium


def get(env: Any, name: str) -> Any:
    if isinstance(env, gymnasium.Env):
        return env.get_wrapper_attr(name)
    found = holder(env, name)
    return getattr(env.unwrapped if found is None else found, name)


def holder(env: Any, name: str) -> Any:
    """The outermost wrapper, or else the env itself, that has the attribute. None if none does."""
    while not hasattr(env, name):
        if (core := getattr(env, "unwrapped", env)) is env:
            return None
        env = getattr(env, "env", core)
    return env


def call(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a method, or reads an attribute that is not one, as Gymnasium's vector envs do."""
    found = get(env, name)
    return found(*args, **kwargs) if callable(found) else found


def call_again(env: Any, key: str, value: tuple[str, tuple[Any, ...], dict[str, Any]]) -> None:
    """Has the signature of `put`. `value` is a method's name and its arguments."""
    call(env, *value)


def put(env: Any, name: str, value: Any) -> None:
    if isinstance(env, gymnasium.Env):
        env.set_wrapper_attr(name, value)
    else:
        setattr(env.unwrapped, name, value)


# Stable-Baselines3's own forms. They are here so that no worker has to import it, and PyTorch with it.


def has(env: gymnasium.Env[Any, Any], name: str) -> bool:
    return env.has_wrapper_attr(name)


def call_method(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return get(env, name)(*args, **kwargs)


def is_wrapped(env: Any, wrapper: type) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, wrapper):
            return True
        env = env.env
    return False
