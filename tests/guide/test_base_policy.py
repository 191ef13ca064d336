"""A policy that starts as the user's rule, learns a correction to it, and is never handed over if that is worse."""

import dataclasses
import threading
import tomllib
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import canter
from canter.cli.main import _run


class Valve(gymnasium.Env):
    """The best action is 20 + 10 x, in a range that is a hundred times too wide."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(0, 3000, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x

    def step(self, action):
        assert self.action_space.contains(action)
        reward, self.steps = self.pay(action), self.steps + 1
        return self.observe(), reward, False, self.steps == 10, {"flow": float(np.sum(action))}

    def pay(self, action):
        return -abs(float(action[0]) - 20 - 10 * float(self.x[0]))


class Switch(Valve):
    """The best action is 1 above 0 and otherwise 0. Action 2 pays most, and is never legal."""

    action_space = spaces.Discrete(3)

    def pay(self, action):
        assert action != 2
        return float(action == (self.x[0] > 0))

    def action_masks(self):
        return np.array([True, True, False])


def biased(obs, mask):
    return 23 + 10 * obs


def perfect(obs, mask):
    return 20 + 10 * obs.astype(float)


def late(obs, mask):
    assert mask.tolist() == [True, True, False]
    return int(obs[0] > 0.5)


class Integrates:
    def __init__(self):
        self.total = 0.0

    def __call__(self, obs, mask):
        self.total += float(obs[0])
        return [20 + self.total]


def with_actions(space):
    return type("Any", (Valve,), {"action_space": space, "pay": lambda self, action: float(np.sum(action))})


QUICK = {"workers": 0, "num_envs": 4}
SAC = canter.SAC(warmup_steps=64, rollout_steps=16, updates=2)


@pytest.mark.parametrize(
    ("env", "rule", "algorithm"),
    [
        (Valve, biased, None),
        (Valve, biased, SAC),
        (Switch, late, None),
        (with_actions(spaces.Discrete(4, start=-2)), lambda obs, mask: -1 if obs[0] > 0 else 1, None),
        (with_actions(spaces.MultiDiscrete([3, 5])), lambda obs, mask: [int(obs[0] > 0), 4], None),
        (with_actions(spaces.MultiBinary(2)), lambda obs, mask: [int(obs[0] > 0), 0], None),
        (with_actions(spaces.Box(0, 9, (2,), np.int64)), lambda obs, mask: [int(obs[0] > 0), 7], None),
    ],
)
def test_it_starts_as_the_rule_exactly_and_its_export_acts_as_it_does(env, rule, algorithm, tmp_path):
    obs = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
    mask = np.tile([True, True, False], (9, 1)) if env is Switch else None
    masks = [None] * 9 if mask is None else mask
    with canter.Trainer(env, algorithm, base_policy=rule, **QUICK) as trainer:
        base = np.array(list(map(rule, obs, masks)), trainer.policy.model.obs.leaves[-1].dtype)
        np.testing.assert_array_equal([trainer.policy.act(x, mask=m)[0] for x, m in zip(obs, masks, strict=True)], base)
        evaluation = trainer.evaluate(3)
        assert evaluation.returns == evaluation.baseline.returns
        trainer.train(1024)
        policy = trainer.policy
    policy.params["actor/out/b"] = policy.params["actor/out/b"] + 9 * (np.arange(policy.model.head.outputs) == 0)
    actions = policy.act_batch(obs, mask=mask, base_action=base)[0]
    assert (actions != base).any()
    inputs = {"obs": obs, "base_action": base} | ({} if mask is None else {"mask": mask})
    [exported] = onnxruntime.InferenceSession(policy.to_onnx(tmp_path / "policy.onnx")).run(["action"], inputs)
    np.testing.assert_allclose(exported, actions, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "rule", "algorithm", "steps"),
    [(Valve, biased, None, 30_000), (Valve, biased, canter.SAC(), 5000), (Switch, late, None, 30_000)],
)
def test_it_learns_to_beat_the_rule(env, rule, algorithm, steps):
    with canter.Trainer(env, algorithm, base_policy=rule, workers=0) as trainer:
        trainer.train(steps)
        evaluation = trainer.evaluate(best=True)
    best = 10 if env is Switch else 0
    assert evaluation.versus_baseline.verdict == "better"
    assert best - evaluation.mean < (best - evaluation.baseline.mean) / 3


def test_a_rule_that_cannot_be_beaten_is_what_the_user_gets(tmp_path):
    with canter.Trainer(Valve, base_policy=perfect, out=tmp_path, **QUICK) as trainer:
        summary = trainer.train(8192)
        assert trainer.evaluate(5).mean < -0.01
    assert (summary.best_steps, summary.outlook.kind) == (0, "rule_is_best")
    assert summary.choices["correction_scale"].value == pytest.approx([10 / 3**0.5], rel=0.1)
    with canter.load(tmp_path, Valve, base_policy=perfect, workers=0) as trainer:
        assert trainer.train(1024).best_steps == 0
        assert list(trainer.settings.correction_scale) == summary.choices["correction_scale"].value
    assert canter.load_policy(tmp_path, base_policy=perfect).act(np.float32([0.5]))[0] == 25
    with pytest.raises(canter.UsageError, match="Pass that rule again"):
        canter.load_policy(tmp_path).act(np.float32([0.5]))
    with pytest.raises(canter.UsageError, match="--base-policy"):
        canter.load(tmp_path, Valve)


def test_a_rule_with_state_has_its_own_in_each_env_and_episode():
    with canter.Trainer(Valve, base_policy=Integrates, baseline=Integrates, **QUICK) as trainer:
        evaluation, policy = trainer.evaluate(4), trainer.policy
    assert evaluation.returns == evaluation.baseline.returns
    one = np.float32([1])
    _, state = policy.act(one, None)
    assert (policy.act(one, None)[0], policy.act(one, state)[0]) == (21, 22)
    with pytest.raises(canter.UsageError, match="needs its state"):
        policy.act(one)


@pytest.mark.parametrize(
    ("result", "kind", "words"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "Raised by base_policy"),
        (lambda: [1, 2], canter.UsageError, "base_policy returned a wrong action"),
        (lambda: [np.nan], canter.UsageError, "base_policy returned a wrong action: nan"),
    ],
)
def test_a_rule_that_fails_is_named_and_the_checkpoint_stays_good(result, kind, words, tmp_path):
    def rule(obs, mask):
        return result() if obs[0] > 1 else biased(obs, mask)

    def spoil(trainer, progress):
        trainer.set_attr("observe", lambda: np.float32([2]))

    with canter.Trainer(Valve, base_policy=rule, out=tmp_path, **QUICK) as trainer, pytest.raises(kind, match=words):
        trainer.train(4096, spoil)
    with canter.load(tmp_path, Valve, base_policy=biased, workers=0) as trainer:
        assert (trainer.steps, np.isfinite(trainer.evaluate(2).mean)) == (512, True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env": Switch, "algorithm": canter.DQN()}, "cannot go with DQN"),
        ({"demonstrations": biased}, "cannot go with demonstrations"),
        ({"network": canter.Network(frames=2)}, "cannot go with frames"),
        ({"env": "classic/tictactoe-v3"}, "single Gymnasium env"),
        ({"correction_scale": [1, 2]}, "needs one number, or 1"),
        ({"baseline": partial(lambda lock, obs, mask: [0], threading.Lock())}, "Open files, locks"),
        ({"correction_scale": -1}, "correction_scale"),
        ({"base_policy": lambda obs: 0}, r"function of \(obs, mask\)"),
    ],
)
def test_what_it_cannot_go_with_is_refused(settings, words):
    with pytest.raises(canter.UsageError, match=words):
        canter.Trainer(dataclasses.replace(canter.Run(env=Valve, base_policy=biased, workers=0), **settings))


def test_the_command_takes_it_with_seeds_constraints_a_trace_and_export(tmp_path, capsys):
    env, rule, out = f"{__file__}:Valve", ["--base-policy", f"{__file__}:perfect"], str(tmp_path / "runs")
    words = [env, *rule, "--steps", "4096", "--seeds", "0", "1", "--constraints", "mean(flow) <= 30", "--out", out]
    result = _run("train", words)[1]
    assert "The best policy is base_policy itself" in capsys.readouterr().out
    assert [run["versus_baseline"]["mean"] for run in result["runs"]] == [0, 0]
    assert result["runs"][0]["choices"]["correction_scale"]["value"] == pytest.approx([10 / 3**0.5], rel=0.1)
    trace, other = str(tmp_path / "trace.csv"), ["--baseline", f"{__file__}:biased"]
    scored = _run("eval", [result["best"], "--env", env, *rule, *other, "--trace", trace])[1]
    assert scored["versus_baseline"]["mean"] == pytest.approx(30)
    assert len(canter.Dataset.read(trace, Valve).returns) == 50
    assert list(_run("export", [result["best"], str(tmp_path / "a.onnx")])[1]["inputs"]) == ["obs", "base_action"]


def test_tuning_searches_for_the_best_correction(tmp_path):
    space = {"learning_rate": [1e-3, 1e-2]}
    options = {"trials": 2, "steps": 1024, "final_seeds": 0, "base_policy": f"{__file__}:biased", **QUICK}
    tuning = canter.tune(f"{__file__}:Valve", out=tmp_path, space=space, base_offset=[-1], **options)
    assert tomllib.loads(tuning.config.read_text())["base_offset"] == [-1]
    assert (tuning.score > -30, "base_policy" in tuning.config.read_text()) == (True, True)
