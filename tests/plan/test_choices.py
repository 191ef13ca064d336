"""What canter chooses where the user has not, and that it keeps to what the user has."""

import dataclasses
import json
import logging
from functools import partial

import numpy as np
import pytest
import toy_sets
import toys
from helpers import assert_same

import canter
from canter.learn.interface.facts import Episodes
from canter.plan.pilot import Budget
from canter.plan.plan import make_plan

LIGHT = partial(canter.PPO, epochs=1)


def values(summary):
    return {name: choice.value for name, choice in summary.choices.items()}


@pytest.mark.parametrize(
    ("env", "algorithm", "frames", "memory"),
    [
        ("CartPole-v1", LIGHT(), 1, 0),
        ("Acrobot-v1", LIGHT(), 1, 0),
        (partial(toys.Echo, 0), canter.DQN(), 1, 0),
        (toys.toy(12, observe=lambda self: np.float32([self.count / 200]), pay=lambda *_: 1.0), LIGHT(), 1, 0),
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
    assert (stored["choices"]["frames"]["value"], stored["network"]["frames"], stored["unset"]) == (4, 4, [])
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


def test_the_horizon_is_chosen_before_the_first_update_and_the_pilot_leaves_no_trace():
    def after(steps, **given):
        with canter.Trainer("Pendulum-v1", LIGHT(**given), workers=0, total_steps=10_000) as trainer:
            summaries = [trainer.train(count) for count in steps]
            return summaries, trainer.policy.params, trainer._policies.populations[0].compiled.compiles

    (first, _, _), chosen, compiles = after([2048, 2048, 2048])
    assert (values(first)["gamma"], compiles) == (0.975, 1)
    assert_same(after([6144])[1], chosen)
    assert_same(after([6144], gamma=0.975)[1], chosen)
    assert not np.array_equal(after([6144], gamma=0.99)[1]["actor/out/w"], chosen["actor/out/w"])


@pytest.mark.parametrize(
    ("episodes", "gamma"),
    [
        (Episodes(25, "truncated", 1.0, True), 0.9),
        (Episodes(200, "truncated", 1.0, True), 0.975),
        (Episodes(200, "timed", 1.0, True), 0.975),
        (Episodes(1000, "truncated", 1.0, True), 0.999),
        (Episodes(200, "terminated", 1.0, True), 0.997),
        (Episodes(200, "terminated", 0.0, True), 0.99),
        (Episodes(200, "truncated", 0.0, False), 0.99),
        (Episodes(500, "timed", 0.0, True), 0.998),
        (None, 0.99),
    ],
)
def test_the_horizon_follows_the_episodes_and_where_their_rewards_fall(episodes, gamma):
    run = canter.Run(env="CartPole-v1", workers=0)
    with canter.Trainer(run) as trainer:
        facts = dataclasses.replace(trainer._resources.envs.facts(run), episodes=episodes)
    assert make_plan(run, facts, Budget(100_000)).run.algorithm.gamma == gamma


@pytest.mark.parametrize(("her", "length", "gamma"), [(4, 20, 0.95), (4, 3, 0.9), (4, 500, 0.99), (0, 20, 0.99)])
def test_hindsight_looks_no_further_than_an_episode(her, length, gamma):
    run = canter.Run(env="CartPole-v1", workers=0)
    with canter.Trainer(run) as trainer:
        facts = trainer._resources.envs.facts(run)
    facts = dataclasses.replace(facts, episodes=Episodes(length, "truncated", 0.0, False))
    run = dataclasses.replace(run, algorithm=canter.DQN(her=her))
    assert make_plan(run, facts, Budget(100_000)).run.algorithm.gamma == gamma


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
def test_sac_takes_longer_returns_where_episodes_terminate_and_keeps_the_pilots_steps(ends, n_steps):
    def reset(self, **options):
        self.length = 2 + self.length % 3
        return toys.Counter.reset(self, **options)

    env = toys.toy(ends=ends, action_space=toys.spaces.Box(-1, 1, (1,)), reset=reset)
    with canter.Trainer(env, canter.SAC(), workers=0) as trainer:
        assert trainer.train(128).choices["n_steps"].value == n_steps
        assert trainer._policies.populations[0].learner.algorithm.n_steps == n_steps
        assert len(trainer._policies.state("default").source.buffer) == 128 + 768


@pytest.mark.parametrize(
    ("base", "env"), [(canter.PPO, "CartPole-v1"), (canter.DQN, "Acrobot-v1"), (canter.SAC, "Pendulum-v1")]
)
def test_a_subclass_that_changes_nothing_trains_exactly_as_its_base(base, env):
    results = []
    for kind in (base, type("Mine", (base,), {})):
        with canter.Trainer(env, kind(), workers=0) as trainer:
            results.append((trainer.train(4096 if base is canter.PPO else 512).choices, trainer.policy.params))
    assert results[0][0] == results[1][0]
    assert_same(results[0][1], results[1][1])


def test_an_algorithm_chooses_its_own_defaults_from_the_facts():
    class Short(canter.PPO):
        def defaults(self, facts):
            length = int(facts.episodes.length) if facts.episodes else 100
            return super().defaults(facts) | {"rollout_steps": canter.Choice(length, "one episode")}

    for given, expected in ({}, 7), ({"rollout_steps": 5}, 5):
        with canter.Trainer(toys.toy(7), Short(epochs=1, **given), num_envs=1, workers=0) as trainer:
            assert trainer.train(1).steps == expected


def test_a_time_limit_that_is_reported_as_terminated_is_named_and_gets_the_same_horizon():
    choices = []
    for ends in ("terminated", "truncated"):
        with canter.Trainer(toys.toy(50, ends), LIGHT(), workers=0) as trainer:
            choices.append(trainer.train(1).choices["gamma"])
    assert [(one.value, "taken for a time limit" in one.reason) for one in choices] == [(0.9, True), (0.9, False)]


def queue(mark, actions=20):
    def ask(rng):
        jobs = rng.random((rng.integers(2, 7), 1), np.float32)
        return jobs, jobs[:, 0]

    return toys.Quiz(toy_sets.NUMBERS, toys.spaces.Discrete(actions), ask, mark)


@pytest.mark.parametrize(
    ("mark", "actions", "pointer"),
    [
        (lambda action, jobs: float(jobs[action]) if action < len(jobs) else 0.0, 20, "obs"),
        (lambda action, jobs: float(jobs[action] > 2), 20, "obs"),  # It raises past the end.
        (lambda action, jobs: float(action == len(jobs) - 1), 6, None),  # The action is a count, and not an index.
        (lambda action, jobs: float(jobs.mean() * action), 6, None),
    ],
)
def test_a_pointer_is_chosen_only_on_evidence_that_the_action_picks_an_item(mark, actions, pointer):
    with canter.Trainer(partial(queue, mark, actions), LIGHT(rollout_steps=4), workers=0) as trainer:
        assert values(trainer.train(1)).get("pointer") == pointer
        assert (trainer.policy.model.network.pointer or None) == pointer


def test_no_env_steps_before_train_and_a_run_saved_then_is_still_planned_after_loading(tmp_path):
    with canter.Trainer(toys.Counter, total_steps=1000, num_envs=2, workers=0) as trainer:
        assert trainer.call("lifetime") == (0, 0)
    with canter.Trainer(toys.Echo, LIGHT(), workers=0) as trainer:
        assert (trainer.policy.act(0)[1], len(trainer.evaluate(2).episodes)) == (None, 2)
        trainer.save(tmp_path)
        chosen = trainer.train(1).choices
    with canter.load(tmp_path, toys.Echo, workers=0) as loaded:
        assert loaded.train(1).choices == chosen
        assert_same(loaded.policy.params, trainer.policy.params)
    assert chosen["frames"].value == 4
