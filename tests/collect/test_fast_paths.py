"""`collect(1)`, `collect(episodes=n)` and `step_in_caller` give what the plain path gives."""

import gc
import os
import pickle
import tracemalloc
from functools import partial

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium import spaces
from helpers import assert_same

import canter

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def cartpoles(policy, **options):
    collector = canter.Collector("CartPole-v1", **{"num_envs": 2, "workers": 0, "seed": 3} | options)
    if policy:
        network = canter.Network(memory=8 * (policy == "memory"))
        collector.set_policy(canter.Policy(collector.observation_space, collector.action_space, network=network))
    return collector


def assert_joins_into(batches, whole):
    for name in FIELDS:
        joined = np.concatenate([getattr(batch, name) for batch in batches])
        np.testing.assert_allclose(joined, getattr(whole, name), rtol=1e-5, strict=True)
    assert [episode for batch in batches for episode in batch.episodes] == whole.episodes


@pytest.mark.parametrize("policy", [None, "plain", "memory"])
def test_single_steps_read_late_and_mixed_with_other_calls_join_into_one_rollout(policy):
    with cartpoles(policy) as ours, cartpoles(policy) as theirs:
        batches = [ours.collect(steps) for steps in [1] * 300 + [7] + [1] * 30]
        batches += [ours.collect(episodes=3), *(ours.collect(1) for _ in range(9))]
        whole = theirs.collect(sum(len(batch.reward) for batch in batches))
    assert_joins_into(batches, whole)


def test_writing_to_a_single_step_changes_no_other():
    with cartpoles(None) as ours, cartpoles(None) as theirs:
        for _ in range(60):
            batch, expected = ours.collect(1), pickle.loads(pickle.dumps(theirs.collect(1)))
            for name in FIELDS:
                assert_same(getattr(batch, name), getattr(expected, name))
            assert batch.episodes == expected.episodes
            for name in FIELDS:
                getattr(batch, name)[...] = 1


@pytest.mark.parametrize(("size", "extras"), [(1, 0), (1000, 0), (100_000, 0), (1, 2000)])
def test_holding_one_step_keeps_little_else_alive(size, extras):
    env = toys.toy(-1, observation_space=spaces.Box(0, 1, (size,)), observe=lambda _: np.zeros(size, np.float32))
    tracemalloc.start()
    with canter.Collector(env, workers=0) as collector:
        if extras:
            collector.set_policy(lambda obs: (np.zeros(1, int), {"state": np.zeros((1, extras), np.float32)}))
        for _ in range(600):
            batch = collector.collect(1)
    del collector
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    del batch
    held -= tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 8 * size <= held < 8 * size + 50_000


def test_a_new_policy_acts_on_the_very_next_single_step():
    with cartpoles("plain") as collector:
        for action in (0, 1, 0):
            collector.set_policy(lambda obs, action=action: np.full(len(obs), action))
            assert all((collector.collect(1).action == action).all() for _ in range(7))


@pytest.mark.parametrize("options", [{"act_in": "workers"}, {"act_in": "caller"}, {"step_in_caller": True}])
def test_episodes_end_on_the_step_that_completes_them(options):
    with cartpoles("plain", workers=2, **options) as ours, cartpoles("plain", workers=2, **options) as theirs:
        batches = [ours.collect(episodes=count) for count in (1, 12, 2)]
        assert_joins_into(batches, theirs.collect(sum(len(batch.reward) for batch in batches)))
    for batch, count in zip(batches, (1, 12, 2), strict=True):
        ended = batch.terminated | batch.truncated
        assert ended[:-1].sum() < count <= ended.sum()


def test_with_step_in_caller_one_share_of_the_envs_lives_here_and_nothing_else_changes(new_children):
    with canter.VectorEnv([toys.Counter] * 5, workers=3, step_in_caller=True) as envs:
        assert [pid == os.getpid() for pid in envs.call("pid")] == [True, True, False, False, False]
        assert len(new_children()) == 2
    make = partial(canter.VectorEnv, [partial(gymnasium.make, "CartPole-v1")] * 5, workers=3)
    with make(step_in_caller=True) as ours, make() as theirs:
        assert_same(ours.reset(seed=1), theirs.reset(seed=1))
        for actions in np.random.default_rng(0).integers(2, size=(60, 5)):
            assert_same(ours.step(actions)[:4], theirs.step(actions)[:4])
    assert not new_children()


def test_by_default_no_env_lives_in_the_caller():
    with canter.VectorEnv([toys.Counter] * 2, workers=2) as envs:
        assert os.getpid() not in envs.call("pid")


def test_an_error_in_the_callers_share_names_its_env_and_a_reset_recovers():
    failing = toys.toy(pay=lambda self, action: 1 / (self.lifetime - 2))
    with canter.VectorEnv([failing, toys.Counter], workers=2, step_in_caller=True) as envs:
        envs.reset()
        envs.step([0, 0])
        with pytest.raises(ZeroDivisionError) as caught:
            envs.step([0, 0])
        assert caught.value.__notes__ == ["Raised by env 0, in step."]
        envs.reset()
        assert envs.step([0, 0])[0].tolist() == [[1], [1]]


@pytest.mark.parametrize("option", [{"timeout": 5}, {"restarts": 1}])
def test_step_in_caller_is_refused_with_what_needs_every_env_in_a_worker(option):
    with pytest.raises(canter.UsageError, match="cannot go with step_in_caller"):
        canter.VectorEnv([toys.Counter] * 2, step_in_caller=True, **option)
