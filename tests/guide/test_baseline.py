"""A baseline plays the same episodes as the policy, and the difference is judged."""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import stock
import toys
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.cli.main import _run
from canter.extensions.demonstrations import Demonstrations
from canter.score.verdicts import Difference

TINY = canter.PPO(rollout_steps=8, minibatch_size=16, epochs=1)


def balance(obs, mask):
    return int(obs[2] + obs[3] > 0)


class Remembers:
    """Names the first card of `Echo`, which only state can know."""

    first = None

    def __call__(self, obs, mask):
        self.first = obs if self.first is None else self.first
        return self.first


class Resets(Remembers):
    first = 0

    def reset(self):
        self.first = None


def closure():
    seen = []
    return lambda obs, mask: seen.append(obs) or seen[0]


def paired(ours, theirs):
    return Difference.between(ours, theirs, "return", minimize=False, is_paired=True)


def test_the_interval_of_symmetric_differences_is_students():
    theirs = np.random.default_rng(0).normal(size=200)
    ours = theirs + 0.2 + scipy.stats.norm.ppf(np.linspace(0.01, 0.99, 200))
    expected = scipy.stats.ttest_rel(ours, theirs).confidence_interval()
    assert paired(ours, theirs)[:3] == pytest.approx((0.2, *expected), abs=0.015)
    assert (paired(ours, theirs).verdict, paired(theirs, ours).verdict) == ("better", "worse")
    assert paired([9.0], [1.0])[:3] == (8, -math.inf, math.inf)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=9))
def test_the_same_returns_are_never_better(returns):
    assert paired(returns, returns).verdict == "no clear difference"


@pytest.mark.parametrize("rule", [Remembers, Remembers(), Resets(), closure()])
def test_a_rule_with_state_starts_each_episode_afresh_as_a_baseline_and_as_a_teacher(rule):
    envs = [lambda: toys.Echo(lag=None, length=5) for _ in range(3)]
    with canter.Trainer(envs, TINY, workers=0, baseline=rule, demonstrations=rule, total_steps=10) as trainer:
        assert trainer.evaluate(9).baseline.returns == [5] * 9
        assert set(Demonstrations(trainer._runner).get(2000, None).returns) == {5}


def test_a_rules_own_generator_does_not_repeat_itself_in_each_episode():
    rng = np.random.default_rng(0)
    env = partial(toys.Quiz, toys.UNIT, spaces.Discrete(2), lambda _: (np.float32([1]), 0))
    with canter.Trainer(env, TINY, workers=0, baseline=lambda obs, mask: rng.integers(2)) as trainer:
        assert set(trainer.evaluate(30).baseline.returns) == {0, 1}


def test_another_run_is_a_baseline_and_the_report_and_the_command_give_the_verdict(tmp_path, capsys):
    with canter.Trainer("CartPole-v1", TINY, num_envs=2, workers=0, out=tmp_path, baseline=balance) as trainer:
        trainer.train(16)
        scored = trainer.evaluate(30)
    assert scored.versus_baseline.verdict == "worse"
    assert scored.versus_baseline.mean == pytest.approx(scored.mean - scored.baseline.mean)
    _run("report", [str(tmp_path)])
    assert "<td>Against the baseline</td><td>worse, " in (tmp_path / "report.html").read_text()
    _, result = _run("eval", [str(tmp_path), "--baseline", str(tmp_path), "--workers", "0", "--episodes", "4"])
    assert json.loads(json.dumps(result))["versus_baseline"]["verdict"] == "no clear difference"
    assert "Against the baseline: no clear difference" in capsys.readouterr().out


def test_the_command_scores_a_rule_with_no_run(capsys):
    file, limit = Path(stock.__file__), "fill_rate >= 0.9"
    words = ["--env", f"{file}:Stock", "--workers", "0", "--episodes", "30", "--constraints", limit, "--baseline"]
    status, result = _run("eval", [*words, f"{file}:reorder"])
    assert (status, result["constraints"][limit]["holds"]) == (0, True)
    assert "Did you mean 'reorder'?" in _run("eval", [*words, f"{file}:reordr"])[1]["error"]
    assert "Name the rule in that file" in _run("eval", [*words, str(file)])[1]["error"]
    assert "Name a run" in _run("eval", [])[1]["error"]


def test_a_baseline_that_cannot_play_is_refused_before_training():
    with pytest.raises(canter.UsageError, match=r"function of \(obs, mask\)"):
        canter.Trainer("CartPole-v1", workers=0, baseline=lambda obs: 0)
    with pytest.raises(canter.UsageError, match="The baseline is for observations"):
        canter.Trainer("CartPole-v1", workers=0, baseline=canter.Policy(toys.UNIT, toys.UNIT))
