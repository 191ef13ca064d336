"""PPO whose actor also learns to predict the next observation, with weight decay from `optax.adamw`."""

import dataclasses
import functools
import tempfile

import jax
import numpy as np
import optax

import canter


class Dynamics:
    """A head: from the actor's last hidden layer, the change in the observation that each action would bring."""

    def init(self, rng, sizes):
        return {"w": np.zeros((sizes.choices, sizes.inputs, sizes.features))}

    def apply(self, params, hidden, action):
        return jax.numpy.einsum("ba,bh,ahf->bf", jax.nn.one_hot(action, len(params["w"])), hidden, params["w"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictivePPO(canter.PPO):
    prediction_coef: float = 0.5
    """The weight of the squared error in the next observation."""

    def networks(self):
        optimizer = functools.partial(optax.adamw, weight_decay=1e-2)
        policy = super().networks()["policy"]
        return {"policy": dataclasses.replace(policy, heads={"dynamics": Dynamics()}, optimizer=optimizer)}

    def targets(self, rollout):
        features, next_features = rollout.features
        return super().targets(rollout) | {"change": next_features - features}

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        error = ((batch.heads["dynamics"](batch.action) - batch.targets["change"]) ** 2).mean(-1)
        return loss + self.prediction_coef * batch.mean(error), metrics | {"prediction_loss": error}


def main(out, steps=50_000):
    """Trains in two halves, the second from a checkpoint."""
    with canter.Trainer("CartPole-v1", PredictivePPO(), out=out, total_steps=2 * steps) as trainer:
        trainer.train(steps)
    with canter.load(out, algorithm=PredictivePPO()) as trainer:
        trainer.train(steps)
        return trainer.evaluate().mean


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(main(folder))
