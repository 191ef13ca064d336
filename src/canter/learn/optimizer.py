"""Adam over one flat vector. XLA on a CPU pays for each operation, so one long array beats many short ones."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from canter.learn.compiled import State
from canter.nets.ops import Params, Tensor
from canter.nets.packing import Packing

SOUND, BAD_LOSS, BAD_GRADIENT = range(3)
"""What was first found not to be finite."""


class Step(NamedTuple):
    """The outcome of one gradient step."""

    state: State
    metrics: Any
    fault: Tensor


class Optimizer:
    """Trains one network. In a state its flat parameters are `name`, and Adam's own are under `name/`."""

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

    def host_params(self, state: State) -> Params:
        return self.packing.unpack(np.asarray(state[self.name]))

    def steps_taken(self, state: State) -> Tensor:
        return state[self._adam_keys[0]]

    def step(
        self,
        loss: Callable[[Params], tuple[Tensor, Any]],
        state: State,
        learning_rate: Tensor,
        max_grad_norm: float | None = None,
    ) -> Step:
        """One step down a loss, which returns metrics too."""
        (value, metrics), gradients = jax.value_and_grad(loss, has_aux=True)(self.params(state))
        gradient = self.packing.pack(gradients, jnp)
        norm = jnp.sqrt(gradient @ gradient)
        if max_grad_norm is not None:
            gradient *= jnp.minimum(1.0, max_grad_norm / (norm + 1e-6))
        before = optax.ScaleByAdamState(*(state[key] for key in self._adam_keys))
        direction, after = self._adam.update(gradient, before)
        stepped = {self.name: state[self.name] - learning_rate * direction}
        fault = jnp.where(jnp.isfinite(value), jnp.where(jnp.isfinite(norm), SOUND, BAD_GRADIENT), BAD_LOSS)
        return Step(state | stepped | dict(zip(self._adam_keys, after, strict=True)), metrics, fault)


def all_finite(optimizers: Iterable[Optimizer], state: State) -> Tensor:
    """Whether no parameter of theirs is NaN or infinite."""
    return jnp.isfinite(jnp.concatenate([state[optimizer.name] for optimizer in optimizers])).all()
