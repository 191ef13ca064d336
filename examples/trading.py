"""A trading env over a table of a million rows, in a slow form and a mended one. docs/slow-env.md tells its story."""

import sys
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces

import canter


def market(rows: int = 1_000_000) -> np.ndarray:
    """Seven columns of noise. The first is the price's move, and the second hints at the next move."""
    table = np.random.default_rng(0).standard_normal((rows, 7), np.float32)
    table[:-1, 1] += table[1:, 0]
    return table


class Trading(gymnasium.Env):
    """Go short, flat or long on each row. The reward is the profit, less a little for its volatility so far."""

    observation_space = spaces.Box(-np.inf, np.inf, (7,))
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, table=None):
        self.table = market() if table is None else table

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = int(self.np_random.integers(len(self.table) // 10))
        self.forget()
        return self.table[self.row], {}

    def step(self, action):
        self.row += 1
        profit = float(action * self.table[self.row, 0])
        return self.table[self.row], profit - 0.01 * self.volatility(profit), False, self.row == len(self.table) - 1, {}


class SlowTrading(Trading):
    def forget(self):
        self.net_worths = [0.0]

    def volatility(self, profit):
        self.net_worths.append(self.net_worths[-1] + profit)
        profits = np.diff(self.net_worths)
        return float(profits.std())


class MendedTrading(Trading):
    def forget(self):
        self.count, self.mean, self.squares = 0, 0.0, 0.0

    def volatility(self, profit):
        """The same number from running totals, by Welford's method."""
        self.count += 1
        surprise = profit - self.mean
        self.mean += surprise / self.count
        self.squares += surprise * (profit - self.mean)
        return (self.squares / self.count) ** 0.5


def trainer(env=MendedTrading, **options) -> canter.Trainer:
    return canter.Trainer(
        partial(env, market()),  # All 24 envs read the one table.
        canter.PPO(rollout_steps=1024, minibatch_size=24 * 1024, epochs=4, gamma=0.9),
        network=canter.Network(hidden=(64,), memory=64, layer_norm=True),
        num_envs=24,
        **options,
    )


if __name__ == "__main__":
    with trainer(SlowTrading if "slow" in sys.argv else MendedTrading) as run:
        run.train(
            5_000_000, lambda _, progress: print(f"{progress.steps:,} steps, {progress.steps_per_second:,.0f} a second")
        )
