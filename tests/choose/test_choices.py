"""What canter chooses where the user has not, and that it keeps to what the user has."""

import json
import logging
from functools import partial

import numpy as np
import pytest
import toys
from helpers import assert_same

import canter
from canter.choose.probe import choose_gamma
from canter.data.batch import Episode

LIGHT = partial(canter.PPO, epochs=1)


def values(summary):
    return {name: choice.value for name, choice in summary.choices.items()}


@pytest.mark.parametrize(
    ("env", "algorithm", "frames", "memory"),
    [
        ("CartPole-v1", LIGHT(), 1, 0),
        ("Acrobot-v1", LIGHT(), 1, 0),
        (partial(toys.Echo, 0), canter.DQN(), 1, 0),
        (partial(toys.without_velocity, "CartPole-v1"), canter.DQN(), 4, 0),
        (partial(toys.without_velocity, "Pendulum-v1"), LIGHT(), 4, 0),
        (partial(toys.Echo, 6), canter.DQN(), 8, 0),
        (partial(toys.Echo, None, 60), canter.DQN(), 1, 64),
    ],
)
def test_the_past_is_read_only_where_it_predicts_what_the_present_does_not(env, algorithm, frames, memory):
    with canter.Trainer(env, algorithm, workers=0) as trainer:
        summary = trainer.train(768)
        network = trainer.policy.model.network
    assert (network.frames, network.memory, summary.choices["frames"].value) == (frames, memory, frames)


def test_chosen_frames_are_learnt_with_said_once_stored_and_not_chosen_again(tmp_path, caplog):
    caplog.set_level(logging.INFO, "canter")
    with canter.Trainer(toys.Echo, workers=0, out=tmp_path) as trainer:
        summary = trainer.train(14_000)
        assert trainer.evaluate(5).mean > 22
    said = [record.getMessage() for record in caplog.records if record.getMessage().startswith("Chose")]
    assert sorted(said) == sorted(f"Chose {name}={choice}." for name, choice in summary.choices.items())
    stored = json.loads((tmp_path / "run.json").read_text())
    assert (stored["choices"]["frames"]["value"], stored["network"]["frames"], stored["open"]) == (4, 4, [])
    caplog.clear()
    with canter.load(tmp_path, toys.Echo, workers=0, gamma=0.5) as loaded:
        assert_same(loaded.policy.params, trainer.policy.params)
        assert loaded.train(1).choices == {name: one for name, one in summary.choices.items() if name != "gamma"}
        assert loaded.settings.algorithm.gamma == 0.5
    assert "Chose" not in caplog.text


@pytest.mark.parametrize("network", [canter.Network(memory=0), canter.Network(frames=1)])
def test_what_the_user_sets_stands_even_at_what_was_its_default(network):
    given = {"gamma": 0.99, "learning_rate": 1e-3, "entropy_coef": 0.005, "rollout_steps": 200}
    env = partial(toys.without_velocity, "Pendulum-v1")
    with canter.Trainer(env, LIGHT(**given), network=network, workers=0) as trainer:
        summary = trainer.train(1)
        assert {name: getattr(trainer.settings.algorithm, name) for name in given} == given
        assert not summary.choices.keys() & {*given, "frames", "memory", "algorithm"}
        assert trainer.policy.act([1, 0])[1] is None


def test_a_policy_that_the_user_has_added_is_not_thrown_away_for_frames():
    with canter.Trainer(toys.Echo, LIGHT(), workers=0) as trainer:
        trainer.add_policy("first", copy_of="default", frozen=True)
        trainer.train(1)
        assert (trainer.settings.network.frames, list(trainer.policies)) == (1, ["default", "first"])


def test_the_horizon_is_chosen_once_episodes_have_ended_and_reaches_the_update_with_no_new_compile():
    def after(steps, **given):
        with canter.Trainer("Pendulum-v1", LIGHT(**given), workers=0, total_steps=10_000) as trainer:
            summaries = [trainer.train(count) for count in steps]
            return summaries, trainer.policy.params, trainer._policies.populations[0].compiled.compiles

    (first, second, _), chosen, compiles = after([2048, 2048, 2048])
    assert "gamma" not in first.choices
    assert (values(second)["gamma"], compiles) == (0.975, 1)
    assert_same(after([6144])[1], chosen)
    assert not np.array_equal(after([6144], gamma=0.99)[1]["actor/out/w"], chosen["actor/out/w"])


@pytest.mark.parametrize(
    ("length", "truncated", "rewarded", "returns", "gamma"),
    [
        (25, True, 1.0, [1, 2], 0.9),
        (200, True, 1.0, [1, 2], 0.975),
        (1000, True, 1.0, [1, 2], 0.999),
        (200, False, 1.0, [1, 2], 0.99),
        (200, True, 0.0, [-200, -200], 0.99),
        (500, False, 0.0, [1, 2], 0.998),
    ],
)
def test_the_horizon_follows_the_episodes_and_where_their_rewards_fall(length, truncated, rewarded, returns, gamma):
    episodes = [Episode(0, length, {0: value}, {0: "default"}, truncated) for value in returns]
    assert choose_gamma(episodes, rewarded).value == gamma


def test_a_default_rate_falls_over_the_budget_and_a_run_that_goes_past_it_still_learns():
    moves = []

    def note(trainer, progress):
        moves.append(trainer.policy.params["actor/out/w"].copy())

    with canter.Trainer("CartPole-v1", LIGHT(rollout_steps=8), workers=0) as trainer:
        trainer.train(40 * 128, note)
        trainer.train(5 * 128, note)
    sizes = np.abs(np.diff(moves, axis=0)).mean((1, 2))
    assert sizes[36:39].mean() < sizes[:5].mean() / 4
    assert sizes[39:].mean() > 2 * sizes[36:39].mean()


def test_a_small_board_is_read_as_a_vector():
    board, actions = toys.spaces.Box(0, 1, (6, 7, 2), np.int8), toys.spaces.Discrete(7)
    assert canter.Policy(board, actions).model.features.size == 84
    assert canter.Policy(board, actions, network=canter.Network(flatten_up_to=0)).model.features.size == 128


def test_a_limit_on_the_kl_guards_only_a_rate_that_canter_has_chosen(tmp_path):
    env = toys.toy(action_space=toys.spaces.Box(-1, 1, (8,)))
    with canter.Trainer(env, workers=0) as trainer:
        assert trainer.settings.algorithm.target_kl == 0.05
        np.testing.assert_allclose(np.exp(trainer.policy.params["actor/log_std/action"]), 0.5)
        trainer.save(tmp_path)
    with canter.load(tmp_path, env, workers=0, learning_rate=0.01) as loaded:
        assert loaded.settings.algorithm.target_kl is None


@pytest.mark.parametrize(("ends", "n_steps"), [("terminated", 3), ("truncated", 1)])
def test_sac_takes_longer_returns_where_episodes_terminate_and_keeps_its_replay(ends, n_steps):
    env = toys.toy(ends=ends, action_space=toys.spaces.Box(-1, 1, (1,)))
    with canter.Trainer(env, canter.SAC(), workers=0) as trainer:
        assert trainer.train(128).choices["n_steps"].value == n_steps
        assert trainer._policies.populations[0].learner.algorithm.n_steps == n_steps
        assert len(trainer._policies.state("default").source.buffer) == 128
