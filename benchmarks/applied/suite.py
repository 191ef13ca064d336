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
# These were picked beforehand, and had no part in any default. `floor` gives their second numbers.
HELD_OUT = {"reactor": (20, -23.54), "insulin": (8, 160.9), "highway": (30, 20.73)}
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


def floor(env, episodes):
    """The mean return of random play or, if that is better, of the best of some constant actions."""
    (space := env.action_space).seed(0)
    is_discrete, shares = hasattr(space, "n"), (0, 1 / 8192, 1 / 2048, 1 / 512, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
    actions = range(space.n) if is_discrete else [space.low + share * (space.high - space.low) for share in shares]
    acts = [lambda obs, state, action=action: (action, None) for action in actions]
    return max(mean_return(env, act, episodes) for act in [*acts, lambda obs, state: (space.sample(), None)])


def score(name, corrects):
    """`better` and `worse` are 1 if that is canter's verdict against the rule, on 50 further episodes."""
    module, (episodes, zero) = importlib.import_module(f"benchmarks.applied.{name}"), (SUITE | HELD_OUT)[name]
    make_test = getattr(module, "make_test", module.make)
    with canter.Trainer(module.make, seed=seed(), base_policy=module.rule if corrects else None) as trainer:
        summary, policy = trainer.train(time=SECONDS), trainer.best_policy
        figures = {"steps": summary.steps, "best at": summary.best_steps}
        # There is nothing to compare if the best policy is the rule itself, or if every episode is the same.
        if corrects and (summary.best_steps or trainer.settings.is_trimmed) and episodes > 1:
            verdict = trainer.evaluate(best=True, env=make_test).versus_baseline.verdict
            figures |= {word: float(verdict == word) for word in ("better", "worse")}
    env = make_test()
    ours, theirs = (mean_return(env, act, episodes) for act in (policy.act, partial(follow, module.rule)))
    return {"value": (ours - zero) / (theirs - zero), "return": ours, "rule": theirs, **figures}


WORKLOADS = {
    f"{'applied' if name in SUITE else 'unseen-applied'}-{name}": Workload(
        "score", {"canter": partial(score, name, False), "base_policy": partial(score, name, True)}, seeds=3
    )
    for name in SUITE | HELD_OUT
}
