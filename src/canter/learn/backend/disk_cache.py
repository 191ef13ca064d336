"""Turns on JAX's persistent compilation cache, so that a later run does not compile the same update again."""

import contextlib
import os
import platform
import sys
from collections.abc import Callable

import platformdirs

from canter.learn.backend.deferred import jax

_MOST_BYTES, _LEAST_COMPILE_SECONDS = 1 << 27, 0.1


def enable_compilation_cache() -> None:
    """Points JAX's cache at a folder of the user's, unless they have configured that cache themselves.

    JAX runs the machine code that it finds there, so a folder that others can write to is not used. Each machine has
    its own folder, since machines with different processors may share a home folder.
    """
    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        return
    folder = platformdirs.user_cache_path("canter") / f"jax-{platform.node()}"
    with contextlib.suppress(OSError):  # A read-only home folder costs only time.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.stat()
        if sys.platform == "win32" or (found.st_uid == os.getuid() and not found.st_mode & 0o022):
            update: Callable[[str, object], None] = jax.config.update
            update("jax_compilation_cache_dir", str(folder))
            update("jax_compilation_cache_max_size", _MOST_BYTES)
            update("jax_persistent_cache_min_compile_time_secs", _LEAST_COMPILE_SECONDS)
