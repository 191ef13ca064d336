"""Budgets of time. The clock here is made up, so that a busy machine cannot fail them."""

import itertools
import json
import sys
from datetime import timedelta
from functools import partial

import pytest
import toys

import canter
from canter.errors import as_seconds
from canter.train import budget


@pytest.fixture
def tick(monkeypatch):
    """A callback that makes each round take a second."""
    now = [0.0]
    monkeypatch.setattr(budget, "perf_counter", lambda: now[0] + 1e-9 * next(reads))
    reads = itertools.count()
    return lambda *_: now.__setitem__(0, now[0] + 1)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(90, 90), ("90", 90), (" 5m ", 300), ("1h30m", 5400), ("2 min", 120), ("1.5H", 5400), (timedelta(days=1), 86400)],
)
def test_a_time_is_read_as_people_write_it(given, seconds):
    assert as_seconds("time", given) == seconds


@pytest.mark.parametrize(
    "given", ["", "5ms", "1h30", "1:30", "1,5h", "-5m", "0s", "m", 0, True, float("inf"), "9" * 10**6]
)
def test_any_other_is_refused(given):
    with pytest.raises(canter.UsageError, match="such as 90s, 5m or 1h30m"):
        as_seconds("time", given)


def test_a_run_ends_on_time_with_its_schedules_run_and_carries_on_for_longer(tick, tmp_path):
    algorithm = canter.DQN(rollout_steps=4, warmup_steps=0, updates=1, exploration_fraction=1, final_epsilon=0)
    with canter.Trainer("CartPole-v1", algorithm, workers=0, out=tmp_path) as trainer:
        summary = trainer.train(time="1m", callback=tick)
        assert summary.seconds == pytest.approx(60, rel=0.05)
        assert trainer.policy.params["exploration"] < 0.05
    assert json.loads((tmp_path / "run.json").read_text())["total_time"] == 60
    with canter.load(tmp_path, workers=0, total_time="2m") as loaded:
        assert (loaded.steps, loaded._runner.clock.progress) == (summary.steps, pytest.approx(0.5, abs=0.03))
        assert loaded.train(8, tick, time="1m").steps == 8
        assert loaded.train(10**6, tick, time=20).seconds == pytest.approx(20, abs=1.5)


@pytest.mark.parametrize(
    ("env", "name"),
    [(partial(toys.Slow, "Pendulum-v1"), "sac"), (partial(toys.Slow, "CartPole-v1"), "dqn"), ("CartPole-v1", "ppo")],
)
def test_a_slow_env_gets_an_off_policy_learner(env, name, tmp_path):
    with canter.Trainer(env, workers=0, out=tmp_path) as trainer:
        summary = trainer.train(time="1h", callback=lambda *_: False)
        run = trainer.settings
    assert summary.choices["algorithm"].value == type(run.algorithm).__name__.lower() == name
    assert (run.num_envs, run.network.hidden) == ((16, (64, 64)) if name == "ppo" else (1, (128, 128)))
    assert summary.steps == run.num_envs * run.algorithm.rollout_steps
    with canter.load(tmp_path, env, workers=0) as loaded:
        assert (loaded.settings.algorithm, loaded.steps) == (run.algorithm, summary.steps)


def test_an_algorithm_that_the_user_names_stands_and_its_rounds_shrink_to_fit_the_time():
    with canter.Trainer(partial(toys.Slow, "CartPole-v1"), canter.PPO(epochs=1), workers=0) as trainer:
        summary = trainer.train(time=30, callback=lambda *_: False)
        assert isinstance(trainer.settings.algorithm, canter.PPO)
        assert trainer.settings.algorithm.rollout_steps == summary.choices["rollout_steps"].value < 20


def test_a_budget_of_steps_is_not_steered_by_what_a_step_costs():
    with canter.Trainer(partial(toys.Slow, "CartPole-v1"), num_envs=1, workers=0) as trainer:
        summary = trainer.train(1)
    assert (summary.choices["algorithm"].value, summary.steps) == ("ppo", 128)


def test_train_needs_a_budget_and_tells_a_time_from_steps():
    with canter.Trainer("CartPole-v1", workers=0) as trainer:
        for arguments, message in [((), "needs a budget"), (("5m",), "time='5m'")]:
            with pytest.raises(canter.UsageError, match=message):
                trainer.train(*arguments)


def test_a_time_leaves_the_users_total_steps_alone_and_no_untrained_policy_is_evaluated(tick):
    algorithm, settings = canter.PPO(epochs=1, anneal=True), {"total_steps": 10**6, "eval_every": 10**5, "stop_at": 1}
    with canter.Trainer("CartPole-v1", algorithm, num_envs=1, workers=0, **settings) as trainer:
        assert [trainer.train(time=3, callback=tick).stopped_by for _ in range(2)] == [None, None]
        assert trainer.settings.total_time is None


class Costly(toys.Counter):
    """Its steps and resets take time on a made-up clock."""

    now = 0.0

    def __init__(self, step_seconds, reset_seconds, length):
        super().__init__(length)
        self.seconds = step_seconds, reset_seconds

    def reset(self, **options):
        Costly.now += self.seconds[1]
        return super().reset(**options)

    def step(self, action):
        Costly.now += self.seconds[0]
        return super().step(action)


@pytest.mark.parametrize("algorithm", [None, canter.PPO(epochs=1), canter.DQN()], ids=["chosen", "ppo", "dqn"])
@pytest.mark.parametrize("costs", [(0.05, 0, 100), (1e-5, 0.25, 10)], ids=["slow step", "slow reset"])
def test_a_slow_step_or_reset_still_gets_many_updates_and_ends_on_time(costs, algorithm, monkeypatch):
    reads = itertools.count()
    for module in [module for name, module in sys.modules.items() if name.startswith("canter.")]:
        if hasattr(module, "perf_counter"):
            monkeypatch.setattr(module, "perf_counter", lambda: Costly.now + 1e-9 * next(reads))
    rounds = []
    with canter.Trainer(partial(Costly, *costs), algorithm, workers=0) as trainer:
        summary = trainer.train(time=30, callback=lambda _, progress: rounds.append(progress.metrics.get("updates")))
    assert summary.seconds == pytest.approx(30, rel=0.07)
    assert sum(map(bool, rounds)) > 30


def test_a_run_that_never_leaves_its_warm_up_says_so():
    with canter.Trainer("CartPole-v1", canter.DQN(warmup_steps=10**6), workers=0) as trainer:
        summary = trainer.train(512)
    assert [summary.outlook.kind] == [finding.kind for finding in summary.findings] == ["no_updates"]


def test_each_later_call_runs_the_schedules_again_from_half_way_at_the_latest():
    class Shares(canter.Extension):
        def before_round(self, control):
            shares[-1].append(control.share)

    shares = []
    with canter.Trainer(
        "CartPole-v1", canter.PPO(rollout_steps=1, epochs=1), extensions=[Shares()], workers=0
    ) as trainer:
        for steps in (64, 192, 32):
            shares.append([])
            trainer.train(steps)
    assert [(one[0], one[-1]) for one in shares] == [(0, 0.75), (0.25, 1 - 0.75 / 12), (0.5, 0.75)]
