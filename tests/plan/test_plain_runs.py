import copy
import math
import time

import gymnasium
import pytest

import canter
from canter.collect.reuse import reusing


def chosen(env, algorithm, steps=200_000, **settings):
    with canter.Trainer(env, algorithm, workers=0, eval_every=0, **settings) as trainer:
        trainer.train(steps, lambda *_: False)
        return trainer.settings


def test_ppo_follows_how_often_the_reward_changes():
    dense, rare = chosen("LunarLander-v3", canter.PPO()), chosen("Acrobot-v1", canter.PPO())
    assert (dense.algorithm.precondition, dense.network.activation, dense.algorithm.rollout_steps) == (
        True,
        "relu",
        128,
    )
    assert (rare.algorithm.precondition, rare.network.activation, rare.algorithm.rollout_steps) == (True, "tanh", 32)
    assert (dense.algorithm.gamma, rare.algorithm.gamma) == (0.997, 0.99)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (canter.PPO(learning_rate=1e-3), {}),
        (canter.PPO(precondition=False), {}),
        (canter.PPO(), {"num_envs": 2}),
        (canter.PPO(), {"network": canter.Network(hidden=(256,))}),
        (canter.PPO(), {"network": canter.Network(memory=8)}),
        (canter.PPO(), {"base_policy": lambda obs, mask: 0}),
    ],
)
def test_other_runs_keep_adam_and_its_settings(algorithm, settings):
    run = chosen("Acrobot-v1", algorithm, **settings)
    assert (bool(run.algorithm.precondition), run.algorithm.epochs) == (False, 8)


@pytest.mark.parametrize("env", ["Ant-v5", "CartPole-v1"])
def test_ppo_keeps_adam_on_a_long_observation_and_on_short_episodes_with_a_steady_reward(env):
    assert not chosen(env, canter.PPO()).algorithm.precondition


def test_a_network_of_the_users_stands():
    class Wide(canter.DQN):
        default_network = canter.Network(hidden=(96, 96))

    assert chosen("LunarLander-v3", Wide()).network.hidden == (96, 96)
    assert chosen("LunarLander-v3", canter.DQN()).network.hidden == (64, 64)
    assert chosen("LunarLander-v3", canter.DQN(), network=canter.Network(hidden=(96,))).network.hidden == (96,)


def test_sac_takes_random_actions_at_first_only_where_episodes_can_terminate():
    assert chosen("LunarLanderContinuous-v3", canter.SAC()).algorithm.epsilon == ((0, 0.5), (0.25, 0))
    assert chosen("LunarLanderContinuous-v3", canter.SAC(), 10**6).algorithm.epsilon == ((0, 0.5), (0.05, 0))
    assert chosen("Pendulum-v1", canter.SAC()).algorithm.epsilon is None


def test_a_reward_that_is_only_a_cost_of_acting_counts_as_rare():
    car, pendulum = (chosen(env, canter.PPO()) for env in ("MountainCarContinuous-v0", "Pendulum-v1"))
    assert (car.noise_beta, car.network.activation) == (1, "tanh")
    assert (pendulum.noise_beta, pendulum.network.activation) == (0, "relu")
    paid_to_act = gymnasium.wrappers.TransformReward(gymnasium.make("MountainCarContinuous-v0"), abs)
    assert chosen(lambda: copy.deepcopy(paid_to_act), canter.PPO()).noise_beta == 0


class Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(1e-3)
        return super().step(action)


def test_a_policy_that_was_added_early_follows_the_final_plan():
    with canter.Trainer(lambda: Slow(gymnasium.make("CartPole-v1")), canter.DQN(), workers=0, eval_every=0) as trainer:
        trainer.add_policy("other", frozen=True)
        assert "params/basis" in trainer._policies.state("other").arrays
        trainer.train(callback=lambda *_: False, time=4)
        assert not trainer.settings.algorithm.precondition
        assert "params/basis" not in trainer._policies.state("other").arrays


def test_runs_that_share_what_is_compiled_each_start_at_their_own_temperature():
    with reusing():
        for first in (0.1, 3.0):
            with canter.Trainer("Pendulum-v1", canter.SAC(initial_temperature=first), workers=0) as trainer:
                assert trainer._policies.state("default").arrays["temperature"] == pytest.approx(math.log(first))
