"""Stock control with a lead time, and the reorder rule that runs it today. docs/your-rule.md tells its story."""

import gymnasium
import numpy as np
from gymnasium import spaces

DAYS, LEAD_TIME = 100, 3
WEEK = np.array([6, 6, 7, 9, 14, 20, 8])  # The mean demand on each weekday.


class Stock(gymnasium.Env):
    """Orders arrive after three days. Demand that finds the shelf empty is lost, and costs only in the fill rate."""

    observation_space = spaces.Dict(
        on_hand=spaces.Box(0, np.inf, (1,)), on_order=spaces.Box(0, np.inf, (LEAD_TIME,)), weekday=spaces.Discrete(7)
    )
    action_space = spaces.Box(0, 40, (1,))  # Today's order.

    def __init__(self, held_out=False):
        demand = np.random.default_rng(0).poisson(np.tile(WEEK, 4000))  # It stands in for a table of past sales.
        self.demand = demand[21_000:] if held_out else demand[:21_000]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first = self.day = int(self.np_random.integers(len(self.demand) - DAYS))
        self.on_hand, self.on_order, self.sold = 20.0, [10.0] * LEAD_TIME, 0.0
        return self.observe(), {}

    def observe(self):
        return {"on_hand": np.float32([self.on_hand]), "on_order": np.float32(self.on_order), "weekday": self.day % 7}

    def step(self, action):
        self.on_hand += self.on_order.pop(0)
        self.on_order.append(float(action[0]))
        sold = min(self.on_hand, self.demand[self.day])
        self.on_hand, self.sold, self.day = self.on_hand - sold, self.sold + sold, self.day + 1
        is_over = self.day - self.first == DAYS
        info = {"fill_rate": self.sold / self.demand[self.first : self.day].sum()} if is_over else {}
        return self.observe(), -0.1 * self.on_hand, False, is_over, info


def reorder(obs, mask, level=54.2):
    """Orders up to a level. This is about the lowest that fills 97% of demand."""
    return np.clip(level - obs["on_hand"] - obs["on_order"].sum(), 0, 40)
