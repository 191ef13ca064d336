"""Soft actor-critic for discrete actions (Christodoulou, 2019), on a taxi whose illegal moves are masked.

The actor is a categorical distribution, so each expectation over actions is a sum, and nothing is sampled.
"""

from dataclasses import dataclass

import jax.numpy as jnp

import canter


@dataclass(frozen=True, kw_only=True)
class DiscreteSAC(canter.OffPolicyAlgorithm):
    gamma: float = 0.95
    """The discount."""
    tau: float = 0.02
    """How far the target critics move towards the critics after each gradient step."""
    entropy_share: float = 0.3
    """The entropy to aim for, as a share of the most that the legal actions allow."""

    policy_kind = "stochastic"

    def networks(self):
        return {
            "critics": canter.Trainable("critics", self.critic_loss, count=2, tau=self.tau),
            "actor": canter.Trainable("actor", self.actor_loss),
            "temperature": canter.Trainable("coefficient", self.temperature_loss),
        }

    def soft_value(self, nets, critics, obs):
        """`[B]`: equation 10. A masked action has a probability of 0, so its value does not count."""
        policy = nets.actor(obs)
        expected = (jnp.exp(policy.log_probs()) * critics(obs).min(0)).sum(-1)
        return expected + nets.temperature * policy.entropy()

    def critic_loss(self, nets, batch):
        target = batch.reward + batch.discount * self.soft_value(nets, nets.target.critics, batch.next_obs)
        value = nets.critics(batch.obs, batch.action)
        loss = ((value - target) ** 2).mean()
        return loss, {"critic_loss": loss, "q": value.mean()}

    def actor_loss(self, nets, batch):
        """Equation 12."""
        policy = nets.actor(batch.obs)
        most_entropy = jnp.log((policy.log_probs() > -1e6).sum(-1))
        loss = -self.soft_value(nets, nets.critics, batch.obs).mean()
        return loss, {"actor_loss": loss, "entropy": policy.entropy(), "most_entropy": most_entropy}

    def temperature_loss(self, nets, batch):
        """Equation 11, in the logarithm."""
        excess = batch.metrics["entropy"] - self.entropy_share * batch.metrics["most_entropy"]
        return jnp.log(nets.temperature) * excess, {"temperature": nets.temperature}


def main(steps=60_000):
    """Taxi gives its mask in `info`. The best return is about 8, and legal moves at random get about -190."""
    with canter.Trainer("Taxi", DiscreteSAC(), num_envs=4) as trainer:
        trainer.train(steps)
        return trainer.evaluate(50).mean


if __name__ == "__main__":
    print(main())
