"""Whether the env's units matter: the steps to a threshold in odd units, over those in the env's own."""

import math
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import gymnasium
import numpy as np
from gymnasium import spaces

import canter
from benchmarks.harness import Workload

UNITS = {  # What the first and last fields of the observation are multiplied by, and the rewards.
    "plain": None,
    "large rewards": (1e-4, 1e6, 1e6),
    "small rewards": (1e6, 1e-4, 1e-4),
}
TASKS = {  # The threshold, the steps between evaluations, and the most steps.
    ("PPO", "CartPole-v1"): (475, 2048, 200_000),
    ("PPO", "Acrobot-v1"): (-100, 2048, 300_000),
    ("DQN", "CartPole-v1"): (475, 2048, 150_000),
    ("DQN", "Acrobot-v1"): (-100, 2048, 200_000),
    ("SAC", "Pendulum-v1"): (-200, 1024, 30_000),
    ("SAC", "InvertedPendulum-v5"): (950, 1024, 50_000),
    ("TD3", "Pendulum-v1"): (-200, 1024, 30_000),
    ("TD3", "InvertedPendulum-v5"): (950, 1024, 50_000),
}


class InOtherUnits(gymnasium.Wrapper):
    """Each field has a scale of its own, and is shifted by a million times that. A constant field is added."""

    def __init__(self, name, first, last, reward_scale):
        super().__init__(gymnasium.make(name))
        self.scale, self.reward_scale = np.geomspace(first, last, self.observation_space.shape[0]), reward_scale
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(self.scale) + 1,), np.float64)

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return self.convert(obs), info

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return self.convert(obs), reward * self.reward_scale, *rest

    def convert(self, obs):
        return np.append((obs.astype(np.float64) + 1e6) * self.scale, 1e5)


def steps_to_threshold(algorithm, name, units, seed):
    """Until the mean of 10 deterministic episodes reaches it, on the defaults. Infinite if it never does."""
    threshold, every, most = TASKS[algorithm, name]
    env, scale = (partial(InOtherUnits, name, *UNITS[units]), UNITS[units][2]) if UNITS[units] else (name, 1)
    options = {"workers": 0, "seed": seed, "eval_every": every}
    with canter.Trainer(env, getattr(canter, algorithm)(), **options) as trainer:
        trainer.train(most, lambda _, now: not (now.evaluation and now.evaluation.mean / scale >= threshold))
        return trainer.steps if trainer.steps < most else math.inf


def median_steps(algorithm, name, units):
    """Nothing here is timed, so the seeds run side by side."""
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as processes:
        steps = list(processes.map(partial(steps_to_threshold, algorithm, name, units), range(3)))
    return {"value": statistics.median(steps), **{f"seed {seed}:": own for seed, own in enumerate(steps)}}


WORKLOADS = {
    f"units-{algorithm}-{name.partition('-')[0]}".lower(): Workload(
        "steps",
        {"canter" if units == "plain" else units: partial(median_steps, algorithm, name, units) for units in UNITS},
        rounds=1,
    )
    for algorithm, name in TASKS
}
