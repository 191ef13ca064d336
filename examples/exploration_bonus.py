"""A count-based exploration bonus as an extension. It works with PPO and with DQN."""

from collections import Counter

import gymnasium
import numpy as np

import canter


class CountBonus(canter.Extension):
    """Adds 1 / √n to the reward of a step that leads to a cell of observations which has been seen n times.

    Args:
        cell: The size of a cell, as one number or as one for each number of the observation.
        weight: The first weight of the bonus, in the env's reward units. It falls to 0 as the run goes on.
    """

    def __init__(self, cell=1.0, weight=0.1):
        self.cell, self.first_weight, self.weight, self.counts = cell, weight, weight, Counter()

    def before_round(self, control):
        self.weight = self.first_weight * max(1 - control.share / 0.8, 0)

    def reward_terms(self):
        return {"novelty": canter.RewardTerm(self.novelty, self.weight)}

    def novelty(self, batch):
        obs = batch.next_obs.reshape(batch.reward.size, -1)
        cells = list(map(tuple, (obs // self.cell).astype(int).tolist()))
        self.counts.update(cells)
        return np.reshape([self.counts[cell] for cell in cells], batch.reward.shape) ** -0.5

    def after_round(self, progress):
        return {"cells_seen": len(self.counts)}

    def state(self):
        return {"counts": self.counts}

    def restore(self, state):
        self.counts = Counter(state["counts"])


class Lock(gymnasium.Env):
    """Pays 1 for the right 12 keys in a row. A wrong key starts again, so random play takes millions of steps."""

    observation_space, action_space = gymnasium.spaces.Discrete(13), gymnasium.spaces.Discrete(4)
    code = 2, 0, 3, 3, 1, 0, 2, 1, 3, 0, 0, 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right = self.steps = 0
        return self.right, {}

    def step(self, action):
        self.right, self.steps = self.right + 1 if action == self.code[self.right] else 0, self.steps + 1
        is_open = self.right == len(self.code)
        return self.right, float(is_open), is_open, self.steps == 50, {}


def main(algorithm, extensions, steps=100_000, seed=0):
    # canter's own bonus would open the lock too, so it is turned off to show what the extension does.
    with canter.Trainer(Lock, algorithm, extensions=extensions, novelty_bonus=0, seed=seed) as trainer:
        trainer.train(steps)
        return trainer.evaluate(best=True).mean  # The bonus is never part of a reported return.


if __name__ == "__main__":
    for name, algorithm in {"PPO": canter.PPO(), "DQN": canter.DQN()}.items():
        print(name, "without:", main(algorithm, []), "with:", main(algorithm, [CountBonus()]))
