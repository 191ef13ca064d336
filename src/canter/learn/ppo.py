"""Proximal policy optimisation (Schulman et al., 2017). The equations' numbers are the paper's."""

from dataclasses import dataclass

from canter.errors import require_between, require_choice, require_positive
from canter.learn.backend.deferred import jnp
from canter.learn.interface.on_policy import Minibatch, OnPolicyAlgorithm, Rollout
from canter.learn.interface.schedules import OpenFloat, OpenInt, OpenSchedule, Schedule, require_schedule
from canter.learn.interface.trainable import Loss
from canter.nets.ops import Tensor

# Returns are scaled to about 1. Once a task is solved, what is left of the advantages is the critic's noise, and
# blowing that up to unit size can wreck the policy.
_MIN_ADVANTAGE_STD = 0.1


@dataclass(frozen=True, kw_only=True)
class PPO(OnPolicyAlgorithm):
    """Proximal policy optimisation, for any kind of action."""

    minibatch_size: OpenInt = None
    """Transitions in each gradient step. By default 128, or 256 for more than two continuous actions."""
    epochs: OpenInt = None
    """Passes over each round's transitions. By default 8, or fewer in a game."""
    gae_lambda: OpenFloat = None
    """How far advantages look ahead, from one step at 0 to all at 1. By default 0.98 or 0.95, by the actions."""
    clip_range: Schedule = 0.2
    """How far the ratio of new to old probability may move before it stops earning. It takes a schedule."""
    entropy_coef: OpenSchedule = None
    """The weight of the bonus for entropy. It takes a schedule. By default it falls to 0 over the run."""
    value_coef: float = 0.5
    """The weight of the critic's squared error."""
    target_kl: float | None = None
    """A round's learning stops once a minibatch's KL divergence passes 1.5 times this. A default rate may set it."""
    anneal: bool | None = None
    """Lower learning_rate and clip_range linearly to zero over the run. False also keeps a default rate constant."""

    _open = (*OnPolicyAlgorithm._open, "minibatch_size", "epochs", "gae_lambda", "entropy_coef")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._given("gae_lambda"):
            require_between("gae_lambda", self.gae_lambda, 0, 1)
        if self._given("entropy_coef"):
            require_schedule(self, "entropy_coef")
        require_between("value_coef", self.value_coef, 0)
        require_schedule(self, "clip_range", require_positive)
        require_choice("anneal", self.anneal, (None, False, True))
        if self.target_kl is not None:
            require_positive("target_kl", self.target_kl)

    def schedule(self, progress: float) -> dict[str, float]:
        remaining = 1 - progress if self.anneal else 1
        return {"learning_rate": self.learning_rate * remaining, "clip_range": self.clip_range * remaining}

    def targets(self, rollout: Rollout) -> dict[str, Tensor]:
        """Equations 11 and 12."""
        advantage = errors = rollout.advantages(self.gamma, self.gae_lambda)
        value = errors + rollout.value
        if rollout.normalized:  # By minibatch, a rare large reward would count for no more than a common small one.
            advantage = rollout.standardize(errors, _MIN_ADVANTAGE_STD)
        targets = {"advantage": advantage, "value": value}
        if self.target_kl is not None:  # It limits this update's own movement, which overlap would otherwise add to.
            targets["first_log_prob"] = rollout.log_prob
        return targets | {"explained_variance": 1 - rollout.variance(errors) / (rollout.variance(value) + 1e-8)}

    def policy_loss(self, batch: Minibatch) -> Tensor:
        """`[B]`: the clipped objective of equation 7, negated."""
        ratio = jnp.exp(batch.log_prob - batch.old_log_prob)
        advantage = batch.targets["advantage"] if batch.normalized else batch.standardize(batch.targets["advantage"])
        return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - self.clip_range, 1 + self.clip_range) * advantage)

    def value_loss(self, batch: Minibatch) -> Tensor:
        """`[B]`: the critic's squared error."""
        return (batch.value - batch.targets["value"]) ** 2

    def loss(self, batch: Minibatch) -> Loss:
        """Equation 9, negated."""
        policy_loss, value_loss = self.policy_loss(batch), self.value_loss(batch)
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * batch.entropy
        return batch.mean(loss), {
            "kl": _kl(batch, batch.targets.get("first_log_prob", batch.old_log_prob)),
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": batch.entropy,
            "clip_fraction": abs(jnp.exp(batch.log_prob - batch.old_log_prob) - 1) > self.clip_range,
        }

    def should_stop(self, metrics: dict[str, Tensor]) -> Tensor:
        return self.target_kl is not None and metrics["kl"] > 1.5 * self.target_kl


def _kl(batch: Minibatch, earlier_log_prob: Tensor) -> Tensor:
    """`[B]`: an estimate of the divergence from an earlier policy, which is unbiased and never negative."""
    log_ratio = batch.log_prob - earlier_log_prob
    return jnp.exp(earlier_log_prob - batch.old_log_prob) * (jnp.exp(log_ratio) - 1 - log_ratio)
