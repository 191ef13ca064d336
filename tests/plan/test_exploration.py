"""The bonus for new observations, and action noise that is correlated in time."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import canter
from canter.collect.colored_noise import ColoredNoise
from canter.plan.pilot import Budget


class Lock(gymnasium.Env):
    """A combination lock. A wrong digit goes back to the start, and only the whole combination pays."""

    action_space = spaces.Discrete(3)

    def __init__(self, length=14, prize=1.0, cost=0.0):
        self.observation_space, self.length, self.prize, self.cost = spaces.Discrete(length + 1), length, prize, cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.steps = 0
        return 0, {}

    def step(self, action):
        self.place, self.steps = self.place + 1 if action == self.place**2 // 2 % 3 else 0, self.steps + 1
        is_open = self.place == self.length
        return self.place, self.prize * is_open - self.cost, is_open, self.steps == 30, {}


class Watch(canter.Extension):
    def __init__(self):
        self.batches = []

    def start(self, control):
        self.control = control

    def after_round(self, progress):
        self.batches += self.control.batches


def chosen(env, **settings):
    with canter.Trainer(env, workers=0, **settings) as trainer:
        return trainer._planner.final_runner(trainer._runner, Budget(100_000)).run.novelty_bonus


@pytest.mark.parametrize(
    ("env", "settings", "bonus"),
    [
        (Lock, {}, 0.01),
        (Lock, {"env_kwargs": {"cost": 0.1}}, 0.01),
        (Lock, {"novelty_bonus": 0}, 0),
        (Lock, {"env_kwargs": {"length": 2}}, 0),
        (Lock, {"env_kwargs": {"cost": -1}}, 0),
        ("MountainCar-v0", {}, 0),
        ("Taxi-v4", {}, 0.01),  # Its action mask rules out every penalty, so each step costs the same.
        ("Taxi-v4", {"masks": False}, 0),
    ],
)
def test_the_bonus_is_chosen_where_rewards_are_rare_and_observations_repeat(env, settings, bonus):
    assert chosen(env, **settings) == bonus


@pytest.mark.parametrize("prize", [0.001, 1000])
def test_ppo_opens_a_lock_with_the_bonus_in_any_units_and_the_bonus_then_goes(prize):
    with canter.Trainer(Lock, env_kwargs={"prize": prize}, workers=0) as trainer:
        summary = trainer.train(80_000)
        assert trainer.evaluate(2).mean == prize
    assert summary.metrics["novelty_bonus"] == 0


def test_ppo_does_not_open_that_lock_without_the_bonus():
    with canter.Trainer(Lock, novelty_bonus=0, workers=0) as trainer:
        assert trainer.train(80_000).mean_return == 0


def test_the_bonus_marks_what_is_new_in_each_episode_and_enters_no_return():
    watch, algorithm = Watch(), canter.PPO(rollout_steps=7, learning_rate=1e-9)
    with canter.Trainer(Lock, algorithm, num_envs=2, workers=0, extensions=[watch]) as trainer:
        assert trainer.train(14 * 20).mean_return == 0
    furthest, shares = [0, 0], []
    for batch in watch.batches:
        is_new = np.zeros((7, 2))
        for step, env in np.ndindex(7, 2):
            place = batch.next_obs[step, env]
            is_new[step, env] = place > furthest[env]
            furthest[env] = 0 if batch.truncated[step, env] else max(furthest[env], place)
        offset = is_new - batch.trajectory.outputs["terms/novelty/bonus"][..., 0]
        assert np.ptp(offset) < 1e-12
        shares.append((is_new.mean(), offset.mean()))
    assert shares[0][1] == pytest.approx(shares[0][0])
    assert sum(share for share, _ in shares) > 0.5


def test_a_resumed_run_does_not_get_back_a_bonus_that_has_gone(tmp_path):
    settings = {"env_kwargs": {"length": 2, "prize": 1000}, "novelty_bonus": 0.5, "total_steps": 10**6, "workers": 0}
    with canter.Trainer(Lock, canter.DQN(rollout_steps=32), out=tmp_path, **settings) as trainer:
        assert (
            100 < trainer.train(32).metrics["novelty_bonus"] < 500
        )  # It is in units of the prize, and has begun to fall.
        assert trainer.train(640).metrics["novelty_bonus"] == 0
    with canter.load(tmp_path, env=Lock, workers=0) as loaded:
        assert loaded.train(32).metrics["novelty_bonus"] == 0


@pytest.mark.parametrize("beta", [0.5, 1, 2])
def test_colored_noise_is_standard_normal_and_its_power_falls_as_beta_says(beta):
    rng = np.random.default_rng(0)
    noise = ColoredNoise(beta, rng, (2000,)).filtered(rng.standard_normal((512, 2000)))
    assert noise[[0, 511]].std(1) == pytest.approx([1, 1], abs=0.05)
    power = (abs(np.fft.rfft(noise * np.hanning(512)[:, None], axis=0)) ** 2).mean(1)
    assert np.polyfit(np.log(np.arange(8, 64)), np.log(power[8:64]), 1)[0] == pytest.approx(-beta, abs=0.1)


def test_colored_noise_is_the_same_however_the_steps_are_divided():
    white = np.random.default_rng(1).standard_normal((600, 3, 2))
    whole, in_parts = (ColoredNoise(1, np.random.default_rng(0), (3, 2)) for _ in range(2))
    parts = [in_parts.filtered(part) for part in np.split(white, [1, 1, 300])]
    np.testing.assert_allclose(np.concatenate(parts), whole.filtered(white), atol=1e-12)


@pytest.mark.parametrize(("beta", "correlation"), [(None, 0), (1, 0.77)])
def test_training_acts_with_the_noise_that_is_set(beta, correlation):
    watch, algorithm = Watch(), canter.PPO(gamma=0.9, rollout_steps=512, learning_rate=1e-9)
    with canter.Trainer("Pendulum-v1", algorithm, noise_beta=beta, workers=0, extensions=[watch]) as trainer:
        trainer.train(1)
    noise = watch.batches[0].extras["sample"][..., 0]
    assert (noise[1:] * noise[:-1]).mean() / (noise**2).mean() == pytest.approx(correlation, abs=0.07)


@pytest.mark.parametrize(("name", "value"), [("noise_beta", 3), ("noise_beta", "pink"), ("novelty_bonus", -1)])
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(canter.UsageError, match=name):
        canter.Run(env=Lock, **{name: value})
