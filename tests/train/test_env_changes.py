"""What `set_attr` and `call` have done holds in every env that is built later, or is named in a warning."""

import os
import warnings

import numpy as np
import pytest
import toys

import canter

QUICK = canter.PPO(rollout_steps=4, epochs=1)


class Levels(toys.Counter):
    level, table, rule, bonus = 0, None, None, 0

    def set_level(self, level):
        self.level = level

    def add_bonus(self, bonus):
        self.bonus += bonus

    def describe(self, name):
        return name

    def pay(self, action):
        return float(self.level)


def test_plain_data_survives_a_resume_and_anything_else_is_named(tmp_path):
    with canter.Trainer(Levels, QUICK, num_envs=2, workers=0, out=tmp_path) as trainer:
        for name, value in {"level": 3, "table": np.eye(2, dtype=np.float32), "rule": abs}.items():
            trainer.set_attr(name, value)
        trainer.train(8)
    with canter.load(tmp_path, Levels, workers=0, num_envs=3) as loaded:
        assert loaded.call("level") == (3, 3, 3)
        np.testing.assert_array_equal(loaded.call("table")[2], np.eye(2, dtype=np.float32), strict=True)
        with pytest.warns(RuntimeWarning, match="set_attr or call for rule,"):
            loaded.train(8)


def test_a_rebuilt_worker_gets_the_setters_again_and_other_calls_are_named():
    with canter.Trainer(Levels, QUICK, num_envs=2, workers=2, restarts=1) as trainer:
        trainer.train(8)
        trainer.call("set_level", 2), trainer.call("set_level", 3), trainer.call("add_bonus", 1)
        os.kill(trainer.call("pid")[1], toys.KILL)
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.train(16)
        assert (trainer.call("level"), trainer.call("bonus")) == ((3, 3), (1, 0))
    assert any("calls of add_bonus were not repeated" in str(one.message) for one in caught)


def test_the_run_evaluates_the_env_as_it_has_been_changed_and_a_call_that_reads_changes_nothing():
    evaluations = []
    with canter.Trainer(Levels, canter.PPO(epochs=1), num_envs=2, workers=0) as trainer:
        trainer.set_attr("level", 2), trainer.call("describe", "it")
        trainer.train(20_000, lambda _, progress: evaluations.append(progress.evaluation))
        assert {one.mean for one in evaluations if one} == {6}
        assert trainer.evaluate(1).mean == 0


def test_returns_that_fall_because_the_task_got_harder_are_not_called_a_decline():
    with canter.Trainer(Levels, canter.PPO(epochs=1), num_envs=2, workers=0) as trainer:
        summary = trainer.train(30_000, lambda _, now: trainer.set_attr("level", 9 if 5e3 < now.steps < 15e3 else 1))
    assert "declined" not in [finding.kind for finding in summary.findings]
