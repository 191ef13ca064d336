import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention import Attention, FindTheMarked
from gymnasium import spaces

import canter
from canter.data.layout import Layout
from canter.learn.backend.jax_ops import JAX, Lines
from canter.nets.actions.head import Head
from canter.nets.layers import standardised
from canter.nets.model import Model
from canter.nets.ops import NUMPY
from canter.nets.readers.images import image_axes

VECTOR, SETS = spaces.Box(-1, 1, (5,)), spaces.Sequence(spaces.Box(-1, 1, (3,)), stack=True)


def image(*shape, dtype=np.uint8):
    return spaces.Box(0, 100, shape, dtype)


def inputs_for(model, rows, rng):
    model.observation_space.seed(0)
    cells = {leaf.name: np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in model.obs.leaves}
    for row in range(rows):
        model.obs.writer(cells)(row, model.observation_space.sample())
    memory = {"memory": rng.normal(size=(rows, model.memory_size)).astype(np.float32)} if model.memory_size else {}
    return {leaf.name: leaf.pack(cells[leaf.name]) for leaf in model.obs.leaves} | memory


def scrambled(model, rng):
    return {name: (a + 0.05 * rng.normal(size=a.shape)).astype(np.float32) for name, a in model.init(rng).items()}


@pytest.mark.parametrize(
    ("space", "network"),
    [
        (VECTOR, {}),
        (VECTOR, {"activation": "relu", "layer_norm": True, "hidden": (8,)}),
        (VECTOR, {"memory": 6}),
        (VECTOR, {"memory": 6, "layer_norm": True, "hidden": ()}),
        (spaces.Tuple([spaces.Discrete(4, start=2), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary([2, 2])]), {}),
        (image(4, 38, 37), {"activation": "relu"}),
        (image(2, 13, 13, 3), {}),
        (spaces.Dict({"board": image(6, 7, 2, dtype=np.int8), "sets": SETS}), {"memory": 4}),
        (FindTheMarked.observation_space, {}),
        (FindTheMarked.observation_space, {"encoder": Attention()}),
    ],
)
def test_numpy_and_jax_agree_also_through_a_padded_minibatch(space, network):
    rng = np.random.default_rng(0)
    model = Model(space, spaces.Discrete(3), canter.Network(**network), normalize=True)
    params, inputs, index = scrambled(model, rng), inputs_for(model, 7, rng), np.array([5, 0, 6, 2, ~5, ~0])
    lines = Lines.of(inputs, index[None])
    lines = lines._replace(capacities=[np.zeros(len(room) + 9) for room in lines.capacities])
    theirs = jax.jit(lambda params, inputs: model.bind(JAX, params)(lines.take(inputs, 0)))(params, inputs)
    for ours, other in zip(jax.tree.leaves(model.bind(NUMPY, params)(inputs)), jax.tree.leaves(theirs), strict=True):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours[index[:4]], other[:4], rtol=2e-3, atol=2e-4)


def test_the_convolutions_are_true_convolutions():
    rng = np.random.default_rng(0)
    model = Model(image(44, 44, 2), spaces.Discrete(2), canter.Network())
    params, x = model.init(rng), inputs_for(model, 2, rng)["obs"]
    expected = x / np.float32(255)
    for depth, (kernel, stride) in enumerate([(8, 4), (4, 2), (3, 1)]):
        w = params[f"encoder/obs/{depth}/w"].reshape(
            kernel // stride, kernel // stride, stride, stride, expected.shape[-1], -1
        )
        w = w.transpose(0, 2, 1, 3, 4, 5).reshape(kernel, kernel, *w.shape[-2:])
        expected = jax.nn.relu(
            jax.lax.conv_general_dilated(
                expected, w, (stride,) * 2, "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
        )
    expected = jax.nn.relu(expected.reshape(2, -1) @ params["encoder/obs/3/w"])
    np.testing.assert_allclose(model.features.bind(NUMPY, params)({"obs": x}), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("space", "axes"),
    [
        (image(4, 84, 84), (1, 2)),
        (image(210, 160, 3), (0, 1)),
        (image(4, 64, 64, 3), (1, 2)),
        (image(8, 8, 111), (0, 1)),
        (image(84, 84), (0, 1)),
        (image(4, 128), None),
        (image(4, 5, 5, dtype=np.float32), None),
    ],
)
def test_images_are_told_from_tables_and_their_channels_found(space, axes):
    assert image_axes(Layout(space, "obs").leaves[0]) == axes


def test_pooling_is_indifferent_to_order_but_not_to_content():
    policy = canter.Policy(SETS, spaces.Box(-1, 1, (2,)))
    entities = np.random.default_rng(0).uniform(-1, 1, (6, 3))
    np.testing.assert_allclose(policy.act(entities)[0], policy.act(entities[::-1])[0], atol=1e-6)
    assert not np.allclose(policy.act(entities)[0], policy.act(entities[1:])[0], atol=1e-6)
    assert np.isfinite(policy.act([])[0]).all()


def test_the_lstm_matches_pytorchs():
    import torch

    rng = np.random.default_rng(0)
    model = Model(VECTOR, spaces.Discrete(2), canter.Network(memory=3))
    params, inputs = scrambled(model, rng), inputs_for(model, 2, rng)
    cell, order = torch.nn.LSTMCell(5, 3).requires_grad_(False), np.arange(12).reshape(4, 3)[[0, 1, 3, 2]].ravel()
    for theirs, ours in ((cell.weight_ih, "w"), (cell.weight_hh, "recurrent"), (cell.bias_ih, "b")):
        theirs.copy_(torch.as_tensor(params[f"actor/lstm/{ours}"].T[order]))
    cell.bias_hh.zero_()
    expected = torch.cat(cell(torch.as_tensor(inputs["obs"]), torch.as_tensor(inputs["memory"][:, :6]).chunk(2, 1)), 1)
    np.testing.assert_allclose(model.bind(NUMPY, params)(inputs)[1][:, :6], expected, atol=1e-5)


@pytest.mark.parametrize("xp", [np, jnp])
def test_log_probabilities_and_entropies_match_hand_worked_numbers(xp):
    space = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(1), spaces.Box(-1, 1, (1,))])
    head = Head(Layout(space, "action"), "stochastic", {})
    # Probabilities of (1/4, 3/4), (1/3, 1/3, 1/3) and 4/5, and a Gaussian of mean 1 and deviation 2.
    out, constant = np.float32([[0, math.log(3), 5, 5, 5, math.log(4), 1]]), np.float32([math.log(2)])
    density = math.exp(-0.5) / (2 * math.sqrt(2 * math.pi))
    assert head.log_prob(xp, out, constant, np.float32([[1, 2, 0, 3]]))[0] == pytest.approx(
        math.log(3 / 4 / 3 / 5 * density)
    )
    assert head.entropy(xp, out, constant)[0] == pytest.approx(0.562335 + 1.098612 + 0.500402 + 2.112086)


def test_samples_follow_their_probabilities_and_stay_inside_the_space():
    space = spaces.Tuple([spaces.Discrete(2, start=7), spaces.MultiBinary(1), spaces.Box(0, 10, (1,))])
    head = Head(Layout(space, "action"), "stochastic", {})
    out, constant = np.float32([[0, math.log(3), math.log(4), 0.5]] * 40_000), np.float32([math.log(0.5)])
    noise = head.noise(np.random.default_rng(0), (40_000,))
    choice, bit, number = head.chooser()(out, constant, noise).values()
    assert (choice.mean(), bit.mean()) == pytest.approx((7.75, 0.8), abs=0.01)
    assert head.sample(out, constant, noise)[:, 2].std() == pytest.approx(0.5, abs=0.01)
    assert (np.median(number), number.max()) == pytest.approx((7.5, 10), abs=0.05)


def test_the_squashed_log_probability_matches_hand_worked_numbers_and_stays_finite():
    [squashed] = Head(Layout(spaces.Box(-2, 2, (1,)), "action"), "squashed", {}).distributions
    out, normal = np.float32([[0.5, math.log(0.5)], [50, 0]]), np.float32([[1], [0]])
    sample, log_prob = squashed.for_loss(np, out, normal)
    # u = 1: log N(1; 0.5, 0.5) = -0.725791, and log(1 - tanh(1)^2) = -0.867562.
    assert (sample[0, 0], log_prob[0]) == pytest.approx((0.761594, -0.725791 + 0.867562), abs=1e-5)
    assert np.isfinite(log_prob).all()


def test_a_policy_takes_raw_observations_masks_and_explicit_memory():
    policy = canter.Policy(VECTOR, spaces.MultiDiscrete([3, 2]), network=canter.Network(memory=4))
    action, state = policy.act([0.5] * 5, None, mask=(np.int8([0, 0, 1]), np.int8([1, 0])), deterministic=False)
    assert action.tolist() == [2, 0]
    assert np.array_equal(policy.act([0.5] * 5, None)[1], state)
    assert not np.array_equal(policy.act([0.5] * 5, state)[1], state)
    with pytest.raises(canter.ContractError, match="allows no action"):
        policy.act([0.5] * 5, None, mask=[1, 1, 1, 0, 0])


def test_a_field_that_no_network_can_read_is_named_with_the_way_out():
    with pytest.raises(canter.UsageError, match=r"obs\['note'\], which is a Text.*obs_keys=\['x'\]"):
        canter.Policy(spaces.Dict({"note": spaces.Text(5), "x": VECTOR}), spaces.Discrete(2))


def test_layer_norm_matches_hand_worked_numbers():
    assert standardised(NUMPY, np.float32([[1, 1, 1, 5]]))[0] == pytest.approx(np.array([-1, -1, -1, 3]) / 3**0.5, 1e-4)


def test_a_sample_is_in_units_where_the_bounds_are_minus_one_and_one():
    [box] = Head(Layout(spaces.Box(2, 10, (3,)), "action"), "stochastic", {}).distributions
    assert box.action(np.float32([[-0.5, 1, 7]])).tolist() == [[4, 10, 10]]


def test_a_choice_among_unequal_chances_is_drawn_with_those_chances():
    head, chances = Head(Layout(spaces.Discrete(4), "action"), "stochastic", {}), np.float32([0.05, 0.05, 0.1, 0.8])
    drawn = head.sample(np.log(chances), np.zeros(0), head.noise(np.random.default_rng(0), (40_000,)))
    assert np.bincount(drawn.ravel().astype(int)) / 40_000 == pytest.approx(chances, abs=0.006)


def test_a_policy_that_has_acted_still_follows_its_parameters_and_can_be_pickled():
    policy, obs = canter.Policy(spaces.Box(0, 255, (3,), np.uint8), spaces.Box(-9, 9, (2,))), np.uint8([1, 2, 3])

    def fresh():
        return canter.Policy.of(policy.model, policy.params).act(obs)[0].tolist()

    seen = [policy.act(obs)[0].tolist()]
    for name in ("actor/out/b", "statistics/obs/mean", "statistics/obs/origin"):
        policy.params[name] += 1
        seen.append(policy.act(obs)[0].tolist())
        assert seen[-1] == fresh() != seen[-2]
    policy.params["actor/out/b"] = np.float32([3, 4])
    assert policy.act(obs)[0].tolist() == fresh() != seen[-1]
    assert pickle.loads(pickle.dumps(policy)).act(obs)[0].tolist() == fresh()
