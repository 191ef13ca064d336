"""Runs a model's LSTMs over sequences, for learning."""

from functools import partial
from typing import Any

from canter.learn.backend.deferred import jax, jnp
from canter.learn.backend.jax_ops import JAX, weight_gradient
from canter.nets.layers import LSTM
from canter.nets.ops import Params, Tensor


def unroll(lstm: LSTM, params: Params, features: Tensor, recorded: Tensor, starts: Tensor) -> Tensor:
    """The outputs `[L * S, units]` for `features` `[L * S, F]`.

    At the first step, and where `starts` `[L, S]` is set, the state is taken from `recorded` `[L * S, 2 * units]`.
    """
    weights = {name: array for name, array in params.items() if name.startswith(lstm.prefix)}
    projected = lstm.bind(JAX, weights)[0](features).reshape(*starts.shape, -1)
    states = jnp.split(recorded.reshape(*starts.shape, -1), 2, -1)
    scan = jax.custom_vjp(_scan, nondiff_argnums=(0,))
    scan.defvjp(_forward, _backward)
    return scan(lstm, weights, projected, starts.at[0].set(True)[..., None], states).reshape(-1, lstm.units)


def unroll_from_empty(lstm: LSTM, params: Params, features: Tensor, starts: Tensor) -> Tensor:
    """As `unroll`, where no state was recorded."""
    return unroll(lstm, params, features, jnp.zeros((len(features), 2 * lstm.units)), starts)


def _scan(lstm: LSTM, params: Params, projected: Tensor, starts: Tensor, recorded: list[Tensor]) -> Tensor:
    # Working the gates out again for the gradient is quicker than storing each at every step.
    step = jax.checkpoint(lstm.bind(JAX, params)[1], prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)

    def advance(state: Any, row: tuple[Any, ...]) -> tuple[Any, Tensor]:
        projected, start, recorded_state = row
        output, cell = step(projected, *map(partial(jnp.where, start), recorded_state, state))
        return (output, cell), output

    return jax.lax.scan(advance, (recorded[0][0], recorded[1][0]), (projected, starts, recorded))[1]


def _forward(lstm: LSTM, params: Params, projected: Tensor, starts: Tensor, recorded: list[Tensor]) -> Any:
    fixed = {lstm.recurrent: params[lstm.recurrent]}
    outputs, backward = jax.vjp(lambda weights, x: _scan(lstm, weights | fixed, x, starts, recorded), params, projected)
    return outputs, (backward, jnp.where(starts, recorded[0], jnp.roll(outputs, 1, 0)))


def _backward(lstm: LSTM, kept: Any, gradient: Tensor) -> Any:
    """The recurrent weights' gradient is one large product, where JAX would add up a small one for each step.

    Their product is added to `projected`, so the two have the same gradient.
    """
    backward, earlier_outputs = kept
    params, projected = backward(gradient)
    recurrent = weight_gradient(earlier_outputs.reshape(-1, lstm.units), projected.reshape(-1, 4 * lstm.units))
    return params | {lstm.recurrent: recurrent}, projected, None, None
