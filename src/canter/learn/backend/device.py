"""JAX's devices: choosing them, and acting on one."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from canter.data.layout import Dense
from canter.errors import UsageError
from canter.learn.backend.deferred import jax
from canter.learn.backend.jax_ops import JAX
from canter.nets.model import Forward, Model
from canter.nets.ops import NUMPY, Params
from canter.nets.readers.features import Inputs

_MEMORY_SETTINGS = {"XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"}


def share_device_memory() -> None:
    """Keeps JAX, here and in workers that start later, from taking 75% of a GPU and starving a simulator."""
    if not _MEMORY_SETTINGS & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def find_devices(names: str | None) -> tuple[Any, ...]:
    """JAX's default device, which is a GPU if it has one, or those named: `"cpu"`, `"gpu:1"`, `"gpu:0,1"`."""
    share_device_memory()
    if names is None:
        return (jax.devices()[0],)
    platform, _, numbers = str(names).replace(" ", "").partition(":")
    try:
        known = dict(enumerate(jax.devices(platform)))
        devices = tuple(known[int(number.removeprefix(f"{platform}:"))] for number in (numbers or "0").split(","))
    except (RuntimeError, KeyError, ValueError):
        listed = ", ".join(f"{device.platform}:{device.id}" for device in jax.devices())
        hint = ' For an NVIDIA GPU: pip install "jax[cuda13]"' if platform in ("gpu", "cuda") else ""
        raise UsageError(f"JAX has no device {names!r}. It has {listed}.{hint}") from None
    if len(set(devices)) < len(devices):
        raise UsageError(f"device={names!r} names a device twice.")
    return devices


def free_device_memory(device: Any) -> int:
    """The bytes that JAX may still take on an accelerator. A CPU has none of its own."""
    stats = device.memory_stats() or {}
    return int(stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0))


def device_binder(device: Any) -> Callable[[Model, Params], Forward]:
    """Binds parameters as `Model.bind` does, but to a compiled function, moving them to `device` once."""

    @cache
    def compiled(model: Model) -> Any:
        return jax.jit(lambda params, inputs: model.bind_stacked(JAX, params)(inputs))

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

        return model.with_frames(np, act)  # Origins are those of the stacked frames, so the host stacks them.

    return bind
