"""A curriculum as an extension. Kill this script at any time and run it again: it goes on at the level it had."""

import sys
from collections import deque
from pathlib import Path

import gymnasium
import numpy as np

import canter

LEVELS = 12


class Darts(gymnasium.Env):
    """Pays 1 for a throw that lands on the target, which shrinks at each level. By default it is at its smallest."""

    observation_space, action_space = gymnasium.spaces.Box(-0.8, 0.8, (3,)), gymnasium.spaces.Box(-1, 1, (3,))
    level = LEVELS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-0.8, 0.8, 3).astype(np.float32)
        return self.target, {}

    def step(self, action):
        is_hit = np.linalg.norm(action - self.target) < 0.75**self.level
        return self.target, float(is_hit), True, False, {}


class Curriculum(canter.Extension):
    """Goes up a level when half of the last 2,000 episodes have succeeded."""

    def __init__(self):
        self.level, self.recent = 0, deque(maxlen=2000)

    def before_round(self, control):
        control.set_attr("level", self.level)

    def after_round(self, progress):
        self.recent.extend(sum(episode.returns.values()) for episode in progress.episodes)
        if len(self.recent) == self.recent.maxlen and np.mean(self.recent) > 0.5 and self.level < LEVELS:
            self.level += 1
            self.recent.clear()
        return {"level": self.level}

    def state(self):
        return {"level": self.level, "recent": np.array(self.recent)}

    def restore(self, state):
        self.level = state["level"]
        self.recent.extend(state["recent"])


def main(out, steps=400_000, callback=None):
    extensions = [Curriculum()]
    if Path(out, "checkpoint.safetensors").exists():
        trainer = canter.load(out, Darts, extensions=extensions)
    else:
        trainer = canter.Trainer(Darts, extensions=extensions, out=out, total_steps=steps, checkpoint_every=20_000)
    with trainer:
        print(f"Starting at step {trainer.steps:,} and level {extensions[0].level}.", flush=True)
        if trainer.steps < steps:
            trainer.train(steps - trainer.steps, callback)
        return trainer.evaluate(200).mean  # This plays the env as it is made, at the last level.


if __name__ == "__main__":
    print(main(sys.argv[1] if len(sys.argv) > 1 else "runs/curriculum"))
