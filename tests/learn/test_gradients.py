"""Gradients and sums that are arranged for speed equal the plain ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import canter
from canter.learn.backend.jax_ops import JAX, JaxOps
from canter.learn.backend.recurrence import unroll
from canter.learn.interface.on_policy import Rollout
from canter.nets.layers import LSTM
from canter.nets.ops import Ops
from canter.nets.readers.images import CNN


class PlainOps(JaxOps):
    correlate = Ops.correlate

    def multiplier(self, w):
        return jnp.matmul

    def stored(self, x):
        return x

    in_pieces = Ops.in_pieces


def assert_same_gradients(ours, plain, *arguments):
    def gradients(function):
        return jax.jit(jax.grad(lambda *own: jnp.sin(function(*own)).sum(), range(len(arguments))))(*arguments)

    for got, expected in zip(*map(jax.tree.leaves, map(gradients, (ours, plain))), strict=True):
        assert abs(expected).max() > 1e-3
        np.testing.assert_allclose(got, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("shape", [(13, 14, 2), (13, 14, 5), (37, 44, 4)], ids=["patches", "products", "both"])
def test_the_gradient_of_a_convolutional_network(shape):
    rng, cnn = np.random.default_rng(0), CNN("cnn", shape, (0, 1))
    images = rng.normal(size=(3, *shape)).astype(np.float32)
    ours, plain = (lambda params, x, ops=ops: cnn.bind(ops, params, jnp.asarray)(x) for ops in (JAX, PlainOps()))
    assert_same_gradients(ours, plain, cnn.init(rng), images)


@pytest.mark.parametrize("rows", [4, 7])
def test_images_that_are_convolved_in_pieces_give_the_same_gradient(rows, monkeypatch):
    rng, cnn = np.random.default_rng(0), CNN("cnn", (13, 14, 2), (0, 1))
    monkeypatch.setattr("canter.nets.readers.images._WORK_IN_PIECE", 2 * cnn.multiplications)
    arguments = cnn.init(rng), rng.normal(size=(rows, 13, 14, 2)).astype(np.float32)
    ours, plain = (lambda params, x, ops=ops: cnn.bind(ops, params, jnp.asarray)(x) for ops in (JAX, PlainOps()))
    assert "scan" in str(jax.make_jaxpr(ours)(*arguments))
    assert_same_gradients(ours, plain, *arguments)


@pytest.mark.parametrize("layer_norm", [False, True])
def test_the_gradient_through_time_stops_where_an_episode_starts(layer_norm):
    rng, lstm = np.random.default_rng(0), LSTM("lstm", 3, canter.Network(memory=4, layer_norm=layer_norm))
    features, recorded = (rng.normal(size=(5 * 2, width)).astype(np.float32) for width in (3, 8))
    starts = np.array([[0, 0], [0, 0], [1, 0], [0, 0], [0, 1]], bool)

    def plain(params, features):
        (project, step), outputs, states = lstm.bind(PlainOps(), params), [], {}
        for row, (t, column) in enumerate(np.ndindex(starts.shape)):
            state = np.split(recorded[row], 2) if t == 0 or starts[t, column] else states[column]
            states[column] = step(project(features[row]), *state)
            outputs.append(states[column][0])
        return jnp.stack(outputs)

    def ours(params, features):
        return unroll(lstm, params, features, recorded, jnp.asarray(starts))

    assert_same_gradients(ours, plain, lstm.init(rng), features)


@pytest.mark.parametrize("rows", [1, 2, 64, 65, 1000])
@pytest.mark.parametrize("end_chance", [0, 0.1])
def test_a_discounted_sum_by_doubling_equals_the_recursion(rows, end_chance):
    rng = np.random.default_rng(rows)
    x, discount, linked = rng.normal(size=rows), rng.uniform(0.99, 1, rows), rng.random(rows) >= end_chance
    expected = np.zeros(rows + 1)
    for t in reversed(range(rows)):
        expected[t] = x[t] + discount[t] * linked[t] * expected[t + 1]
    unused = dict.fromkeys(("reward", "terminated", "value", "next_value", "old_log_prob", "_sweep", "_weight"))
    got = Rollout(linked=jnp.asarray(linked), **unused).discounted_sum(jnp.asarray(x), jnp.asarray(discount))
    np.testing.assert_allclose(got, expected[:-1], atol=1e-4)
