"""A verdict, a figure or a piece of advice says no more than the episodes have shown."""

import math
import warnings
from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pytest
import scipy.stats
import toy_games
import toys
from gymnasium import spaces

import canter
from canter.cli.main import _run
from canter.data.constraints import Constraint
from canter.data.intervals import Sample
from canter.data.outcomes import Outcome
from canter.diagnose.outlook import Curve
from canter.score.infos import mean_of_all

TINY = canter.PPO(rollout_steps=8, minibatch_size=16, epochs=1)


def judged(text, values, **more):
    return Outcome.of(Constraint.parse(text), values, **more)


class Errand(gymnasium.Env):
    """Action 1 ends it, pays more and errs more. With `is_endless`, action 0 never ends it."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, is_endless=False, bill=0):
        self.is_endless, self.bill = is_endless, bill

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        info = {"error": 1 + 4 * action + self.np_random.random(), "arrived": True}
        if self.np_random.random() < 0.25:
            info |= {"crashed": True, "damage": 7.0}
        return 0, float(action) - self.bill, bool(action) or not self.is_endless, False, info


class Gift(pettingzoo.ParallelEnv):
    """The taker is paid whatever the giver chooses."""

    metadata, possible_agents = {}, ["taker", "giver"]

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.each(0), self.each({})

    def step(self, actions):
        self.agents, rewards = [], {"taker": float(actions["giver"]), "giver": 0.0}
        return self.each(0), rewards, self.each(True), self.each(False), self.each({})


@pytest.mark.parametrize(("events", "count"), [(0, 20), (1, 50), (7, 30), (299, 300)])
def test_the_bound_on_a_rate_is_clopper_and_pearsons(events, count):
    sample = Sample.of([1] * events + [0] * (count - events))
    expected = scipy.stats.binomtest(events, count).proportion_ci(0.9, "exact")
    assert (sample.bound(-1, 0.95), sample.bound(1, 0.95)) == pytest.approx(tuple(expected), abs=1e-9)


def test_a_rare_event_that_was_not_seen_is_not_shown_and_it_says_what_would_show_it():
    outcome = judged("tripped <= 0.001", [0] * 20)
    needed = math.ceil(math.log(0.05) / math.log(0.999))
    assert (outcome.verdict, outcome.holds, outcome.episodes_needed) == ("not shown", False, needed)
    assert str(outcome) == "not shown, at 0 in 20 episodes (about 2,995 would settle it)"
    assert [judged("tripped <= 0.001", [0] * count).holds for count in (needed - 1, needed)] == [False, True]
    assert judged("tripped <= 0.001", [0] * 18 + [1] * 2).verdict == "broken"


def test_episodes_that_never_finish_are_no_successes():
    limits = ["arrived >= 0.9", "sum(error) <= 100", "mean(error) <= 3"]
    with canter.Trainer(partial(Errand, True), constraints=limits, baseline=lambda obs, mask: 0, workers=0) as trainer:
        outcomes = trainer.evaluate(40, max_steps=5).baseline.constraints
    assert [outcome.verdict for outcome in outcomes.values()] == ["broken", "not shown", "kept"]
    assert (outcomes[limits[0]].value, outcomes[limits[1]].unfinished) == (0, 40)


def test_a_key_that_is_sometimes_absent_is_not_averaged_over_its_appearances():
    assert mean_of_all([True, None, None, True]) == 0.5
    with canter.Trainer(Errand, TINY, info_keys=["crashed", "damage"], workers=0) as trainer:
        with pytest.warns(RuntimeWarning, match="damage"):
            summary = trainer.train(512)
        scored = trainer.evaluate(200)
    for figures in (summary.info, {key: scored.score(key) for key in summary.info}):
        assert figures["crashed"] == pytest.approx(0.25, abs=0.12)
        assert math.isnan(figures["damage"])


def test_the_last_evaluation_plays_on_until_a_cheap_limit_is_settled():
    with canter.Trainer(Errand, constraints=["arrived >= 0.99"], workers=0) as trainer:
        assert trainer.evaluate(50).constraints["arrived >= 0.99"].episodes_needed == 299
        assert trainer.evaluate().constraints["arrived >= 0.99"].verdict == "kept"


def test_a_limit_that_is_not_shown_does_not_stop_a_run_and_is_a_finding_and_a_warning_on_export(tmp_path):
    options = {"stop_at": -1, "eval_every": 128, "eval_episodes": 10, "workers": 0, "out": tmp_path}
    with canter.Trainer(Errand, TINY, constraints=["arrived >= 1"], **options) as trainer:
        summary = trainer.train(256)
    assert (summary.stopped_by, summary.steps) == (None, 256)
    assert [finding.kind for finding in summary.findings] == ["limit_not_kept"]
    with pytest.warns(RuntimeWarning, match="arrived >= 1 is not shown"):
        canter.load_policy(tmp_path).to_onnx(tmp_path / "policy.onnx")


def test_a_limit_that_is_shown_stops_a_run_and_exports_in_silence(tmp_path):
    options = {"stop_at": -1, "eval_every": 128, "eval_episodes": 10, "workers": 0, "out": tmp_path}
    with canter.Trainer(Errand, TINY, constraints=["arrived >= 0.95"], **options) as trainer:
        assert trainer.train(1024).stopped_by == "stop_at"
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        canter.load_policy(tmp_path).to_onnx(tmp_path / "policy.onnx")


def test_a_baseline_is_judged_by_best_by_and_has_its_own_figures(capsys, tmp_path):
    (tmp_path / "rule.py").write_text("def careful(obs, mask):\n    return 0\n")
    words = f"{__file__}:Errand --steps 4096 --workers 0 --eval-every 4096 --best-by error --minimize".split()
    _, result = _run("train", [*words, "--baseline", f"{tmp_path}/rule.py:careful", "--out", str(tmp_path / "run")])
    assert (result["mean"], result["versus_baseline"]["verdict"]) == (1, "worse")
    assert result["versus_baseline"]["mean"] == pytest.approx(4)
    assert f"{result['versus_baseline']['baseline_info']['error']:.5g}" in capsys.readouterr().out


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_baseline_meets_the_same_opponent_who_samples_if_it_should(is_imported):
    mixed = canter.Policy(spaces.Discrete(1), spaces.Discrete(2))
    mixed.deterministic = False
    with canter.Trainer(Gift, baseline=lambda obs, mask: 0, self_play=False, workers=0) as trainer:
        trainer.add_policy("other", copy_of=mixed if is_imported else None, frozen=True)
        scored = trainer.evaluate(200, lineup={"giver": "other"}, deterministic=None if is_imported else False)
    assert (scored.mean, scored.baseline.mean) == pytest.approx((0.5, 0.5), abs=0.12)
    assert scored.versus_baseline.verdict == "no clear difference"


def test_a_rule_that_keeps_its_state_in_a_global_has_its_own_in_each_env(tmp_path):
    source = "last = 0\ndef echo(obs, mask):\n    global last\n    action, last = last, int(obs)\n    return action\n"
    (tmp_path / "forgetful.py").write_text(source)
    scores = []
    for count in (1, 3):
        envs = [lambda: toys.Echo(1) for _ in range(count)]
        with canter.Trainer(envs, baseline=f"{tmp_path}/forgetful.py:echo", workers=0) as trainer:
            scores.append(trainer.evaluate(6).baseline.mean)
    assert scores[1] == pytest.approx(scores[0], abs=1)


def test_a_game_that_ends_before_the_learner_moves_counts_in_a_sum():
    class Costly(toy_games.Nim):
        def reset(self, seed=None, options=None):
            super().reset(seed)
            self.pile, self.infos = self.rng.choice([1, 4]), {agent: {"cost": 0.0} for agent in self.agents}

        def step(self, action):
            self.infos[self.agent_selection] = {"cost": 1.0}
            super().step(action)

    with canter.Trainer(Costly, constraints=["sum(cost) <= 1"], self_play=False, workers=0) as trainer:
        scored = trainer.evaluate(100, lineup={"a": "random"})
    assert scored.constraints["sum(cost) <= 1"].episodes == 100
    assert 0.3 < scored.constraints["sum(cost) <= 1"].value < 0.8  # In half of the games, the first move wins.


def test_a_dearer_held_out_env_is_not_said_to_defeat_the_policy(capsys, tmp_path):
    words = f"{__file__}:Errand --steps 8192 --workers 0 --eval-every 2048 --eval-env-kwargs bill=10".split()
    _, result = _run("train", [*words, "--out", str(tmp_path)])
    assert (result["mean"], result["findings"]) == (-9, [])
    assert "carry over" not in capsys.readouterr().out


def outlook_of(fifths, noise):
    curve, rng = Curve(is_new=True), np.random.default_rng(0)
    for step, mean in enumerate(np.repeat(fifths, 10)):
        curve.add(step, rng.normal(mean, noise, 20).tolist())
    return curve.outlook()


@pytest.mark.parametrize(
    ("fifths", "noise", "kind"),
    [
        ([-37_000, -15_000, -6_000, -2_400, -960], 100, "still_improving"),
        ([0, 90, 100, 100, 100], 1, "levelled_off"),
        ([0, 90, 100, 100, 100], 60, "unclear"),
        ([0, 90, 100, 80, 40], 1, "declined"),
        ([5, 5, 5, 5, 5], 1, "stalled"),
    ],
)
def test_a_run_has_levelled_off_only_if_its_returns_show_it(fifths, noise, kind):
    outlook = outlook_of(fifths, noise)
    assert outlook.kind == kind
    assert "gamma" not in outlook.advice


@pytest.mark.parametrize(("penalty", "kinds"), [(2, ["ends_episodes_early"]), (500, [])])
def test_a_policy_that_quits_to_stop_paying_is_named(penalty, kinds):
    def step(self, action):
        self.count += 1
        self.level += action
        has_tripped = self.level > 20
        return np.float32([self.level]), -penalty if has_tripped else -1.0, has_tripped, self.count == 60, {}

    def observe(self):
        self.level = 0
        return np.float32([0])

    env = toys.toy(step=step, observe=observe)
    with canter.Trainer(env, canter.PPO(gamma=0.99), network=canter.Network(memory=0), workers=0) as trainer:
        found = [finding.kind for finding in trainer.train(40_000).findings]
    assert [kind for kind in found if kind == "ends_episodes_early"] == kinds


@pytest.mark.parametrize(("value", "kinds"), [(1.0000005, []), (1.001, ["contract"])])
def test_a_rounding_error_is_not_outside_the_space(value, kinds):
    env = toys.toy(observation_space=spaces.Box(-1, 1, (1,)), observe=lambda self: np.float32([value]))
    findings = [one for one in canter.doctor(env, seconds=0.3).findings if one.kind == "contract"]
    assert [finding.kind for finding in findings] == kinds
    assert all("holds 1.001" in finding.message for finding in findings)


def test_the_held_out_error_of_unbounded_actions_is_a_share_of_the_logs_range():
    obs = np.random.default_rng(0).uniform(-1, 1, (2000, 1))
    log = {"episode": np.arange(2000) // 20, "obs": obs, "action": 400 + 100 * obs}
    data = canter.Dataset.read(log, (spaces.Box(-1, 1, (1,)), toys.UNIT))
    with canter.Trainer(None, canter.BC(), demonstrations=data) as trainer:
        error = trainer.train(updates=500).metrics["held_out_error"]
        truth = np.abs(trainer.policy.act_batch(obs)[0] - log["action"]).mean() / 200
    assert error == pytest.approx(truth, rel=0.3)


def test_a_run_that_teaches_takes_its_likeliest_actions_and_its_time_is_called_recording(caplog):
    caplog.set_level("INFO", "canter")
    env = partial(toys.Quiz, toys.UNIT, spaces.Box(-1, 1), lambda rng: (np.float32([0]), 0), lambda a, _: 7 + a[0] ** 2)
    teacher = canter.Policy(toys.UNIT, spaces.Box(-1, 1))
    with canter.Trainer(env, TINY, demonstrations=teacher, workers=0) as trainer:
        shares = trainer.train(1).time_shares
    assert "mean return 7)" in caplog.text
    assert (shares["recording"] > 0, shares["evaluating"]) == (True, 0)
