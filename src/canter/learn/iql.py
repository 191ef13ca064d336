"""Implicit Q-learning (Kostrikov et al., 2022). The equations' numbers are the paper's."""

from dataclasses import dataclass
from typing import Any

from canter.errors import require_between
from canter.learn.backend.deferred import jnp
from canter.learn.interface.off_policy import Transitions
from canter.learn.interface.offline import OfflineAlgorithm
from canter.learn.interface.trainable import Loss, Trainable
from canter.nets.ops import Tensor

_MOST_WEIGHT = 100


@dataclass(frozen=True, kw_only=True)
class IQL(OfflineAlgorithm):
    """Implicit Q-learning: learns from a log which of its actions were best, and takes those. It needs no env."""

    expectile: float = 0.7
    """Of the logged actions' values, that a state's value follows. 0.5 is their mean, and near 1 their best."""
    beta: float = 3.0
    """How much more an action counts for its advantage, in standard deviations. 0 is behaviour cloning."""
    tau: float = 0.02
    """How far the target critics move towards the critics after each gradient step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("expectile", self.expectile, 0, 1)
        require_between("beta", self.beta, 0)
        require_between("tau", self.tau, 0, 1)

    def networks(self) -> dict[str, Trainable]:
        return {
            "value": Trainable("value", self.value_loss),
            "critics": Trainable("critics", self.critic_loss, count=2, tau=self.tau),
            "actor": Trainable("actor", self.actor_loss),
        }

    def advantage(self, nets: Any, batch: Transitions) -> Tensor:
        return nets.target.critics(batch.obs, batch.action).min(0) - nets.value(batch.obs)[0]

    def value_loss(self, nets: Any, batch: Transitions) -> Loss:
        """Equation 5."""
        advantage = self.advantage(nets, batch)
        loss = (jnp.where(advantage > 0, self.expectile, 1 - self.expectile) * advantage**2).mean()
        return loss, {"value_loss": loss}

    def critic_loss(self, nets: Any, batch: Transitions) -> Loss:
        """Equation 6."""
        value = nets.critics(batch.obs, batch.action)
        loss = ((value - (batch.reward + batch.discount * nets.value(batch.next_obs)[0])) ** 2).mean()
        return loss, {"critic_loss": loss, "q": value.mean()}

    def actor_loss(self, nets: Any, batch: Transitions) -> Loss:
        """Equation 7. Advantages are standardised, so that one beta suits rewards of any scale."""
        advantage = self.advantage(nets, batch)
        weight = jnp.minimum(jnp.exp(self.beta * advantage / (advantage.std() + 1e-8)), _MOST_WEIGHT)
        loss = -(weight * nets.actor(batch.obs).log_prob(batch.action)).mean()
        return loss, {"actor_loss": loss}
