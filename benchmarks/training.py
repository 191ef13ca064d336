"""Whole training runs. Time runs from the call that starts training to its return: compiling counts, imports do not.

Both sides take the same number of gradient steps on the same size of network. Where a peer would
take many minutes, `peer_steps` stops it early, and its speed over those first steps is compared
with canter's over the whole run.
"""

import os
import time
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

import canter
from benchmarks.envs import FACTORIES
from benchmarks.harness import Workload, seed
from canter.machine import usable_cores


@dataclass(frozen=True)
class Task:
    env: str
    algorithm: str
    steps: int
    num_envs: int
    settings: dict
    network: dict = field(default_factory=dict)
    normalize: bool = False
    peer_steps: int | None = None


def ppo(**settings):
    """Stable-Baselines3's defaults, then `settings`."""
    return {
        "learning_rate": 3e-4,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "clip_range": 0.2,
        "entropy_coef": 0.0,
        "anneal": False,
    } | settings


CARTPOLE = ppo(
    rollout_steps=32, minibatch_size=256, epochs=20, gamma=0.98, gae_lambda=0.8, learning_rate=1e-3, anneal=True
)
LUNAR = ppo(rollout_steps=1024, minibatch_size=64, epochs=4, gamma=0.999, gae_lambda=0.98, entropy_coef=0.01)
PENDULUM = ppo(rollout_steps=1024, minibatch_size=64, epochs=10, gamma=0.9, learning_rate=1e-3)
PONG = ppo(rollout_steps=128, minibatch_size=256, epochs=4)
DQN = {
    "learning_rate": 2.3e-3,
    "minibatch_size": 64,
    "buffer_size": 100_000,
    "warmup_steps": 1000,
    "rollout_steps": 256,
    "updates": 128,
    "target_interval": 10,
    "final_epsilon": 0.04,
    "exploration_fraction": 0.16,
    "gamma": 0.99,
    "n_steps": 1,
    "double": False,
}
SAC = {"learning_rate": 1e-3, "minibatch_size": 256, "warmup_steps": 100, "rollout_steps": 64, "updates": 64}
SAC |= {"n_steps": 1, "gamma": 0.99, "tau": 0.005}  # As Stable-Baselines3 has them.
WIDE = {"hidden": (256, 256), "activation": "relu"}
LSTM = {"hidden": (64,), "activation": "relu", "memory": 64}

TASKS = {
    "ppo-cartpole": Task("cartpole", "PPO", 100_000, 8, CARTPOLE),
    "ppo-lunar": Task("lunar", "PPO", 1_000_000, 16, LUNAR, peer_steps=65_536),
    "ppo-pendulum": Task("pendulum", "PPO", 200_000, 4, PENDULUM, peer_steps=40_960),
    "lstm-cartpole": Task("blind-cartpole", "PPO", 100_000, 8, CARTPOLE, LSTM, normalize=True, peer_steps=5_120),
    "ppo-pong": Task("pong", "PPO", 20_000, 8, PONG, {"hidden": ()}, peer_steps=8_192),
    "dqn-cartpole": Task("cartpole", "DQN", 50_000, 1, DQN, WIDE),
    "sac-pendulum": Task("pendulum", "SAC", 20_000, 1, SAC, WIDE, peer_steps=2_000),
}


def ours(task, **options):
    algorithm = getattr(canter, task.algorithm)(**task.settings)
    network = canter.Network(**{"memory": 0} | task.network)
    options = {"network": network, "num_envs": task.num_envs, "normalize": task.normalize, "eval_every": 0} | options
    with canter.Trainer(FACTORIES[task.env], algorithm, seed=seed(), **options) as trainer:
        summary = trainer.train(task.steps)
        figures = {"value": summary.steps / summary.seconds, "seconds": summary.seconds}
        return figures if task.env == "pong" else figures | {f"seed {seed()} returns": trainer.evaluate(20).mean}


def sb3_arguments(task):
    s, hidden = task.settings, list(task.network.get("hidden", (64, 64)))
    common = {
        "learning_rate": s["learning_rate"],
        "batch_size": s["minibatch_size"],
        "policy_kwargs": {"net_arch": hidden},
    }
    if task.algorithm == "PPO":

        def scheduled(value):
            return (lambda remaining: remaining * value) if s["anneal"] else value

        return common | {
            "learning_rate": scheduled(s["learning_rate"]),
            "clip_range": scheduled(s["clip_range"]),
            "n_steps": s["rollout_steps"],
            "n_epochs": s["epochs"],
            "gamma": s["gamma"],
            "gae_lambda": s["gae_lambda"],
            "ent_coef": s["entropy_coef"],
        }
    common |= {"learning_starts": s["warmup_steps"], "train_freq": s["rollout_steps"], "gradient_steps": s["updates"]}
    if task.algorithm == "SAC":
        return common | {"gamma": s["gamma"], "tau": s["tau"]}
    return common | {
        "buffer_size": s["buffer_size"],
        "target_update_interval": s["target_interval"],
        "exploration_final_eps": s["final_epsilon"],
        "exploration_fraction": s["exploration_fraction"],
    }


def peer(library, task, threads=1):
    import torch
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

    torch.set_num_threads(threads)
    envs, arguments = DummyVecEnv([FACTORIES[task.env]] * task.num_envs), sb3_arguments(task)
    if task.network.get("memory"):
        from sb3_contrib import RecurrentPPO

        arguments["policy_kwargs"] |= {"lstm_hidden_size": task.network["memory"], "activation_fn": torch.nn.ReLU}
        model = RecurrentPPO("MlpLstmPolicy", VecNormalize(envs, gamma=task.settings["gamma"]), seed=0, **arguments)
    else:
        policy = "CnnPolicy" if task.env == "pong" else "MlpPolicy"
        model = getattr(__import__(library), task.algorithm)(policy, envs, seed=0, **arguments)
    steps = task.steps if os.environ.get("WHOLE_RUNS") else task.peer_steps or task.steps
    start = time.perf_counter()
    model.learn(steps)
    seconds = time.perf_counter() - start
    figures = {"value": model.num_timesteps / seconds, "seconds": seconds}
    if steps < task.steps:
        return figures | {"first steps only:": model.num_timesteps}
    if task.env == "pong" or task.normalize:
        return figures
    return figures | {"return": evaluate_policy(model, VecMonitor(DummyVecEnv([FACTORIES[task.env]])), 20)[0]}


def rltools(task):
    """C++ with ReLU layers. Its compile, which comes before the call that trains, is not counted."""
    import gymnasium
    import rltools

    def make():
        return gymnasium.wrappers.RescaleAction(FACTORIES[task.env](), np.float32(-1), np.float32(1))

    s = task.settings
    state = rltools.PPO(
        make,
        enable_evaluation=False,
        GAMMA=s["gamma"],
        LAMBDA=s["gae_lambda"],
        ACTION_ENTROPY_COEFFICIENT=s["entropy_coef"],
        N_EPOCHS=s["epochs"],
        BATCH_SIZE=s["minibatch_size"],
        OPTIMIZER_ALPHA=s["learning_rate"],
        N_ENVIRONMENTS=task.num_envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=s["rollout_steps"],
        STEP_LIMIT=(rounds := -(-task.steps // (task.num_envs * s["rollout_steps"]))),
        EPISODE_STEP_LIMIT=200,
    ).State(0)
    start = time.perf_counter()
    while not state.step():
        pass
    seconds = time.perf_counter() - start
    env, total = make(), 0.0
    for episode in range(20):
        obs, over = env.reset(seed=episode)[0], False
        while not over:
            obs, reward, _, over, _ = env.step(np.clip(state.action(obs), -1, 1))
            total += reward
    return {"value": rounds * task.num_envs * s["rollout_steps"] / seconds, "seconds": seconds, "return": total / 20}


def workload(name, task):
    peers = {
        "sb3-contrib" if task.network.get("memory") else "Stable-Baselines3": partial(peer, "stable_baselines3", task)
    }
    if name in ("ppo-pong", "sac-pendulum"):
        peers["Stable-Baselines3, 2 threads"] = partial(peer, "stable_baselines3", task, threads=2)
    if name not in ("ppo-pong", "lstm-cartpole"):
        peers["SBX"] = partial(peer, "sbx", task)
    contenders = {"canter": partial(ours, task)} | peers
    if name == "ppo-lunar":
        # A lander costs more to step once it has learnt to land, so the main peer runs to the end.
        contenders["Stable-Baselines3"] = partial(peer, "stable_baselines3", replace(task, peer_steps=None))
        contenders["canter, overlap"] = partial(ours, task, overlap=True)
        contenders["canter on Ray"] = lambda: ours(task, workers=canter.Ray(min(usable_cores(), task.num_envs)))
    if name == "ppo-pendulum":
        peers["RLtools"] = contenders["RLtools"] = partial(rltools, task)
    if name == "lstm-cartpole":
        contenders["canter, no memory"] = partial(ours, replace(task, network=LSTM | {"memory": 0}))
    return Workload("steps/s", contenders, slow=frozenset(peers))


WORKLOADS = {name: workload(name, task) for name, task in TASKS.items()}
