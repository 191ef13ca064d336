"""Limits on info keys are read, measured exactly, kept by each algorithm, and decide which policy is best."""

import math
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import stock
import toys
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.cli.main import _run
from canter.data.constraints import Constraint
from canter.data.outcomes import Outcome, shortfall
from canter.extensions.constraints import Constraints
from canter.extensions.credit import Credit
from canter.score.objective import Objective
from canter.store.folder import read_json, read_table

TINY = canter.PPO(rollout_steps=7, minibatch_size=16, epochs=1)


class Throttle(gymnasium.Env):
    """Going fast pays, less and less, and burns fuel. The best plan within a limit on fuel holds one speed."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, is_discrete=False, length=10):
        self.action_space, self.length = spaces.Discrete(11) if is_discrete else spaces.Box(0, 1, (1,)), length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.used = 0, 0.0
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        speed = float(action[0]) if np.ndim(action) else action / 10
        self.steps, self.used = self.steps + 1, self.used + speed
        info = {"fuel": speed, "step": self.steps} | ({"used": self.used} if self.steps == self.length else {})
        return self.np_random.random(1, np.float32), 2 * speed - speed**2, False, self.steps == self.length, info


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("fill_rate >= 0.97", ("fill_rate", "end", -1, False, 0.97)),
        (" SUM( unit cost )<25", ("unit cost", "sum", 1, True, 25)),
        ("-1e-3 ≤ mean(a/b)", ("a/b", "mean", -1, False, -0.001)),
    ],
)
def test_a_constraint_is_parsed(text, parts):
    assert Constraint.parse(text)[1:] == parts


@pytest.mark.parametrize(
    "text", ["cost", "cost == 3", "1 < x < 2", "x >= 97%", "x <= 0,5", "max(x) < 1", "x < 1e999", "exit() < 1", 3]
)
def test_anything_else_is_refused_and_never_run(text):
    with pytest.raises(canter.UsageError, match="compares one key"):
        canter.Run(env="CartPole-v1", constraints=[text])


@given(st.text("sumean()<>=≤ -+.e019x", max_size=12))
def test_any_text_is_a_constraint_or_a_usage_error(text):
    try:
        limit = Constraint.parse(text).limit
    except canter.UsageError:
        limit = 0.0
    assert math.isfinite(limit)


def test_totals_are_exact_across_rounds_in_training_and_in_evaluation(tmp_path):
    limits = ["sum(step) <= 55", "mean(step) < 5.5", "step >= 11"]
    with canter.Trainer(Throttle, TINY, num_envs=3, workers=0, constraints=limits, out=tmp_path) as trainer:
        summary, scored, cut = trainer.train(100), trainer.evaluate(30), trainer.evaluate(2, max_steps=4)
    for outcomes in (summary.constraints, scored.constraints):
        assert [(one.value, one.verdict) for one in outcomes.values()] == [
            (55, "kept"),
            (5.5, "broken"),
            (10, "broken"),
        ]
    assert [outcome.value for outcome in cut.constraints.values()] == [10, 2.5, 4]
    assert [finding.kind for finding in summary.findings] == ["limit_not_kept"]
    assert read_table(tmp_path / "metrics.csv")[-1]["info/sum(step)"] == "55"
    with canter.load(tmp_path, Throttle, workers=0, out=None) as apart:
        assert apart.best_policy.constraints == summary.constraints
    with canter.load(tmp_path, Throttle, workers=0) as loaded:
        assert loaded._runner.extension(Constraints).penalties == trainer._runner.extension(Constraints).penalties
        loaded.train(1)
    assert [finding["kind"] for finding in read_json(tmp_path / "findings.json")] == ["limit_not_kept"]
    _run("report", [str(tmp_path)])
    assert "step &gt;= 11</td><td>broken, at 10 in 30 episodes" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("text", "said"), [("sum(feul) < 1", "Did you mean 'fuel'"), ("sum(used) < 1", "every step")])
def test_a_key_that_the_env_does_not_give_is_named(text, said):
    with canter.Trainer(partial(Throttle, length=3), TINY, workers=0, constraints=text) as trainer:
        with pytest.raises(canter.UsageError, match=said):
            trainer.train(1)
        assert trainer.steps == 0


def test_the_best_policy_keeps_the_limit_by_more_than_the_noise_or_else_comes_nearest():
    objective, standings = Objective(canter.Run(env="CartPole-v1", constraints=["x <= 10"])), []

    def is_best(score, value, error):
        outcomes = {"x <= 10": Outcome(value, False, error, "not shown", 20)}
        standings.append(objective.standing(score, *shortfall(objective.run.limits, outcomes)))
        return max(standings) is standings[-1]

    assert [is_best(9, 14, 0), is_best(1, 12, 0), is_best(99, 13, 0)] == [True, True, False]
    assert [is_best(0, 7, 1), is_best(50, 9, 1), is_best(5, 9, 0.4), is_best(4, 1, 0)] == [True, False, True, False]


def test_a_total_that_comes_only_at_the_end_is_shared_out_to_the_steps_that_made_it():
    credit, given = Credit(8), []
    with canter.Collector(Throttle, num_envs=8, workers=0, info_keys=["used"]) as collector:
        for _ in range(12):
            batch = collector.collect(40)
            given.append(credit.shares(batch, batch.info["used"][..., None].copy())[..., 0])
    assert np.corrcoef(given[-1].ravel(), batch.action.ravel())[0, 1] > 0.95
    assert np.ptp(given[-1].reshape(4, 10, 8).sum(1) - batch.info["used"][9::10]) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "steps", "limit"),
    [
        (canter.PPO(), 150_000, "used <= 4"),
        (canter.SAC(), 12_000, "sum(fuel) <= 4"),
        (canter.TD3(), 15_000, "mean(fuel) <= 0.4"),
        (canter.DQN(), 30_000, "sum(fuel) <= 4"),
    ],
)
def test_each_algorithm_goes_near_its_limit_and_no_further(algorithm, steps, limit):
    env = partial(Throttle, isinstance(algorithm, canter.DQN))
    options = {"workers": 0, "constraints": [limit], "eval_every": steps // 30, "eval_episodes": 20}
    with canter.Trainer(env, algorithm, **options) as trainer:
        summary, scored = trainer.train(steps), trainer.evaluate(100, best=True)
    assert summary.constraints[limit].holds
    assert scored.constraints[limit].holds
    assert scored.mean > 5.5  # The best is 6.4, and with no limit 10.


@pytest.mark.slow
def test_a_policy_holds_less_stock_than_the_rule_and_fills_as_much():
    with canter.Trainer(stock.Stock, workers=0, baseline=stock.reorder, constraints=["fill_rate >= 0.97"]) as trainer:
        trainer.train(500_000)
        scored = trainer.evaluate(100, best=True, env=partial(stock.Stock, held_out=True))
    assert (scored.versus_baseline.verdict, scored.constraints["fill_rate >= 0.97"].holds) == ("better", True)


def test_seeds_and_tuning_report_and_respect_the_constraints(tmp_path, capsys):
    words = [f"{Path(__file__)}:Throttle", "--workers", "0", "--steps", "500", "--rollout-steps", "16", "--constraints"]
    _, result = _run("train", [*words, "used <= 10", "--seeds", "0", "1", "--out", str(tmp_path / "a")])
    assert "2 of 2 seeds are shown to keep the constraints" in capsys.readouterr().out
    assert result["best"] == max(result["runs"], key=lambda run: run["mean"])["out"]
    assert _run("train", [*words, "used < 0", "--seeds", "0", "--out", str(tmp_path / "b")])[1]["best"] is None
    tuning = ["--trials", "2", "--final-seeds", "1", "--finalists", "1", "--out"]
    assert "No trial has kept" in _run("tune", [*words, "used < 0", *tuning, str(tmp_path / "c")])[1]["error"]
    assert (
        "used <= 10"
        in Path(_run("tune", [*words, "used <= 10", *tuning, str(tmp_path / "d")])[1]["config"]).read_text()
    )


class Boost(Throttle):
    """Every step pays the same. A boost makes the episode last, and burns fuel."""

    def __init__(self, pay):
        self.action_space, self.pay = spaces.Discrete(2), pay

    def step(self, action):
        has_ended = self.np_random.random() < (0.05 if action else 0.1)
        return self.np_random.random(1, np.float32), self.pay, has_ended, False, {"fuel": float(action)}


def test_the_penalty_follows_the_units_of_the_reward():
    penalties = []
    for pay in (1.0, 0.1, 1e4):
        with canter.Trainer(partial(Boost, pay), TINY, constraints=["mean(fuel) <= 0.2"], workers=0) as trainer:
            penalties.append(trainer.train(1000).metrics["penalty/mean(fuel) <= 0.2"] / pay)
    assert penalties == pytest.approx([penalties[0]] * 3, rel=0.05)
    assert penalties[0] > 0.1


@pytest.mark.slow
def test_a_limit_on_a_mean_steers_a_task_whose_episodes_never_end():
    with canter.Trainer(partial(Throttle, length=-1), constraints=["mean(fuel) <= 0.3"], workers=0) as trainer:
        trainer.train(60_000)
        assert 0.2 < trainer.evaluate(3, best=True, max_steps=200).constraints["mean(fuel) <= 0.3"].value < 0.32


@pytest.mark.slow
def test_a_policy_that_can_stop_works_until_it_nears_its_limit():
    def step(self, action):
        self.count += 1
        return np.float32([self.count / 200]), 1.0, bool(action), self.count == 200, {"cost": self.np_random.random()}

    with canter.Trainer(toys.toy(step=step), constraints=["sum(cost) <= 50"], workers=0) as trainer:
        trainer.train(200_000)
        scored = trainer.evaluate(50, best=True)
    assert scored.constraints["sum(cost) <= 50"].holds
    assert scored.mean > 50  # The best is 100.


@pytest.mark.slow
def test_a_cost_that_starts_at_zero_is_limited_once_it_appears():
    def step(self, action):
        self.count += 1
        self.speed = max(self.speed + (0.1 if action else -0.3), 0)
        return np.float32([self.speed]), self.speed, False, self.count == 30, {"cost": float(self.speed > 1.55)}

    def observe(self):
        self.speed = 0.0
        return np.float32([0])

    with canter.Trainer(toys.toy(step=step, observe=observe), constraints=["sum(cost) <= 3"], workers=0) as trainer:
        trainer.train(150_000)
        scored = trainer.evaluate(30, best=True)
    assert scored.constraints["sum(cost) <= 3"].holds
    assert scored.mean > 25  # Random play gets 3, and with no limit the best is 46.
