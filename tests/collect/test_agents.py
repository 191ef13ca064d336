from functools import partial

import numpy as np
import pytest
import toy_games
import toys
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import canter


def transitions(batches, column):
    fields = [(b.obs[..., 0], b.action, b.reward, b.next_obs[..., 0], b.terminated) for b in batches]
    rows = zip(batches, fields, strict=True)
    return [[f[t, column].item() for f in own] for b, own in rows for t in range(b.active[:, column].sum())]


@given(st.integers(0, 1000), st.lists(st.integers(1, 9), min_size=1, max_size=8))
@settings(max_examples=40)
def test_rewards_on_others_turns_go_to_the_agents_own_last_action_across_rollouts(seed, lengths):
    with canter.Collector(toy_games.Turns, num_envs=2, workers=0, seed=seed) as collector:
        batches = [collector.collect(length) for length in lengths]
        logs = collector.call("log")
    for column, (env, agent) in enumerate(zip(batches[0].env, batches[0].agent, strict=True)):
        assert transitions(batches, column) == logs[env][agent]
        filled = [batch for batch in batches if batch.active[0, column]]
        goes_on = [False] + [not transitions([batch], column)[-1][-1] for batch in filled]
        assert [batch.continues[column] for batch in filled] == goes_on[:-1]


@pytest.mark.parametrize("act_in", ["workers", "caller"])
def test_an_open_transition_keeps_the_probability_that_it_was_taken_with(act_in):
    policies = [canter.Policy(toys.UNIT, spaces.Discrete(5)) for _ in range(2)]
    for policy, favourite in zip(policies, (0, 1), strict=True):
        policy.params["actor/out/b"][favourite] = 50
    with canter.Collector(toy_games.Turns, policies[0], num_envs=8, act_in=act_in) as collector:
        batches = [collector.collect(4)]
        collector.set_policy(policies[1])
        batches.append(batch := collector.collect(20))
        assert transitions(batches, 23) == collector.call("log")[7]["c"]
    assert set(batch.action[batch.active]) == {0, 1}
    np.testing.assert_allclose(batch.extras["log_prob"][batch.active], 0, atol=1e-6)


def test_absent_steps_are_not_in_the_batch_and_a_joiners_memory_starts_empty():
    policy = canter.Policy(toys.UNIT, spaces.Discrete(2), network=canter.Network(memory=2))
    with canter.Collector(toy_games.Comings, policy) as collector:
        batch = collector.collect(12)
    assert [batch.obs[batch.active[:, k], k, 0].tolist() for k in range(3)] == [
        [0, 1, 2, 3, 4, 5] * 2,
        [0, 1] * 2,
        [3, 4, 5] * 2,
    ]
    assert batch.terminated[:4, 1].tolist() == [False, True] * 2
    assert batch.next_obs[:6, 2, 0].tolist() == [4, 5, 6] * 2
    assert batch.trajectory.inputs["memory"][:6, 2].any(-1).tolist() == [False, True, True] * 2
    assert batch.episodes[1].returns == {"stayer": 21, "leaver": 3, "joiner": 15}


def test_agents_with_other_spaces_get_a_batch_of_their_own():
    with canter.Collector(partial(toy_games.Comings, spaces.Box(0, 9, (2,))), num_envs=2) as collector:
        common, joiners = collector.collect(6)
    assert (common.agent, joiners.agent) == (["stayer", "leaver"] * 2, ["joiner"] * 2)
    assert (common.obs.shape, joiners.obs.shape) == ((6, 4, 1), (6, 2, 2))


@pytest.mark.parametrize("network", [{}, {"memory": 3, "layer_norm": True}])
def test_a_stack_of_policies_acts_as_each_would_alone(network):
    env = toy_games.CartPoles(6)
    spaces_ = env.observation_space(0), env.action_space(0)
    policies = {f"cart_{k}": canter.Policy(*spaces_, network=canter.Network(**network), seed=k) for k in range(5)}
    for policy in policies.values():
        policy.params["actor/out/w"] *= 1e8  # So that sampling always takes the likeliest.
    with canter.Collector(
        partial(toy_games.CartPoles, 6), policies | {"cart_5": None}, num_envs=2, workers=0
    ) as collector:
        batch = collector.collect(150)
    assert batch.policy[0].tolist() == [*policies, "random"] * 2
    for column, agent in enumerate(batch.agent):
        state = None
        for t in range(batch.active[:, column].sum() if agent in policies else 0):
            action, state = policies[agent].act(batch.obs[t, column], state)
            assert action == batch.action[t, column]
            state = None if batch.trajectory.done[t, column] else state


@pytest.mark.parametrize("name", ["classic/tictactoe-v3", "classic/connect_four-v3"])
def test_random_moves_in_board_games_are_all_legal(name):
    with canter.Collector(name, num_envs=2, workers=0) as collector:
        batch = collector.collect(150)
    assert np.take_along_axis(batch.obs["action_mask"], batch.action[..., None], -1)[batch.active].all()
    assert {tuple(sorted(episode.returns.values())) for episode in batch.episodes} <= {(-1, 1), (0, 0)}
    assert -1 in batch.reward[batch.terminated]


def test_a_lost_worker_leaves_no_wrong_transition_in_a_turn_based_game():
    with canter.Collector(partial(toy_games.Turns, dies_at=9), restarts=20) as collector, pytest.warns(RuntimeWarning):
        batches = [collector.collect(12) for _ in range(2)]
    for batch in batches:
        waited = (batch.next_obs - batch.obs)[batch.active]  # The clock of another episode is at least 900 away.
        assert ((waited > 0) & (waited < 9)).all()
    assert any(batch.truncated.any() for batch in batches)
