"""The networks that learning adds to a model: critics, and memory run over sequences."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from canter.data.group import MEMORY
from canter.data.ragged import Field
from canter.learn.critic_inputs import CriticInputs
from canter.learn.jax_ops import JAX
from canter.learn.recurrence import unroll
from canter.nets.distributions import EXPLORATION
from canter.nets.layers import MLP
from canter.nets.model import Model
from canter.nets.ops import Params, Tensor


class ActorCritic:
    """A model with a value critic beside its actor. The two share the encoder and nothing else."""

    def __init__(self, model: Model, more: CriticInputs) -> None:
        self._model, self._more = model, more
        self._critic = MLP("critic", model.core_size + more.size, model.network.for_critic(), 1)

    def init(self, rng: np.random.Generator) -> Params:
        return self._model.init(rng) | self._critic.init(rng) | self._more.init(rng)

    def __call__(self, params: Params, inputs: Mapping[str, Field], starts: Tensor) -> tuple[Tensor, Tensor]:
        """The head's outputs `[L * S, outputs]` and the values `[L * S]` of S sequences of L rows, time-major.

        Where `starts` `[L, S]` is set, and at the first step, memory takes the state that acting
        recorded. At the start of an episode that is empty.
        """
        model = self._model
        for_actor, entities = model.features.bind_with_entities(JAX, params)(inputs)
        for_critic = for_actor
        if model.lstms:
            recorded = zip(model.lstms, JAX.split(inputs[MEMORY], 2), strict=True)
            for_actor, for_critic = [unroll(lstm, params, for_actor, own, starts) for lstm, own in recorded]
        out = model.bind_actor(JAX, params)(for_actor, entities, inputs)
        for_critic = jnp.concatenate([for_critic, *self._more(params, inputs)], -1)
        return out, self._critic.bind(JAX, params)(for_critic)[:, 0]


class Actor:
    """A model as an off-policy loss calls it."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def init(self, rng: np.random.Generator) -> Params:
        return {name: array for name, array in self._model.init(rng).items() if name != EXPLORATION}

    def bind(self, params: Params) -> Any:
        forward, [distribution] = self._model.bind(JAX, params), self._model.head.distributions
        return lambda obs, *normal: distribution.for_loss(jnp, forward(obs)[0], *normal)


class Critics:
    """Action-value networks with one encoder, which is not the actor's."""

    def __init__(self, model: Model, count: int, more: CriticInputs) -> None:
        self._features, self._more = model.new_features("critic/encoder"), more
        inputs = self._features.size + more.size + model.head.width
        self._mlps = [MLP(f"critic/{number}", inputs, model.network.for_critic(), 1) for number in range(count)]

    def init(self, rng: np.random.Generator) -> Params:
        layers: list[Any] = [self._features, *self._mlps, self._more]
        return {name: array for layer in layers for name, array in layer.init(rng).items()}

    def bind(self, params: Params) -> Any:
        def values(obs: Mapping[str, Field], action: Tensor) -> Tensor:
            x = jnp.concatenate([self._features.bind(JAX, params)(obs), *self._more(params, obs), action], -1)
            return jnp.stack([mlp.bind(JAX, params)(x)[:, 0] for mlp in self._mlps])

        return values


class Coefficient:
    """A positive number that starts at 1."""

    def __init__(self, name: str) -> None:
        self._key = f"log_{name}"

    def init(self, rng: np.random.Generator) -> Params:
        return {self._key: np.zeros(1, np.float32)}

    def bind(self, params: Params) -> Any:
        return jnp.exp(params[self._key][0])
