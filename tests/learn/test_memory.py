"""Stacked frames, and memory in the off-policy algorithms."""

from functools import partial

import jax
import numpy as np
import onnxruntime
import pytest
import toys
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from test_replay import COLUMNS, Tagged, experience_of

import canter
from canter.data.layout import Layout
from canter.learn.backend.jax_ops import Lines
from canter.learn.interface.batches import Rows
from canter.learn.sources.buffer import ReplayBuffer
from canter.learn.sources.histories import draw_stretches
from canter.learn.sources.source import RewardShaping
from canter.nets.frames import Frames

MIXED = spaces.Dict(
    {
        "at": spaces.Box(-1, 1, (2,), np.float64),
        "card": spaces.Discrete(4, start=-1),
        "bits": spaces.MultiBinary(2),
        "picture": spaces.Box(0, 255, (13, 14), np.uint8),
    }
)


def test_frames_hold_changes_of_floats_and_earlier_values_of_the_rest():
    frames = Frames(Layout(spaces.Tuple([toys.UNIT, spaces.Discrete(9)]), "obs"), 3)
    state, seen = np.zeros((1, frames.size), np.float32), []
    for number in (1, 3, 7, 8):
        inputs, state = frames.stack(np, {"obs[0]": np.float32([[number]]), "obs[1]": np.array([number])}, state)
        seen.append([field[0].tolist() for field in inputs.values()])
    assert seen == [[[1, 0, 0], [1, 1, 1]], [[3, 2, 0], [3, 1, 1]], [[7, 4, 2], [7, 3, 1]], [[8, 1, 4], [8, 7, 3]]]


@pytest.mark.parametrize("network", [canter.Network(frames=2), canter.Network(frames=3, memory=4)])
def test_frames_act_the_same_one_at_a_time_and_in_onnx(network, tmp_path):
    policy = canter.Policy(MIXED, spaces.Box(-9, 9, (2,)), network=network)
    policy.params["actor/out/w"] *= 100
    session = onnxruntime.InferenceSession(policy.to_onnx(tmp_path / "policy.onnx"))
    state, exported = None, np.zeros((1, policy.model.memory_size), np.float32)
    MIXED.seed(0)
    for step in range(5):
        obs = MIXED.sample()
        action, state = policy.act(obs, state)
        fields = {name: np.asarray(value)[None] for name, value in obs.items()}
        theirs, exported = session.run(["action", "next_state"], fields | {"state": exported})
        np.testing.assert_allclose(theirs[0], action, atol=1e-4)
        assert np.allclose(policy.act(obs, None)[0], action) == (step == 0)


@pytest.mark.parametrize("network", [canter.Network(frames=3), canter.Network(frames=2, memory=4)])
def test_learning_sees_the_frames_that_acting_saw(network):
    kls, env = [], partial(toys.without_velocity, "CartPole-v1")
    algorithm = canter.PPO(rollout_steps=32, minibatch_size=64, epochs=1, learning_rate=0.05)
    with canter.Trainer(env, algorithm, network=network, num_envs=2, workers=0) as trainer:
        trainer.train(256, lambda _, progress: kls.append(progress.metrics["kl"]))
        assert np.abs(trainer.policy.params["actor/out/w"]).max() > 0.05
    assert max(kls) < 1e-8  # One step a round, before which the policy is the one that acted.


@given(st.integers(0, 999), st.integers(1, 60), st.integers(1, 6), st.lists(st.integers(1, 9), min_size=1, max_size=8))
@settings(max_examples=40)
def test_a_stretch_is_what_really_led_up_to_its_transitions(seed, capacity, length, rounds):
    policy, rng = canter.Policy(Tagged.observation_space, Tagged.action_space), np.random.default_rng(seed)
    replay, before = ReplayBuffer(policy.model.obs.leaves, COLUMNS, capacity), {}
    with canter.Collector(Tagged, policy, num_envs=2, workers=0, seed=seed) as collector:
        for steps in rounds:
            replay.add(experience_of(batch := collector.collect(steps)))
            before |= dict(zip(batch.next_obs["id"].ravel(), batch.obs["id"].ravel(), strict=True))
    restored = ReplayBuffer(policy.model.obs.leaves, COLUMNS, capacity)
    restored.restore(replay.tensors())
    held = set(replay.tensors()["inputs/obs['id']/0"].ravel())
    for buffer in (replay, restored):
        stretches = draw_stretches(buffer, rng, 1, 16, length, 2)
        drawn = buffer.windows(stretches.slots, 2, more=stretches.places.ravel())
        first, last, table = np.split(drawn.inputs["obs['id']"].ravel(), [16, 32])
        rows, starts, width = stretches.rows[0], stretches.starts.ravel(), stretches.places.shape[-1]
        assert (table[rows].tolist(), table[rows + width * drawn.steps].tolist()) == (first.tolist(), last.tolist())
        for row in rows:
            steps = 0
            while not starts[row]:
                assert before[table[row]] == table[row - width]
                row, steps = row - width, steps + 1
            assert steps >= length or before.get(table[row]) not in held


def test_transitions_from_stretches_are_uniform():
    policy = canter.Policy(Tagged.observation_space, Tagged.action_space)
    replay = ReplayBuffer(policy.model.obs.leaves, COLUMNS, 40)
    with canter.Collector(Tagged, policy, num_envs=2, workers=0) as collector:
        replay.add(experience_of(collector.collect(20)))
    slots = draw_stretches(replay, np.random.default_rng(0), 5000, 64, 4, 1).slots
    np.testing.assert_allclose(np.bincount(slots) / len(slots), 1 / 40, rtol=0.1)


def test_an_off_policy_loss_sees_the_values_that_acting_with_memory_gives():
    algorithm = canter.DQN(rollout_steps=40, warmup_steps=0, updates=2, n_steps=2, sequence_length=6)
    with canter.Trainer(toys.toy(5), algorithm, network=canter.Network(memory=4), workers=0) as trainer:
        trainer.train(40)
        population, state, policy = trainer._policies.populations[0], trainer._policies.state("default"), trainer.policy
    forward, memory, acted = policy.model.bind(canter.nets.ops.NUMPY, policy.params), np.zeros((1, 8), np.float32), []
    for count in range(6):
        values, memory = forward({"obs": np.float32([[count]]), "memory": memory})
        acted.append(values[0])
    windows = next(state.source.draw(state.rng, population.learner.algorithm, RewardShaping(), ()))
    windows = windows._replace(lines={name: Lines.of(windows.inputs, at) for name, at in windows.lines.items()})
    windows = jax.tree.map(jax.numpy.asarray, windows)
    nets = population.learner._nets(state.arrays, state.statistics)
    batch = algorithm.read_minibatches(nets, windows, Rows())[0](0)
    for obs in (batch.obs, batch.next_obs):
        np.testing.assert_allclose(nets.q(obs), np.array(acted)[np.int32(obs["obs"][:, 0])], atol=1e-5)


class Dial(toys.Echo):
    """`Echo`, answered with a continuous action."""

    action_space = spaces.Box(0, 2, (1,))

    def step(self, action):
        wanted = self.cards[max(len(self.cards) - 1 - self.lag, 0)]
        obs, _, *rest = super().step(0)
        return obs, 1 - abs(float(action[0]) - wanted), *rest


@pytest.mark.slow
@pytest.mark.parametrize("past", [{"memory": 16}, {"frames": 2}])
@pytest.mark.parametrize("kind", [canter.DQN, canter.SAC, canter.TD3])
def test_each_off_policy_algorithm_learns_what_needs_the_past_across_a_resume(kind, past, tmp_path):
    env = partial(toys.Echo if kind is canter.DQN else Dial, 1)
    algorithm, network = (
        kind(gamma=0.5, learning_rate=3e-3, sequence_length=4),
        canter.Network(activation="relu", **past),
    )
    with canter.Trainer(env, algorithm, network=network, workers=0, out=tmp_path, total_steps=4000) as trainer:
        trainer.train(2000)
    with canter.load(tmp_path, env, workers=0) as trainer:
        trainer.train(2000)
        assert trainer.evaluate(10).mean > 19  # Without the past, it is 9.


def test_hindsight_refuses_the_past():
    with pytest.raises(canter.UsageError, match="her gives a transition another goal"):
        canter.DQN(her=4).check(spaces.Discrete(2), canter.Network(frames=2))
