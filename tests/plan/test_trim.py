"""The search for a gain and an offset on a base policy's action."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import canter
from canter.cli.main import _run
from canter.plan.pilot import Budget
from canter.plan.trim import _utilities


class Mixer(gymnasium.Env):
    """The best action is 3 x and 1 - x. A seed's bill is far larger than anything that an action changes."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-5, 5, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.bill = 0, self.np_random.normal(0, 100)
        return self.observe(), {}

    def observe(self):
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x

    def step(self, action):
        assert self.action_space.contains(action)
        miss, self.steps = float(np.square(action - exact(self.x, None)).sum()), self.steps + 1
        return self.observe(), -miss - self.bill, False, self.steps == 5, {"miss": miss}


class Unseeded(Mixer):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class Fragile(Mixer):
    def step(self, action):
        if (action != timid(self.x, None)).any():
            raise ArithmeticError
        return super().step(action)


def exact(obs, mask):
    return np.float32([3 * obs[0], 1 - obs[0]])


def timid(obs, mask):
    return np.float32([2 * obs[0], 0.5 - obs[0]])


def planned(env=Mixer, steps=100_000, **settings):
    with canter.Trainer(env, **{"base_policy": timid, "workers": 0, "num_envs": 4} | settings) as trainer:
        return trainer._planner.final_runner(trainer._runner, Budget(steps)).run


def test_ranks_give_these_weights():
    by_rank = np.log([3, 3 / 2])
    first, second = by_rank / by_rank.sum() - 1 / 4
    np.testing.assert_allclose(_utilities([5, -1, 90, 0]), [second, -1 / 4, first, -1 / 4])
    np.testing.assert_allclose(_utilities([7, 7, 7, 7]), 0, atol=1e-12)


@pytest.mark.parametrize("settings", [{}, {"workers": 2}, {"algorithm": canter.SAC()}])
def test_it_finds_the_gain_and_the_offset_that_the_rule_lacks(settings):
    run = planned(**settings)
    np.testing.assert_allclose([run.base_gain, run.base_offset], [[1.5, 1], [0, 0.5]], atol=0.05)


def test_a_budget_of_steps_finds_the_same_again():
    assert planned(steps=20_000).base_gain == planned(steps=20_000).base_gain != ()


@pytest.mark.parametrize(
    "settings",
    [
        {"base_policy": exact},
        {"steps": 9000},
        {"env": Unseeded},
        {"env": Fragile},
        {"env": [Mixer] * 4},
        {"base_gain": []},
        {"constraints": ["mean(miss) <= 9"]},
        {"best_by": "miss"},
        {"eval_every": 10_000},
    ],
)
def test_the_rule_stays_as_it_is_unless_a_change_is_shown_to_be_better_by_the_runs_own_measure(settings):
    assert not planned(**settings).is_trimmed


def test_the_trimmed_rule_is_stored_exported_and_compared_with_the_plain_rule(tmp_path, capsys):
    env, rule, out = f"{__file__}:Mixer", ["--base-policy", f"{__file__}:timid"], tmp_path / "run"
    with canter.Trainer(env, base_policy=timid, total_steps=100_000, out=out, workers=0, num_envs=4) as trainer:
        summary = trainer.train(512)
        assert trainer.evaluate(best=True).versus_baseline.verdict == "better"
    assert "over 30 new episodes" in summary.choices["base_gain"].reason
    assert summary.outlook.message.endswith("the rule with base_gain and base_offset.")
    obs = np.float32([0.5])
    action = canter.load_policy(out, base_policy=timid).act(obs)[0]
    np.testing.assert_allclose(action, exact(obs, None), atol=0.05)
    session = onnxruntime.InferenceSession(canter.load_policy(out).to_onnx(tmp_path / "policy.onnx"))
    [[exported]] = session.run(["action"], {"obs": obs[None], "base_action": timid(obs, None)[None]})
    np.testing.assert_allclose(exported, action, rtol=1e-5)
    with canter.load(out, env, base_policy=timid, workers=0) as resumed:
        resumed.train(1)
        assert list(resumed.settings.base_gain) == summary.choices["base_gain"].value
    with canter.Trainer(Mixer, base_policy=timid, start_from=out, workers=0) as started:
        np.testing.assert_allclose(started.policy.act(obs)[0], action)
    _run("eval", [str(out), "--env", env, *rule, "--episodes", "2"])
    assert "base_policy with base_gain and base_offset" in capsys.readouterr().out


def test_a_given_gain_and_offset_are_applied_before_the_bounds():
    with canter.Trainer(Mixer, base_policy=timid, base_gain=[10, 2], base_offset=-1, workers=0) as trainer:
        assert trainer.policy.act(np.float32([1]))[0].tolist() == [5, -2]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"base_gain": [1, 2, 3]}, "base_gain needs one number, or 2"),
        ({"base_offset": float("nan")}, "base_offset must be a number"),
        ({"base_gain": 2, "base_policy": None}, "which is not set"),
        ({"base_gain": 2, "env": "CartPole-v1", "base_policy": lambda obs, mask: 0}, "need a Box action"),
    ],
)
def test_a_wrong_gain_or_offset_is_refused(settings, words):
    with pytest.raises(canter.UsageError, match=words):
        planned(**settings)
