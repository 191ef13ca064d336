"""Adam over one flat vector. XLA on a CPU pays for each operation, so one long array beats many short ones."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from canter.learn.compiled import State
from canter.nets.ops import Params, Tensor
from canter.nets.packing import Packing


class Trained:
    """Parameters that one optimiser trains. In a state they are `name`, and Adam's are under `name/`."""

    def __init__(self, name: str, example: Params, epsilon: float = 1e-8) -> None:
        self.name, self.packing = name, Packing(example)
        self._adam = optax.scale_by_adam(eps=epsilon)
        self._adam_keys = [f"{name}/{part}" for part in ("count", "mu", "nu")]
        zeros = np.zeros(self.packing.size, np.float32)  # A state's arrays never change, so new ones can share these.
        self._fresh = dict(zip(self._adam_keys, (np.zeros((), np.int32), zeros, zeros), strict=True))

    def init(self, params: Params) -> State:
        return {self.name: self.packing.pack(params), **self._fresh}

    def params(self, state: State) -> Params:
        return self.packing.unpack(state[self.name])

    def gradient(self, loss: Callable[[Params], tuple[Tensor, Any]], state: State) -> tuple[Tensor, Any]:
        """The flat gradient of a loss, and whatever else the loss returned."""
        gradients, also = jax.grad(loss, has_aux=True)(self.params(state))
        return self.packing.pack(gradients, jnp), also

    def step(self, state: State, gradient: Tensor, learning_rate: Tensor, max_norm: float | None = None) -> State:
        if max_norm is not None:
            gradient *= jnp.minimum(1.0, max_norm / (jnp.sqrt(gradient @ gradient) + 1e-6))
        before = optax.ScaleByAdamState(*(state[key] for key in self._adam_keys))
        direction, after = self._adam.update(gradient, before)
        stepped = {self.name: state[self.name] - learning_rate * direction}
        return state | stepped | dict(zip(self._adam_keys, after, strict=True))
