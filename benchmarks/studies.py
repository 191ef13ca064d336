"""Tuning: what it adds to its trials' training, and what it gains. And what logging info keys costs."""

import statistics
import tempfile
import time
from functools import partial

import gymnasium

import canter
from benchmarks.envs import FACTORIES
from benchmarks.harness import Workload

STEPS = 100_000
SPACE = {
    "learning_rate": {"low": 1e-4, "high": 3e-3, "log": True},
    "gamma": {"low": 0.95, "high": 0.999},
    "entropy_coef": {"low": 1e-5, "high": 0.05, "log": True},
    "clip_range": {"low": 0.1, "high": 0.4},
}
KEYS = ("a", "b", "c", "d", "e")


def overhead(trials=20):
    """From the call to its return, with compiling, evaluations and the database, but no runs on fresh seeds."""
    tune = canter.tune
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        study = tune("CartPole-v1", trials=trials, steps=STEPS, out=out, space=SPACE, final_seeds=0).study
        seconds = time.perf_counter() - start
        training = sum(trial.user_attrs["training_seconds"] for trial in study.trials)
        pruned = sum(trial.state.name == "PRUNED" for trial in study.trials)
    return {"value": 60 * trials / seconds, "× their training time": seconds / training, "pruned": pruned}


def optuna_over_stable_baselines(trials=2):
    """With canter's other defaults, and as many evaluations. Neither side prunes any of its first five trials."""
    import optuna
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    with canter.Trainer("CartPole-v1", canter.PPO(learning_rate=1e-3), workers=0) as trainer:
        ours = trainer.settings.algorithm

    def objective(trial):
        settings = {name: trial.suggest_float(name, **own) for name, own in SPACE.items()}
        settings |= {"ent_coef": settings.pop("entropy_coef"), "gae_lambda": ours.gae_lambda, "n_epochs": ours.epochs}
        envs = make_vec_env("CartPole-v1", 16)
        model = PPO("MlpPolicy", envs, n_steps=ours.rollout_steps, batch_size=ours.minibatch_size, **settings)
        for quarter in (2, 3, 4):
            model.learn(STEPS * quarter // 4 - model.num_timesteps, reset_num_timesteps=False)
            trial.report(score := evaluate_policy(model, make_vec_env("CartPole-v1", 10), 10)[0], quarter)
        return score

    start = time.perf_counter()
    optuna.create_study(direction="maximize").optimize(objective, trials)
    return {"value": 60 * trials / (time.perf_counter() - start), "first trials only:": trials}


def gain():
    with tempfile.TemporaryDirectory() as out:
        tuning = canter.tune("HalfCheetah-v5", trials=16, steps=STEPS, out=out, finalists=2, eval_episodes=4)
    return {"value": tuning.score, "untuned": tuning.untuned_score, **tuning.settings}


class WithInfo(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, dict.fromkeys(KEYS, reward)


def info_keys(turns=60):
    """The same run twice, a round each in turn. Both envs give the infos, and both runs write their folders."""
    with tempfile.TemporaryDirectory() as out:
        make = partial(
            canter.Trainer, lambda: WithInfo(FACTORIES["lunar"]()), total_steps=10**9, checkpoint_every=10**9
        )
        with make(out=f"{out}/keys", info_keys=KEYS) as logging, make(out=f"{out}/plain") as plain:

            def seconds(trainer):
                speeds = []
                trainer.train(1, lambda _, progress: speeds.append(progress.steps_per_second))
                return 1 / speeds[0]

            ratios = [seconds(logging) / seconds(plain) for _ in range(turns)]
    return {"value": 100 * (statistics.median(ratios[1:]) - 1)}


WORKLOADS = {
    "tune-overhead": Workload(
        "trials/min", {"canter": overhead, "Optuna over Stable-Baselines3": optuna_over_stable_baselines}, rounds=1
    ),
    "tune-cheetah": Workload("return", {"canter": gain}, rounds=1),
    "info-keys": Workload("% more time", {"canter": info_keys}),
}
