import math

import jax.numpy as jnp
import numpy as np
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.learn import moments
from canter.learn.actor_critic import shuffled
from canter.learn.dqn import q_target
from canter.learn.off_policy import n_step_return
from canter.learn.optimiser import Trained
from canter.learn.ppo import ppo_loss, standardised
from canter.learn.returns import generalized_advantages
from canter.learn.sac import soft_target
from canter.nets.distributions import ILLEGAL


def test_advantages_stop_at_episode_ends_and_bootstrap_only_time_limits():
    # An episode that terminates, one that a time limit cuts at a value of 8, and one still going.
    advantage = generalized_advantages(
        reward=jnp.array([1.0, 2, 3, 4, 5]),
        value=jnp.array([1.0, 4, 2, 2, 1]),
        next_value=jnp.array([4.0, 99, 2, 8, 6]),
        terminated=jnp.array([False, True, False, False, False]),
        linked=jnp.array([True, False, True, False, False]),
        gamma=0.5,
        gae_lambda=0.5,
    )
    # The errors are 2, -2, 2, 6 and 7.
    assert advantage.tolist() == [2 - 2 / 4, -2, 2 + 6 / 4, 6, 7]


def test_the_ppo_loss_matches_hand_worked_numbers_and_ignores_padding():
    loss, metrics = ppo_loss(
        canter.PPO(value_coef=0.5, entropy_coef=0.1),
        0.2,
        log_ratio=jnp.log(jnp.array([1.5, 1.5, 0.5, 1.1, 9])),
        advantage=jnp.array([1.0, -1, -2, 3, 99]),
        value_error=jnp.array([1.0, -1, 2, 0, 99]),
        entropy=jnp.array([1.0, 1, 0.5, 0.5, 99]),
        weight=jnp.array([0.25, 0.25, 0.25, 0.25, 0]),
    )
    policy_loss = -(1.2 - 1.5 - 1.6 + 3.3) / 4
    kl = (0.6 - math.log(1.5 * 1.5 * 0.5 * 1.1)) / 4
    assert loss == pytest.approx(policy_loss + 0.5 * 1.5 - 0.1 * 0.75, abs=1e-6)
    assert metrics.tolist() == pytest.approx([kl, policy_loss, 1.5, 0.75, 0.75], abs=1e-6)
    assert standardised(jnp.array([1.0, 5, 99]), jnp.array([0.5, 0.5, 0]))[:2].tolist() == pytest.approx([-1, 1])


def test_gradients_are_clipped_by_their_norm_before_adam():
    trained = Trained("p", {"w": np.zeros(2, np.float32)})
    state = trained.step(trained.init({"w": np.ones(2, np.float32)}), jnp.array([30.0, -40]), 0.1, max_norm=0.5)
    assert state["p/mu"].tolist() == pytest.approx([0.03, -0.04])
    assert state["p"].tolist() == pytest.approx([0.9, 1.1])


def test_n_step_returns_keep_their_discount_at_a_time_limit_and_lose_it_at_termination():
    rewards = np.array([[1.0, 2, 4], [1, 2, 0], [1, 2, 0]])
    total, discount = n_step_return(rewards, np.array([3, 2, 2]), np.array([False, False, True]), 0.5)
    assert (total.tolist(), discount.tolist()) == ([3, 2, 2], [0.125, 0.25, 0])


def test_q_targets_match_hand_worked_numbers():
    target, online = jnp.array([[2.0, 6, ILLEGAL]]), jnp.array([[9.0, 1, ILLEGAL]])
    assert q_target(1.0, 0.5, target, target) == 4
    assert q_target(1.0, 0.5, target, online) == 2
    assert soft_target(1.0, 0.5, jnp.array([[4.0], [6.0]]), -2.0, 0.5) == 1 + 0.5 * (4 + 1)


@given(st.integers(1, 70), st.integers(1, 8), st.integers(1, 5))
def test_each_epoch_holds_every_row_once_in_whole_sequences(rows, length, width):
    minibatches = shuffled(np.random.default_rng(0), rows, length, width, 2)
    for epoch in np.split(minibatches, 2):
        assert sorted(epoch[epoch >= 0]) == list(range(rows))
    assert (minibatches >= 0).any((1, 2)).all()
    assert ((np.diff(minibatches, axis=1) == 1) | (minibatches[:, 1:] < 0)).all()


def test_running_moments_equal_those_of_all_the_rows():
    rows = np.random.default_rng(0).normal(1e4, 3, (50, 2))
    running = moments.updated(moments.updated(None, rows[:7]), rows[7:])
    np.testing.assert_allclose(running, [[50, 50], rows.mean(0), rows.var(0)])


def test_discounted_sums_carry_across_batches_and_restart_with_each_episode():
    with canter.Collector(toys.Counter) as collector:
        carried = np.zeros(1)
        sums = [moments.discounted_sums(collector.collect(steps), 0.5, carried).ravel().tolist() for steps in (2, 1, 2)]
    assert sums == [[1, 2.5], [4.25], [1, 2.5]]
