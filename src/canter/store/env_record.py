"""What a stored run says of its envs, and when that is enough to make them again."""

import ast
import contextlib
import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from canter.envs.lookup import EnvLike, import_source, is_registered_id
from canter.errors import UsageError, warn
from canter.store.sharing import could_be_secret

_NO_ENV = "<no env>"
_WHY_NOT = "which are not Python literals or could be secret"


@dataclass(frozen=True)
class MissingEnv:
    """Stands in for a stored run's env that is code, and has not been passed again."""

    record: Mapping[str, Any]
    setting: str

    def __call__(self, **_: Any) -> Any:
        raise UsageError(
            f"This run's {self.setting} {_was(self.record)}. Opening a run never runs code that it names: "
            f"pass {self.setting} again (--{self.setting.replace('_', '-')})."
        )

    @staticmethod
    def refuse(env: EnvLike | None) -> EnvLike:
        """Raises if `env` is missing, and otherwise returns it."""
        if env is None:
            raise UsageError(
                "This needs an env, and the run has none. Give it one (--env). Only BC and IQL train without."
            )
        return env() if isinstance(env, MissingEnv) else env


def describe_env(env: EnvLike | None, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(env, MissingEnv):
        return dict(env.record)
    name = _short_name(env) if isinstance(env, str) else env
    file = _file(env)
    return {
        "name": env if isinstance(env, str) else None,
        "kwargs": describe_kwargs(kwargs),
        "short_name": _short_name(env),
        "module": _module(env),
        "file": file and str(file),
        "fingerprint": hashlib.blake2b(repr([_outline(name), _outline(kwargs)]).encode(), digest_size=8).hexdigest(),
    }


def describe_kwargs(kwargs: Mapping[str, Any]) -> dict[str, str | None]:
    """Each as a Python literal, so that tuples stay tuples. Any other value is left out, as None."""
    return {key: _literal(value) for key, value in kwargs.items()}


def recall_env(
    stored: Mapping[str, Any], env: EnvLike | None, given: Mapping[str, Any]
) -> tuple[EnvLike | None, dict[str, Any]]:
    """The env to use and its arguments. The stored ones serve unless it has another name, and a warning says so."""
    if stored["short_name"] == _NO_ENV:
        return env, dict(given)
    if env is None and not is_registered_id(stored["name"]):
        return MissingEnv(stored, "env"), dict(given)
    env = stored["name"] if env is None else env
    wanted = {key: text for key, text in stored["kwargs"].items() if key not in given}
    if stored["name"] and isinstance(env, partial):
        wanted = {key: text for key, text in wanted.items() if key not in env.keywords}
    are_both_code = not (stored["name"] or isinstance(env, str))
    if wanted and not are_both_code and stored["short_name"] not in (None, _short_name(env)):
        lost = ", ".join(
            key if could_be_secret(key, text) else f"{key}={text or '...'}" for key, text in wanted.items()
        )
        warn(
            f"This run's env {_was(stored)}, so {_short_name(env)} is not given its {lost}. "
            "Set env_kwargs if it should be."
        )
        return env, dict(given)
    if missing := [key for key, text in wanted.items() if text is None]:
        raise UsageError(
            f"This checkpoint does not hold its env's arguments {missing}, {_WHY_NOT}. Pass them again in env_kwargs."
        )
    return env, {key: ast.literal_eval(text) for key, text in wanted.items()} | dict(given)


def recall_eval_env(stored: Mapping[str, Any] | None) -> EnvLike | None:
    if not stored:
        return None
    return stored["name"] if is_registered_id(stored["name"]) else MissingEnv(stored, "eval_env")


def recall_eval_env_kwargs(stored: Mapping[str, str | None]) -> dict[str, Any]:
    if missing := [key for key, text in stored.items() if text is None]:
        raise UsageError(
            f"This checkpoint does not hold {missing} of its eval_env_kwargs, {_WHY_NOT}. Pass eval_env_kwargs again."
        )
    return {key: ast.literal_eval(str(text)) for key, text in stored.items()}


def same_source(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two records name the same id, or the same thing in the same file. What is unknown is taken to agree."""
    if not _agree(one["short_name"], other["short_name"]):
        return False
    if not (one["file"] and other["file"]):
        return _agree(one["module"], other["module"])
    files = Path(one["file"]), Path(other["file"])
    has_moved = files[0].name == files[1].name and not all(file.exists() for file in files)
    return files[0] == files[1] or has_moved


def same_env(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether they have the same arguments too, as far as can be told without running them."""
    if not (one["fingerprint"] and other["fingerprint"]):
        return same_source(one, other) and same_kwargs(one["kwargs"], other["kwargs"])
    return same_source(one, other) and bool(one["fingerprint"] == other["fingerprint"])


def same_kwargs(one: Mapping[str, str | None], other: Mapping[str, str | None]) -> bool:
    """Whether two descriptions of arguments agree. A value that was left out is taken to agree with any."""
    return one.keys() == other.keys() and all(_agree(text, other[key]) for key, text in one.items())


def _agree(one: str | None, other: str | None) -> bool:
    return one is None or other is None or one == other


def _was(stored: Mapping[str, Any]) -> str:
    return f"was {stored['name']}" if stored["name"] else "was made by a callable"


def _file(env: Any) -> Path | None:
    """The file that defines or registers it, if that is known. Many files have a `make_env`."""
    if isinstance(env, str):
        source, _, thing = env.rpartition(":")
        module = import_source(source) if source else None
        env = getattr(module, thing, module)
    if isinstance(env, partial):
        return _file(env.func)
    if isinstance(env, list | tuple):
        return _file(env[0]) if env else None
    file = getattr(inspect.getmodule(env), "__file__", None) if env is not None else None
    return Path(file).resolve() if file else None


def _short_name(env: Any) -> str:
    """The same for a class and for `file.py:Class`, wherever the file has moved."""
    if env is None:
        return _NO_ENV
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
        return sorted((str(key), repr(inner(entry))) for key, entry in value.items())
    if isinstance(value, list | tuple):
        return list(map(inner, value[:1000]))
    if isinstance(value, partial):
        return _short_name(value), inner(value.args), inner(value.keywords)
    with contextlib.suppress(Exception):  # A cell may be unset yet, and a tensor may refuse to become an array.
        if isinstance(value, FunctionType) and "<" in value.__qualname__:  # A lambda or closure has no name to go by.
            seen, code = inspect.getclosurevars(value), value.__code__
            named = {
                key: entry
                for key, entry in (dict(seen.globals) | dict(seen.nonlocals)).items()
                if not isinstance(entry, list | dict)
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
