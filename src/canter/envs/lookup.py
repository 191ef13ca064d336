"""From what a user calls an env to factories that make it, in this process or any other."""

import hashlib
import importlib
import importlib.util
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from canter.envs.build import Factory
from canter.errors import UsageError, require_between, require_count, suggest, whole

Maker: TypeAlias = Callable[..., Any]
EnvLike: TypeAlias = str | Maker | Sequence[Maker]

_MOST_ENVS = 1_000_000
# How an id starts, or what it contains: the module that registers it, and what to install.
_PACKAGES = {
    ("ALE/", "NoFrameskip-v"): ("ale_py", '"gymnasium[atari]"'),
    ("MiniGrid-", "BabyAI-"): ("minigrid", "minigrid"),
    ("popgym-",): ("popgym", "popgym"),
    ("highway-", "merge-", "roundabout-", "parking-", "intersection-", "racetrack-", "two-way-", "u-turn-"): (
        "highway_env",
        "highway-env",
    ),
    ("mpe/",): ("mpe2", "mpe2"),
    ("classic/", "butterfly/", "sisl/", "atari/"): ("pettingzoo", "pettingzoo"),
}


@dataclass(frozen=True)
class EnvFactory:
    """A factory that can be sent to a worker. A name is looked up there afresh, so its package is imported there."""

    env: str | Maker
    kwargs: Mapping[str, Any]
    atari: bool = False

    def __call__(self) -> Any:
        make = resolve(self.env) if isinstance(self.env, str) else self.env
        if not self.atari:
            return make(**self.kwargs)
        # The preprocessing skips frames itself, so the emulator must not.
        env = make(**{"frameskip": 1, **self.kwargs} if isinstance(self.env, str) else self.kwargs)
        if isinstance(env, gymnasium.vector.VectorEnv):
            env.close()
            raise UsageError("atari wraps single envs. Leave it out: a batched env must do its own preprocessing.")
        return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(env), 4)


def factories(
    env: EnvLike, num_envs: int | None, env_kwargs: Mapping[str, Any] | None, *, atari: bool = False, default: int = 1
) -> list[Factory]:
    """One factory per env. A list of callables sets their number itself."""
    kwargs = as_kwargs(env_kwargs)
    if (num_envs := whole(num_envs)) is not None:
        require_count("num_envs", num_envs)
        require_between("num_envs", num_envs, 1, _MOST_ENVS)
    if isinstance(env, list | tuple):
        if not env:
            raise UsageError("The list of env factories is empty.")
        if num_envs not in (None, len(env)):
            raise UsageError(f"The list holds {len(env)} env factories, but num_envs is {num_envs}.")
        distinct = {id(one): one for one in env}  # Evaluation can then tell copies from different envs.
        made = {key: factories(one, 1, kwargs, atari=atari) for key, one in distinct.items()}
        return [factory for one in env for factory in made[id(one)]]
    if isinstance(env, str):
        name, _, thing = env.rpartition(":")
        env = f"{Path(name).resolve()}:{thing}" if name.endswith(".py") else env
        resolve(env)  # A mistake should show here, before any worker starts.
    elif not callable(env):
        raise UsageError(
            f"An env is a name, or a callable that makes one, not a {type(env).__name__}. "
            "canter builds its own copies: pass the class, or `lambda: make_my_env()`."
        )
    return [EnvFactory(env, kwargs, atari)] * (num_envs or default)


def asked_for(env: EnvLike | None, num_envs: int | None) -> int | None:
    """The number of envs, if the user has chosen it. Otherwise a batched env has its own size."""
    return len(env) if isinstance(env, list | tuple) else whole(num_envs)


def as_kwargs(env_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return dict(env_kwargs or {})
    except (TypeError, ValueError):
        raise UsageError(f"env_kwargs must be a dict, as in {{'size': 8}}, not {env_kwargs!r}.") from None


def is_registered_id(env: object) -> bool:
    """Whether `env` names no module or file, so that making it runs only code that is installed or already imported."""
    return isinstance(env, str) and ":" not in env


def resolve(name: str) -> Maker:
    """What makes the env called `name`: an id, `"module:thing"` or `"file.py:thing"`."""
    source, _, thing = name.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"Name the env in that file too, as in {name}:MyEnv.")
    module = import_source(source) if source else None
    maker = _from_gymnasium(thing)
    if maker and callable(own := getattr(module, thing, None)) and not _is_registered_as(own, *maker.args):
        return own  # type: ignore[no-any-return]
    if maker is None and not hasattr(module, thing):
        _import_known_package(thing)
        maker = _from_gymnasium(thing)
    found = maker or _from_pettingzoo(thing) or getattr(module, thing, None)
    if callable(found):
        return found
    if found is not None:
        raise UsageError(f"{name} is a {type(found).__name__}. Name a class or a function that makes the env.")
    known = [*gymnasium.registry, *getattr(sys.modules.get("pettingzoo"), "aec_registry", ())]
    if module:
        raise UsageError(f"{source} has no env called {thing!r}.{suggest(thing, [*known, *vars(module)])}")
    raise UsageError(
        f"No env is registered as {thing!r}.{suggest(thing, reversed(known))} "
        f"If a package registers it, write module:{thing}. For an env of your own, write file.py:MyEnv."
    )


def _is_registered_as(own: Maker, env_id: str) -> bool:
    """Whether the id is for that class or function. The user's own `CartPole` is not Gymnasium's CartPole-v1."""
    entry = gymnasium.spec(env_id).entry_point
    modules = entry if isinstance(entry, str) else getattr(entry, "__module__", ""), getattr(own, "__module__", "")
    return len({re.split("[.:]", module)[0] for module in modules}) == 1


def _from_gymnasium(name: str) -> "partial[Any] | None":
    if name not in gymnasium.registry:
        try:
            namespace, bare, version = parse_env_id(name)
        except gymnasium.error.Error:
            return None
        newest = find_highest_version(namespace, bare)
        if newest is None:
            return None
        name = get_env_id(namespace, bare, newest)
        if version is not None:
            raise UsageError(f"{bare} has no version {version} here. Did you mean {name!r}?")
    return partial(gymnasium.make, name)


def _from_pettingzoo(name: str) -> Maker | None:
    pettingzoo: Any = sys.modules.get("pettingzoo")
    if not hasattr(pettingzoo, "env_registry"):
        return _from_pettingzoo_module(name) if pettingzoo else None
    for api in ("parallel", "aec"):
        try:
            return partial(pettingzoo.make, api, pettingzoo.spec(api, name))
        except (pettingzoo.env_registry.exceptions.PettingZooRegistryError, ValueError):
            continue
    return None


def _from_pettingzoo_module(name: str) -> Maker | None:
    """Releases before 1.27 have no registry. There, `classic/go-v5` is the module `pettingzoo.classic.go_v5`."""
    if not (parts := re.fullmatch(r"(atari|butterfly|classic|mpe|sisl)/(\w+)-(v\d+)", name)):
        return None
    package = "mpe2" if parts[1] == "mpe" else f"pettingzoo.{parts[1]}"
    if importlib.util.find_spec(source := f"{package}.{parts[2]}_{parts[3]}") is None:
        return None
    module = import_source(source)
    maker: Maker = getattr(module, "parallel_env", module.env)
    return maker


def _import_known_package(name: str) -> None:
    for marks, (module, package) in _PACKAGES.items():
        if name.lower().startswith(tuple(mark.lower() for mark in marks)) or any(mark in name for mark in marks[1:2]):
            if importlib.util.find_spec(module) is None:
                raise UsageError(f"{name} needs a package that is not installed: pip install {package}")
            import_source(module)
            return


def import_source(source: str) -> ModuleType:
    """The module that `file.py` or `module` names."""
    # A module that turns warnings into errors should not do so for the learner's libraries.
    with warnings.catch_warnings():
        if source.endswith(".py"):
            return _load_file(Path(source).resolve())
        try:
            return importlib.import_module(source)
        except ModuleNotFoundError as error:
            if error.name is None or not f"{source}.".startswith(f"{error.name}."):
                raise
            raise UsageError(
                f"No module named {source!r}. Install it, or name its file, as in file.py:MyEnv."
            ) from None


@cache
def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.{suggest(path.name, (p.name for p in path.parent.glob('*.py')))}")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Its neighbours can be imported, as when it is run.
    # Under its own name if that is free, so that its classes unpickle in any process with the same path.
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() and path.stem != "__main__" else None
    if spec and spec.origin and Path(spec.origin).resolve() == path:
        return importlib.import_module(path.stem)
    name = f"canter_env_{hashlib.blake2b(bytes(path), digest_size=6).hexdigest()}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
