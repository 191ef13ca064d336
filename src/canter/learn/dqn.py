"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016) and n-step returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import spaces

from canter.data.layout import Space
from canter.errors import UsageError, require_between, require_choice, require_count, require_positive
from canter.learn.algorithm import Member
from canter.learn.compiled import State
from canter.learn.experience import Experience
from canter.learn.jax_ops import JAX
from canter.learn.off_policy import Job, Minibatch, OffPolicy, check_settings, refuse_memory
from canter.learn.optimiser import Trained
from canter.nets.distributions import EXPLORATION
from canter.nets.head import Kind
from canter.nets.model import Model
from canter.nets.network import Network
from canter.nets.ops import Params, Tensor
from canter.nets.readers import split_statistics


@dataclass(frozen=True, kw_only=True)
class DQN:
    """Deep Q-learning, for Discrete actions."""

    learning_rate: float = 5e-4
    """Adam's step size."""
    minibatch_size: int = 64
    """Transitions in each gradient step."""
    buffer_size: int = 100_000
    """Transitions that each policy's replay holds."""
    warmup_steps: int = 1_000
    """Transitions that a policy takes at random before it learns."""
    rollout_steps: int = 256
    """Steps of each env in a round."""
    updates: int | None = None
    """Gradient steps in a round. By default one for every two new transitions."""
    gamma: float = 0.99
    """The discount."""
    n_steps: int = 5
    """Real rewards in each target before it bootstraps. 1 is plain Q-learning."""
    double: bool = True
    """Let the online network choose the action that the target network values."""
    target_interval: int = 1024
    """Transitions between copies to the target network, which happen at the start of a round."""
    final_epsilon: float = 0.02
    """The chance of a random action once exploration has ended."""
    exploration_fraction: float = 0.15
    """The part of the run's total steps over which that chance falls from 1."""
    max_grad_norm: float = 10.0
    """Longer gradients are scaled down to this."""

    kind: ClassVar[Kind] = "greedy"
    default_network: ClassVar[Network] = Network(hidden=(128, 128), activation="relu")
    default_num_envs: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_settings(self)
        require_count("target_interval", self.target_interval)
        require_between("final_epsilon", self.final_epsilon, 0, 1)
        require_between("exploration_fraction", self.exploration_fraction, 0, 1)
        require_positive("max_grad_norm", self.max_grad_norm)
        require_choice("double", self.double, (False, True))

    def check(self, action_space: Space, network: Network) -> None:
        if not isinstance(action_space, spaces.Discrete):
            others = "SAC or PPO" if isinstance(action_space, spaces.Box) else "PPO"
            raise UsageError(f"DQN needs Discrete actions, and this env's are {action_space}. Use {others}.")
        refuse_memory("DQN", network)

    def learner(self, model: Model, columns: int, masked: bool) -> "DQNLearner":
        return DQNLearner(self, model, masked)


def q_target(reward: Tensor, discount: Tensor, next_values: Tensor, choosing_values: Tensor) -> Tensor:
    """`reward + discount * next_values[argmax(choosing_values)]`, for values `[B, actions]` that are already masked."""
    best = choosing_values.argmax(-1, keepdims=True)
    return reward + discount * jnp.take_along_axis(next_values, best, -1)[:, 0]


class DQNLearner(OffPolicy):
    """Implements `Learner`."""

    metrics = ("loss", "q", "updates")

    def __init__(self, settings: DQN, model: Model, masked: bool) -> None:
        self._dqn, self._model = settings, model
        example, statistics = self._fresh(np.random.default_rng(0))
        super().__init__(settings, model, masked, statistics)
        self._trained = Trained("params", example)
        self.trained = [self._trained]

    def init(self, rng: np.random.Generator) -> tuple[State, Params]:
        params, statistics = self._fresh(rng)
        state = self._trained.init(params)
        return state | {"target": state["params"]}, statistics

    def acting_params(self, member: Member, progress: float) -> Params:
        settings = self._dqn
        explored = min(progress / settings.exploration_fraction, 1.0) if settings.exploration_fraction else 1.0
        epsilon = 1.0 if self.warming_up(member) else 1 + explored * (settings.final_epsilon - 1)
        return self._trained.params(member.state) | {EXPLORATION: np.full(1, epsilon, np.float32)}

    def jobs(self, member: Member, experience: Experience, progress: float) -> Iterator[Job]:
        interval = self._dqn.target_interval
        if member.transitions // interval > (member.transitions - experience.rows) // interval:
            member.state = member.state | {"target": member.state["params"]}
        return self.draw(member, experience)

    def update(self, state: State, job: Job) -> tuple[State, Tensor]:
        return self.run(self._step, state, job, len(self.metrics) - 1)

    def _step(self, state: State, statistics: Params, minibatch: Minibatch) -> tuple[State, Tensor]:
        def values(params: Params, inputs: Params) -> Tensor:
            return self._model.bind(JAX, params | statistics)(inputs)[0]

        next_values = values(self._trained.packing.unpack(state["target"]), minibatch.following)
        choosing = values(self._trained.params(state), minibatch.following) if self._dqn.double else next_values
        target = q_target(minibatch.reward, minibatch.discount, next_values, choosing)

        def loss(params: Params) -> tuple[Tensor, Tensor]:
            every = values(params, minibatch.inputs)
            value = jnp.where(minibatch.sample == jnp.arange(every.shape[-1]), every, 0.0).sum(-1)
            error = optax.huber_loss(value, target).mean()
            return error, jnp.stack([error, value.mean()])

        gradient, metrics = self._trained.gradient(loss, state)
        return self._trained.step(state, gradient, self._dqn.learning_rate, self._dqn.max_grad_norm), metrics

    def _fresh(self, rng: np.random.Generator) -> tuple[Params, Params]:
        return split_statistics({name: array for name, array in self._model.init(rng).items() if name != EXPLORATION})
