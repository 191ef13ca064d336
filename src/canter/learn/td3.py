"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018). It uses only canter's public names."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from canter.errors import UsageError
from canter.learn.interface.off_policy import OffPolicyAlgorithm
from canter.learn.interface.trainable import Trainable


@dataclass(frozen=True, kw_only=True)
class TD3(OffPolicyAlgorithm):
    """Twin delayed DDPG, for bounded Box actions. Noise is in units where the bounds are -1 and 1."""

    n_steps: int = 5
    """Real rewards in each target before it bootstraps. 1 is TD3 as published."""
    tau: float = 0.01
    """How far the target networks move towards actor and critics after each step of the actor."""
    policy_delay: int = 2
    """Steps of the critics for each step of the actor."""
    exploration_noise: float = 0.1
    """The standard deviation of the noise on the actions that the env gets."""
    target_noise: float = 0.2
    """The standard deviation of the noise on the action that the target critics value."""
    target_noise_clip: float = 0.5
    """The furthest that this noise may be from 0."""

    policy_kind = "deterministic"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in {"tau": 1, "exploration_noise": 2, "target_noise": 2, "target_noise_clip": 2}.items():
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) <= most):
                raise UsageError(f"{name} must be a number from 0 to {most}, not {value!r}.")
        if not (isinstance(self.policy_delay, int) and self.policy_delay >= 1):
            raise UsageError(f"policy_delay must be a whole number of at least 1, not {self.policy_delay!r}.")

    def defaults(self, facts: Any) -> dict[str, Any]:
        return super().defaults(facts) | {"learning_rate": self.falling_rate(1e-3)}

    def networks(self) -> dict[str, Trainable]:
        return {
            "critics": Trainable("critics", self.critic_loss, count=2, tau=self.tau),
            "actor": Trainable("actor", self.actor_loss, every=self.policy_delay, tau=self.tau),
        }

    def exploration(self, progress: float) -> float:
        return self.exploration_noise

    def target(self, nets: Any, batch: Any) -> Any:
        """`[B]`: clipped double Q-learning (equation 10), with target policy smoothing (equation 14)."""
        noise = self.target_noise * batch.normal(batch.action.shape)
        next_action = nets.target.actor(batch.next_obs) + noise.clip(-self.target_noise_clip, self.target_noise_clip)
        return batch.reward + batch.discount * nets.target.critics(batch.next_obs, next_action.clip(-1, 1)).min(0)

    def critic_loss(self, nets: Any, batch: Any) -> Any:
        value = nets.critics(batch.obs, batch.action)
        loss = ((value - self.target(nets, batch)) ** 2).mean()
        return loss, {"critic_loss": loss, "q": value.mean()}

    def actor_loss(self, nets: Any, batch: Any) -> Any:
        """The deterministic policy gradient, through the first critic."""
        loss = -nets.critics(batch.obs, nets.actor(batch.obs))[0].mean()
        return loss, {"actor_loss": loss}
