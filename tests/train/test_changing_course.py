"""Schedules, new settings on load, `start_from`, and stopping by evaluations."""

import json
from functools import partial

import numpy as np
import pytest
import toys
from gymnasium import spaces
from helpers import assert_same
from toy_games import Comings
from toys import UNIT, Ledger, Quiz

import canter
from canter.cli.main import _run
from canter.learn.interface.algorithm import settings_at
from canter.store.checkpoint import Checkpoint

IDLE = canter.DQN(rollout_steps=6, warmup_steps=10**6, buffer_size=1000)
SMALL = {"num_envs": 2, "workers": 0}


def test_a_schedule_joins_its_pairs_by_lines_and_is_flat_beyond_them():
    ppo = canter.PPO(learning_rate=[(0.25, 4.0), (0.5, 4.0), (0.75, 2.0)], entropy_coef=[[0, 1], [1, 0]])
    assert [settings_at(ppo, at)["learning_rate"] for at in (0, 0.4, 0.625, 1)] == [4, 4, 3, 2]
    assert settings_at(ppo, 0.25) == {"learning_rate": 4, "entropy_coef": 0.75, "clip_range": 0.2}
    for wrong in ([1e-3, 1e-4], [(0, 1), (1000, 0)], [(1, 0), (0, 1)], [(0, -1)], [], lambda left: left):
        with pytest.raises(canter.UsageError, match="learning_rate"):
            canter.SAC(learning_rate=wrong)


def test_a_schedule_reaches_the_update_is_stored_and_can_be_changed_on_load(tmp_path):
    ppo = canter.PPO(rollout_steps=16, learning_rate=[(0, 1e-3), (0.25, 0), (0.9, 0), (1, 1e-3)])
    with canter.Trainer("CartPole-v1", ppo, total_steps=128, normalize=False, out=tmp_path, **SMALL) as trainer:
        first = trainer.policy.params
        trainer.train(32)
        moved = trainer.policy.params
        assert not np.array_equal(moved["actor/0/w"], first["actor/0/w"])
    with canter.load(tmp_path, workers=0) as trainer:
        trainer.train(32)
        assert_same(trainer.policy.params, moved)
    with canter.load(tmp_path, learning_rate=1e-2, num_envs=1, rollout_steps=32, gamma=0.99, workers=0) as trainer:
        trainer.train(32)
        assert not np.array_equal(trainer.policy.params["actor/0/w"], moved["actor/0/w"])
    [change] = json.loads((tmp_path / "run.json").read_text())["changes"]
    assert (change["steps"], set(change["settings"])) == (64, {"learning_rate", "num_envs", "rollout_steps"})
    assert change["settings"]["num_envs"] == {"from": 2, "to": 1}
    for wrong, told in [
        ({"hidden": (8,)}, "stored weights"),
        ({"lr": 1}, "'learning_rate'"),
        ({"gamma": 2}, "gamma must"),
    ]:
        with pytest.raises(canter.UsageError, match=told):
            canter.load(tmp_path, **wrong)


def test_a_new_run_starts_from_the_weights_and_normaliser_but_not_the_optimiser_or_counters(tmp_path):
    ppo, network = canter.PPO(rollout_steps=16, gamma=0.9), canter.Network(hidden=(64, 64), activation="relu")
    with canter.Trainer("CartPole-v1", ppo, network=network, out=tmp_path / "old", **SMALL) as old:
        old.train(32)
    with canter.Trainer("CartPole-v0", start_from=tmp_path / "old", seed=1, **SMALL) as new:
        assert_same(new.policy.params, old.policy.params)
        stored = Checkpoint(new.save(tmp_path / "new"))
    assert (new.steps, stored.tensor("policies/0/state/params/0/count")) == (0, 0)
    np.testing.assert_array_equal(*(one._policies.state("default").arrays["params"] for one in (old, new)))
    assert (stored.header["algorithm"]["settings"]["gamma"], stored.header["network"]["activation"]) == (0.9, "relu")
    for wrong, told in [({"network": canter.Network()}, "activation='relu'"), ({"algorithm": IDLE}, "other outputs")]:
        with pytest.raises(canter.UsageError, match=told):
            canter.Trainer("CartPole-v1", start_from=tmp_path / "old", workers=0, **wrong)


def test_a_start_on_other_spaces_names_the_field(tmp_path):
    def quiz(size):
        space = spaces.Dict({"cash": UNIT, "prices": spaces.Box(0, 1, (size,))})
        return partial(Quiz, space, spaces.Discrete(2), lambda rng: (space.sample(), 0))

    with canter.Trainer(quiz(3), IDLE, workers=0) as trainer:
        trainer.save(tmp_path)
    with pytest.raises(canter.UsageError, match=r"They differ in obs\['prices'\]"):
        canter.Trainer(quiz(4), start_from=tmp_path, workers=0)


def test_evaluations_on_other_keywords_end_a_run_and_are_stored(tmp_path):
    options = {"env_kwargs": {"level": 2}, "eval_env_kwargs": {"length": 4}, "eval_every": 12, "workers": 0}
    with canter.Trainer(Ledger, IDLE, stop_at=10, info_keys=["profit"], out=tmp_path, **options) as trainer:
        summary = trainer.train(600)
    assert (summary.steps, summary.stopped_by, summary.mean_return) == (12, "stop_at", 6)
    with canter.load(tmp_path, Ledger, stop_at=11, patience=3, workers=0) as trainer:
        assert trainer.evaluate(1).info == {"profit": [8.0]}
        summary = trainer.train(600)
    assert (summary.steps, summary.stopped_by) == (36, "patience")


def test_a_periodic_evaluation_plays_its_lineup_and_scores_only_those_who_learn():
    lineup, seen = {"leaver": "old", "joiner": "random"}, []
    with canter.Trainer(Comings, IDLE, eval_lineup=lineup, eval_every=6, eval_episodes=1, workers=0) as trainer:
        trainer.add_policy("old", copy_of="default", frozen=True)
        trainer.train(6, lambda _, progress: seen.append(progress.evaluation))
    assert (seen[0].by_policy, seen[0].mean) == ({"default": 21, "old": 3, "random": 15}, 21)
    with pytest.raises(canter.UsageError, match="no agent 'lever'"):
        canter.Trainer(Comings, IDLE, eval_lineup={"lever": None}, workers=0)


def test_the_command_makes_a_run_for_each_seed_changes_course_and_compares_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.toml").write_text(
        "[dqn]\nlearning_rate = [[0, 1e-3], [1, 1e-4]]\nwarmup_steps = 1e6\nrollout_steps = 6"
    )
    common = ["toys:Ledger", "--workers", "0", "--eval-episodes", "1", "--steps"]

    def train(*words):
        status, result = _run("train", [*common, *words])
        assert status == 0, result
        return result

    result = train("12", "--config", "s.toml", "--seeds", "3", "4", "--out", "all/a", "--info-keys", "profit")
    assert [run["out"] for run in result["runs"]] == ["all/a/seed-3", "all/a/seed-4"]
    assert "info/profit 3" in capsys.readouterr().out
    train("24", "--seeds", "3", "4", "--out", "all/a", "--resume", "--final-epsilon", "0.5")
    train(
        "24",
        "--start-from",
        "all/a/seed-4",
        "--out",
        "all/b",
        "--learning-rate",
        "0:0.1,1:0.2",
        "--env-kwargs",
        "level=2",
    )
    first, second = (Checkpoint(f"all/{name}").header for name in ("a/seed-3", "b"))
    assert (first["settings"]["seed"], first["counters"]["steps"], first["changes"][0]["steps"]) == (3, 24, 12)
    assert first["algorithm"]["settings"]["learning_rate"] == [[0, 1e-3], [1, 1e-4]]
    assert second["algorithm"]["settings"] == first["algorithm"]["settings"] | {"learning_rate": [[0, 0.1], [1, 0.2]]}
    assert _run("report", ["all/a", "all/b"]) == (0, {"report": str(tmp_path / "all/report.html")})
    page = (tmp_path / "all/report.html").read_text()
    assert "<tr><td>seeds</td><td>3, 4</td><td>0</td></tr>" in page
    assert ("<td>learning_rate</td>" in page, "<td>gamma</td>" in page) == (True, False)
    assert page.count("<svg") == 4  # The return and the profit, by steps and by seconds.


def test_a_longer_run_and_new_arguments_are_recorded_without_their_secrets(tmp_path):
    def make(length, token):
        return toys.Counter(length)

    options = {"num_envs": 1, "workers": 0, "out": tmp_path / "run", "env_kwargs": {"length": 3, "token": "old"}}
    with canter.Trainer(make, canter.DQN(rollout_steps=4), **options) as trainer:
        trainer.train(4)
    with canter.load(tmp_path / "run", make, total_steps=12, env_kwargs={"length": 5}, workers=0) as trainer:
        [change] = Checkpoint(trainer.save(tmp_path / "later")).header["changes"]
    assert change["settings"]["total_steps"] == {"from": 4, "to": 12}
    assert change["settings"]["env_kwargs"]["to"]["length"] == "5"
    assert "old" not in json.dumps(change)
