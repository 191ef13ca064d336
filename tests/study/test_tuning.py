"""Tuning, and the bootstrap interval of a comparison."""

import dataclasses
import os
import signal
import tomllib

import numpy as np
import optuna
import pytest
from helpers import assert_same, eventually, script
from toys import Ledger

import canter
from canter.cli.main import _run
from canter.collect.reuse import reusing
from canter.learn.backend.compiled import Compiled
from canter.report.comparison import interval

PPO = canter.PPO(rollout_steps=16)
IDLE = canter.DQN(rollout_steps=6, warmup_steps=10**6, buffer_size=1000)


def test_the_bootstrap_interval_of_many_runs_is_about_two_standard_errors_wide():
    values = np.random.default_rng(0).normal(3, 2, (400, 2))
    mean, low, high = interval(values)
    np.testing.assert_allclose([mean - low, high - mean], [1.96 * values.std(0) / 20] * 2, rtol=0.1)


def test_a_run_on_reused_workers_and_a_reused_update_is_the_same_as_one_by_itself(new_children):
    def run(**settings):
        with canter.Trainer("CartPole-v1", canter.PPO(rollout_steps=16, **settings), num_envs=2, workers=1) as trainer:
            compiling = trainer.train(64).time_shares["compiling"]
            return trainer.policy.params, compiling, [child.pid for child in new_children()]

    other = {"learning_rate": 0.01, "gamma": 0.5, "gae_lambda": 0.3, "entropy_coef": 0.3, "max_grad_norm": 0.1}
    with reusing():
        first, second = run(), run(**other)
    assert (second[1], second[2], new_children()) == (0, first[2], [])
    assert_same(second[0], run(**other)[0])


def test_a_study_compiles_once_survives_divergence_and_writes_settings_that_train(tmp_path, monkeypatch):
    compiles, compile_once = [], Compiled._compile
    monkeypatch.setattr(Compiled, "_compile", lambda *args: compiles.append(1) or compile_once(*args))
    space = {"learning_rate": [1e-3, 1e-2, 3e38], "gamma": {"low": 0.5, "high": 0.99}}
    options = {"steps": 256, "out": tmp_path, "space": space, "num_envs": 2, "workers": 0, "eval_episodes": 2}
    untuned = dataclasses.replace(PPO, learning_rate=1e-3, gamma=0.99)
    tuning = canter.tune("CartPole-v1", untuned, trials=10, finalists=2, final_seeds=2, **options)
    trials = tuning.study.trials
    assert (len(compiles), len(trials), trials[0].params) == (1, 10, {"learning_rate": 1e-3, "gamma": 0.99})
    assert {trial.params["learning_rate"] for trial in trials if "error" in trial.user_attrs} == {3e38}
    assert "FAIL" not in [trial.state.name for trial in trials]  # Optuna would try its settings all the more.
    assert [len(one.scores) for one in tuning.finalists] == [2, 2, 2]
    assert tuning.score == max(one.mean for one in tuning.finalists) >= tuning.untuned_score
    assert tomllib.loads(tuning.config.read_text())["algorithm"]["gamma"] == tuning.algorithm.gamma
    words = ["--config", str(tuning.config), "--out", str(tmp_path / "run"), "--workers", "0", "--seed", "1"]
    assert _run("train", words)[1]["mean"] == tuning.finalists[0].scores[0]
    with pytest.raises(canter.UsageError, match="has steps=256, not 512"):
        canter.tune("CartPole-v1", untuned, trials=10, **options | {"steps": 512})


def test_a_trial_below_the_median_is_pruned(tmp_path):
    class Worse(Ledger):
        made = 0

        def __init__(self):
            Worse.made += 1
            super().__init__(-Worse.made)

    tuning = canter.tune(Worse, IDLE, trials=7, steps=24, out=tmp_path, best_by="profit", final_seeds=0, workers=0)
    assert [trial.state.name for trial in tuning.study.trials] == ["COMPLETE"] * 5 + ["PRUNED"] * 2
    assert list(tuning.study.trials[-1].intermediate_values) == [2]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("lr = [0.1]", "Did you mean 'learning_rate'"),
        ("gamma = 0.9", "must be a list of choices, or a range"),
        ("[ppo]\ngamma = {low = 0.5, high = 2}", "gamma must be a number from 0 to 1"),
        ("[entropy_coef]\nlow = 0\nhigh = 1\nlog = true", "above 0 with log"),
    ],
)
def test_a_wrong_space_is_refused_before_anything_is_written(text, told, tmp_path):
    (tmp_path / "space.toml").write_text(text)
    status, result = _run(
        "tune", ["CartPole-v1", "--space", str(tmp_path / "space.toml"), "--out", str(tmp_path / "out")]
    )
    assert (status, told in result["error"], (tmp_path / "out").exists()) == (2, True, False)


SHARED = """
import os, time, canter, toys
class Gate(toys.Ledger):
    def step(self, action):
        open(f"began-{os.getpid()}", "w").close()
        while not os.path.exists("open"):
            time.sleep(0.02)
        return super().step(action)
idle = canter.DQN(rollout_steps=6, warmup_steps=10**6, buffer_size=1000)
space = {"hidden": [[4], [4, 4]], "n_steps": {"low": 1, "high": 9}}
canter.tune(Gate, idle, trials=4, steps=12, out="study", space=space, workers=0, final_seeds=1)
"""


def test_processes_share_a_study_and_a_killed_ones_trial_is_run_again(tmp_path):
    killed, survivor = script(tmp_path, SHARED), script(tmp_path, SHARED)
    eventually(lambda: len(list(tmp_path.glob("began-*"))) == 2, 120)
    os.kill(killed.pid, signal.SIGTERM)
    killed.wait()
    (tmp_path / "open").touch()
    assert survivor.wait() == 0
    trials = optuna.load_study(study_name="canter", storage=f"sqlite:///{tmp_path}/study/study.db").trials
    assert sorted(trial.state.name for trial in trials) == ["COMPLETE"] * 4 + ["FAIL"]
    [lost], [again] = ([trial for trial in trials if key in trial.user_attrs] for key in ("killed", "retry"))
    assert again.params == lost.params
    assert (tmp_path / "study/best.toml").exists()
