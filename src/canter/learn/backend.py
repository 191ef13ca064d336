"""Setting JAX up: its device, and its cache on disk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from canter.errors import UsageError

_MOST_CACHE_BYTES = 1 << 27


def find_device(name: str | None) -> Any:
    """JAX's default device, which is a GPU if it has one, or that named: `"cpu"`, `"gpu"`, `"gpu:1"`."""
    if name is None:
        return jax.devices()[0]
    platform, _, index = str(name).partition(":")
    try:
        return jax.devices(platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        known = ", ".join(f"{device.platform}:{device.id}" for device in jax.devices())
        hint = ' For an NVIDIA GPU: pip install "jax[cuda13]"' if platform in ("gpu", "cuda") else ""
        raise UsageError(f"JAX has no device {name!r}. It has {known}.{hint}") from None


def keep_compiled_updates(folder: Path) -> None:
    """Turns on JAX's cache on disk for this whole process, unless the user has set it up already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        update: Callable[[str, object], None] = jax.config.update
        update("jax_compilation_cache_dir", str(folder))
        update("jax_compilation_cache_max_size", _MOST_CACHE_BYTES)
        update("jax_persistent_cache_min_compile_time_secs", 0.1)
