"""What a stored run says of its envs, and when that is enough to make them again."""

import ast
import contextlib
import hashlib
import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from canter.envs.lookup import EnvLike, is_registered_id, resolve
from canter.errors import UsageError, warn


def describe_env(env: EnvLike, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments are kept as Python literals, so that tuples stay tuples. Any other value is left out, as null."""
    name = _short_name(env) if isinstance(env, str) else env
    return {
        "name": env if isinstance(env, str) else None,
        "kwargs": {key: _literal(value) for key, value in kwargs.items()},
        "short_name": _short_name(env),
        "module": _module(env),
        "fingerprint": hashlib.blake2b(repr([_outline(name), _outline(kwargs)]).encode(), digest_size=8).hexdigest(),
    }


def recall_env(
    stored: Mapping[str, Any], env: EnvLike | None, kwargs: Mapping[str, Any] | None
) -> tuple[EnvLike, dict[str, Any]]:
    """The env to use and its arguments. The stored ones serve unless it is another env, and then a warning says so."""
    if env is None:
        if not is_registered_id(stored["name"]):
            raise UsageError(
                f"This run's env {_was(stored)}. Opening a run never runs code that it names: pass env again (--env)."
            )
        env = stored["name"]
    given = dict(kwargs or {})
    wanted = {key: text for key, text in stored["kwargs"].items() if key not in given}
    if wanted and not _is_same(stored, env):
        lost = ", ".join(
            f"{key}={text or '...'}" for key, text in wanted.items() if key not in getattr(env, "keywords", ())
        )
        if lost:
            warn(
                f"This run's env {_was(stored)}, so {_short_name(env)} is not given its {lost}. "
                "Set env_kwargs if it should be."
            )
        return env, given
    if stored["name"] and isinstance(env, partial):
        wanted = {key: text for key, text in wanted.items() if key not in env.keywords}
    if missing := [key for key, text in wanted.items() if text is None]:
        raise UsageError(f"This run could not store its env's arguments {missing}. Pass them again in env_kwargs.")
    return env, {key: ast.literal_eval(text) for key, text in wanted.items()} | given


def recall_eval_env(stored: Mapping[str, Any] | None) -> str | None:
    """The run's `eval_env`, if it had one and that is a registered id."""
    if stored and not is_registered_id(stored["name"]):
        warn(f"This run's eval_env {_was(stored)}. Pass it again (--eval-env): until then, the training env serves.")
        return None
    return stored["name"] if stored else None


def recall_eval_env_kwargs(stored: Mapping[str, str | None] | None) -> dict[str, Any]:
    if missing := [key for key, text in (stored or {}).items() if text is None]:
        raise UsageError(f"This run could not store {missing} of its eval_env_kwargs. Pass eval_env_kwargs again.")
    return {key: ast.literal_eval(str(text)) for key, text in (stored or {}).items()}


def differ(stored: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether two descriptions are of different envs, as far as can be told without running them."""
    if "fingerprint" in stored:
        modules = {stored.get("module"), now["module"]} - {None}
        return stored["fingerprint"] != now["fingerprint"] or len(modules) > 1
    return stored["kwargs"] != now["kwargs"] or (
        bool(stored["name"]) and _short_name(stored["name"]) != now["short_name"]
    )


def _was(stored: Mapping[str, Any]) -> str:
    return f"was {stored['name']}" if stored["name"] else "was made by a callable"


def _is_same(stored: Mapping[str, Any], env: EnvLike) -> bool:
    if not (stored["name"] or isinstance(env, str)):
        return True
    if known := _short_name(stored["name"]) if stored["name"] else stored.get("short_name"):
        return known == _short_name(env)
    # Format 1 kept no name for a class or function. One that takes every stored argument by name is taken for it.
    return isinstance(env, str) and set(stored["kwargs"]) <= set(inspect.signature(resolve(env)).parameters)


def _short_name(env: Any) -> str:
    """The same for a class and for `file.py:Class`, wherever the file has moved."""
    if isinstance(env, partial):
        return _short_name(env.func)
    return env.rpartition(":")[2] if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)


def _module(env: Any) -> str | None:
    """The name of the file that defines it, if that is known. Many files have a `make_env`."""
    if isinstance(env, partial):
        return _module(env.func)
    file = getattr(inspect.getmodule(env), "__file__", None) or ""
    source = env.rpartition(":")[0] if isinstance(env, str) else file
    return Path(source).stem if source.endswith(".py") else source.rpartition(".")[2] or None


def _outline(value: Any, depth: int = 4) -> Any:
    """What can be seen of an env or its arguments without running anything: names, constants and tables' shapes."""
    inner = partial(_outline, depth=depth - 1)
    if isinstance(value, str):
        return value
    if isinstance(value, int | float | np.number | None) or not depth:
        return _literal(value)
    if isinstance(value, Mapping):
        return sorted((str(key), repr(inner(own))) for key, own in value.items())
    if isinstance(value, list | tuple):
        return list(map(inner, value[:1000]))
    if isinstance(value, partial):
        return _short_name(value), inner(value.args), inner(value.keywords)
    with contextlib.suppress(Exception):  # A cell may be unset yet, and a tensor may refuse to become an array.
        if isinstance(value, FunctionType) and "<" in value.__qualname__:  # A lambda or closure has no name to go by.
            seen, code = inspect.getclosurevars(value), value.__code__
            named = {
                key: own
                for key, own in (dict(seen.globals) | dict(seen.nonlocals)).items()
                if not isinstance(own, list | dict)
            }
            return inner(code.co_consts), code.co_names, inner(value.__defaults__), inner(named)
        if hasattr(value, "__array__") and not isinstance(value, type):
            return np.shape(value), np.asarray(value[:1] if np.ndim(value) else value).flat[:8].tolist()
    return _short_name(value)


def _literal(value: Any) -> str | None:
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    try:
        ast.literal_eval(text := repr(value))
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return None
    return text
