import itertools
import random
import sys
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium import spaces
from helpers import any_spaces, assert_same, at, dense_spaces, nested, told
from hypothesis import given, settings

import canter


def assert_matches_a_plain_loop(batches, make, seed):
    for column in range(batches[0].reward.shape[1]):
        env, total, length, episodes = make(), 0.0, 0, []
        obs = env.reset(seed=seed + column)[0]
        for batch, t in ((one, step) for one in batches for step in range(len(one.reward))):
            assert_same(at(batch.obs, t, column), obs)
            obs, reward, terminated, truncated, _ = env.step(at(batch.action, t, column))
            assert_same(at(batch.next_obs, t, column), obs)
            assert at((batch.reward, batch.terminated, batch.truncated), t, column) == (reward, terminated, truncated)
            total, length = total + reward, length + 1
            if terminated or truncated:
                episodes.append((total, length, truncated and not terminated))
                obs, total, length = env.reset()[0], 0.0, 0
        ours = [episode for batch in batches for episode in batch.episodes if episode.env == column]
        assert [(episode.returns["agent"], episode.length, episode.truncated) for episode in ours] == episodes


@pytest.mark.parametrize("workers", [0, 1, 2, 3])
def test_a_batch_equals_a_plain_loop_whatever_acts(workers):
    with canter.Collector("CartPole-v1", num_envs=5, workers=workers, seed=11) as collector:
        batches = [collector.collect(n) for n in (1, 1, 30)]
        collector.set_policy(canter.Policy(collector.observation_space, collector.action_space))
        batches.append(collector.collect(30))
        collector.set_policy(lambda obs: (obs[:, 2] > 0).astype(int))
        batches.append(collector.collect(60))
    assert all(batch.active.all() and batch.env.tolist() == [0, 1, 2, 3, 4] for batch in batches)
    assert_matches_a_plain_loop(batches, partial(gymnasium.make, "CartPole-v1"), 11)


@given(any_spaces, nested(dense_spaces))
@settings(max_examples=40)
def test_any_spaces_are_collected_exactly(observation_space, action_space):
    make = partial(toys.Sampling, observation_space, action_space)
    with canter.Collector(make, num_envs=2, workers=0) as collector:
        batches = [collector.collect(6), collector.collect(3)]
    assert action_space.contains(at(batches[0].action, 5, 1))
    assert_matches_a_plain_loop(batches, make, 0)


@pytest.mark.parametrize("policy", [None, lambda obs: np.zeros(3, int)], ids=["in the workers", "in the caller"])
def test_sequences_graphs_and_text_cross_from_workers_exactly(policy):
    sets = spaces.Sequence(spaces.Dict({"at": spaces.Box(0, 1, (2,)), "kind": spaces.Discrete(3)}), stack=True)
    space = spaces.Dict({"sets": sets, "text": spaces.Text(9), "graph": spaces.Graph(spaces.Discrete(3), None)})

    def ask(rng):
        count = rng.choice([0, 1, 10_000])
        graph = spaces.GraphInstance(rng.integers(3, size=4), None, None)
        entities = {"at": rng.random((count, 2), np.float32), "kind": rng.integers(3, size=count)}
        return {"graph": graph, "sets": entities, "text": "é" * rng.integers(1, 9)}, 0

    make = partial(toys.Quiz, space, spaces.Discrete(2), ask)
    with canter.Collector(make, policy, num_envs=3, workers=2) as collector:
        batch = collector.collect(8)
    assert set(batch.obs["sets"].lengths.ravel()) == {0, 1, 10_000}
    assert_matches_a_plain_loop([batch], make, 0)


def test_random_actions_depend_neither_on_workers_nor_on_how_steps_are_divided():
    with (
        canter.Collector("Pendulum-v1", num_envs=3, workers=0) as one,
        canter.Collector("Pendulum-v1", num_envs=3) as many,
    ):
        assert_same(np.concatenate([one.collect(n).action for n in (1, 1500, 599)]), many.collect(2100).action)


def test_an_env_that_counts_to_three_gives_exactly_its_transitions():
    with canter.Collector(toys.Counter) as collector:
        first, second = collector.collect(4), collector.collect(2)
    assert first.obs.ravel().tolist() == [0, 1, 2, 0]
    assert first.next_obs.ravel().tolist() == first.reward.ravel().tolist() == [1, 2, 3, 1]
    assert first.terminated.ravel().tolist() == [False, False, True, False]
    assert second.episodes == [(0, 3, {"agent": 6.0}, {"agent": "random"}, False)]
    assert (first.continues[0], second.continues[0]) == (False, True)


@pytest.mark.parametrize("workers", [0, 1])
def test_arrays_and_infos_changed_in_place_keep_their_own_values(workers):
    with canter.Collector(toys.InPlace, workers=workers, info_keys=["count", "history"]) as collector:
        batch = collector.collect(3000)
        collector.collect(2999)
    assert batch.next_obs[:4].ravel().tolist() == batch.info["count"][:4].ravel().tolist() == [1, 2, 3, 1]
    assert batch.info["history"][:4, 0].tolist() == [[1], [2], [3], [1]]
    assert batch.obs.ravel().tolist() == [0, 1, 2] * 1000


def test_an_info_key_of_one_env_is_attributed_to_it_and_not_rounded():
    chatty = toys.toy(info=lambda self: {"prob": 1 if self.count == 1 else 0.25})
    with canter.Collector([toys.Counter] * 3 + [chatty], info_keys=["prob"]) as collector:
        info = collector.collect(2).info
    assert info["_prob"].tolist() == [[False, False, False, True]] * 2
    assert info["prob"][:, 3].tolist() == [1.0, 0.25]


@pytest.mark.parametrize("workers", [0, 2])
def test_envs_that_draw_on_global_generators_differ_and_repeat(workers):
    def rewards(seed):
        with canter.Collector(toys.Superstitious, num_envs=2, workers=workers, seed=seed) as collector:
            return collector.collect(5).reward

    assert_same(rewards(3), first := rewards(3))
    assert len({*first.ravel(), *rewards(30).ravel()}) == 20


def test_the_callers_generators_are_left_alone_by_an_env_that_does_not_use_them():
    before = random.getstate(), np.random.get_state()[1].tolist()
    with canter.Collector("CartPole-v1") as collector:
        collector.collect(5)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_reward_of_shape_one_is_accepted():
    with canter.Collector(toys.toy(pay=lambda self, action: np.float32([2]))) as collector:
        assert collector.collect(1).reward.tolist() == [[2.0]]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            {"observe": lambda self: np.zeros(self.count + 1)},
            r"env 1, step: obs: expected shape \(1,\), got shape \(2,\)",
        ),
        (
            {"step": lambda self, action: (self.observe(), 0, False, {})},
            "env 1, step: expected .*truncated.* got 4 values",
        ),
        ({"reset": lambda self, seed: np.zeros(1)}, r"env 1, reset: expected \(obs, info\), got one ndarray"),
        ({"pay": lambda self, action: None}, "env 1, step: reward: expected one number, got None"),
    ],
)
def test_a_broken_contract_names_the_env_and_the_field(parts, message):
    with (
        pytest.raises(canter.ContractError, match=message),
        canter.Collector([toys.Counter, toys.toy(**parts)], workers=0) as c,
    ):
        c.collect(2)


def test_the_env_gets_only_actions_inside_its_space():
    space = spaces.Dict(
        {
            "choice": spaces.Discrete(3, start=-5),
            "many": spaces.MultiDiscrete([2, 3], start=[10, 20]),
            "push": spaces.Box(np.float32([0, -np.inf]), np.float32([0.1, 3])),
            "whole": spaces.Box(-2, 2, (2, 1), np.int32),
        }
    )
    wild = {"choice": [-5], "many": [[10, 22]], "push": [[9.0, 9.0]], "whole": [[[7], [-7]]]}
    with canter.Collector(toys.toy(action_space=space)) as collector:  # It asserts that each is.
        for policy in (None, canter.Policy(toys.UNIT, space)):
            collector.set_policy(policy)
            assert set(collector.collect(200).action["choice"].ravel()) == {-5, -4, -3}
        collector.set_policy(lambda obs: wild)
        assert_same(collector.collect(1).action["push"][0, 0], np.float32([0.1, 3]))
        collector.set_policy(lambda obs: wild | {"choice": [0]})
        with pytest.raises(canter.UsageError, match=r"action\['choice'\]: 0 is not in Discrete"):
            collector.collect(1)


@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_the_one_legal_action_of_1400_is_always_chosen(source):
    def make(**options):
        return gymnasium.Wrapper(gymnasium.Wrapper(toys.OneLegal(source, **options)))

    with canter.Collector(make, num_envs=2, workers=0) as collector:
        for policy in (
            None,
            canter.Policy(collector.observation_space, collector.action_space),
            lambda obs, mask: mask.argmax(1),
        ):
            collector.set_policy(policy)
            batch = collector.collect(12)
            assert_same(batch.action, batch.action_mask.argmax(-1))
    with pytest.raises(canter.ContractError, match="env 1: the action mask allows no action"):
        canter.Collector([make, partial(make, legal=0)], workers=0).collect(1)


def test_a_callable_may_return_extras_and_a_batch_becomes_tensors():
    import torch

    def policy(obs):
        return np.zeros(2, int), {"count": obs["entities"].lengths}

    with canter.Collector(toys.Recall, policy, num_envs=2, workers=0) as collector:
        batch = collector.collect(12)
    tensors = batch.to_torch()
    assert tensors.obs["picture"].dtype == torch.uint8
    assert torch.equal(tensors.extras["count"], tensors.obs["entities"].lengths)
    assert_same(tensors.obs["entities"][3:].to_padded()[0].numpy(), batch.obs["entities"][3:].to_padded()[0])


def test_memory_is_carried_across_rollouts_and_reset_at_episode_ends():
    policy = canter.Policy(toys.UNIT, spaces.Discrete(2), network=canter.Network(memory=3))
    with canter.Collector(partial(toys.Counter, 4), policy, workers=1) as collector:
        memories = np.concatenate([collector.collect(3).trajectory.inputs["memory"][:-1, 0] for _ in range(3)])
    expected = [None]
    for count in range(3):
        expected.append(policy.act([count], expected[-1])[1])
    assert not memories[[0, 4, 8]].any()
    np.testing.assert_allclose(memories[[1, 2, 3, 5, 6, 7]], expected[1:] * 2, atol=1e-6)


@pytest.mark.parametrize("workers", [0, 2])
def test_collecting_episodes_stops_at_the_step_that_ends_the_last(workers):
    with canter.Collector([partial(toys.Counter, 3), partial(toys.Counter, 5)], workers=workers) as collector:
        batch = collector.collect(episodes=3)
    assert [(episode.env, episode.length) for episode in batch.episodes] == [(0, 3), (1, 5), (0, 3)]
    assert batch.obs[..., 0].T.tolist() == [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 4, 0]]


def test_call_and_set_attr_reach_through_wrappers():
    with canter.Collector("CartPole-v1", num_envs=3) as collector:
        collector.set_attr("gravity", 1.5)
        assert collector.call("gravity") == collector.call("get_wrapper_attr", "gravity") == (1.5,) * 3
        with pytest.raises(AttributeError) as caught:
            collector.call("nothing")
        assert "call('nothing')" in told(caught)
        assert collector.collect(2).reward.shape == (2, 3)


def test_a_stream_does_not_wait_for_a_slow_worker_and_loses_no_step(tmp_path):
    def held_up(self, action):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return 0.0

    with canter.Collector([toys.toy(10**6, pay=held_up), toys.toy(10**6)], workers=2) as collector:
        early = list(itertools.islice(collector.stream(4), 10))
        assert [batch.env.tolist() for batch in early] == [[1]] * 10
        assert np.concatenate([batch.obs.ravel() for batch in early]).tolist() == list(range(40))
        (tmp_path / "go").touch()
        assert collector.call("length") == (10**6, 10**6)
        after = np.concatenate([collector.collect(3).obs[..., 0] for _ in range(2)])
        assert after.T.tolist() == [list(range(6)), list(range(40, 46))]


def test_steps_that_a_stream_left_are_not_passed_off_as_a_new_policys():
    with canter.Collector(toys.toy(10**6), num_envs=2, workers=2) as collector:
        next(collector.stream(4))
        collector.set_policy(lambda obs: np.ones(2, int))
        batch = collector.collect(4)
        assert batch.action.all()
        assert not batch.continues.any()
        with pytest.raises(canter.UsageError, match="stream needs acting in the workers"):
            collector.stream(4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "CartPol-v1"}, "Did you mean 'CartPole-v1'"),
        ({"env": "LunarLander-v2"}, "Did you mean 'LunarLander-v3'"),
        ({"env": "toys:Countr"}, "Did you mean 'Counter'"),
        ({"env": "nowhere.py:Env"}, "There is no file"),
        ({"env": "FetchReach-v4"}, "module:FetchReach-v4"),
        ({"env": toys.Counter()}, "not a Counter"),
        ({"env": dict}, "Expected a gymnasium.Env"),
        ({"env": [toys.Counter] * 2, "num_envs": 3}, "2 env factories"),
        ({"env": [toys.Counter, "CartPole-v1"], "workers": 0}, "env 1 observes"),
        ({"env": toys.Counter, "workers": 0, "timeout": 1}, "need worker processes"),
        ({"env": toys.Counter, "num_envs": 0}, "num_envs must be"),
        ({"env": "CartPole-v1", "policy": canter.Policy(toys.UNIT, spaces.Discrete(2))}, "is for observations"),
    ],
)
def test_a_wrong_call_says_what_to_do(arguments, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.Collector(**arguments)


@pytest.mark.parametrize(
    ("env", "module", "package"),
    [("popgym-RepeatFirstEasy-v0", "popgym", "popgym"), ("highway-v0", "highway_env", "highway-env")],
)
def test_an_env_whose_package_is_missing_says_what_to_install(env, module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)  # As if it were not installed, whether or not it is.
    with pytest.raises(canter.UsageError, match=f"pip install {package}"):
        canter.Collector(env)


@pytest.mark.parametrize("steps", [20, 100])
def test_large_replies_that_a_stream_left_are_not_overwritten(steps):
    wide = toys.toy(10**6, observation_space=spaces.Box(0, np.inf, (99,)), observe=lambda self: np.full(99, self.count))
    with canter.Collector(wide, num_envs=2, workers=2) as collector:
        next(collector.stream(32))
        obs = np.concatenate([collector.collect(steps).obs for _ in range(3)])
    assert (np.diff(obs, axis=0) == 1).all()


def test_a_stream_names_the_policy_that_acted_after_it_changes():
    with canter.Collector(
        toys.Counter, canter.Policy(toys.UNIT, spaces.Discrete(2)), num_envs=2, workers=2
    ) as collector:
        stream = collector.stream(4)
        assert next(stream).policy[0] == "default"
        collector.set_policy(None)
        assert [(batch.policy[0], batch.extras) for batch in itertools.islice(stream, 3)] == [("random", {})] * 3


@pytest.mark.parametrize("dtype", [">f4", ">i2", "f2"])
def test_observations_of_unusual_dtypes_are_recorded(dtype):
    env = toys.toy(observation_space=spaces.Box(0, 9, (1,), np.dtype(dtype)))
    with canter.Collector(env) as collector:
        assert collector.collect(4).obs.ravel().tolist() == [0, 1, 2, 0]


def test_a_files_own_env_is_not_mistaken_for_a_registered_one_of_the_same_name(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium\n"
        "def CartPole(): return gymnasium.make('Pendulum-v1')\n"
        "def Timed(): return gymnasium.make('Pendulum-v1').unwrapped\n"
        "gymnasium.register('Timed-v0', Timed, max_episode_steps=3)\n"
    )
    with canter.Collector(f"{tmp_path}/mine.py:CartPole") as collector:
        assert collector.observation_space.shape == (3,)
    with canter.Collector(f"{tmp_path}/mine.py:Timed") as collector:
        assert len(collector.collect(6).episodes) == 2
