"""Acting on the learner's device, for networks too heavy for NumPy in the workers."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from canter.data.layout import Sets
from canter.learn.jax_ops import JAX
from canter.nets.features import Inputs
from canter.nets.model import Forward, Model
from canter.nets.ops import NUMPY, Params


def device_binder(device: Any) -> Callable[[Model, Params], Forward]:
    """Binds parameters as `Model.bind` does, but to a compiled function, moving them to `device` once."""

    @cache
    def compiled(model: Model) -> Any:
        return jax.jit(lambda params, inputs: model.bind(JAX, params)(inputs))

    def bind(model: Model, params: Params) -> Forward:
        if any(isinstance(leaf, Sets) for leaf in model.obs.leaves):  # Their sizes would compile anew on every step.
            return model.bind(NUMPY, params)
        forward, there = compiled(model), jax.device_put(jax.tree.map(np.copy, params), device)

        def act(inputs: Inputs) -> Any:
            # Rows are padded to a power of two, since in a turn-based game their number keeps changing.
            rows = len(next(iter(inputs.values())))
            index = np.arange(1 << (rows - 1).bit_length()).clip(max=rows - 1)
            results = forward(there, {name: field[index] for name, field in inputs.items()})
            return jax.tree.map(lambda array: np.asarray(array)[:rows], results)

        return act

    return bind
