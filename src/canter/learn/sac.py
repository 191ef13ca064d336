"""Soft actor-critic with a learnt temperature (Haarnoja et al., 2018), and n-step returns."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from canter.data.choice import Choice
from canter.errors import require_between, require_counts, require_positive
from canter.learn.backend.deferred import jnp
from canter.learn.interface.facts import Facts
from canter.learn.interface.off_policy import OffPolicyAlgorithm, Transitions
from canter.learn.interface.schedules import OpenFloat, OpenInt, OpenSchedule, require_schedule
from canter.learn.interface.trainable import Loss, Trainable
from canter.nets.actions.head import Kind
from canter.nets.ops import Tensor

_RANDOM_STEPS, _MOST_SHARE_RANDOM = 50_000, 0.25  # By then the default epsilon has fallen to 0.


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicyAlgorithm):
    """Soft actor-critic, for bounded Box actions."""

    minibatch_size: OpenInt = None
    """Transitions in each gradient step. By default 128, or 64 in a plain run."""
    n_steps: OpenInt = None
    """Real rewards in each target before it bootstraps. By default 3 if episodes can terminate, and otherwise 1."""
    tau: float = 0.02
    """How far the target critics move towards the critics after each gradient step."""
    policy_delay: OpenInt = None
    """Steps of the critics for each step of the actor and the temperature. By default 1, or 2 in a plain run."""
    initial_temperature: OpenFloat = None
    """The first weight of the entropy bonus, from where it is learnt. By default 1, or 0.2 in a plain run."""
    epsilon: OpenSchedule = None
    """The chance of a random action. It takes a schedule. By default 0, except early in a plain run that can crash."""

    policy_kind: ClassVar[Kind] = "squashed"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("tau", self.tau, 0, 1)
        require_counts(self, *self._given("policy_delay"))
        if self._given("initial_temperature"):
            require_positive("initial_temperature", self.initial_temperature)
        if self._given("epsilon"):
            require_schedule(self, "epsilon", partial(require_between, low=0, high=1))

    def defaults(self, facts: Facts) -> dict[str, Choice]:
        n_steps = Choice(1, "no episode was seen to end before a time limit, and one step costs least")
        if facts.can_terminate:
            n_steps = Choice(3, "episodes can terminate, and longer returns show the cause sooner")
        choices = super().defaults(facts) | {
            "learning_rate": self.falling_rate(2e-3 if facts.continuous_actions <= 2 else 1e-3),
            "n_steps": n_steps,
            "minibatch_size": Choice(128, "the usual size for this algorithm"),
            "policy_delay": Choice(1, "the usual for this algorithm"),
            "initial_temperature": Choice(1.0, "the usual for this algorithm"),
        }
        if not self.is_bold(facts):
            return choices
        if facts.can_terminate:
            share = min(_MOST_SHARE_RANDOM, _RANDOM_STEPS / (facts.steps or 1))
            wary = "a policy that has learnt to avoid every ending would otherwise never find a good one"
            choices["epsilon"] = Choice([(0, 0.5), (share, 0)], wary)
        return choices | {
            "learning_rate": self.falling_rate(4e-3),
            "minibatch_size": Choice(64, "small steps teach a small network more for their cost"),
            "policy_delay": Choice(2, "the critics have more to learn than the actor"),
            "initial_temperature": Choice(0.2, "rewards are scaled to about 1, and a higher bonus would drown them"),
            "average_weights": Choice(True, "at a high rate, the average does better than the latest weights"),
        }

    def network_defaults(self, facts: Facts) -> dict[str, Choice]:
        return self.narrow_layers(facts)

    def networks(self) -> dict[str, Trainable]:
        delay = self.policy_delay  # The targets and the temperature make up for the steps that they sit out.
        return {
            "critics": Trainable("critics", self.critic_loss, count=2, tau=1 - (1 - self.tau) ** delay),
            "actor": Trainable("actor", self.actor_loss, every=delay),
            "temperature": Trainable(
                "coefficient",
                self.temperature_loss,
                every=delay,
                learning_rate=delay * self.learning_rate,
                start=self.initial_temperature,
            ),
        }

    def exploration(self, progress: float) -> float:
        return self.epsilon or 0.0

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
