"""An algorithm of one's own: advantage actor-critic (Mnih et al., 2016). docs/own-algorithm.md walks through it.

python own_algorithm.py
canter train CartPole-v1 --algo own_algorithm.py:A2C --steps 300000 --entropy-coef 0.01
"""

from dataclasses import dataclass

import canter


@dataclass(frozen=True, kw_only=True)
class A2C(canter.OnPolicyAlgorithm):
    """Synchronous advantage actor-critic: one gradient step on each short rollout."""

    rollout_steps: int = 8
    learning_rate: float = 2e-3
    gae_lambda: float = 1.0
    """How far advantages look ahead. 1 gives the paper's n-step returns."""
    value_coef: float = 0.5
    """The weight of the critic's squared error."""
    entropy_coef: float = 0.001
    """The weight of the bonus for entropy."""

    def schedule(self, progress):
        return {"learning_rate": self.learning_rate * (1 - 0.9 * progress)}

    def targets(self, rollout):
        advantage = rollout.advantages(self.gamma, self.gae_lambda)
        return {"advantage": advantage, "return": advantage + rollout.value}

    def loss(self, batch):
        policy_loss = -batch.log_prob * batch.targets["advantage"]
        value_loss = (batch.value - batch.targets["return"]) ** 2
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * batch.entropy
        return batch.mean(loss), {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": batch.entropy}


def main(out: str = "runs/a2c") -> float:
    with canter.Trainer("CartPole-v1", A2C(), out=out, total_steps=300_000) as trainer:
        trainer.train(100_000)
    # A stored run holds no code, so the algorithm is passed again.
    with canter.load(out, algorithm=A2C()) as trainer:
        trainer.train(200_000)
        return trainer.evaluate().mean


if __name__ == "__main__":
    print(f"Mean return: {main():.0f}")
