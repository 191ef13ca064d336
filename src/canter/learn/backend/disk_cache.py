"""Compiled updates, and what tracing them has shown, on disk, so that a later run need do neither.

An entry is a pickle of machine code. So it lives in a private folder of the user's, and never with a stored run.
"""

import contextlib
import hashlib
import os
import pickle
import platform
import sys
import zlib
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import platformdirs
import psutil

from canter.files import replacing
from canter.learn.backend.deferred import jax, optax

T = TypeVar("T")

_MOST_BYTES = 1 << 27


def cached(
    description: str, make: Callable[[], T], store: Callable[[T], Any] = copy, load: Callable[[Any], T] = copy
) -> T:
    """What `make()` gives. `description` must differ wherever that would, with the same installation.

    Args:
        store: Turns it into something that pickles, which `load` turns back.
    """
    if (folder := _private_folder()) is None or _installation() is None:
        return make()
    settings = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS")
    entry = folder / hashlib.sha256(repr((description, settings, _installation())).encode()).hexdigest()
    with contextlib.suppress(Exception):  # It is missing or damaged, and will be replaced.
        found = load(pickle.loads(zlib.decompress(entry.read_bytes())))
        os.utime(entry)
        return found
    made = make()
    with contextlib.suppress(Exception):  # A full disk, or an update that JAX cannot store, costs only time.
        with replacing(entry) as partial:
            partial.write_bytes(zlib.compress(pickle.dumps(store(made)), 1))
        _prune(folder)
    return made


def cached_program(description: str, devices: Sequence[Any], compile_: Callable[[], Any]) -> Any:
    """As `cached`, for a function that JAX compiles for those devices."""
    from jax.experimental.serialize_executable import deserialize_and_load, serialize

    def load(stored: tuple[Any, Any, Any]) -> Any:
        return deserialize_and_load(*stored, backend=devices[0].client, execution_devices=devices)

    kinds = [(device.id, device.device_kind, device.client.platform_version) for device in devices]
    return cached(repr((description, kinds)), compile_, serialize, load)


def _private_folder() -> Path | None:
    """None if there can be no such folder, or the user has turned JAX's own cache on, or all caching off."""
    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    try:
        (folder := platformdirs.user_cache_path("canter") / "updates").mkdir(0o700, parents=True, exist_ok=True)
        found = folder.stat()
    except OSError:
        return None
    return folder if sys.platform == "win32" or (found.st_uid == os.getuid() and not found.st_mode & 0o022) else None


@cache
def _installation() -> object:
    """The code that compiles, and the processor that it compiles for. Machines may share a home folder.

    None if canter's files have changed since this process began, and so may not be the code that it runs.
    """
    import jaxlib.version

    files = {str(file): file.stat() for file in sorted(Path(__file__).parents[2].rglob("*.py"))}
    if max(found.st_mtime for found in files.values()) > psutil.Process().create_time():
        return None
    sources = [(name, found.st_size, found.st_mtime_ns) for name, found in files.items()]
    processor = platform.node(), platform.machine(), np.show_config("dicts").get("SIMD Extensions")
    versions = jax.__version__, jaxlib.version.__version__, optax.__version__, np.__version__
    return sources, processor, sys.version, versions


def _prune(folder: Path) -> None:
    """Keeps those that were used last."""
    entries, size = [(entry.stat(), entry) for entry in folder.glob("[!.]*")], 0
    for found, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
        if (size := size + found.st_size) > _MOST_BYTES:
            entry.unlink(missing_ok=True)
