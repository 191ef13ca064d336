"""Soft actor-critic with a learnt temperature (Haarnoja et al., 2018), and n-step returns."""

from dataclasses import dataclass
from typing import Any, ClassVar

from canter.data.choice import Choice
from canter.errors import require_between
from canter.learn.backend.deferred import jnp
from canter.learn.interface.facts import Facts
from canter.learn.interface.off_policy import OffPolicyAlgorithm, Transitions
from canter.learn.interface.schedules import OpenInt
from canter.learn.interface.trainable import Loss, Trainable
from canter.nets.actions.head import Kind
from canter.nets.ops import Tensor


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicyAlgorithm):
    """Soft actor-critic, for bounded Box actions."""

    n_steps: OpenInt = None
    """Real rewards in each target before it bootstraps. By default 3 if episodes can terminate, and otherwise 1."""
    tau: float = 0.02
    """How far the target critics move towards the critics after each gradient step."""

    policy_kind: ClassVar[Kind] = "squashed"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("tau", self.tau, 0, 1)

    def defaults(self, facts: Facts) -> dict[str, Choice]:
        n_steps = Choice(1, "no episode was seen to end before a time limit, and one step costs least")
        if facts.episodes and facts.episodes.ending == "terminated":
            n_steps = Choice(3, "episodes can terminate, and longer returns show the cause sooner")
        rate = self.falling_rate(2e-3 if facts.continuous_actions <= 2 else 1e-3)
        return super().defaults(facts) | {"learning_rate": rate, "n_steps": n_steps}

    def networks(self) -> dict[str, Trainable]:
        return {
            "critics": Trainable("critics", self.critic_loss, count=2, tau=self.tau),
            "actor": Trainable("actor", self.actor_loss),
            "temperature": Trainable("coefficient", self.temperature_loss),
        }

    def target(self, nets: Any, batch: Transitions) -> Tensor:
        """`[B]`: the rewards, the entropy of each step on the way, and the soft value (equation 3) at the end."""
        next_action, next_log_prob = nets.actor(batch.next_obs, batch.normal(batch.action.shape))
        next_value = nets.target.critics(batch.next_obs, next_action).min(0) - nets.temperature * next_log_prob
        target = batch.reward + batch.discount * next_value
        if self.n_steps > 1:
            obs, discount = batch.between
            _, log_prob = nets.actor(obs, batch.normal((discount.size, batch.action.shape[1])))
            target -= nets.temperature * (discount * log_prob.reshape(discount.shape)).sum(-1)
        return target

    def critic_loss(self, nets: Any, batch: Transitions) -> Loss:
        """Equation 5."""
        value = nets.critics(batch.obs, batch.action)
        loss = ((value - self.target(nets, batch)) ** 2).mean()
        return loss, {"critic_loss": loss, "q": value.mean()}

    def actor_loss(self, nets: Any, batch: Transitions) -> Loss:
        """Equation 9."""
        action, log_prob = nets.actor(batch.obs, batch.normal(batch.action.shape))
        loss = (nets.temperature * log_prob - nets.critics(batch.obs, action).min(0)).mean()
        return loss, {"actor_loss": loss, "entropy": -log_prob}

    def temperature_loss(self, nets: Any, batch: Transitions) -> Loss:
        """Equation 18, in the logarithm. The temperature falls while entropy is above minus the number of actions."""
        excess = batch.metrics["entropy"] + batch.action.shape[1]
        return jnp.log(nets.temperature) * excess, {"temperature": nets.temperature}
