"""A policy whose action's numbers move together, where it is their sum that matters."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import canter
from canter.data.layout import Layout
from canter.nets.actions.distributions import Gaussian
from canter.plan.pilot import Budget


class Fleet(gymnasium.Env):
    """The observation is a set point, and a meter of the last action. `signs` says how each number counts."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, signs=(1,) * 25):
        self.signs, self.action_space = np.array(signs), spaces.Box(0, 1, (len(signs),))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(0.0), {}

    def observe(self, meter):
        self.wanted = self.np_random.uniform(0.1, 0.9)
        return np.float32([self.wanted, meter])

    def step(self, action):
        meter, self.steps = float(self.signs @ action) / len(action), self.steps + 1
        reward = -((meter - self.wanted) ** 2)
        return self.observe(meter), reward, False, self.steps == 50, {}


def chosen(env=Fleet, **settings):
    with canter.Trainer(env, workers=0, **settings) as trainer:
        return trainer._planner.final_runner(trainer._runner, Budget(100_000)).run.common_mode


@pytest.mark.parametrize(
    ("signs", "is_common"),
    [([1] * 25, True), ([1, 2] * 6, True), ([1, -1] * 12, False), ([1] * 3 + [0] * 22, False), ([1] * 4, False)],
)
def test_it_is_chosen_where_many_numbers_work_through_their_sum(signs, is_common):
    assert chosen(env_kwargs={"signs": signs}) is is_common


@pytest.mark.parametrize(
    "settings",
    [{"common_mode": False}, {"algorithm": canter.SAC()}, {"env": "Humanoid-v5"}],
    ids=["off", "SAC", "robot"],
)
def test_it_is_not_chosen_against_the_user_or_where_it_does_not_fit(settings):
    assert chosen(**settings) is False


def test_the_mean_of_a_sample_is_stretched_and_its_differences_are_not():
    leaf = Layout(spaces.Box(0, 10, (4,)), "action").leaves[0]
    gaussian, sample = Gaussian(leaf, [[5] * 4, [5] * 4, 2.0]), np.float32([[0.2, 0, 0.2, 0]])
    np.testing.assert_allclose(gaussian.action(sample), [[6.5, 5.5, 6.5, 5.5]], rtol=1e-6)
    np.testing.assert_allclose(gaussian.sample_of(gaussian.action(sample)), sample, atol=1e-6)
    assert gaussian.overshoot(np, np.full((1, 4), 0.5)) == pytest.approx([4 * 0.5**2])


def test_it_holds_through_saving_resuming_and_export(tmp_path):
    obs = np.float32([[0.3, 0.5]])
    with canter.Trainer(Fleet, workers=0, out=tmp_path, total_steps=100_000) as trainer:
        assert "a number of obs follows the sum" in trainer.train(1).choices["common_mode"].reason
        action, _ = trainer.policy.act_batch(obs)
    sampled, _ = canter.load_policy(tmp_path).act_batch(obs.repeat(500, 0), deterministic=False)
    assert np.corrcoef(sampled[:, 0], sampled[:, 1])[0, 1] == pytest.approx(0.5, abs=0.15)
    with canter.Trainer(Fleet, workers=0, start_from=tmp_path) as started, canter.load(tmp_path, Fleet) as resumed:
        for one in (started, resumed):
            assert one.settings.common_mode
            np.testing.assert_array_equal(one.policy.act_batch(obs)[0], action)
        session = onnxruntime.InferenceSession(resumed.policy.to_onnx(tmp_path / "policy.onnx"))
    np.testing.assert_allclose(session.run(None, {"obs": obs})[0], action, rtol=1e-4)


def test_it_is_refused_for_discrete_actions():
    with pytest.raises(canter.UsageError, match="common_mode needs a Box action"):
        canter.Trainer("CartPole-v1", workers=0, common_mode=True)
