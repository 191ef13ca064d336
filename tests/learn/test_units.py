"""On the defaults, an env's units do not matter."""

from functools import partial

import numpy as np
import pytest
import toys
from gymnasium import spaces

import canter
from canter.store.checkpoint import Checkpoint

PPO = canter.PPO(rollout_steps=32, epochs=4)
DQN = canter.DQN(rollout_steps=64, warmup_steps=64, learning_rate=2e-3)
SAC, TD3 = (
    kind(warmup_steps=64, minibatch_size=32, learning_rate=3e-3, updates=64) for kind in (canter.SAC, canter.TD3)
)
SMALL = canter.Network(hidden=(32,), activation="relu")


def trained(env, algorithm, steps, episodes=40, **options):
    with canter.Trainer(env, algorithm, **{"workers": 0, "network": SMALL} | options) as trainer:
        trainer.train(steps)
        return trainer.evaluate(episodes).mean


def in_units(offset, spread, dtype, reward_scale, actions, as_set=False):
    """Say whether a reading is high or low. Beside it is a constant, and noise in other units."""
    box = spaces.Box(-(2**62), 2**62, (3,), dtype)

    def ask(rng):
        side = rng.integers(2)
        obs = np.array([offset + spread * (4 * side + rng.random()), 7e4, rng.normal(0, 1e5)]).astype(dtype)
        return obs[None] if as_set else obs, side

    def mark(action, side):
        if isinstance(actions, spaces.Box):
            return reward_scale * (1 - abs((action[0] - actions.low[0]) / (actions.high[0] - actions.low[0]) - side))
        return reward_scale * (action == side)

    return partial(toys.Quiz, spaces.Sequence(box, stack=True) if as_set else box, actions, ask, mark)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "spread", "dtype", "reward_scale", "low", "high"),
    [(1.7e12, 1.0, np.float64, 1e6, 2e6, 5e6), (0, 1e-7, np.float32, 1e-6, -1e-5, 0)],
    ids=["large", "small"],
)
@pytest.mark.parametrize(
    ("algorithm", "steps"), [(PPO, 4000), (DQN, 1000), (SAC, 1500), (TD3, 800)], ids=lambda x: type(x).__name__
)
def test_every_algorithm_learns_in_any_units(algorithm, steps, offset, spread, dtype, reward_scale, low, high):
    actions = spaces.Discrete(2) if algorithm in (PPO, DQN) else spaces.Box(low, high)
    assert trained(in_units(offset, spread, dtype, reward_scale, actions), algorithm, steps) / reward_scale > 0.8


@pytest.mark.parametrize(("as_set", "act_in"), [(True, "workers"), (False, "workers"), (False, "caller")])
def test_a_timestamp_keeps_its_detail_wherever_it_is_read_and_in_a_stored_policy(as_set, act_in, tmp_path):
    env = in_units(1_700_000_000_000, 10, np.int64, 1, spaces.Discrete(2), as_set)
    assert trained(env, PPO, 4000, act_in=act_in, out=tmp_path) == 1
    policy, quiz = canter.load_policy(tmp_path), env()
    assert all(policy.act(quiz.reset(seed=seed)[0])[0] == quiz.answer for seed in range(20))


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps"), [(canter.PPO(), 40_000), (canter.DQN(), 12_000)], ids=["PPO", "DQN"])
def test_a_rare_large_reward_counts_in_full(algorithm, steps):
    def mark(action, luck):
        return 2000.0 * (luck < 1 / 250) if action else 1.0

    env = partial(toys.Quiz, spaces.Discrete(1), spaces.Discrete(2), lambda rng: (0, rng.random()), mark)
    with canter.Trainer(env, algorithm, network=SMALL, workers=0) as trainer:
        trainer.train(steps)
        assert trainer.policy.act(0)[0] == 1


@pytest.mark.parametrize(("low", "high", "best"), [(10, np.inf, 12), (-np.inf, -500, -502), (-10, np.inf, 1)])
def test_an_action_with_one_bound_is_explored_from_inside_it(low, high, best):
    env = partial(
        toys.Quiz, spaces.Discrete(1), spaces.Box(low, high), lambda rng: (0, best), lambda a, b: -abs(a[0] - b)
    )
    assert trained(env, PPO, 10_000) > -0.4


class Passes:
    def init(self, rng, space):
        return {}

    def apply(self, ops, params, obs):
        return obs


@pytest.mark.parametrize(
    ("env", "options", "expected"),
    [
        ("CartPole-v1", {}, [True, True]),
        ("CartPole-v1", {"normalize": False}, [False, False]),
        ("CartPole-v1", {"network": canter.Network(encoder=Passes())}, [True, False]),
        ("Pendulum-v1", {"network": canter.Network(encoder=Passes())}, [True, True]),
    ],
)
def test_rewards_are_scaled_whatever_the_encoder_which_may_get_the_envs_own_units(env, options, expected, tmp_path):
    with canter.Trainer(env, num_envs=1, workers=0, **options) as trainer:
        stored = Checkpoint(trainer.save(tmp_path)).header["groups"][0]["model"]["options"]
    assert [stored["normalize"], stored["standardize"]] == expected
