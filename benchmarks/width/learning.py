"""Constraints, demonstrations, offline training, self-play and a study, each beside the same training without it."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import canter
from benchmarks.harness import Workload
from benchmarks.width.common import NOISE, SIZES, command_seconds

LOGS = {"small": 2000, "large": 100_000}
GAMES = {"small": "classic/tictactoe-v3", "large": "classic/connect_four-v3"}
STUDIES = {"small": (4, 10_000), "large": (8, 100_000)}


def ppo():
    """Its rate is set, so that a feature does not change canter's other choices."""
    return canter.PPO(gamma=0.99, learning_rate=5e-4)


def round_seconds(trainer, rounds):
    """Leaves out what a call of `train` does before its first round and after its last."""
    ends = []

    def goes_on(*_):
        ends.append(time.perf_counter())
        return len(ends) <= rounds

    trainer.train(10**9 - trainer.steps, goes_on)
    return (ends[-1] - ends[0]) / rounds


def slowdown(trainer, plain, rounds, turns):
    """The two take turns, and the other one's workers sleep."""
    with trainer, plain:
        ratios = [round_seconds(trainer, rounds) / round_seconds(plain, rounds) for _ in range(turns + 1)]
    return 100 * (statistics.median(ratios[1:]) - 1)


def constraint():
    """The limit is far off, so both runs learn alike."""
    make = partial(canter.Trainer, "HalfCheetah-v5", ppo(), eval_every=0)
    return {"value": slowdown(make(constraints=["mean(x_velocity) <= 50"]), make(), 10, 15)}


def log_of(size, policy=None):
    """Gives a policy's play, or random play, as a dataset, and the settings of a trainer that fits it."""
    numbers, hidden = SIZES[size]
    with canter.Collector(NOISE, policy, env_kwargs={"size": numbers}, num_envs=10, workers=0) as collector:
        data = canter.Dataset.read([collector.collect(LOGS[size] // 10)])
    return data, {"env_kwargs": {"size": numbers}, "network": canter.Network(hidden=hidden, memory=0), "eval_every": 0}


def demonstrations(size):
    """Each gradient step also has a minibatch of the demonstrations, which is half as large as PPO's own."""
    data, settings = log_of(size, lambda obs: np.zeros(len(obs), int))  # A teacher that is beaten would be dropped.
    start = time.perf_counter()
    taught = canter.Trainer(NOISE, ppo(), demonstrations=data, total_steps=10**9, **settings)
    taught.train(1)
    first = time.perf_counter() - start
    plain = canter.Trainer(NOISE, ppo(), **settings)
    return {"value": slowdown(taught, plain, 2, 5), "s to clone and take a round": first}


def offline(size):
    """The peer is DQN's gradient step on as many rows. It trains one network, where IQL trains four."""
    data, settings = log_of(size)
    dqn = canter.DQN(minibatch_size=256, updates=250, rollout_steps=1, warmup_steps=1, n_steps=1, learning_rate=1e-3)
    figures = {}
    for name, algorithm in {"value": canter.IQL(), "BC": canter.BC(), "DQN": dqn}.items():
        given = {"workers": 0} if algorithm is dqn else {"demonstrations": data}
        with canter.Trainer(NOISE, algorithm, **settings | given) as trainer:
            figures[name] = 1e6 * round_seconds(trainer, 2) / 250
    return figures


def self_play(size):
    """The same network and settings, with one policy in both seats and no league."""
    league = canter.Trainer(GAMES[size], total_steps=10**9, eval_every=0)
    league.train(1)
    run = league.settings
    plain = canter.Trainer(GAMES[size], run.algorithm, network=run.network, self_play=False, eval_every=0)
    return {"value": slowdown(league, plain, 2, 5)}


def study(size):
    trials, steps = STUDIES[size]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        ended = canter.tune(
            "Acrobot-v1", trials=trials, steps=steps, out=Path(folder) / "a", final_seeds=0
        ).study.trials
        figures = {"value": time.perf_counter() - start}
        figures["s of training"] = sum(trial.user_attrs["training_seconds"] for trial in ended)
        flags = "--trials", trials, "--steps", steps, "--final-seeds", 0, "--out", Path(folder) / "a"
        return figures | {"s for the command to open it and finish": command_seconds("tune", "Acrobot-v1", *flags)}


FEATURES = {"demonstrations": demonstrations, "offline": offline, "self-play": self_play, "study": study}
UNITS = {"offline": "µs", "study": "s"}
WORKLOADS = {"constraint": Workload("% slower", {"canter": constraint})} | {
    f"{name}-{size}": Workload(UNITS.get(name, "% slower"), {"canter": partial(feature, size)}, rounds=1)
    for name, feature in FEATURES.items()
    for size in SIZES
}
