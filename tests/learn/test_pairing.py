"""Paired episodes cancel luck, and leave the expected gradient as it is."""

import random

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import canter
from canter.learn.interface.on_policy import Rollout
from canter.learn.sources.experience import divide
from canter.learn.sources.pairs import Pairs


class Weather(gymnasium.Env):
    """It shows an episode's luck, each step's luck and its age. With `ragged`, action 1 may end the episode."""

    observation_space, action_space = spaces.Box(0, 100, (3,), np.float64), spaces.Discrete(2)

    def __init__(self, source="own", ragged=False):
        self.source, self.ragged, self.day = source, ragged, 0

    def draw(self):
        self.day += 1
        sources = {"own": self.np_random.random, "numpy": np.random.random, "python": random.random}
        sources |= {"none": np.random.default_rng().random, "calendar": lambda: self.day % 97 / 97}
        return sources[self.source]()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = self.day if seed is None else 0
        self.luck, self.age = self.draw(), 0
        return np.array([self.luck, 0, 0]), {}

    def step(self, action):
        self.age += 1
        ended = bool(self.ragged and action and self.age > 3)
        return np.array([self.luck, self.draw(), self.age]), 0.0, ended, self.age == 7, {}


class Keeps(canter.Extension):
    def start(self, control):
        self.control, self.batches = control, []

    def after_round(self, progress):
        self.batches += self.control.batches


@pytest.mark.parametrize(
    ("source", "ragged", "workers"), [("own", False, 2), ("own", True, 0), ("numpy", True, 0), ("python", False, 2)]
)
def test_rows_that_are_paired_have_had_the_same_luck_and_no_others_have(source, ragged, workers):
    settings = {"num_envs": 8, "workers": workers, "pair_episodes": True, "eval_every": 0, "extensions": [Keeps()]}
    algorithm, network = canter.PPO(rollout_steps=24, gamma=0.9), canter.Network(frames=1)
    with canter.Trainer(lambda: Weather(source, ragged), algorithm, network=network, **settings) as trainer:
        trainer.train(4 * 8 * 24)
        before = random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]
        batches = settings["extensions"][0].batches
        trainer.train(8 * 24)
        assert before == (random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2])
    pairs = Pairs(8)
    for batch in batches:
        [(_, experience)] = divide(batch, ["obs"], np.unique(batch.trajectory.outputs["policy"]), {})
        numbers, obs = pairs.of(experience), experience.inputs["obs"][: experience.rows]
    seen = np.unique(obs, axis=0, return_inverse=True)[1]
    np.testing.assert_array_equal(numbers[:, None] == numbers, seen[:, None] == seen)
    assert (np.bincount(numbers)[numbers] > 1).mean() > (0.7 if ragged else 0.99)


def test_the_expected_gradient_is_unchanged_and_its_variance_falls():
    """Action 1 has a chance of 0.3 and pays 1 more, so the gradient by its logit is 0.3 × 0.7. Luck hides that."""
    rng, rows, draws = np.random.default_rng(0), 256, 4000
    pair = 1 + np.sort(rng.integers(80, size=rows))  # Groups of one to eight rows, as episodes of any length give.
    unused = dict.fromkeys(["reward", "terminated", "linked", "value", "next_value", "old_log_prob", "_sweep"])
    rollout = Rollout(**unused, normalized=True, _weight=np.full(rows, 1 / rows), _pair=pair)
    action = 1.0 * (rng.random((draws, rows)) < 0.3)

    def gradients(advantages):
        return ((action - 0.3) * advantages).mean(1)

    lucky = action + 10 * rng.normal(size=(draws, 81))[:, pair]
    paired = gradients(np.asarray(jax.vmap(rollout.without_luck)(lucky)))
    assert paired.mean() == pytest.approx(0.21, abs=3 * paired.std() / draws**0.5)
    assert paired.var() < gradients(lucky).var() / 10
    unrelated = action + rng.normal(size=action.shape)
    assert abs(np.asarray(jax.vmap(rollout.without_luck)(unrelated)) - unrelated).mean() < 0.03


@pytest.mark.parametrize(
    ("source", "is_paired"), [("own", True), ("numpy", True), ("none", False), ("calendar", False)]
)
def test_a_run_with_a_base_policy_pairs_only_if_a_seed_decides_the_episode(source, is_paired):
    with canter.Trainer(lambda: Weather(source), base_policy=lambda obs, mask: 0, workers=0, num_envs=4) as trainer:
        assert trainer.train(1).choices["pair_episodes"].value is is_paired


def test_it_is_refused_for_an_off_policy_algorithm():
    with pytest.raises(canter.UsageError, match="on-policy"):
        canter.Trainer(Weather, canter.DQN(), pair_episodes=True, workers=0)
