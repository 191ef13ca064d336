"""The JAX device: choosing it, acting on it, and the cache of what has been compiled for it."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from canter.data.layout import Dense
from canter.errors import UsageError
from canter.learn.backend.jax_ops import JAX
from canter.nets.model import Forward, Model
from canter.nets.ops import NUMPY, Params
from canter.nets.readers.features import Inputs

_MOST_CACHE_BYTES = 1 << 27
_DAMAGED_CACHE = "Error (reading|writing) persistent compilation cache"
_MEMORY_SETTINGS = {"XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"}


def find_device(name: str | None) -> Any:
    """JAX's default device, which is a GPU if it has one, or that named: `"cpu"`, `"gpu"`, `"gpu:1"`."""
    if not _MEMORY_SETTINGS & os.environ.keys():  # JAX would take 75% of a GPU, and starve a simulator or another run.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if name is None:
        return jax.devices()[0]
    platform, _, index = str(name).partition(":")
    try:
        return jax.devices(platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        known = ", ".join(f"{device.platform}:{device.id}" for device in jax.devices())
        hint = ' For an NVIDIA GPU: pip install "jax[cuda13]"' if platform in ("gpu", "cuda") else ""
        raise UsageError(f"JAX has no device {name!r}. It has {known}.{hint}") from None


def free_device_memory(device: Any) -> int:
    """The bytes that JAX may still take on an accelerator. A CPU has none of its own."""
    stats = device.memory_stats() or {}
    return int(stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0))


def keep_compiled_updates(folder: Path) -> None:
    """Turns on JAX's cache on disk for this whole process, unless the user has set it up already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        update: Callable[[str, object], None] = jax.config.update
        update("jax_compilation_cache_dir", str(folder))
        update("jax_compilation_cache_max_size", _MOST_CACHE_BYTES)
        update("jax_persistent_cache_min_compile_time_secs", 0.1)
        warnings.filterwarnings("always", _DAMAGED_CACHE)
        warnings.showwarning = partial(_heal_or_show, folder, warnings.showwarning)


def _heal_or_show(folder: Path, show: Callable[..., None], message: Warning | str, *where: Any) -> None:
    """JAX writes entries in place, never replaces one that a kill cut short, and does not say which it is."""
    if not re.match(_DAMAGED_CACHE, str(message)):
        return show(message, *where)
    for entry in (*folder.glob("*-cache"), *folder.glob("*-atime")):
        with contextlib.suppress(OSError):
            entry.unlink()
    return None


def device_binder(device: Any) -> Callable[[Model, Params], Forward]:
    """Binds parameters as `Model.bind` does, but to a compiled function, moving them to `device` once."""

    @cache
    def compiled(model: Model) -> Any:
        return jax.jit(lambda params, inputs: model.bind(JAX, params)(inputs))

    def bind(model: Model, params: Params) -> Forward:
        if not all(isinstance(leaf, Dense) for leaf in model.obs.leaves):  # Sets would compile anew on every step.
            return model.bind(NUMPY, params)
        forward, there = compiled(model), jax.device_put(jax.tree.map(np.copy, params), device)

        def act(inputs: Inputs) -> Any:
            # Rows are padded to a power of two, since in a turn-based game their number keeps changing.
            rows = len(next(iter(inputs.values())))
            index = np.arange(1 << (rows - 1).bit_length()).clip(max=rows - 1)
            results = forward(
                there, model.features.shifted(params, {name: field[index] for name, field in inputs.items()})
            )
            return jax.tree.map(lambda array: np.asarray(array)[:rows], results)

        return act

    return bind
