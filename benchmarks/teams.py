"""A central critic against a plain one, and goals in hindsight against Stable-Baselines3's."""

import os
import time
from functools import partial

import gymnasium
import numpy as np
import pettingzoo

import canter
from benchmarks.harness import Workload, seed

SUCCESS, EPISODES, MOST_STEPS = 0.95, 100, 100_000


def spread(central, steps=400_000):
    """With `RUNS` set to a folder, the runs are kept there for `canter report`."""
    out = os.environ.get("RUNS") and f"{os.environ['RUNS']}/{'central' if central else 'plain'}-{seed()}"
    with canter.Trainer("mpe/simple_spread-v4", canter.PPO(central_critic=central), seed=seed(), out=out) as run:
        run.train(steps)
        return {"value": run.evaluate(200, best=True).mean}


class Harvest(pettingzoo.ParallelEnv):
    """Two farmers each follow a cue, for a small gain. The weather, which only the state shows, pays far more."""

    possible_agents, DAYS, CUES = ("a", "b"), 10, 5

    def __init__(self):
        self.metadata, self.state_space = {}, gymnasium.spaces.Box(-np.inf, np.inf, (2,))

    def observation_space(self, agent):
        return gymnasium.spaces.Discrete(self.CUES)

    action_space = observation_space

    def state(self):
        return np.float32([self.weather, self.weather * (self.DAYS - self.day)])

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.day, self.weather, self.right = list(self.possible_agents), 0, self.rng.normal(0, 10), 0
        return self.show(), {}

    def show(self):
        self.cues = dict(zip(self.possible_agents, self.rng.integers(self.CUES, size=2), strict=True))
        return self.cues

    def step(self, actions):
        right = sum(actions[agent] == cue for agent, cue in self.cues.items()) / 2
        self.day, self.right = self.day + 1, self.right + right
        self.agents, each = self.agents * (self.day < self.DAYS), partial(dict.fromkeys, actions)
        return (
            self.show(),
            each(self.weather + right),
            each(not self.agents),
            each(False),
            each({"right": self.right / self.DAYS}),
        )


def harvest(central):
    """The share of cues that the policy follows in training, after 30,000 steps."""
    with canter.Trainer(Harvest, canter.PPO(central_critic=central), seed=seed(), info_keys=["right"]) as run:
        return {"value": 100 * run.train(30_000).info["right"]}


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
    name: Workload(unit, {"canter": partial(task, False), "central critic": partial(task, True)}, seeds=3)
    for name, unit, task in (("team-spread", "return", spread), ("team-harvest", "% right", harvest))
} | {
    "her-maze": Workload(
        "s", {"canter": in_canter, "Stable-Baselines3": in_stable_baselines}, frozenset(["Stable-Baselines3"]), seeds=3
    ),
}
