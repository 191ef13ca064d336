"""Evaluation returns with default settings, over three seeds."""

import statistics
from functools import partial

import canter
from benchmarks.harness import Workload

# The algorithm, the env, its arguments and the steps.
TASKS = {
    "ppo-cartpole": ("PPO", "CartPole-v1", {}, 100_000),
    "ppo-acrobot": ("PPO", "Acrobot-v1", {}, 200_000),
    "ppo-pendulum": ("PPO", "Pendulum-v1", {}, 300_000),
    "ppo-lunar": ("PPO", "LunarLander-v3", {}, 1_500_000),
    "dqn-cartpole": ("DQN", "CartPole-v1", {}, 150_000),
    "dqn-acrobot": ("DQN", "Acrobot-v1", {}, 200_000),
    "dqn-lunar": ("DQN", "LunarLander-v3", {}, 500_000),
    "sac-pendulum": ("SAC", "Pendulum-v1", {}, 20_000),
    "sac-lunar": ("SAC", "LunarLander-v3", {"continuous": True}, 200_000),
}


def returns(algorithm, env, env_kwargs, steps):
    """Of the final policy, over 20 episodes."""
    by_seed = {}
    for seed in range(3):
        with canter.Trainer(env, getattr(canter, algorithm)(), env_kwargs=env_kwargs, seed=seed) as trainer:
            trainer.train(steps)
            by_seed[f"seed {seed}:"] = trainer.evaluate(20).mean
    return {"value": statistics.median(by_seed.values()), **by_seed}


WORKLOADS = {
    f"return-{name}": Workload("", {"canter": partial(returns, *task)}, rounds=1) for name, task in TASKS.items()
}
