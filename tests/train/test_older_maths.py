"""Runs whose maths today's defaults would not choose, and a study. The release that writes format 3 made them."""

import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence

import canter

STORED = Path(__file__).parent / "older-maths"


class Noise(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 3 + float(np.tanh(np.sum(action))), False, False, {}


class Linear:
    def init(self, rng, space):
        return {"w": rng.normal(size=(2, 3)) / 20}

    def apply(self, ops, params, obs):
        return obs @ params["w"]


PLANE, POINTS = Box(-1, 3, (2,)), np.float32([[0, 1], [2.5, -1], [1e3, -50]])  # The last is far past any clip.
ODD_BOUNDS = Box(np.float32([5, -1e7, -2]), np.float32([np.inf, 3e7, 4]))
PPO, SAC = canter.PPO(rollout_steps=16), canter.SAC(rollout_steps=16, warmup_steps=0, buffer_size=32)
CASES = {
    "many-values": (Discrete(200), PLANE, PPO, {}, [0, 7, 199]),
    "odd-bounds": (PLANE, ODD_BOUNDS, PPO, {}, POINTS),
    "odd-bounds-unscaled": (PLANE, ODD_BOUNDS, PPO, {"normalize": False}, POINTS),
    "timestamps": (Box(1e9, 1e9 + 4, (2,), np.float64), PLANE, SAC, {}, 1e9 + np.float64(POINTS)),
    "encoder": (PLANE, PLANE, PPO, {"encoder": Linear()}, POINTS),
    "encoder-replay": (PLANE, PLANE, SAC, {"encoder": Linear(), "normalize": True}, POINTS),
    "encoder-unscaled": (PLANE, PLANE, SAC, {"encoder": Linear()}, POINTS),
    "sets": (Dict(units=Sequence(PLANE, stack=True)), PLANE, PPO, {}, [{"units": POINTS[:n]} for n in (0, 2, 3)]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_stored_policy_acts_as_it_did_and_trains_on(name, tmp_path):
    observation_space, action_space, _, options, observations = CASES[name]
    expected, encoder = json.loads((STORED / "actions.json").read_text())[name], options.get("encoder")
    file = shutil.copy(STORED / f"{name}.safetensors", tmp_path)
    with canter.load(file, partial(Noise, observation_space, action_space), encoder, workers=0) as trainer:
        again = canter.load_policy(trainer.save(tmp_path / "again"), encoder=encoder)
        for policy in (canter.load_policy(file, encoder=encoder), trainer.policy, again):
            np.testing.assert_allclose([policy.act(obs)[0] for obs in observations], expected, rtol=1e-5, atol=1e-6)
        trainer.train(16)
        assert trainer.steps == 48
        assert not np.allclose([trainer.policy.act(obs)[0] for obs in observations], expected, rtol=1e-5, atol=1e-6)


def test_a_stored_league_keeps_its_script_and_its_policy_from_another_run(tmp_path):
    file = shutil.copy(STORED / "league.safetensors", tmp_path)
    expected = json.loads((STORED / "actions.json").read_text())["league"]
    with canter.load(file, scripts={"first": lambda obs, mask: mask.argmax()}, workers=0) as trainer:
        trainer.train(16)
        for player, outcome in expected.items():
            played = trainer.evaluate(1, lineup={"player_1": "guest", "player_2": player}).episodes[0]
            assert [played.length, played.returns["player_1"]] == outcome
        assert canter.load_policy(trainer.save(tmp_path / "again"), "guest").needs_mask


def test_a_stored_study_keeps_its_trials_and_takes_more(tmp_path):
    shutil.copy(STORED / "study.db", tmp_path)
    options = {"space": {"gamma": [0.5, 0.9]}, "final_seeds": 0, "workers": 0, "eval_episodes": 1, "out": tmp_path}
    with pytest.raises(canter.UsageError, match="CartPole-v1"):
        canter.tune("Acrobot-v1", canter.DQN(rollout_steps=8), trials=3, steps=16, **options)
    trials = canter.tune("CartPole-v1", canter.DQN(rollout_steps=8), trials=3, steps=16, **options).study.trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 3
