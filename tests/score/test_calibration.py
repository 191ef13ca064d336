"""On envs whose truth is known, false verdicts are rare and true ones are found."""

import dataclasses
from collections import Counter
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import canter
from canter.collect.fixed_players import Script
from canter.score.evaluator import Evaluator
from canter.score.objective import Objective
from canter.score.verdicts import Difference

DRAWS, MOST_FALSE, LEAST_POWER = 400, 0.085, 0.8

# The true means are 0.05, 0.012, 1 and 0, so the policy breaks each of these by a little.
BROKEN = ["crashed <= 0.045", "tripped <= 0.01", "loss <= 0.95", "noise <= -0.01"]
KEPT = "failed <= 0.1"  # The true rate is 0.01.
EQUAL = ["crashed", "loss", "noise", "insured"]


class Lottery(gymnasium.Env):
    """One step. Each action has luck of its own, and both have the same mean in every info key but `gain`."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, number):
        self.rng, self.day = np.random.default_rng(number), 0

    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        return 0, {}

    def step(self, action):
        chance, normal = self.rng.random((2, 4))[action], self.rng.standard_normal((2, 3))[action]
        info = {
            "crashed": chance[0] < 0.05,
            "tripped": chance[1] < 0.012,
            "failed": chance[2] < 0.01,
            "loss": np.exp(1.5 * normal[0] - 1.125),  # Log-normal, with a skewness of 33.
            "noise": normal[1],
            "insured": -20.0 * (chance[3] < 0.05) if action else -1.0,  # A rare loss, against its fair premium.
            "gain": normal[2] + 0.5 * action,
        }
        return 0, normal[1] + self.season(), True, False, info

    def season(self):
        return 0.0


class Calendar(Lottery):
    """It ignores its seed and plays the next day, whose season slowly changes the return."""

    def reset(self, *, seed=None, options=None):
        self.day += 1
        return 0, {}

    def season(self):
        return 3 * np.sin(2 * np.pi * self.day / 365)


def shares_of_verdicts(env, episodes):
    """By constraint or measure, and by verdict. The policy takes action 1, and its baseline action 0."""
    envs = [partial(env, number) for number in range(max(episodes // 10, 1))]  # More envs play many episodes sooner.
    run = canter.Run(env=envs, constraints=[*BROKEN, KEPT], info_keys=[*EQUAL, "gain"])
    evaluator, counts = Evaluator(run, 0), Counter()
    players, baseline = evaluator.alone(Script("one", lambda obs, mask: 1)), Script("zero", lambda obs, mask: 0)
    for seed in range(DRAWS):
        evaluator.run = dataclasses.replace(run, seed=seed)
        ours = Objective(run).evaluate(evaluator, players, episodes, baseline=baseline)
        counts.update((text, outcome.verdict) for text, outcome in ours.constraints.items())
        counts.update([("return", ours.versus_baseline.verdict), ("is_paired", ours.versus_baseline.is_paired)])
        for key in [*EQUAL, "gain"]:
            scores = ours.scores(key), ours.baseline.scores(key)
            difference = Difference.between(*scores, key, minimize=False, is_paired=ours.versus_baseline.is_paired)
            counts[key, difference.verdict] += 1
    evaluator.close()
    return Counter({key: count / DRAWS for key, count in counts.items()})


@pytest.mark.parametrize("episodes", [5, 20, 200])
@pytest.mark.parametrize("env", [Lottery, Calendar])
def test_false_verdicts_are_rare_and_true_ones_keep_their_power(env, episodes):
    shares = shares_of_verdicts(env, episodes)
    assert shares["is_paired", env is Lottery] == 1
    false = {text: shares[text, "kept"] for text in BROKEN} | {KEPT: shares[KEPT, "broken"]}
    false |= {key: shares[key, "better"] + shares[key, "worse"] for key in ["return", *EQUAL]}
    assert max(false.values()) <= MOST_FALSE, false
    if episodes == 200:
        assert min(shares[KEPT, "kept"], shares["gain", "better"]) >= LEAST_POWER
