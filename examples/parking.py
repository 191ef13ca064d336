"""The env of the tutorial: push a cart along a corridor, and park it on a mark."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Parking(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (2,))  # The distance to the mark, and the speed.
    action_space = spaces.Discrete(3, start=-1)  # Push left, coast, or push right.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.distance, self.speed, self.steps = self.np_random.uniform(-5, 5), 0.0, 0
        return np.float32([self.distance, self.speed]), {}

    def step(self, action):
        self.speed += 0.05 * action
        self.distance += self.speed
        self.steps += 1
        parked = abs(self.distance) < 0.2 and abs(self.speed) < 0.06
        reward = 10.0 * parked - 0.1 * min(abs(self.distance), 5)
        return np.float32([self.distance, self.speed]), reward, parked, self.steps == 100, {"parked": parked}
