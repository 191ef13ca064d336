"""A central critic against a plain one, and goals in hindsight against Stable-Baselines3's."""

import os
import time
from functools import partial

import gymnasium

import canter
from benchmarks.harness import Workload, seed

SUCCESS, EPISODES, MOST_STEPS = 0.95, 100, 100_000


def spread(central, gamma, steps=400_000):
    """With `RUNS` set to a folder, the runs are kept there for `canter report`."""
    out = os.environ.get("RUNS") and f"{os.environ['RUNS']}/{'central' if central else 'plain'}-{gamma}-{seed()}"
    algorithm = canter.PPO(central_critic=central, epochs=4, gamma=gamma)
    with canter.Trainer("mpe/simple_spread-v4", algorithm, seed=seed(), out=out) as run:
        summary = run.train(steps)
        score = run.evaluate(200).mean
    return {"value": summary.steps / summary.seconds, "return": score, f"seed {seed()}:": score}


def maze():
    """An episode ends at the goal, or after 300 steps."""
    return gymnasium.make("gymnasium_robotics:PointMaze_UMaze-v3", continuing_task=False)


def in_canter():
    """Seconds of training, compiling included, until that share of deterministic episodes reaches the goal."""
    seconds = 0.0
    with canter.Trainer(maze, canter.SAC(her=4), seed=seed(), total_steps=MOST_STEPS, workers=0) as trainer:
        while trainer.steps < MOST_STEPS:
            seconds += trainer.train(2000).seconds
            if succeeds(lambda obs: trainer.policy.act(obs)[0]):
                return {"value": seconds, "steps": trainer.steps}
    raise RuntimeError(f"not solved in {MOST_STEPS:,} steps")


def in_stable_baselines(give_up=600):
    """With the RL Zoo's settings for FetchReach, which has none for the mazes."""
    import torch
    from stable_baselines3 import SAC, HerReplayBuffer

    torch.set_num_threads(1)
    settings = {"learning_rate": 1e-3, "gamma": 0.95, "learning_starts": 1000, "policy_kwargs": {"net_arch": [64, 64]}}
    model, seconds = SAC("MultiInputPolicy", maze(), replay_buffer_class=HerReplayBuffer, seed=seed(), **settings), 0.0
    while seconds < give_up:
        start = time.perf_counter()
        model.learn(2000, reset_num_timesteps=False)
        seconds += time.perf_counter() - start
        if succeeds(lambda obs: model.predict(obs, deterministic=True)[0]):
            return {"value": seconds, "steps": model.num_timesteps}
    return {"value": seconds, "not solved after steps:": model.num_timesteps}


def succeeds(act):
    env, failures = maze(), 0
    for episode in range(EPISODES):
        obs, terminated, truncated = env.reset(seed=10**6 + episode)[0], False, False
        while not (terminated or truncated):
            obs, _, terminated, truncated, _ = env.step(act(obs))
        if (failures := failures + (not terminated)) > round((1 - SUCCESS) * EPISODES):
            return False
    return True


WORKLOADS = {
    name: Workload("steps/s", {"canter": partial(spread, True, gamma), "plain critic": partial(spread, False, gamma)})
    for name, gamma in (("central-critic", 0.99), ("central-critic-0.9", 0.9))
} | {
    "her-maze": Workload(
        "s", {"canter": in_canter, "Stable-Baselines3": in_stable_baselines}, frozenset(["Stable-Baselines3"]), seeds=3
    ),
}
