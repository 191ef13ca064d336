"""Proximal policy optimisation (Schulman et al., 2017). The equations' numbers are the paper's."""

import math
from dataclasses import dataclass

from canter.data.choice import Choice
from canter.errors import require_between, require_choice, require_positive
from canter.learn.backend.deferred import jnp
from canter.learn.interface.algorithm import PRECONDITIONED
from canter.learn.interface.facts import Facts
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
    """Transitions in each gradient step. By default 128 or 256, by the actions and the rewards."""
    epochs: OpenInt = None
    """Passes over each round's transitions. By default 8, or fewer in a plain run or a game."""
    gae_lambda: OpenFloat = None
    """How far advantages look ahead, from one step at 0 to all at 1. By default 0.98 or 0.95, by the actions."""
    clip_range: Schedule = 0.2
    """How far the ratio of new to old probability may move before it stops earning. It takes a schedule."""
    entropy_coef: OpenSchedule = None
    """The weight of the bonus for entropy. It takes a schedule. By default it falls to 0 over the run."""
    value_coef: float = 0.5
    """The weight of the critic's squared error."""
    bounds_coef: float | None = None
    """The weight of a penalty on a mean action that nears a bound. By default none, unless episodes are paired."""
    target_kl: float | None = None
    """A round's learning stops once a minibatch's KL divergence passes 1.5 times this. A default rate may set it."""
    anneal: bool | None = None
    """Lower learning_rate and clip_range linearly to zero over the run. False also keeps a default rate constant."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._given("gae_lambda"):
            require_between("gae_lambda", self.gae_lambda, 0, 1)
        if self._given("entropy_coef"):
            require_schedule(self, "entropy_coef")
        require_between("value_coef", self.value_coef, 0)
        if self.bounds_coef is not None:
            require_between("bounds_coef", self.bounds_coef, 0)
        require_schedule(self, "clip_range", require_positive)
        require_choice("anneal", self.anneal, (None, False, True))
        if self.target_kl is not None:
            require_positive("target_kl", self.target_kl)

    def schedule(self, progress: float) -> dict[str, float]:
        remaining = 1 - progress if self.anneal else 1
        return {"learning_rate": self.learning_rate * remaining, "clip_range": self.clip_range * remaining}

    def targets(self, rollout: Rollout) -> dict[str, Tensor]:
        """Equations 11 and 12."""
        errors = rollout.advantages(self.gamma, self.gae_lambda)
        advantage, value = rollout.without_luck(errors), errors + rollout.value
        min_std: Tensor = _MIN_ADVANTAGE_STD
        if advantage is not errors:  # Luck was part of the scale of returns, on which that floor rests.
            min_std *= jnp.sqrt(rollout.variance(advantage) / (rollout.variance(errors) + 1e-12))
        if rollout.normalized:  # By minibatch, a rare large reward would count for no more than a common small one.
            advantage = rollout.standardize(advantage, min_std)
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
        if self.bounds_coef is not None:
            loss += self.bounds_coef * batch.overshoot
        return batch.mean(loss), {
            "kl": _kl(batch, batch.targets.get("first_log_prob", batch.old_log_prob)),
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": batch.entropy,
            "clip_fraction": abs(jnp.exp(batch.log_prob - batch.old_log_prob) - 1) > self.clip_range,
        }

    def should_stop(self, metrics: dict[str, Tensor]) -> Tensor:
        return self.target_kl is not None and metrics["kl"] > 1.5 * self.target_kl

    def can_alternate(self) -> bool:
        return type(self).targets is PPO.targets  # Other code may take a rollout for one player's own moves.

    def defaults(self, facts: Facts) -> dict[str, Choice]:
        choices = super().defaults(facts) | {"epochs": Choice(8, "more passes would cost more than new steps do")}
        if facts.continuous_actions > 2:
            rate, many = 5e-4, f"the action has {facts.continuous_actions} continuous numbers"
            choices["minibatch_size"] = Choice(256, f"{many}, so gradients are noisy")
            choices["gae_lambda"] = Choice(0.95, f"{many}, so long sums of rewards are noisy")
            choices["entropy_coef"] = Choice(0.0, f"{many}, and a bonus would keep them from becoming precise")
            if self.learning_rate is None:  # It guards a rate that canter has chosen, and never limits the user's.
                choices["target_kl"] = Choice(0.05, f"{many}, whose small changes can add up to too large an update")
        else:  # A module's inputs are not standardised, which makes for a slow start.
            rate = 2e-3 if facts.has_module and not facts.continuous_actions else 1e-3
            choices["minibatch_size"] = Choice(128, "few or discrete actions learn sooner from small steps")
            choices["gae_lambda"] = Choice(0.98, "few or discrete actions can be judged by long sums of rewards")
            choices["entropy_coef"] = Choice([(0, 0.01), (0.8, 0)], "it explores at first, and settles before the end")
        if facts.is_paired and 0 < facts.continuous_actions <= 2:
            choices |= _for_luck()
        if facts.is_slow and facts.effects:  # The trials are made only where most steps say something.
            few = "the env is slow, so the few steps that there are must each teach more"
            rate = 1e-3 if facts.continuous_actions else 3e-3
            choices |= {"minibatch_size": Choice(64, few), "gae_lambda": Choice(0.7, few)}
        if self.is_bold(facts):
            choices, rate = choices | _preconditioned(facts), 3e-3 if facts.has_dense_rewards else 4e-3
        is_falling = self.anneal is None
        choices["learning_rate"] = self.falling_rate(rate) if is_falling else Choice(rate, "it suits these actions")
        return choices | (_for_game(facts) if facts.game else {})

    def is_bold(self, facts: Facts) -> bool:
        # Short rounds suit a search for a goal. Elsewhere, a small frequent reward would crowd out a rare large one.
        is_search = facts.has_rare_rewards and facts.episodes is not None and facts.episodes.length >= 100
        # Fewer envs make rounds that are too small for large steps, and other code may set another optimiser.
        can_take_large_steps = facts.num_envs >= 8 and type(self).networks is PPO.networks
        return super().is_bold(facts) and can_take_large_steps and (facts.has_dense_rewards or is_search)

    def network_defaults(self, facts: Facts) -> dict[str, Choice]:
        if not (self.is_bold(facts) and facts.has_dense_rewards and self.default_network is PPO.default_network):
            return {}
        return {"activation": Choice("relu", "it fits a reward that changes on most steps sooner than tanh does")}


def _preconditioned(facts: Facts) -> dict[str, Choice]:
    choices = {
        "precondition": PRECONDITIONED,
        "epochs": Choice(4, "a preconditioned network soon fits a round's data"),
        "gae_lambda": Choice(0.95, "a preconditioned critic is soon good enough to lean on"),
        "minibatch_size": Choice(256, "large steps need steady gradients"),
    }
    if facts.has_dense_rewards:
        return choices | {"gamma": facts.gamma(longest_horizon=1000, to_ending=333)}
    steps = max(math.ceil(512 / facts.num_envs), 32)
    return choices | {"rollout_steps": Choice(steps, "rewards are rare, so each find should be used soon")}


def _for_luck() -> dict[str, Choice]:
    """Where one or two numbers are a small part of the reward, a policy gets stuck at a bound or with no noise left."""
    return {
        "bounds_coef": Choice(0.1, "past a bound, every sample gives the same action and nothing is learnt"),
        "entropy_coef": Choice(0.03, "paired envs learn only from how their actions differ"),
        "gae_lambda": Choice(0.95, "long sums of rewards are noisy"),
    }


def _for_game(facts: Facts) -> dict[str, Choice]:
    steps, noisy = math.ceil(4096 / facts.num_envs), "a game's outcome is noisy"
    choices = {"rollout_steps": Choice(steps, f"{noisy}, and a round then has {steps * facts.num_envs:,} moves")}
    if facts.game == "imperfect":
        circles = "a policy that moves far in one round circles the equilibrium"
        entropy = [(0, 0.6), (0.25, 0.2), (0.6, 0.07), (1, 0.04)]
        return choices | {
            "epochs": Choice(2, circles),
            "minibatch_size": Choice(1024, circles),
            "learning_rate": Choice([(0, 2e-3), (0.2, 2e-4), (0.5, 4e-5), (1, 4e-6), (1, 4e-5)], circles),
            "entropy_coef": Choice(entropy, "it draws the two players towards the equilibrium"),
        }
    tries = "self-play sees only the positions that it tries"
    choices["minibatch_size"] = Choice(256, noisy)
    choices["gae_lambda"] = Choice(0.5, "the value of a position says more of a move than the rest of the game does")
    if not facts.has_board:
        return choices | {"entropy_coef": Choice([(0, 0.4), (1, 0.15)], tries)}
    return choices | {
        "epochs": Choice(2, "a board's network costs more than new games do"),
        "learning_rate": PPO.falling_rate(2.5e-3),
        "entropy_coef": Choice([(0, 0.25), (1, 0.07)], tries),
    }


def _kl(batch: Minibatch, earlier_log_prob: Tensor) -> Tensor:
    """`[B]`: an estimate of the divergence from an earlier policy, which is unbiased and never negative."""
    log_ratio = batch.log_prob - earlier_log_prob
    return jnp.exp(earlier_log_prob - batch.old_log_prob) * (jnp.exp(log_ratio) - 1 - log_ratio)
