"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.data.group import LOG_PROB, REWARD, SAMPLE, TERMINATED
from canter.data.layout import Space
from canter.data.ragged import Field
from canter.errors import require_between, require_choice, require_count, require_positive
from canter.learn.actor_critic import ActorCritic, in_order, shuffled
from canter.learn.algorithm import Member
from canter.learn.compiled import State
from canter.learn.experience import Experience
from canter.learn.jax_ops import rooms_for, take_rows
from canter.learn.optimiser import Trained
from canter.learn.returns import generalized_advantages
from canter.nets.head import Kind
from canter.nets.model import Model
from canter.nets.network import Network
from canter.nets.ops import Params, Tensor
from canter.nets.packing import Packing
from canter.nets.readers import split_statistics

_VALUES_AT_ONCE = 128


@dataclass(frozen=True, kw_only=True)
class PPO:
    """Proximal policy optimisation, for any kind of action."""

    rollout_steps: int = 128
    """Steps of each env in a round."""
    minibatch_size: int = 128
    """Rows in each gradient step, also with memory."""
    epochs: int = 8
    """Passes over each round's rows."""
    learning_rate: float = 1e-3
    """Adam's step size."""
    gamma: float = 0.998
    """The discount."""
    gae_lambda: float = 0.95
    """How far advantages look ahead: 0 is one step, 1 the whole rollout."""
    clip_range: float = 0.2
    """How far the ratio of new to old probability may move before it stops earning."""
    entropy_coef: float = 0.005
    """The weight of the bonus for entropy."""
    value_coef: float = 0.5
    """The weight of the critic's squared error."""
    max_grad_norm: float = 0.5
    """Longer gradients are scaled down to this."""
    target_kl: float | None = None
    """If set, a round's learning stops at the first minibatch whose KL divergence passes 1.5 times this."""
    anneal: bool = False
    """Lower learning_rate and clip_range linearly to zero over the run's total steps."""

    kind: ClassVar[Kind] = "stochastic"
    default_network: ClassVar[Network] = Network()
    default_num_envs: ClassVar[int] = 16

    def __post_init__(self) -> None:
        for name in ("rollout_steps", "minibatch_size", "epochs"):
            require_count(name, getattr(self, name))
        for name in ("gamma", "gae_lambda"):
            require_between(name, getattr(self, name), 0, 1)
        for name in ("learning_rate", "entropy_coef", "value_coef"):
            require_between(name, getattr(self, name), 0)
        for name in ("clip_range", "max_grad_norm", *["target_kl"] * (self.target_kl is not None)):
            require_positive(name, getattr(self, name))
        require_choice("anneal", self.anneal, (False, True))

    def check(self, action_space: Space, network: Network) -> None:
        """PPO serves every action space and network."""

    def learner(self, model: Model, columns: int, masked: bool) -> "PPOLearner":
        return PPOLearner(self, model, columns)


def ppo_loss(
    settings: PPO,
    clip_range: Tensor,
    *,
    log_ratio: Tensor,
    advantage: Tensor,
    value_error: Tensor,
    entropy: Tensor,
    weight: Tensor,
) -> tuple[Tensor, Tensor]:
    """Equations 7 and 9 of the paper, negated, and the metrics. Arrays are `[B]`; `weight` adds up to 1."""
    ratio = jnp.exp(log_ratio)
    policy_loss = -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip_range, 1 + clip_range) * advantage)
    value_loss = value_error**2
    loss = policy_loss + settings.value_coef * value_loss - settings.entropy_coef * entropy
    kl = ratio - 1 - log_ratio  # An unbiased estimate that is never negative.
    metrics = jnp.stack([kl, policy_loss, value_loss, entropy, abs(ratio - 1) > clip_range])
    return (loss * weight).sum(), metrics @ weight


class Job(NamedTuple):
    """A round's R rows. An index of -1 stands for no row."""

    inputs: dict[str, Field]  # [R + B, ...]
    statistics: Tensor  # [1, n]
    next: Tensor  # [R]
    linked: Tensor  # [R]
    reward: Tensor  # [R]
    terminated: Tensor  # [R]
    sample: Tensor  # [R, width]
    log_prob: Tensor  # [R], under the policy that acted
    sweeps: Tensor  # [V, rows]: all of `inputs`, in order
    minibatches: Tensor  # [M, L, S]
    sweep_rooms: dict[str, Tensor]
    minibatch_rooms: dict[str, Tensor]
    sweep_count: Tensor
    minibatch_count: Tensor
    remaining: Tensor  # The part of the learning rate and clip range that annealing leaves.


class PPOLearner:
    """Implements `Learner`. Values, advantages, all epochs and all minibatches are one call of `update`."""

    metrics = ("kl", "policy_loss", "value_loss", "entropy", "clip_fraction", "explained_variance", "updates")

    def __init__(self, settings: PPO, model: Model, columns: int) -> None:
        self._settings, self._head, self._networks = settings, model.head, ActorCritic(model)
        example, statistics = split_statistics(self._networks.init(np.random.default_rng(0)))
        self._trained, self._statistics = Trained("params", example, epsilon=1e-5), Packing(statistics)
        self.trained = [self._trained]
        rows = min(settings.minibatch_size, settings.rollout_steps * columns)
        self._length = min(rows, settings.rollout_steps) if model.memory_size else 1
        self._width = rows // self._length

    def init(self, rng: np.random.Generator) -> tuple[State, Params]:
        params, statistics = split_statistics(self._networks.init(rng))
        return self._trained.init(params), statistics

    def acting_params(self, member: Member, progress: float) -> Params:
        return self._trained.params(member.state)

    def new_replay(self) -> None:
        return None

    def require_memory(self, learners: int) -> None:
        """PPO keeps nothing between rounds."""

    def jobs(self, member: Member, experience: Experience, progress: float) -> Iterator[Job]:
        inputs, outputs = experience.inputs, experience.outputs
        sweeps = in_order(int(experience.next.max()) + 1, _VALUES_AT_ONCE)
        minibatches = shuffled(member.rng, experience.rows, self._length, self._width, self._settings.epochs)
        yield Job(
            inputs=inputs,
            statistics=self._statistics.pack(member.statistics)[None],
            next=experience.next,
            linked=experience.linked,
            reward=member.scaled(outputs[REWARD]),
            terminated=outputs[TERMINATED],
            sample=outputs[SAMPLE],
            log_prob=outputs[LOG_PROB],
            sweeps=sweeps,
            minibatches=minibatches,
            sweep_rooms=rooms_for(inputs, sweeps),
            minibatch_rooms=rooms_for(inputs, minibatches),
            sweep_count=np.int32(len(sweeps)),
            minibatch_count=np.int32(len(minibatches)),
            remaining=np.float32(1 - progress if self._settings.anneal else 1),
        )

    def update(self, state: State, job: Job) -> tuple[State, Tensor]:
        settings, head = self._settings, self._head
        statistics = self._statistics.unpack(job.statistics[0])
        values = self._values(self._trained.params(state) | statistics, job)
        value = jnp.take(values, jnp.arange(len(job.next)), mode="clip")
        advantages = generalized_advantages(
            job.reward, value, values[job.next], job.terminated, job.linked, settings.gamma, settings.gae_lambda
        )
        # One table, so that a minibatch takes one gather.
        starts = jnp.concatenate([jnp.ones(1), ~job.linked[:-1]])
        table = jnp.column_stack([advantages, advantages + value, job.log_prob, starts, job.sample])

        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            done, _, state, totals = carry
            sequences = job.minibatches[done]
            index = sequences.ravel()
            inputs, rows = take_rows(job.inputs, index, job.minibatch_rooms), table[jnp.maximum(index, 0)]
            advantage, target, old_log_prob, start = rows[:, :4].T
            weight = (index >= 0) / (index >= 0).sum()

            def loss(params: Params) -> tuple[Tensor, Tensor]:
                out, value = self._networks(params | statistics, inputs, start.reshape(sequences.shape) > 0)
                constant = head.constant(jnp, params)
                return ppo_loss(
                    settings,
                    settings.clip_range * job.remaining,
                    log_ratio=jnp.where(index >= 0, head.log_prob(jnp, out, constant, rows[:, 4:]) - old_log_prob, 0),
                    advantage=standardised(advantage, weight),
                    value_error=value - target,
                    entropy=head.entropy(jnp, out, constant),
                    weight=weight,
                )

            gradient, metrics = self._trained.gradient(loss, state)
            stepped = self._trained.step(
                state, gradient, settings.learning_rate * job.remaining, settings.max_grad_norm
            )
            if settings.target_kl is None:
                return done + 1, False, stepped, totals + metrics
            stop = metrics[0] > 1.5 * settings.target_kl
            return done + 1, stop, jax.tree.map(partial(jnp.where, stop), state, stepped), totals + metrics

        done, stopped, state, totals = jax.lax.while_loop(
            lambda carry: (carry[0] < job.minibatch_count) & ~carry[1], step, (0, False, state, jnp.zeros(5))
        )
        real = job.next > 0
        explained = 1 - advantages.var(where=real) / ((advantages + value).var(where=real) + 1e-8)
        return state, jnp.append(totals / done, jnp.stack([explained, done - stopped]))

    def _values(self, params: Params, job: Job) -> Tensor:
        """The value of every row of `inputs`, a few at a time so that images need little memory."""

        def sweep(line: Tensor, values: Tensor) -> Tensor:
            inputs = take_rows(job.inputs, job.sweeps[line], job.sweep_rooms)
            return values.at[line].set(self._networks(params, inputs, jnp.ones((1, _VALUES_AT_ONCE), bool))[1])

        return jax.lax.fori_loop(0, job.sweep_count, sweep, jnp.zeros(job.sweeps.shape)).ravel()


def standardised(advantage: Tensor, weight: Tensor) -> Tensor:
    """Zero mean and unit variance over a minibatch `[B]`. A single row is left as it is."""
    centred = advantage - advantage @ weight
    return jnp.where(weight < 1, centred / (jnp.sqrt(centred**2 @ weight) + 1e-8), advantage)
