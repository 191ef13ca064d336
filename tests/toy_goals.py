"""Goal envs for the tests."""

import gymnasium
import numpy as np
from gymnasium import spaces


class BitFlipping(gymnasium.Env):
    """Flip one bit at each step, until they match the goal (Andrychowicz et al., 2017)."""

    def __init__(self, bits=15):
        self.observation_space = spaces.Dict(
            {key: spaces.MultiBinary(bits) for key in ("achieved_goal", "desired_goal")}
        )
        self.action_space, self.bits = spaces.Discrete(bits), bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.now, self.goal), self.steps = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8), 0
        return {"achieved_goal": self.now.copy(), "desired_goal": self.goal}, {}

    def step(self, action):
        self.now[action] ^= 1
        self.steps += 1
        obs, is_there = {"achieved_goal": self.now.copy(), "desired_goal": self.goal}, (self.now == self.goal).all()
        return obs, is_there - 1.0, is_there, self.steps == self.bits, {"is_success": is_there}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)


class Walk(gymnasium.Env):
    """Moves on by 1 at each step, from 100 times the episode's number. It ends at its goal, by a fall or by time."""

    observation_space = spaces.Dict({key: spaces.Box(0, 1e6, (1,)) for key in ("achieved_goal", "desired_goal")})
    action_space, episodes = spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.at, self.ending = 100 * self.episodes, ("goal", "fall", "time")[self.episodes % 3]
        self.goal = self.at + (6 if self.ending == "goal" else 50)
        return self.show(), {}

    def step(self, action):
        self.at += 1
        obs, is_over = self.show(), self.at % 100 == 6
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {})
        return obs, reward, is_over and self.ending != "time", is_over and self.ending == "time", {}

    def show(self):
        return {"achieved_goal": np.float32([self.at]), "desired_goal": np.float32([self.goal])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal).sum(-1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)  # As the mazes have it: wrong on a batch.
