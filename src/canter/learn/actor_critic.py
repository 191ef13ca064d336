"""A model with a critic beside its actor, run over minibatches of sequences."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.data.group import MASK, MEMORY
from canter.data.ragged import Array, Field
from canter.learn.jax_ops import JAX
from canter.nets.layers import MLP
from canter.nets.model import Model
from canter.nets.ops import Params, Tensor


class ActorCritic:
    """The two share the model's encoder and nothing else."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._critic = MLP("critic", model.core_size, model.network, 1)

    def init(self, rng: np.random.Generator) -> Params:
        return self._model.init(rng) | self._critic.init(rng)

    def __call__(self, params: Params, inputs: Mapping[str, Field], starts: Tensor) -> tuple[Tensor, Tensor]:
        """The head's outputs `[L * S, outputs]` and the values `[L * S]` of S sequences of L rows, time-major.

        Where `starts` `[L, S]` is set, and at the first step, memory takes the state that acting
        recorded. At the start of an episode that is empty.
        """
        model = self._model
        for_actor = for_critic = model.features.bind(JAX, params)(inputs)
        if model.lstms:
            for_actor, for_critic = self._remember(params, for_actor, inputs[MEMORY], starts)
        out = model.actor.bind(JAX, params)(for_actor)
        value = self._critic.bind(JAX, params)(for_critic)[:, 0]
        return model.head.mask(jnp, out, inputs[MASK]) if MASK in inputs else out, value

    def _remember(self, params: Params, features: Tensor, recorded: Tensor, starts: Tensor) -> list[Tensor]:
        units, outputs = self._model.network.memory, []
        for lstm, own in zip(self._model.lstms, jnp.split(recorded.reshape(*starts.shape, -1), 2, -1), strict=True):
            project, step = lstm.bind(JAX, params)
            # Working the gates out again for the gradient is quicker than storing each at every step.
            step = jax.checkpoint(step, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)

            def advance(state: Tensor, row: tuple[Tensor, ...], step: Any = step) -> tuple[Tensor, Tensor]:
                projected, start, recorded_state = row
                state = step(projected, jnp.where(start[:, None], recorded_state, state))
                return state, state[:, :units]

            rows = project(features).reshape(*starts.shape, -1), starts, own
            outputs.append(jax.lax.scan(advance, own[0], rows)[1].reshape(-1, units))
        return outputs


def in_order(rows: int, size: int) -> Array:
    """`[ceil(rows / size), size]`: every row once, and -1 to fill the last line."""
    index = np.arange(-(-rows // size) * size, dtype=np.int32).reshape(-1, size)
    return np.where(index < rows, index, -1)


def shuffled(rng: np.random.Generator, rows: int, length: int, width: int, epochs: int) -> Array:
    """Minibatches `[M, length, width]` of row numbers, -1 where empty. Each epoch holds every row once.

    Rows stay together in sequences of `length`. They are dealt round, so minibatches are about equally full.
    """
    sequences = np.concatenate([in_order(rows, length), np.full((1, length), -1, np.int32)])
    count = len(sequences) - 1
    per_epoch = -(-count // width)
    dealt = np.full((epochs, width * per_epoch), count)
    dealt[:, :count] = rng.permuted(np.broadcast_to(np.arange(count), (epochs, count)), axis=1)
    return sequences[dealt.reshape(epochs, width, per_epoch)].transpose(0, 2, 3, 1).reshape(-1, length, width)  # type: ignore[no-any-return]
