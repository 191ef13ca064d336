"""The interface of an algorithm that learns from each rollout once, and the data that it is shown."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import jax
import jax.numpy as jnp

from canter.errors import UsageError, require_choice, require_counts, require_positive
from canter.learn.algorithm import Algorithm, Loss
from canter.nets.head import Kind
from canter.nets.network import Network
from canter.nets.ops import Params, Tensor


@dataclass(frozen=True, kw_only=True)
class _Rows:
    normalized: bool = False
    """Whether rewards have been brought to a standard scale, and not clipped, as they are by default."""
    _weight: Tensor  # [rows]: adds up to 1, and is 0 on the rows that only fill the arrays out to a compiled size.

    def mean(self, x: Tensor) -> Tensor:
        """The mean of `[rows]`. Unlike `x.mean()`, it leaves out any rows that canter has added as padding."""
        return x @ self._weight

    def variance(self, x: Tensor) -> Tensor:
        return self.mean((x - self.mean(x)) ** 2)

    def standardize(self, x: Tensor, min_std: float = 0.0) -> Tensor:
        """Zero mean and unit variance, or less if its deviation is below `min_std`. A single row is left as it is."""
        std = jnp.maximum(jnp.sqrt(self.variance(x)), min_std)
        return jnp.where(self._weight < 1, (x - self.mean(x)) / (std + 1e-8), x)


@dataclass(frozen=True, kw_only=True)
class Rollout(_Rows):
    """One policy's transitions of a round, each agent's in the order in which they happened. Arrays are `[R]`."""

    reward: Tensor
    terminated: Tensor
    linked: Tensor
    """Whether the next row is the next step of the same episode."""
    value: Tensor
    next_value: Tensor
    """Of the true next observation, also at the end of an episode."""
    old_log_prob: Tensor
    """Of the action, under the policy that took it."""
    _log_prob: Callable[[], Tensor]

    @cached_property
    def log_prob(self) -> Tensor:
        """Of the action, as the update begins. With `overlap`, the policy has learnt since it acted."""
        return self._log_prob()

    def discounted_sum(self, x: Tensor, discount: Tensor) -> Tensor:
        """`y[t] = x[t] + discount[t] * y[t + 1]`, stopping where an episode or the rollout ends."""
        places = jnp.arange(len(x))

        def double(power: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            """From each row's sum over its next `2 ** power` rows, and their discount, to those over twice as many."""
            (total, kept), ahead = sums, places + (1 << power)
            return total + kept * total.take(ahead, mode="clip"), kept * kept.take(ahead, mode="clip")

        first = x, (discount * (self.linked & (places < len(x) - 1))).astype(x.dtype)
        return jax.lax.fori_loop(0, (len(x) - 1).bit_length(), double, first)[0]

    def advantages(self, gamma: float, gae_lambda: float) -> Tensor:
        """Generalized advantage estimation (Schulman et al., 2016). A time limit bootstraps; termination does not."""
        error = self.reward + gamma * jnp.where(self.terminated, 0.0, self.next_value) - self.value
        return self.discounted_sum(error, gamma * gae_lambda)


@dataclass(frozen=True, kw_only=True)
class Minibatch(_Rows):
    """B transitions, and what the networks now make of them. Arrays are `[B]`."""

    log_prob: Tensor
    entropy: Tensor
    value: Tensor
    old_log_prob: Tensor
    """Under the policy that acted."""
    targets: dict[str, Tensor]
    """These rows of what `targets` returned."""
    params: Params
    """The weights of actor and critic by name, for a penalty on them."""


@dataclass(frozen=True, kw_only=True)
class OnPolicyAlgorithm(Algorithm):
    """Trains a stochastic actor and a value critic on each round's rollout. A subclass writes `targets` and `loss`.

    Both are traced by JAX, into one compiled update.
    """

    epochs: int = 1
    """Passes over each round's transitions."""
    max_grad_norm: float = 0.5
    """Longer gradients are scaled down to this."""
    sequence_length: int | None = None
    """With memory, the steps that a gradient reaches back over. Fewer are quicker. By default as many as fit."""
    central_critic: bool = False
    """Have the critic also read the PettingZoo env's state(), or else all agents' observations. PPO is then MAPPO."""

    policy_kind: ClassVar[Kind] = "stochastic"
    default_network: ClassVar[Network] = Network()
    default_num_envs: ClassVar[int] = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "epochs")
        require_choice("central_critic", self.central_critic, (False, True))
        require_counts(self, "sequence_length", optional=True)
        require_positive("max_grad_norm", self.max_grad_norm)

    def targets(self, rollout: Rollout) -> dict[str, Tensor]:
        """Arrays `[R]` for the loss to use, worked out once before the first gradient step. Scalars are logged."""
        return {}

    def loss(self, batch: Minibatch) -> Loss:
        """What each gradient step lowers."""
        raise UsageError(f"{type(self).__name__} must define loss(self, batch), which returns a scalar.")

    def should_stop(self, metrics: dict[str, Tensor]) -> Tensor:
        """Whether a minibatch with these metrics ends the round's learning. The first step is always taken."""
        return False
