"""Truncated quantile critics (Kuznetsov et al., 2020): SAC with five critics of one's own, which are compiled once.

Each critic predicts quantiles of the return. Dropping the highest few of them all curbs overestimation.
"""

import dataclasses
import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import canter


@dataclass(frozen=True)
class Quantiles:
    """A module: from an observation's features and an action to quantiles of the return."""

    hidden: tuple[int, ...]
    quantiles: int

    def init(self, rng, sizes):
        widths = sizes.inputs + sizes.action, *self.hidden, self.quantiles
        return [
            {"w": rng.normal(size=(inputs, outputs)) / np.sqrt(inputs), "b": np.zeros(outputs)}
            for inputs, outputs in itertools.pairwise(widths)
        ]

    def apply(self, layers, features, action):
        x = jnp.concatenate([features, action], -1)
        for layer in layers[:-1]:
            x = jax.nn.relu(x @ layer["w"] + layer["b"])
        return x @ layers[-1]["w"] + layers[-1]["b"]


@dataclass(frozen=True, kw_only=True)
class TQC(canter.SAC):
    critics: int = 5
    """How many there are."""
    quantiles: int = 15
    """Of the return, from each critic."""
    dropped: int = 1
    """The highest quantiles to leave out of the target, for each critic."""

    def networks(self):
        module = Quantiles((64, 64), self.quantiles)
        networks = super().networks()
        networks["critics"] = dataclasses.replace(networks["critics"], kind=module, count=self.critics)
        return networks

    def target(self, nets, batch):
        """`[B, kept]`: equation 12."""
        action, log_prob = nets.actor(batch.next_obs, batch.normal(batch.action.shape))
        pooled = jnp.concatenate(nets.target.critics(batch.next_obs, action), -1)
        kept = jnp.sort(pooled)[:, : self.critics * (self.quantiles - self.dropped)]
        return batch.reward[:, None] + batch.discount[:, None] * (kept - nets.temperature * log_prob[:, None])

    def critic_loss(self, nets, batch):
        """Huber's quantile loss, equation 13."""
        predicted = nets.critics(batch.obs, batch.action)  # [critics, B, quantiles]
        error = self.target(nets, batch)[None, :, None, :] - predicted[..., None]
        fractions = (jnp.arange(self.quantiles)[:, None] + 0.5) / self.quantiles
        huber = jnp.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5)
        loss = (abs(fractions - (error < 0)) * huber).mean()
        return loss, {"critic_loss": loss, "q": predicted.mean()}

    def actor_loss(self, nets, batch):
        """Equation 14. The actor follows all the quantiles, with none dropped."""
        action, log_prob = nets.actor(batch.obs, batch.normal(batch.action.shape))
        loss = (nets.temperature * log_prob - nets.critics(batch.obs, action).mean((0, 2))).mean()
        return loss, {"actor_loss": loss, "entropy": -log_prob}


def main(steps=10_000):
    with canter.Trainer("Pendulum-v1", TQC()) as trainer:
        trainer.train(steps)
        return trainer.evaluate().mean


if __name__ == "__main__":
    print(main())
