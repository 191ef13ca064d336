"""`python -m benchmarks.solve LIBRARY TASK SEED START`: trains until the policy is good, and prints how long that took.

It imports only what a user's own script would, since imports count.
"""

import json
import sys
import time
from dataclasses import dataclass, field

import gymnasium


@dataclass(frozen=True)
class Task:
    """Attributes:
    steps: The Zoo's budget. The peer stops there, and canter at `OVERRUN` times that. Both stop at `MOST_SECONDS`.
    zoo: The RL Baselines3 Zoo's settings for this env, where they are not Stable-Baselines3's defaults.
    """

    env: str
    algorithm: str
    threshold: float
    steps: int
    zoo: dict = field(default_factory=dict)


def annealed(value):
    return lambda remaining: remaining * value


OVERRUN, MOST_SECONDS = 10, 1200
CARTPOLE = {"n_envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
CARTPOLE |= {"learning_rate": annealed(1e-3), "clip_range": annealed(0.2)}
ACROBOT = {"n_envs": 16, "n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94, "normalize": True}
LUNAR = {"n_envs": 16, "n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}
LUNAR_DQN = {"learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000, "learning_starts": 0}
LUNAR_DQN |= {"target_update_interval": 250, "train_freq": 4, "gradient_steps": -1}
LUNAR_DQN |= {"exploration_fraction": 0.12, "exploration_final_eps": 0.1, "policy_kwargs": {"net_arch": [256, 256]}}
DOORKEY = {"n_envs": 8, "n_steps": 128, "learning_rate": 2.5e-4, "normalize": True}
TASKS = {
    "solve-cartpole": Task("CartPole-v1", "PPO", 475, 100_000, CARTPOLE),
    "solve-acrobot": Task("Acrobot-v1", "PPO", -100, 1_000_000, ACROBOT),
    "solve-lunar": Task("LunarLander-v3", "PPO", 200, 1_000_000, LUNAR),
    "solve-lunar-dqn": Task("LunarLander-v3", "DQN", 200, 100_000, LUNAR_DQN),
    "solve-pendulum": Task("Pendulum-v1", "SAC", -200, 20_000, {"learning_rate": 1e-3}),
    "solve-cheetah": Task("HalfCheetah-v5", "SAC", 3000, 1_000_000, {"learning_starts": 10_000}),
    "solve-doorkey": Task("minigrid:MiniGrid-DoorKey-5x5-v0", "PPO", 0.9, 100_000, DOORKEY),
    # No default was chosen with these in view.
    "held-out-ppo": Task("InvertedDoublePendulum-v5", "PPO", 9000, 200_000),
    "held-out-dqn": Task("minigrid:MiniGrid-Empty-Random-6x6-v0", "DQN", 0.9, 20_000),
    "held-out-sac": Task("Reacher-v5", "SAC", -5, 30_000),
}


class Clock:
    """Evaluates whenever the time since the first update has grown by 8%, and stands still meanwhile.

    Attributes:
        first_update: The seconds from the start to the end of the first update, once that has come.
    """

    def __init__(self, start, threshold):
        self.start, self.threshold, self.due, self.solved, self.first_update = start, threshold, 0.0, False, None

    @property
    def seconds(self):
        return time.time() - self.start

    def goes_on(self, evaluate, has_updated):
        if not has_updated:
            return True
        seconds = self.seconds
        self.first_update = self.first_update or seconds
        if seconds >= self.due:
            self.solved = evaluate() >= self.threshold
            self.start, self.due = time.time() - seconds, seconds + 0.08 * (seconds - self.first_update)
        return not self.solved and seconds < MOST_SECONDS


def trainer_for(task, seed, algorithm=None, **settings):
    import canter

    obs_keys = ["image", "direction"] if "MiniGrid" in task.env else None
    algorithm = algorithm or getattr(canter, task.algorithm)()
    return canter.Trainer(task.env, algorithm, seed=seed, total_steps=task.steps, obs_keys=obs_keys, **settings)


def ours(task, seed, clock):
    def goes_on(trainer, progress):
        return clock.goes_on(lambda: trainer.evaluate(10).mean, "updates" in progress.metrics)

    with trainer_for(task, seed) as trainer:
        trainer.train(OVERRUN * task.steps, goes_on)
        return clock.seconds, trainer.steps


def stable_baselines(task, seed, clock):
    import stable_baselines3
    import torch
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize, sync_envs_normalization

    torch.set_num_threads(1)
    settings = dict(task.zoo)
    count, normalize = settings.pop("n_envs", 1), settings.pop("normalize", False)

    def make():
        env = gymnasium.make(task.env)
        return sys.modules["minigrid"].wrappers.FlatObsWrapper(env) if "MiniGrid" in task.env else env

    def make_many(count, **options):
        envs = VecMonitor(DummyVecEnv([make] * count))
        return VecNormalize(envs, **options) if normalize else envs

    def evaluate():
        if not tests:
            tests.append(make_many(10, training=False))
        sync_envs_normalization(envs, tests[0])
        tests[0].seed(1000)
        return evaluate_policy(model, tests[0], 10)[0]

    envs, tests = make_many(count), []
    model = getattr(stable_baselines3, task.algorithm)("MlpPolicy", envs, seed=seed, **settings)
    model.learn(task.steps, lambda *_: clock.goes_on(evaluate, model._n_updates > 0))
    return clock.seconds, model.num_timesteps


if __name__ == "__main__":
    library, name, seed, start = sys.argv[1:]
    clock = Clock(float(start), TASKS[name].threshold)
    seconds, steps = {"canter": ours, "sb3": stable_baselines}[library](TASKS[name], int(seed), clock)
    figures = {"seconds": seconds, "first update": clock.first_update, "steps": steps, "solved": bool(clock.solved)}
    print("\n" + json.dumps(figures))
