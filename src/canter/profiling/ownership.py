"""Tells an env's own code, and each of its wrappers, from the libraries that they call."""

import glob
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from gymnasium.vector import SyncVectorEnv

CANTER = str(Path(__file__).parents[1]) + os.sep
_NEVER_OWN = CANTER, "<frozen", "<string>"
_FRAMEWORKS = {"gymnasium", "pettingzoo"}
_THEIR_TOOLS = {"core", "utils", "vector", "wrappers"}


def inner_name(env: Any) -> str | None:
    """The attribute under which a wrapper holds what it wraps. None for an env that is no wrapper."""
    is_wrapper = getattr(env, "unwrapped", env) is not env
    return next((name for name in ("env", "aec_env") if is_wrapper and name in getattr(env, "__dict__", ())), None)


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outermost on, and then the env itself."""
    yield env
    while name := inner_name(env):
        yield (env := getattr(env, name))


class Ownership:
    """The packages that an env's classes come from count as its own code, also if they are installed.

    Attributes:
        wrappers: The classes of its wrappers, from the outermost on.
        cores: The classes of the envs within those.
    """

    def __init__(self, envs: Sequence[Any]) -> None:
        chains = [list(layers(env)) for env in envs]
        if chains and isinstance(core := chains[0][-1], SyncVectorEnv):
            chains += [list(layers(env)) for env in core.envs]
        wrappers = (type(layer) for chain in chains for layer in chain[:-1])
        self.wrappers = {kind: kind.__name__ for kind in wrappers if not kind.__module__.startswith("canter.")}
        self.cores = {type(chain[-1]) for chain in chains}
        modules = {base.__module__ for kind in (*self.wrappers, *self.cores) for base in kind.__mro__}
        steps = [getattr(kind.step, "__code__", None) for kind in self.cores]
        self._places = (*filter(None, map(_place_of, modules)), *(code.co_filename for code in steps if code))

    def is_own(self, file: str) -> bool:
        return file.startswith(self._places) or not (file.startswith(_NEVER_OWN) or _is_installed(Path(file).parent))


def _place_of(module: str) -> str | None:
    """The folder or file of the module's package. In Gymnasium and PettingZoo, only the envs are anyone's own."""
    top, *rest = module.split(".")
    if top in sys.stdlib_module_names or top == "canter" or (top in _FRAMEWORKS and set(rest[:1]) <= _THEIR_TOOLS):
        return None
    package = sys.modules.get(f"{top}.{rest[0]}" if top in _FRAMEWORKS else top)
    folder = next(iter(getattr(package, "__path__", ())), None)
    return folder + os.sep if folder else getattr(package, "__file__", None)


@cache
def _is_installed(folder: Path) -> bool:
    """Whether it is within the standard library, or within any folder that packages have been installed into."""
    if folder.name in ("site-packages", "dist-packages") or folder == Path(sysconfig.get_path("stdlib")):
        return True
    if folder == folder.parent:
        return False
    return any(folder.parent.glob(f"{glob.escape(folder.name)}-*.dist-info")) or _is_installed(folder.parent)
