"""A minute of training on each applied env, with nothing set and on top of its rule.

A score runs from the better of random play and the best constant action, at 0, to the rule, at 1. The rule and the
policy play the same seeds in a plain loop, apart from canter's own evaluations.
"""

import importlib
import random
import statistics
from functools import partial

import numpy as np

import canter
from benchmarks.harness import Workload, seed

# The episodes to score on, and the mean return that counts as 0 on those.
SUITE = {
    "battery": (40, -108_617),
    "jobshop": (60, -999.4),
    "charging": (10, -6268),
    "flight": (20, 62),
    "supply": (40, 328),
    "wireless": (15, -41.0),
    "motor": (12, -11.74),
    "greenhouse": (1, -23.9),
}
FIRST_SEED, SECONDS = 10_000, 60


def mean_return(env, act, episodes):
    """`act(obs, state)` returns an action and the next state, which is None at the start of an episode."""
    returns = []
    for number in range(FIRST_SEED, FIRST_SEED + episodes):
        np.random.seed(number)
        random.seed(number)
        (obs, _), state, total, is_over = env.reset(seed=number), None, 0.0, False
        while not is_over:
            action, state = act(obs, state)
            obs, reward, terminated, truncated, _ = env.step(action)
            total, is_over = total + float(np.sum(reward)), terminated or truncated
        returns.append(total)
    return statistics.fmean(returns)


def follow(rule, obs, playing):
    playing = playing or (rule() if isinstance(rule, type) else rule)
    return playing(obs, None), playing


def score(name, corrects):
    module, (episodes, floor) = importlib.import_module(f"benchmarks.applied.{name}"), SUITE[name]
    with canter.Trainer(module.make, seed=seed(), base_policy=module.rule if corrects else None) as trainer:
        summary, policy = trainer.train(time=SECONDS), trainer.best_policy
    env = getattr(module, "make_test", module.make)()
    ours, theirs = (mean_return(env, act, episodes) for act in (policy.act, partial(follow, module.rule)))
    figures = {"return": ours, "rule": theirs, "steps": summary.steps, "best at": summary.best_steps}
    return {"value": (ours - floor) / (theirs - floor), **figures}


WORKLOADS = {
    f"applied-{name}": Workload(
        "score", {"canter": partial(score, name, False), "base_policy": partial(score, name, True)}, seeds=3
    )
    for name in SUITE
}
