"""The networks that a `Trainable` can be. Each has `init(rng)`, and `bind(params)`, which gives what a loss calls."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from canter.data.group import MEMORY
from canter.errors import UsageError
from canter.learn.backend.deferred import jax, jnp
from canter.learn.backend.jax_ops import JAX
from canter.learn.backend.recurrence import unroll, unroll_from_empty
from canter.learn.interface.batches import HISTORY
from canter.learn.interface.trainable import Module, Sizes, Trainable
from canter.learn.update.critic_inputs import CriticInputs
from canter.nets.actions.exploring import EXPLORATION
from canter.nets.actions.head import Head
from canter.nets.layers import LSTM, MLP
from canter.nets.model import LAST_LAYER, Model
from canter.nets.network import Network
from canter.nets.ops import Params, Tensor
from canter.nets.readers.dense import split_statistics
from canter.nets.readers.features import Features, Inputs

_MOST_UNROLLED = 2  # On a CPU, twin critics are quicker side by side than as one batched product.


class ActionDistribution:
    """What an actor gives for B observations. Actions are as in a batch: `[B]` indices, or `[B, width]`."""

    def __init__(self, head: Head, out: Tensor, params: Params) -> None:
        self._head, self._out = head, out
        self._constant = head.constant(jnp, params | {EXPLORATION: np.zeros(1, np.float32)})

    def sample(self, key: Tensor) -> Tensor:
        """A continuous one carries gradients."""
        uniform: Tensor = jax.random.uniform(key, (len(self._out), self._head.noises))
        return self._draw(self._head.noise_from(uniform, jnp))

    def mode(self) -> Tensor:
        """The action that is taken when acting is deterministic."""
        return self._draw(jnp.zeros((len(self._out), self._head.noises)))

    def log_prob(self, action: Tensor) -> Tensor:
        return self._head.log_prob(jnp, self._out, self._constant, action.reshape(len(action), -1))

    def entropy(self) -> Tensor:
        return self._head.entropy(jnp, self._out, self._constant)

    def overshoot(self) -> Tensor:
        """`[B]`, the squared distance by which a Gaussian's mean is more than halfway to a bound."""
        return self._head.overshoot(jnp, self._out)

    def log_probs(self) -> Tensor:
        """`[B, actions]`, of each action of a `Discrete`. Those that are masked have a probability of 0."""
        if not self._head.is_index:
            raise UsageError("log_probs lists the actions of a Discrete. For any others, use log_prob(action).")
        return jax.nn.log_softmax(self._out)

    def _draw(self, noise: Tensor) -> Tensor:
        return self._head.for_losses(self._head.sample(self._out, self._constant, noise, jnp))


class Weights:
    """A module's tree of weights, as named parameters under a prefix."""

    def __init__(self, prefix: str, module: Module, sizes: Sizes) -> None:
        self._prefix, self._module, self._sizes = prefix, module, sizes

    def init(self, rng: np.random.Generator) -> Params:
        leaves, self._structure = jax.tree.flatten_with_path(self._module.init(rng, self._sizes))
        paths = (jax.tree_util.keystr(path, simple=True, separator="/").lstrip("/") for path, _ in leaves)
        self._names = [f"{self._prefix}/{path}" for path in paths]
        return {name: np.asarray(leaf, np.float32) for name, (_, leaf) in zip(self._names, leaves, strict=True)}

    def tree(self, params: Params) -> Any:
        return jax.tree.unflatten(self._structure, [params[name] for name in self._names])


class Outputs(NamedTuple):
    """What an actor-critic makes of some observations."""

    distribution: ActionDistribution
    value: Tensor
    features: Tensor
    heads: Mapping[str, Callable[..., Any]]
    params: Params


class ActorCritic:
    """A model with a value critic beside its actor. The two share the encoder and nothing else."""

    def __init__(self, model: Model, more: CriticInputs, heads: Mapping[str, Module]) -> None:
        self._model, self._more, self._heads = model, more, heads
        self._critic = MLP("critic", model.core_size + more.size, model.network.for_critic(), 1)
        self._hidden = MLP("actor", model.core_size, model.network)
        sizes = _sizes(model, (model.core_size, *model.network.hidden)[-1])
        self._weights = {name: Weights(f"heads/{name}", module, sizes) for name, module in heads.items()}

    def init(self, rng: np.random.Generator) -> Params:
        params = _init(rng, self._model, self._critic, self._more, *self._weights.values())
        if split_statistics(params)[1]:  # The first policy then ignores its observations, however they were scaled.
            params[LAST_LAYER] = np.zeros_like(params[LAST_LAYER])
        return params

    def bind(self, params: Params) -> Callable[[Inputs, Tensor], Outputs]:
        return partial(self._forward, params)

    def _forward(self, params: Params, inputs: Inputs, starts: Tensor) -> Outputs:
        """For S sequences of L rows, time-major.

        Where `starts` `[L, S]` is set, and at the first step, memory takes the state that acting recorded. At the
        start of an episode that is empty.
        """
        model = self._model
        features, entities = model.features.bind_with_entities(JAX, params)(inputs)
        for_actor = for_critic = features
        if model.lstms:
            recorded = zip(model.lstms, JAX.split(inputs[MEMORY][:, model.frames.size :], 2), strict=True)
            for_actor, for_critic = [unroll(lstm, params, features, state, starts) for lstm, state in recorded]
        out = model.bind_actor(JAX, params)(for_actor, entities, inputs)
        value = self._critic.bind(JAX, params)(jnp.concatenate([for_critic, *self._more(params, inputs)], -1))[:, 0]
        hidden = self._hidden.bind(JAX, params)(for_actor) if self._heads and model.network.hidden else for_actor
        heads = {
            name: partial(head.apply, self._weights[name].tree(params), hidden) for name, head in self._heads.items()
        }
        return Outputs(ActionDistribution(model.head, out, params), value, features, heads, split_statistics(params)[0])


class Actor:
    """A model by itself, for an off-policy algorithm."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def init(self, rng: np.random.Generator) -> Params:
        return {name: array for name, array in self._model.init(rng).items() if name != EXPLORATION}

    def bind(self, params: Params) -> Any:
        return BoundActor(self._model, params)


class BoundActor:
    """What a loss is given for an actor. The parameters may also be an actor-critic's."""

    def __init__(self, model: Model, params: Params) -> None:
        self._model, self._params = model, params

    def __call__(self, obs: Inputs, *normal: Tensor) -> Any:
        if not normal and self._model.options["kind"] in ("stochastic", "squashed"):
            return ActionDistribution(self._model.head, self._out(obs), self._params)
        return self._model.head.distributions[0].for_loss(jnp, self._out(obs), *normal)

    def imitation_loss(self, obs: Inputs, action: Tensor) -> Tensor:
        """`[B]`, for a policy of any kind. It is least where the policy takes those actions."""
        head, out = self._model.head, self._out(obs)
        constant = head.constant(jnp, self._params | {EXPLORATION: np.zeros(1, np.float32)})
        return head.imitation_loss(JAX, out, constant, action.reshape(len(action), -1))

    def _out(self, obs: Inputs) -> Tensor:
        model, params = self._model, self._params
        x, entities = model.features.bind_with_entities(JAX, params)(obs)
        if model.lstms:
            x = _remembered(model.features, model.lstms[0], params, obs)
        return model.bind_actor(JAX, params)(x, entities, obs)


class Ensemble:
    """Copies of a module behind one encoder and any memory, which are not the actor's."""

    def __init__(self, model: Model, more: CriticInputs, module: Module, count: int) -> None:
        self._features, self._more, self._module = model.new_features("critic/encoder"), more, module
        self._lstms = [LSTM("critic/lstm", self._features.size, model.network) for _ in model.lstms]
        sizes = _sizes(model, model.core_size + more.size)
        self._copies = [Weights(f"critic/{number}", module, sizes) for number in range(count)]

    def init(self, rng: np.random.Generator) -> Params:
        return _init(rng, self._features, *self._lstms, *self._copies, self._more)

    def bind(self, params: Params) -> Any:
        def apply(obs: Inputs, *args: Any) -> Any:
            x = self._features.bind(JAX, params)(obs)
            for lstm in self._lstms:
                x = _remembered(self._features, lstm, params, obs)
            x = jnp.concatenate([x, *self._more(params, obs)], -1)
            trees = [copy.tree(params) for copy in self._copies]
            if len(trees) <= _MOST_UNROLLED:
                return _stacked([self._module.apply(tree, x, *args) for tree in trees])
            return jax.vmap(lambda tree: self._module.apply(tree, x, *args))(_stacked(trees))

        return apply


class ActionValues:
    """The module behind `"critics"`. It values the action that it is given or, if they are `Discrete`, each of them."""

    def __init__(self, network: Network, is_discrete: bool) -> None:
        self._network, self._is_discrete = network.for_critic(), is_discrete

    def init(self, rng: np.random.Generator, sizes: Sizes) -> Any:
        inputs, outputs = (sizes.inputs, sizes.choices) if self._is_discrete else (sizes.inputs + sizes.action, 1)
        self._mlp = MLP("", inputs, self._network, outputs)
        return OrderedDict(self._mlp.init(rng))  # JAX would sort a dict.

    def apply(self, params: Any, inputs: Tensor, *action: Tensor) -> Tensor:
        if not self._is_discrete:
            return self._mlp.bind(JAX, params)(jnp.concatenate([inputs, *action], -1))[:, 0]
        values = self._mlp.bind(JAX, params)(inputs)
        return jnp.take_along_axis(values, action[0][:, None], 1)[:, 0] if action else values


class StateValue(ActionValues):
    """The module behind `"value"`."""

    def __init__(self, network: Network) -> None:
        super().__init__(network, is_discrete=False)

    def init(self, rng: np.random.Generator, sizes: Sizes) -> Any:
        return super().init(rng, sizes._replace(action=0))


class Coefficient:
    """A positive number."""

    def __init__(self, name: str, start: float) -> None:
        self._key, self._start = f"log_{name}", start

    def init(self, rng: np.random.Generator) -> Params:
        return {self._key: np.log(np.full(1, self._start, np.float32))}

    def bind(self, params: Params) -> Any:
        return jnp.exp(params[self._key][0])


def build_network(name: str, spec: Trainable, model: Model, more: CriticInputs) -> Any:
    match spec.kind:
        case "actor":
            return Actor(model)
        case "actor_critic":
            return ActorCritic(model, more, spec.heads)
        case "coefficient":
            return Coefficient(name, spec.start)
        case "value":
            return Ensemble(model, more, StateValue(model.network), spec.count)
        case "critics":
            return Ensemble(model, more, ActionValues(model.network, model.head.is_index), spec.count)
    return Ensemble(model, more, spec.kind, spec.count)


def _remembered(features: Features, lstm: LSTM, params: Params, obs: Inputs) -> Tensor:
    """The LSTM's output at each of a replay's observations, once it has read what led up to them."""
    stretches, starts, rows = obs[HISTORY]
    return unroll_from_empty(lstm, params, features.bind(JAX, params)(stretches), starts)[rows]


def _sizes(model: Model, inputs: int) -> Sizes:
    return Sizes(inputs, model.features.size, model.head.width, model.head.choices)


def _init(rng: np.random.Generator, *parts: Any) -> Params:
    return {name: array for part in parts for name, array in part.init(rng).items()}


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
