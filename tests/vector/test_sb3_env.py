from functools import partial

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium import spaces
from helpers import assert_same, dense_spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from canter.sb3 import VecEnv

# Stable-Baselines3 allows one level of nesting.
observation_spaces = st.one_of(
    dense_spaces,
    st.lists(dense_spaces, min_size=1, max_size=2).map(spaces.Tuple),
    st.dictionaries(st.sampled_from("ab"), dense_spaces, min_size=1).map(spaces.Dict),
)


@given(observation_spaces, dense_spaces, st.integers(0, 1000), st.sampled_from([0, 0, 0, 2]))
@settings(max_examples=30)
def test_random_calls_give_what_dummy_vec_env_gives(observation_space, action_space, seed, workers):
    factories = [partial(toys.Sampling, observation_space, action_space)] * 3
    ours, theirs, rng = VecEnv(factories, workers=workers), DummyVecEnv(factories), np.random.default_rng(seed)
    action_space.seed(seed)
    for kind in ["reset", *rng.choice(["step", "reset", "method", "set"], 40, p=[0.8, 0.05, 0.1, 0.05])]:
        actions = np.array([action_space.sample() for _ in range(3)])
        call = {
            "step": lambda envs, actions=actions: envs.step(actions),
            "reset": lambda envs: (envs.seed(seed), envs.set_options([{}, {"a": 1}, {}]), envs.reset()),
            "method": lambda envs: envs.env_method("turn", indices=[2, 0], by=3),
            "set": lambda envs: (envs.set_attr("dial", 9, -1), envs.get_attr("dial"), envs.has_attr("nothing")),
        }[kind]
        assert_same((call(ours), ours.reset_infos), (call(theirs), theirs.reset_infos))
    ours.close()


def test_ppo_learns_the_same_weights_on_both_under_the_usual_wrappers(tmp_path):
    def weights(kind):
        envs, held_out = (
            VecNormalize(
                VecFrameStack(
                    make_vec_env("Pendulum-v1", n, seed=0, vec_env_cls=kind, env_kwargs={"max_episode_steps": 20}), 2
                )
            )
            for n in (3, 1)
        )
        callback = EvalCallback(held_out, eval_freq=50, n_eval_episodes=2, verbose=0)
        model = PPO("MlpPolicy", envs, n_steps=32, batch_size=48, n_epochs=2, seed=0).learn(300, callback)
        assert envs.env_is_wrapped(Monitor) + envs.env_is_wrapped(gymnasium.wrappers.ClipAction, 0) == [True] * 3 + [
            False
        ]
        envs.close()
        held_out.close()
        return (
            model.policy.parameters_to_vector(),
            callback.last_mean_reward,
            [info["r"] for info in model.ep_info_buffer],
        )

    assert_same(weights(VecEnv), weights(DummyVecEnv))


def test_maskable_ppo_finds_the_masks():
    envs = VecEnv([partial(toys.OneLegal, "method", 10)] * 2)
    assert (
        MaskablePPO("MlpPolicy", envs, n_steps=16, batch_size=32).learn(64).num_timesteps == 64
    )  # The env asserts legality.
    with pytest.warns(UserWarning, match="rgb_array"):
        assert envs.get_images() == [None, None]
    envs.close()
