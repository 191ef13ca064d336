"""What a stored run says of its env, and when that is enough to make it again."""

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.envs.names import EnvLike, is_registered_id
from canter.errors import UsageError


def describe_env(env: EnvLike, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments are kept as Python literals, so that tuples stay tuples. Any other value is left out, as null."""
    return {"name": env if isinstance(env, str) else None, "kwargs": {key: _literal(v) for key, v in kwargs.items()}}


def recall_env(
    stored: Mapping[str, Any], env: EnvLike | None, kwargs: Mapping[str, Any] | None
) -> tuple[EnvLike, dict[str, Any]]:
    """The env to use and its arguments. The stored ones serve unless the env is named otherwise than it was."""
    if env is None:
        if not is_registered_id(stored["name"]):
            was = f"was {stored['name']}" if stored["name"] else "was made by a callable"
            raise UsageError(
                f"This run's env {was}. Opening a run never runs code that it names: pass env again (--env)."
            )
        env = stored["name"]
    given = dict(kwargs or {})
    if _identity(env) != _identity(stored["name"]):
        return env, given
    if lost := [key for key, text in stored["kwargs"].items() if text is None and key not in given]:
        raise UsageError(f"This run could not store its env's arguments {lost}. Pass them again in env_kwargs.")
    return env, {key: ast.literal_eval(text) for key, text in stored["kwargs"].items() if key not in given} | given


def _identity(env: Any) -> str | None:
    """Without the file or module, which may have moved."""
    return env.rpartition(":")[2] if isinstance(env, str) else None


def _literal(value: Any) -> str | None:
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    try:
        ast.literal_eval(text := repr(value))
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return None
    return text
