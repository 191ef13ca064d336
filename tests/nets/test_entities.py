"""Attention, pointers and graphs."""

from functools import partial

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_sets import NUMBERS, RINGS, largest, neighbours, odd_one_out

import canter
from canter.data.ragged import Ragged, offsets_of
from canter.learn.backend.jax_ops import JAX, Lines
from canter.nets.model import Model
from canter.nets.ops import NUMPY
from canter.nets.readers.entities import attend

ROADS = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Box(0, 9, (1,), np.float64))


def scrambled(policy):
    rng = np.random.default_rng(0)
    policy.params = {name: a + 0.1 * rng.normal(size=a.shape).astype(np.float32) for name, a in policy.params.items()}
    return policy


@settings(max_examples=40)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=7))
def test_attention_in_blocks_equals_attention_in_each_set_alone(lengths):
    offsets = offsets_of(lengths)
    query, key, value = np.random.default_rng(0).normal(size=(3, offsets[-1], 2, 4))
    found = attend(NUMPY, query, key, value, Ragged(query, offsets))
    assert found.shape == value.shape
    for own in map(slice, offsets, offsets[1:]):
        weights = np.exp(np.einsum("ihd,jhd->hij", query[own], key[own]) / 2)
        expected = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), value[own])
        np.testing.assert_allclose(found[own], expected, atol=1e-9)


@pytest.mark.parametrize("space", [NUMBERS, ROADS])
def test_a_padded_minibatch_in_jax_gives_what_each_row_gives_alone_in_numpy(space):
    network = canter.Network(attention=1, graph_layers=2, pointer="obs", activation="gelu")
    policy = scrambled(canter.Policy(space, spaces.Discrete(12), network=network))
    model, cells, rows = policy.model, np.empty(6, object), np.array([4, 0, 5, 2])
    space.seed(0)
    for row in range(5):  # The last is empty.
        cells[row] = space.sample(num_nodes=2 + row) if space is ROADS else space.sample()
    [leaf] = model.obs.leaves
    table = model.features.shifted(policy.params, {"obs": leaf.pack(cells)})
    lines = Lines.of(table, rows[None])
    lines = lines._replace(capacities=[np.zeros(len(room) + 7) for room in lines.capacities])
    found = jax.jit(lambda table, lines: model.bind(JAX, policy.params)(lines.take(table, 0))[0])(table, lines)
    alone = [model.bind(NUMPY, policy.params)({"obs": leaf.pack(cells[[row]])})[0][0] for row in rows]
    np.testing.assert_allclose(found, alone, rtol=1e-4, atol=1e-4)


def test_a_pointer_picks_only_entities_that_are_there_and_the_mask_allows():
    policy = canter.Policy(NUMBERS, spaces.Discrete(9), network=canter.Network(pointer="obs"))
    sets = [np.ones((length, 1), np.float32) for length in (0, 1, 3, 20)] * 300
    actions = policy.act_batch(sets, deterministic=False)[0].reshape(-1, 4)
    assert [set(column) for column in actions.T.tolist()] == [{0}, {0}, {0, 1, 2}, set(range(9))]
    masked = policy.act_batch(sets[2::4], deterministic=False, mask=np.tile(np.arange(9) != 1, (300, 1)))[0]
    assert set(masked) == {0, 2}


def test_a_graphs_features_follow_its_edges_and_their_direction_but_not_the_order_of_its_nodes():
    policy = scrambled(canter.Policy(RINGS, spaces.Discrete(2)))

    def features(nodes, links):
        cells = np.empty(1, object)
        cells[0] = spaces.GraphInstance(np.array(nodes), None, np.array(links))
        return policy.model.features.bind(NUMPY, policy.params)({"obs": cells})

    path = features([1, 0, 0], [[0, 1], [1, 2]])
    np.testing.assert_allclose(features([0, 0, 1], [[1, 0], [2, 1]]), path, atol=1e-4)
    assert abs(features([1, 0, 0], [[1, 0], [2, 1]]) - path).max() > 0.1
    assert abs(features([0, 1, 0], [[0, 1], [1, 2]]) - path).max() > 0.1
    with pytest.raises(canter.ContractError, match="edge_links names a node that its graph does not have"):
        features([1, 0], [[0, 2]])


@pytest.mark.parametrize(
    ("obs", "action", "settings", "told"),
    [
        (spaces.Box(0, 1), spaces.Discrete(2), {"attention": 1}, "attention needs a Sequence or Graph field"),
        (spaces.Dict({"jobs": NUMBERS}), spaces.Discrete(2), {"pointer": "job"}, r"of \['jobs'\], not 'job'"),
        (NUMBERS, spaces.Box(0, 1), {"pointer": "obs"}, "pointer needs a Discrete action"),
    ],
)
def test_structure_that_the_spaces_do_not_have_is_refused(obs, action, settings, told):
    with pytest.raises(canter.UsageError, match=told):
        Model(obs, action, canter.Network(**settings))


def test_the_critic_has_sizes_of_its_own():
    network = canter.Network(hidden=(8,), critic_hidden=(16, 24), activation="silu")
    with canter.Trainer("Pendulum-v1", canter.SAC(), network=network, workers=0) as trainer:
        shapes = {name: own.packing.shapes for name, own in trainer._policies.populations[0].learner.optimizers.items()}
    assert (shapes["actor"]["actor/out/w"], shapes["critics"]["critic/1/1/w"]) == ((8, 2), (16, 24))


def test_a_replay_of_graphs_is_stored_and_comes_back(tmp_path):
    dqn, network = canter.DQN(rollout_steps=32, warmup_steps=10**6), canter.Network(graph_layers=1)
    with canter.Trainer(neighbours, dqn, network=network, workers=0, out=tmp_path) as trainer:
        trainer.train(64)
    with canter.load(tmp_path, neighbours, workers=0) as loaded:
        ours, theirs = (one._policies.state("default").source.buffer for one in (trainer, loaded))
    drawn = [replay.draw(np.random.default_rng(0), 20, 1).inputs["obs"] for replay in (ours, theirs)]
    for one, other in zip(*drawn, strict=True):
        assert (one.nodes.tolist(), one.edge_links.tolist()) == (other.nodes.tolist(), other.edge_links.tolist())


def score(env, steps, algorithm=None, evaluated=None, **network):
    algorithm = algorithm or canter.PPO(rollout_steps=64, epochs=2)
    with canter.Trainer(env, algorithm, network=canter.Network(**network)) as trainer:
        trainer.train(steps)
        return [trainer.evaluate(500, env=own).mean for own in evaluated or [None]]


@pytest.mark.slow
def test_a_pointer_learns_to_pick_the_largest_of_up_to_50_and_then_picks_it_of_100():
    up_to_50, of_100 = score(largest, 30_000, evaluated=[None, partial(largest, 100, 100)], pointer="targets")
    print(up_to_50, of_100)
    assert (up_to_50 >= 0.95, of_100 >= 0.9) == (True, True)


@pytest.mark.slow
def test_dqn_learns_to_point():
    assert score(partial(largest, 5), 6_000, canter.DQN(), pointer="targets")[0] > 0.8


@pytest.mark.slow
def test_attention_finds_the_entity_without_a_twin_sooner_than_pooling():
    [attending], [pooling] = (score(odd_one_out, 20_000, pointer="obs", attention=layers) for layers in (2, 0))
    print(attending, pooling)
    assert attending > 0.95
    assert pooling < 0.8


@pytest.mark.slow
def test_message_passing_tells_neighbours_where_a_set_encoder_cannot():
    [passing], [pooling] = (score(neighbours, 15_000, graph_layers=layers) for layers in (3, 0))
    print(passing, pooling)
    assert passing > 0.95
    assert pooling < 0.6
