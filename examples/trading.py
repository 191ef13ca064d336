"""A whole trading study. With the argument `slow` or `mended`, the story that docs/slow-env.md tells instead."""

import subprocess
import sys
from functools import partial
from pathlib import Path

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


class Backtest(gymnasium.Env):
    """Episodes of 100 rows from one stretch of the table. A change of position costs a fee."""

    observation_space = spaces.Box(-np.inf, np.inf, (8,))
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, rows=(0, 60_000), fee=0.1):
        self.table, self.fee = market(100_000)[slice(*rows)], fee

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = int(self.np_random.integers(len(self.table) - 100))
        self.last_row, self.position, self.profit, self.trades = self.row + 100, 0, 0.0, 0
        return self.observe(), {}

    def step(self, action):
        self.row += 1
        gain = float(action * self.table[self.row, 0] - self.fee * abs(action - self.position))
        self.profit, self.trades, self.position = self.profit + gain, self.trades + (action != self.position), action
        reward = gain if gain > 0 else 1.5 * gain  # Losses weigh more, so the return is not the profit.
        return self.observe(), reward, False, self.row == self.last_row, {"profit": self.profit, "trades": self.trades}

    def observe(self):
        return np.float32([*self.table[self.row], self.position])


def study(out: Path, trials: int = 10, steps: int = 40_000) -> float:
    """Tunes, trains three seeds, picks by profit on held-out rows, fine-tunes on later rows, and writes a trace."""
    scoring = {"info_keys": ("profit", "trades"), "best_by": "profit", "eval_episodes": 20}
    held_out = {"eval_env_kwargs": {"rows": (60_000, 70_000)}, **scoring}
    tuning = canter.tune(Backtest, trials=trials, steps=steps, out=out / "tuning", finalists=2, **held_out)
    print(f"Tuning took the held-out profit from {tuning.untuned_score:.1f} to {tuning.score:.1f}")

    profits = {}
    for seed in (10, 11, 12):
        folder, run = out / f"seed-{seed}", {"seed": seed, "eval_every": steps // 10}
        with canter.Trainer(Backtest, tuning.algorithm, out=folder, **run, **held_out) as trainer:
            trainer.train(steps)
        with canter.load(best := folder / "best.safetensors", Backtest) as trainer:
            profits[best] = trainer.evaluate(100).score("profit")
        print(f"Seed {seed}: a profit of {profits[best]:.1f} on held-out rows")

    # Later rows, on which the fee has risen. The last 10,000 play no part in any choice.
    later = {"env_kwargs": {"rows": (70_000, 85_000), "fee": 0.4}, "eval_env_kwargs": {"rows": (85_000, 90_000)}}
    test, best = partial(Backtest, (90_000, 100_000), 0.4), max(profits, key=profits.get)
    folder = out / "fine-tuned"
    with canter.Trainer(Backtest, start_from=best, out=folder, eval_every=steps // 10, **later, **scoring) as trainer:
        before = trainer.evaluate(50, env=test).score("profit")
        trainer.train(steps)
    with canter.load(folder / "best.safetensors", Backtest) as trainer:
        after = trainer.evaluate(50, env=test, trace=out / "trace.csv").score("profit")
    print(f"Fine-tuning took the profit on the last rows from {before:.1f} to {after:.1f}. See {out / 'trace.csv'}")
    subprocess.run([sys.executable, "-m", "canter", "report", str(out)], check=True)
    return after - before


if __name__ == "__main__" and {"slow", "mended"} & set(sys.argv):
    with trainer(SlowTrading if "slow" in sys.argv else MendedTrading) as run:
        run.train(
            5_000_000, lambda _, progress: print(f"{progress.steps:,} steps, {progress.steps_per_second:,.0f} a second")
        )
elif __name__ == "__main__":
    study(Path(sys.argv[1] if sys.argv[1:] else "studies/trading"))
