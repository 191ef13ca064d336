import os
import shutil
import sysconfig

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.nets import kernel
from canter.nets.model import Model
from canter.nets.ops import NUMPY

# A failed build does not fail the installation, so here it must fail the tests.
COMPILER = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
pytestmark = pytest.mark.skipif(not (kernel.IS_BUILT or shutil.which(COMPILER)), reason="There is no C compiler.")


def test_the_kernel_has_been_built():
    assert kernel.IS_BUILT, "Run pip install -v -e . to see the compiler's error."


def native(model, params, obs, noise=None):
    outs, choices = np.zeros((2, len(obs), model.head.outputs), np.float32), np.full((2, len(obs)), -1)
    noise = np.zeros_like(outs) if noise is None else noise
    kernel.Kernel(model, model.packing.pack(params)[None]).stepper(
        np.zeros(len(obs), int), {"obs": obs}, outs, noise, choices
    )(1)
    assert not outs[0].any()
    return outs[1], choices[1]


@given(
    shape=st.lists(st.integers(1, 9), max_size=2).map(tuple),
    dtype=st.sampled_from([np.float32, np.float64]),
    hidden=st.lists(st.integers(1, 70), max_size=3),
    activation=st.sampled_from(["tanh", "relu"]),
    normalize=st.booleans(),
    rows=st.integers(1, 11),
    actions=st.integers(1, 40),
)
def test_the_kernel_computes_what_numpy_does(shape, dtype, hidden, activation, normalize, rows, actions):
    network, rng = canter.Network(hidden=hidden, activation=activation), np.random.default_rng(0)
    model = Model(spaces.Box(-99, 99, shape, dtype), spaces.Discrete(actions), network, normalize=normalize)
    assert kernel.serves(model)
    params = {name: np.float32(a + 0.1 * rng.normal(size=a.shape)) for name, a in model.init(rng).items()}
    obs, noise = rng.normal(0, 8, (rows, *shape)).astype(dtype), model.head.noise(rng, (2, rows))
    outs, choices = native(model, params, obs, noise)
    np.testing.assert_allclose(outs, model.bind(NUMPY, params)({"obs": obs})[0], rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(choices, (outs + noise[1]).argmax(-1))


def test_its_tanh_is_right_to_a_few_last_digits_and_keeps_nan():
    model = Model(spaces.Box(-1, 1, (1,)), spaces.Discrete(1), canter.Network(hidden=(1,)))
    params = {
        name: np.float32(np.full(a.shape, name.endswith("w")))
        for name, a in model.init(np.random.default_rng()).items()
    }
    x = np.float32([0, np.nan, 1e38, *np.geomspace(1e-20, 50, 20_000), *np.linspace(0, 10, 20_000)])
    x = np.concatenate([x, -x])[:, None]
    np.testing.assert_allclose(native(model, params, x)[0], np.tanh(np.float64(x)), rtol=5e-7)


def test_it_refuses_to_reach_outside_its_arrays():
    policy = canter.Policy(spaces.Box(-1, 1, (3,)), spaces.Discrete(2))
    made, outs = (
        kernel.Kernel(policy.model, policy.model.packing.pack(policy.params)[None]),
        np.zeros((5, 4, 2), np.float32),
    )
    for t in (-1, 5):
        with pytest.raises(IndexError, match=f"no step {t}"):
            made.stepper(np.zeros(4, int), {"obs": np.zeros((4, 3))}, outs, outs, None)(t)
    for players, rows in ((4, 3), (3, 4)):
        with pytest.raises(ValueError, match="do not fit"):
            made.stepper(np.zeros(players, int), {"obs": np.zeros((rows, 3))}, outs, outs, None)


@given(players=st.lists(st.integers(-1, 3), min_size=1, max_size=14), normalize=st.booleans())
def test_each_column_gets_its_own_policy_and_one_without_is_skipped(players, normalize):
    model = Model(spaces.Box(-9, 9, (3,)), spaces.Discrete(5), canter.Network(hidden=(20, 7)), normalize=normalize)
    rng = np.random.default_rng(0)
    stack, obs = np.float32(rng.normal(size=(3, model.packing.size))), rng.normal(size=(len(players), 3))
    outs = np.zeros((1, len(players), 5), np.float32)
    kernel.Kernel(model, stack).stepper(np.array(players), {"obs": obs}, outs, outs, None)(0)
    each = [model.bind(NUMPY, model.packing.unpack(flat))({"obs": obs})[0] for flat in stack] + [0 * outs[0]]
    np.testing.assert_allclose(outs[0], [each[player][at] for at, player in enumerate(players)], atol=1e-4)


def test_a_population_plays_the_same_games_with_and_without_it(monkeypatch):
    def matchmaker(agents, rng):
        return {agent: [*agents, None][rng.integers(len(agents) + 1)] for agent in agents}

    def play():
        algorithm, episodes = canter.PPO(rollout_steps=40, learning_rate=1e-9, epochs=1), []
        options = {"num_envs": 3, "workers": 0, "policy_for": str, "matchmaker": matchmaker}
        with canter.Trainer("mpe/simple_spread-v4", algorithm, **options) as trainer:
            trainer.train(360, lambda _, progress: episodes.extend(progress.episodes))
            used = trainer._runner.rollouts.sampler._runner.loop.actors[0]._native
        return [(episode.policies, episode.returns) for episode in episodes], bool(used)

    ours, used = play()
    monkeypatch.setattr(kernel, "IS_BUILT", False)
    assert used
    assert len(ours) == 12
    assert play() == (ours, False)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_collector_gets_the_same_batch_with_and_without_it(env, monkeypatch):
    def collect():
        with canter.Collector(env, num_envs=5, workers=0) as collector:
            collector.set_policy(canter.Policy(collector.observation_space, collector.action_space))
            return collector.collect(100), collector._sampler._runner.loop.actors[0]._native

    ours, used = collect()
    monkeypatch.setattr(kernel, "IS_BUILT", False)
    numpys, unused = collect()
    assert (bool(used), bool(unused)) == (True, False)
    np.testing.assert_allclose(ours.action, numpys.action, atol=1e-5)
    np.testing.assert_allclose(ours.extras["log_prob"], numpys.extras["log_prob"], atol=1e-5)


def test_padding_does_not_turn_an_infinite_observation_into_nan():
    policy = canter.Policy(spaces.Box(-1, 1, (3,)), spaces.Discrete(2), network=canter.Network(hidden=(50, 50)))
    obs = np.float32([[np.inf, 0, 1]])
    expected = policy.model.bind(NUMPY, policy.params)({"obs": obs})[0]
    np.testing.assert_allclose(native(policy.model, policy.params, obs)[0], expected, atol=1e-6)
