"""An Optax optimiser over one flat vector. XLA on a CPU pays for each operation, so one array beats many."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from canter.learn.backend.compiled import State
from canter.learn.backend.deferred import jax, jnp, optax
from canter.learn.update.preconditioner import Preconditioner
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
    """Trains one network. In a state its flat parameters are `name`, and the optimiser's own are under `name/`.

    Args:
        make: From the learning rate to an optimiser, or an optimiser that has a rate of its own. It sees the
            parameters by name, since it may treat them differently. The default, Adam, sees the flat vector.
        precondition: Whether the default runs in a `Preconditioner`'s basis.
    """

    def __init__(
        self, name: str, example: Params, make: Any = None, epsilon: float = 1e-8, *, precondition: bool = False
    ) -> None:
        self.name, self.packing, self._is_flat = name, Packing(example), make is None
        self._preconditioner = Preconditioner(name, self.packing) if precondition and make is None else None
        # A new basis mixes the second moments, so they must forget sooner than usual.
        self._make = partial(optax.adam, b2=0.99 if precondition else 0.999, eps=epsilon) if make is None else make
        flat = self.packing.pack(example)
        shapes = jax.eval_shape(self._transformation(0.0).init, self._as_seen(flat))
        leaves, self._structure = jax.tree.flatten_with_path(shapes)
        self._keys = [f"{name}/{jax.tree_util.keystr(path, simple=True, separator='/')}" for path, _ in leaves]
        # A state's arrays never change, so new ones can share these.
        self._zeros = [np.zeros(leaf.shape, leaf.dtype) for _, leaf in leaves]

    def _transformation(self, learning_rate: Tensor) -> Any:
        return self._make(learning_rate) if callable(self._make) else self._make

    def _as_seen(self, flat: Tensor) -> Any:
        return flat if self._is_flat else self.packing.unpack(flat)

    def init(self, params: Params) -> State:
        first = self._zeros  # Adam's needs no JAX call, which would cost a compile.
        if not self._is_flat:
            first = jax.device_get(jax.tree.leaves(self._transformation(0.0).init(params)))
        state = {self.name: self.packing.pack(params), **dict(zip(self._keys, first, strict=True))}
        return state | self._preconditioner.init() if self._preconditioner else state

    def refreshed(self, state: State, earlier_steps: int, steps: int) -> State:
        """Gives the preconditioner a new basis, if one has come due since the earlier count of gradient steps."""
        if self._preconditioner is None:
            return state
        interval = self._preconditioner.interval
        # At first the gradients change quickly, so a basis then serves only until the count has doubled.
        if steps // interval == earlier_steps // interval and steps < 2 * earlier_steps:
            return state
        return self._preconditioner.refreshed(state, f"{self.name}/0/mu", f"{self.name}/0/nu")

    def params(self, state: State) -> Params:
        return self.packing.unpack(state[self.name])

    def host_params(self, state: State) -> Params:
        return self.packing.unpack(np.asarray(state[self.name]))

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
        if self._preconditioner:
            gradient, changed = self._preconditioner.rotated(state, gradient)
            state = state | changed
        before, seen = jax.tree.unflatten(self._structure, map(state.get, self._keys)), self._as_seen(state[self.name])
        change, after = self._transformation(learning_rate).update(self._as_seen(gradient), before, seen)
        if self._preconditioner:
            change = self._preconditioner.rotated_back(state, change)
        stepped = {self.name: state[self.name] + (change if self._is_flat else self.packing.pack(change, jnp))}
        fault = jnp.where(jnp.isfinite(value), jnp.where(jnp.isfinite(norm), SOUND, BAD_GRADIENT), BAD_LOSS)
        return Step(state | stepped | dict(zip(self._keys, jax.tree.leaves(after), strict=True)), metrics, fault)


def all_finite(optimizers: Iterable[Optimizer], state: State) -> Tensor:
    """Whether no parameter of theirs is NaN or infinite."""
    return jnp.isfinite(jnp.concatenate([state[optimizer.name] for optimizer in optimizers])).all()
