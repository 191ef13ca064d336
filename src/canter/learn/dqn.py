"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016) and n-step returns."""

from dataclasses import dataclass
from typing import Any, ClassVar

from canter.data.choice import Choice
from canter.errors import require_between, require_choice, require_counts, require_positive
from canter.learn.backend.deferred import jnp, optax
from canter.learn.interface.algorithm import PRECONDITIONED
from canter.learn.interface.facts import Facts
from canter.learn.interface.off_policy import OffPolicyAlgorithm, Transitions
from canter.learn.interface.schedules import OpenInt
from canter.learn.interface.trainable import Loss, Trainable
from canter.nets.actions.head import Kind
from canter.nets.ops import Tensor


@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicyAlgorithm):
    """Deep Q-learning, for Discrete actions."""

    minibatch_size: int = 64
    """Transitions in each gradient step."""
    buffer_size: OpenInt = None
    """Transitions that each policy's replay holds. By default a million, or 100,000 if they are large."""
    warmup_steps: int | None = None
    """Transitions that a policy takes at random before it learns. By default 1,000."""
    n_steps: OpenInt = None
    """Real rewards in each target before it bootstraps. By default 3 or 5, and with constraints 1."""
    double: bool = True
    """Let the online network choose the action that the target network values."""
    target_interval: OpenInt = None
    """Transitions between copies to the target network, made at the start of a round. By default 256 or 512."""
    final_epsilon: float = 0.02
    """The chance of a random action once exploration has ended."""
    exploration_fraction: float = 0.15
    """The part of the run over which that chance falls from 1."""
    max_grad_norm: float = 10.0
    """Longer gradients are scaled down to this."""

    policy_kind: ClassVar[Kind] = "greedy"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, *self._given("target_interval"))
        require_between("final_epsilon", self.final_epsilon, 0, 1)
        require_between("exploration_fraction", self.exploration_fraction, 0, 1)
        require_positive("max_grad_norm", self.max_grad_norm)
        require_choice("double", self.double, (False, True))

    def defaults(self, facts: Facts) -> dict[str, Choice]:
        n_steps = Choice(5, "longer returns carry a reward back sooner")
        if facts.has_constraints:
            n_steps = Choice(1, "near a limit, actions differ by less than the bias of longer returns")
        buffer_size = Choice(1_000_000, "a replay that keeps early failures does not forget how to avoid them")
        if facts.observation_bytes > 256 or facts.is_multi_agent:
            buffer_size = Choice(100_000, "observations are large, or there may be many policies")
        choices = super().defaults(facts) | {
            "rollout_steps": Choice(256, "the usual round for this algorithm"),
            "warmup_steps": Choice(1_000, "the usual warm-up for this algorithm"),
            "learning_rate": self.falling_rate(1e-3),
            "n_steps": n_steps,
            "buffer_size": buffer_size,
            "target_interval": Choice(512, "the usual interval for this algorithm"),
        }
        if not self.is_bold(facts):
            return choices
        if facts.has_dense_rewards:
            choices["n_steps"] = Choice(3, "most steps are rewarded, so longer returns would add more noise than news")
            choices["gamma"] = facts.gamma(longest_horizon=100, to_ending=200)
        return choices | {
            "precondition": PRECONDITIONED,
            "learning_rate": self.falling_rate(2.5e-3),
            "target_interval": Choice(256, "a preconditioned network soon fits its targets"),
            "recency": Choice(1.0, "new transitions show the states that the policy now reaches"),
        }

    def network_defaults(self, facts: Facts) -> dict[str, Choice]:
        return self.narrow_layers(facts)

    def networks(self) -> dict[str, Trainable]:
        q = Trainable("actor", self.loss, max_grad_norm=self.max_grad_norm, target_interval=self.target_interval)
        return {"q": q}

    def exploration(self, progress: float) -> float:
        explored = min(progress / self.exploration_fraction, 1.0) if self.exploration_fraction else 1.0
        return 1 + explored * (self.final_epsilon - 1)

    def target(self, nets: Any, batch: Transitions) -> Tensor:
        """`[B]`: the rewards, and then the target network's value of the best legal action."""
        next_values = nets.target.q(batch.next_obs)
        best = (nets.q(batch.next_obs) if self.double else next_values).argmax(-1)
        return batch.reward + batch.discount * _value_of(best, next_values)

    def loss(self, nets: Any, batch: Transitions) -> Loss:
        value = _value_of(batch.action, nets.q(batch.obs))
        # Huber's loss guards against rewards of unknown scale, at the price of undervaluing rare large ones.
        loss = (optax.l2_loss if batch.normalized else optax.huber_loss)(value, self.target(nets, batch)).mean()
        return loss, {"loss": loss, "q": value}


def _value_of(action: Tensor, values: Tensor) -> Tensor:
    """`values[range(B), action]`, as a sum, whose gradient XLA works out faster."""
    return jnp.where(action[:, None] == jnp.arange(values.shape[-1]), values, 0.0).sum(-1)
