"""Soft actor-critic with a learnt temperature (Haarnoja et al., 2018)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.data.layout import Layout, Space
from canter.errors import UsageError, require_between
from canter.learn.algorithm import Member
from canter.learn.compiled import State
from canter.learn.experience import Experience
from canter.learn.jax_ops import JAX
from canter.learn.off_policy import Job, Minibatch, OffPolicy, check_settings, refuse_memory
from canter.learn.optimiser import Trained
from canter.nets.distributions import EXPLORATION, SquashedGaussian
from canter.nets.head import Kind
from canter.nets.layers import MLP
from canter.nets.model import Model
from canter.nets.network import Network
from canter.nets.ops import Params, Tensor
from canter.nets.readers import split_statistics


@dataclass(frozen=True, kw_only=True)
class SAC:
    """Soft actor-critic, for bounded Box actions."""

    learning_rate: float = 1e-3
    """Adam's step size, for actor, critics and temperature."""
    minibatch_size: int = 128
    """Transitions in each gradient step."""
    buffer_size: int = 1_000_000
    """Transitions that each policy's replay holds."""
    warmup_steps: int = 1_000
    """Transitions that a policy takes at random before it learns."""
    rollout_steps: int = 64
    """Steps of each env in a round."""
    updates: int | None = None
    """Gradient steps in a round. By default one for every two new transitions."""
    gamma: float = 0.995
    """The discount."""
    n_steps: int = 5
    """Real rewards in each target before it bootstraps. 1 is SAC as published."""
    tau: float = 0.01
    """How far the target critics move towards the critics after each gradient step."""

    kind: ClassVar[Kind] = "squashed"
    default_network: ClassVar[Network] = Network(hidden=(128, 128), activation="relu")
    default_num_envs: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_settings(self)
        require_between("tau", self.tau, 0, 1)

    def check(self, action_space: Space, network: Network) -> None:
        if not isinstance(action_space, spaces.Box):
            others = "DQN or PPO" if isinstance(action_space, spaces.Discrete) else "PPO"
            raise UsageError(f"SAC needs Box actions, and this env's are {action_space}. Use {others}.")
        if not SquashedGaussian(Layout(action_space, "action").leaves[0]).bounded.all():
            raise UsageError(
                f"SAC needs bounds on every action, and this env's are {action_space}. Set some, or use PPO."
            )
        refuse_memory("SAC", network)

    def learner(self, model: Model, columns: int, masked: bool) -> "SACLearner":
        return SACLearner(self, model)


def soft_target(
    reward: Tensor, discount: Tensor, next_values: Tensor, next_log_prob: Tensor, temperature: Tensor
) -> Tensor:
    """`reward + discount * (min(next_values) - temperature * next_log_prob)`, for twin `next_values` `[2, B]`."""
    return reward + discount * (next_values.min(0) - temperature * next_log_prob)


class SACLearner(OffPolicy):
    """Implements `Learner`. The twin critics share an encoder, which is not the actor's."""

    metrics = ("critic_loss", "q", "actor_loss", "entropy", "temperature", "updates")

    def __init__(self, settings: SAC, model: Model) -> None:
        self._sac, self._model, self._distribution = settings, model, model.head.distributions[0]
        self._features = model.new_features("critic/encoder")
        inputs = self._features.size + model.head.width
        self._twins = [MLP(f"critic/{twin}", inputs, model.network, 1) for twin in range(2)]
        *examples, statistics = self._fresh(np.random.default_rng(0))
        super().__init__(settings, model, False, statistics)
        self.trained = [Trained(*pair) for pair in zip(("actor", "critics", "temperature"), examples, strict=True)]

    def init(self, rng: np.random.Generator) -> tuple[State, Params]:
        *params, statistics = self._fresh(rng)
        state: State = {}
        for trained, own in zip(self.trained, params, strict=True):
            state |= trained.init(own)
        return state | {"target": state["critics"]}, statistics

    def acting_params(self, member: Member, progress: float) -> Params:
        return self.trained[0].params(member.state) | {EXPLORATION: np.full(1, self.warming_up(member), np.float32)}

    def jobs(self, member: Member, experience: Experience, progress: float) -> Iterator[Job]:
        noise = (2, self._sac.minibatch_size, self._model.head.width)
        return self.draw(member, experience, noise=noise)

    def update(self, state: State, job: Job) -> tuple[State, Tensor]:
        return self.run(self._step, state, job, len(self.metrics) - 1)

    def _step(self, state: State, statistics: Params, minibatch: Minibatch) -> tuple[State, Tensor]:
        actor, critics, log_temperature = self.trained
        rate, (noise, next_noise) = self._sac.learning_rate, minibatch.noise
        temperature = jnp.exp(state[log_temperature.name][0])

        def act(params: Params, inputs: Params, normal: Tensor) -> tuple[Tensor, Tensor]:
            out = self._model.bind(JAX, params | statistics)(inputs)[0]
            return self._distribution.sample_with_log_prob(jnp, out, normal)  # type: ignore[no-any-return]

        def values(params: Params, inputs: Params, action: Tensor) -> Tensor:
            x = jnp.concatenate([self._features.bind(JAX, params | statistics)(inputs), action], -1)
            return jnp.stack([twin.bind(JAX, params)(x)[:, 0] for twin in self._twins])

        next_action, next_log_prob = act(actor.params(state), minibatch.following, next_noise)
        next_values = values(critics.packing.unpack(state["target"]), minibatch.following, next_action)
        target = soft_target(minibatch.reward, minibatch.discount, next_values, next_log_prob, temperature)

        def critic_loss(params: Params) -> tuple[Tensor, list[Tensor]]:
            value = values(params, minibatch.inputs, minibatch.sample)
            error = ((value - target) ** 2).mean()
            return error, [error, value.mean()]

        gradient, critic_metrics = critics.gradient(critic_loss, state)
        state = critics.step(state, gradient, rate)

        def actor_loss(params: Params) -> tuple[Tensor, list[Tensor]]:
            action, log_prob = act(params, minibatch.inputs, noise)
            loss = (temperature * log_prob - values(critics.params(state), minibatch.inputs, action).min(0)).mean()
            return loss, [loss, -log_prob.mean()]

        gradient, (loss, entropy) = actor.gradient(actor_loss, state)
        state = actor.step(state, gradient, rate)
        # The temperature falls while entropy is above its target, which is minus the number of actions.
        state = log_temperature.step(state, (entropy + self._model.head.width)[None], rate)
        state["target"] += self._sac.tau * (state[critics.name] - state["target"])
        return state, jnp.stack([*critic_metrics, loss, entropy, temperature])

    def _fresh(self, rng: np.random.Generator) -> tuple[Params, Params, Params, Params]:
        """New parameters for actor, critics and temperature, and the statistics."""
        actor, statistics = split_statistics(self._model.init(rng))
        del actor[EXPLORATION]
        critics = split_statistics(self._features.init(rng))[0] | self._twins[0].init(rng) | self._twins[1].init(rng)
        return actor, critics, {"log_temperature": np.zeros(1, np.float32)}, statistics
