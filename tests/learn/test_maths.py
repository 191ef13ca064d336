import dataclasses
import math
from types import SimpleNamespace
from unittest import mock

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.learn.interface.off_policy import Transitions
from canter.learn.interface.on_policy import Minibatch, Rollout
from canter.learn.sources.replay import n_step_return
from canter.learn.sources.rollouts import shuffled
from canter.learn.update.normalizer import discounted_sums, merged
from canter.learn.update.optimizer import Optimizer
from canter.nets.actions.distributions import ILLEGAL


def test_advantages_stop_at_episode_ends_and_bootstrap_only_time_limits():
    # An episode that terminates, one that a time limit cuts at a value of 8, and one still going.
    rollout = Rollout(
        reward=jnp.array([1.0, 2, 3, 4, 5]),
        value=jnp.array([1.0, 4, 2, 2, 1]),
        next_value=jnp.array([4.0, 99, 2, 8, 6]),
        terminated=jnp.array([False, True, False, False, False]),
        linked=jnp.array([True, False, True, False, False]),
        old_log_prob=None,
        _sweep=None,
        _weight=jnp.full(5, 0.2),
    )
    # The errors are 2, -2, 2, 6 and 7.
    targets = canter.PPO(gamma=0.5, gae_lambda=0.5).targets(rollout)
    assert targets["advantage"].tolist() == [2 - 2 / 4, -2, 2 + 6 / 4, 6, 7]
    assert targets["value"].tolist() == [2.5, 2, 5.5, 8, 8]
    assert targets["explained_variance"] == pytest.approx(1 - 10.46 / 6.66)


@pytest.mark.parametrize(("size", "expected"), [(3.0, 1.0), (0.002, 0.02)])
def test_advantages_are_standardised_over_the_rollout_unless_they_are_only_noise(size, expected):
    ended = jnp.ones(2, bool)
    rollout = Rollout(
        reward=jnp.array([size, -size]) + 0.5,
        value=jnp.zeros(2),
        next_value=jnp.zeros(2),
        terminated=ended,
        linked=~ended,
        old_log_prob=None,
        normalized=True,
        _sweep=None,
        _weight=jnp.full(2, 0.5),
    )
    assert canter.PPO(gamma=0.99, gae_lambda=0.98).targets(rollout)["advantage"].tolist() == pytest.approx(
        [expected, -expected], rel=1e-4
    )


def test_the_ppo_loss_matches_hand_worked_numbers_and_ignores_padding():
    batch = Minibatch(
        log_prob=jnp.log(jnp.array([1.5, 1.5, 0.5, 1.1, 9])) - 3,
        old_log_prob=jnp.full(5, -3.0),
        value=jnp.array([1.0, 0, 5, 4, 99]),
        targets={"advantage": jnp.array([7.0, 3, 3, 7, 99]), "value": jnp.array([0.0, 1, 3, 4, 0])},
        entropy=jnp.array([1.0, 1, 0.5, 0.5, 99]),
        params={},
        _weight=jnp.array([0.25, 0.25, 0.25, 0.25, 0]),
    )
    loss, metrics = canter.PPO(value_coef=0.5, entropy_coef=0.1).loss(batch)
    policy_loss = -(1.2 - 1.5 - 0.8 + 1.1) / 4  # Standardised, the advantages are 1, -1, -1 and 1.
    kl = (0.6 - math.log(1.5 * 1.5 * 0.5 * 1.1)) / 4
    assert loss == pytest.approx(policy_loss + 0.5 * 1.5 - 0.1 * 0.75, abs=1e-6)
    assert list(map(batch.mean, metrics.values())) == pytest.approx([kl, policy_loss, 1.5, 0.75, 0.75], abs=1e-6)
    assert metrics["policy_loss"][:4].tolist() == pytest.approx([-1.2, 1.5, 0.8, -1.1])


def test_annealing_and_exploration_follow_their_schedules():
    assert canter.PPO(learning_rate=1e-3, anneal=True).schedule(0.75) == pytest.approx(
        {"learning_rate": 2.5e-4, "clip_range": 0.05}
    )
    dqn = canter.DQN(final_epsilon=0.2, exploration_fraction=0.5)
    assert [dqn.exploration(progress) for progress in (0, 0.25, 0.5, 1)] == pytest.approx([1, 0.6, 0.2, 0.2])


def test_gradients_are_clipped_by_their_norm_before_adam():
    optimizer = Optimizer("p", {"w": np.zeros(2, np.float32)})
    start = optimizer.init({"w": np.ones(2, np.float32)})
    state = optimizer.step(lambda params: (params["w"] @ jnp.array([30.0, -40]), {}), start, 0.1, 0.5).state
    assert state["p/0/mu"].tolist() == pytest.approx([0.03, -0.04])
    assert state["p"].tolist() == pytest.approx([0.9, 1.1])
    short = optimizer.step(lambda params: (params["w"] @ jnp.array([0.03, -0.04]), {}), start, 0.1, 0.5).state
    assert short["p/0/mu"].tolist() == pytest.approx([0.003, -0.004])


def test_n_step_returns_keep_their_discount_at_a_time_limit_and_lose_it_at_termination():
    rewards = np.array([[1.0, 2, 4], [1, 2, 0], [1, 2, 0]])
    total, discount = n_step_return(rewards, np.array([3, 2, 2]), np.array([False, False, True]), 0.5)
    assert (total.tolist(), discount.tolist()) == ([3, 2, 2], [0.125, 0.25, 0])


class Fours(Transitions):
    def normal(self, shape):
        return jnp.full(shape, 4.0)


def transition(action, **fields):
    """One, with a reward of 1 and a discount of a half. Observations are names, and every normal number is 4."""
    fixed = {"obs": "start", "next_obs": "end", "reward": jnp.ones(1), "discount": jnp.full(1, 0.5), "_between": None}
    return Fours(action=jnp.array([action]), **fixed | fields)


@pytest.mark.parametrize(("double", "target", "loss"), [(False, 4, 2.0), (True, 2, 0.125)])
def test_dqns_target_and_huber_loss_match_hand_worked_numbers(double, target, loss):
    online = {"start": jnp.array([[7.0, 1.5, 0]]), "end": jnp.array([[9.0, 1, ILLEGAL]])}
    nets = SimpleNamespace(q=online.get, target=SimpleNamespace(q={"end": jnp.array([[2.0, 6, ILLEGAL]])}.get))
    dqn, batch = canter.DQN(double=double), transition(1)
    assert (dqn.target(nets, batch), dqn.loss(nets, batch)[0]) == (target, loss)
    assert dqn.loss(nets, transition(1, normalized=True))[0] == (target - 1.5) ** 2 / 2


def test_sacs_losses_match_hand_worked_numbers():
    log_probs = {"start": [3.0], "end": [-2.0], "between": [-1.0, -8.0]}
    nets = SimpleNamespace(
        actor=lambda obs, normal: (normal, jnp.array(log_probs[obs])),
        critics=lambda obs, action: jnp.array([[1.0], [2.0]]) * action.sum(),
        target=SimpleNamespace(critics=lambda obs, action: jnp.array([[6.0], [4.0]])),
        temperature=0.5,
    )
    # The transition took two of its three steps.
    sac, batch = canter.SAC(n_steps=3), transition([1.0], _between=lambda: ("between", jnp.array([[0.7, 0]])))
    assert canter.SAC(n_steps=1).target(nets, batch) == 1 + 0.5 * (4 + 0.5 * 2)
    assert sac.target(nets, batch) == pytest.approx(3.5 + 0.7 * 0.5 * 1)
    assert sac.critic_loss(nets, batch)[0] == pytest.approx((2.85**2 + 1.85**2) / 2)
    assert sac.actor_loss(nets, batch)[0] == 0.5 * 3 - 4


@pytest.mark.parametrize(("entropy", "gradient"), [(1.0, 3.0), (-2.5, -0.5)])
def test_sacs_temperature_moves_entropy_towards_minus_the_number_of_actions(entropy, gradient):
    def loss(log_temperature):
        batch = transition([0.0, 0.0], metrics={"entropy": entropy})
        return canter.SAC().temperature_loss(SimpleNamespace(temperature=jnp.exp(log_temperature)), batch)[0]

    assert jax.grad(loss)(0.3) == pytest.approx(gradient)


def test_td3s_target_takes_the_lesser_critic_at_an_action_whose_noise_and_range_are_clipped():
    def critics(obs, action):
        return jnp.stack([action @ jnp.array([10.0, 1]), jnp.full(1, 50.0)])

    nets = SimpleNamespace(target=SimpleNamespace(actor=lambda obs: jnp.array([[0.1, 0.9]]), critics=critics))
    assert canter.TD3().target(nets, transition([0.0, 0.0])) == pytest.approx(1 + 0.5 * (10 * 0.6 + 1))


def test_td3s_losses_train_both_critics_and_follow_the_first():
    nets = SimpleNamespace(
        actor=lambda obs: jnp.array([[0.5]]),
        critics=lambda obs, action: jnp.array([[2.0], [6.0]]) * action.sum(),
        target=SimpleNamespace(actor=lambda obs: jnp.zeros((1, 1)), critics=lambda obs, action: jnp.full((2, 1), 4.0)),
    )
    assert canter.TD3().critic_loss(nets, transition([1.0]))[0] == (1**2 + 3**2) / 2
    assert canter.TD3().actor_loss(nets, transition([1.0]))[0] == -1


def test_dqns_target_network_is_a_copy_from_the_start_of_the_round_that_passes_its_interval():
    dqn, rounds = canter.DQN(rollout_steps=8, warmup_steps=0, target_interval=24), []
    with canter.Trainer(toys.Counter, dqn, network=canter.Network(hidden=(4,)), workers=0) as trainer:
        trainer.train(32, lambda *_: rounds.append(trainer._policies.state("default").arrays))
    is_copy = [np.array_equal(arrays["target"], rounds[1]["params"]) for arrays in rounds]
    assert is_copy == [False, False, True, True]
    assert np.array_equal(rounds[0]["target"], rounds[1]["target"])


def test_replayed_rewards_are_over_their_root_mean_square_and_stop_at_the_end_of_their_episode():
    class Logs(canter.DQN):
        def loss(self, nets, batch):
            return super().loss(nets, batch)[0], {"least": batch.reward.min(), "most": batch.reward.max()}

    dqn, seen = Logs(gamma=0.5, n_steps=4, rollout_steps=30, warmup_steps=0, updates=1), []
    with canter.Trainer(toys.Counter, dqn, network=canter.Network(hidden=(4,)), workers=0) as trainer:
        trainer.train(30, lambda _, progress: seen.append(progress.metrics))
    # Each episode pays 1, 2 and 3, so what is left of it adds up to 2.75, 3.5 or 3.
    assert [seen[0]["least"], seen[0]["most"]] == pytest.approx(np.array([2.75, 3.5]) / math.sqrt(14 / 3))


def arrays_after(algorithm, steps):
    with canter.Trainer(toys.toy(action_space=spaces.Box(-1, 1)), algorithm, workers=0) as trainer:
        first = trainer._policies.state("default").arrays
        trainer.train(steps)
        return first, trainer._policies.state("default").arrays


def test_td3s_actor_and_targets_wait_for_the_critics_and_sacs_temperature_starts_at_one():
    options = {"rollout_steps": 8, "warmup_steps": 0, "tau": 0.25}
    first, last = arrays_after(canter.TD3(updates=3, policy_delay=3, **options), 8)
    assert (last["critics/0/count"], last["actor/0/count"]) == (3, 1)
    learnt = np.concatenate([last["critics"], last["actor"]])
    np.testing.assert_allclose(last["target"], 0.75 * first["target"] + 0.25 * learnt, atol=1e-7)
    assert arrays_after(canter.TD3(updates=5, policy_delay=3, **options), 8)[1]["actor/0/count"] == 1
    # Adam's first step is as long as the learning rate, and a new policy has entropy to spare.
    assert arrays_after(canter.SAC(updates=1, learning_rate=1e-3, **options), 8)[1]["temperature"] == pytest.approx(
        -1e-3, rel=1e-4
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShowsRewards(canter.PPO):
    def targets(self, rollout):
        return super().targets(rollout) | {f"reward {t}": rollout.reward[t] for t in range(3)}


def rewards_learnt_from(env, **options):
    seen = []
    with canter.Trainer(env, ShowsRewards(rollout_steps=3, gamma=0.5), num_envs=1, workers=0, **options) as trainer:
        returned = trainer.train(3, lambda _, progress: seen.append(progress.metrics)).mean_return
    return [seen[0][f"reward {t}"] for t in range(3)], returned


def test_rewards_are_divided_by_the_deviation_of_their_discounted_sums_and_reported_as_they_were():
    rewards, returned = rewards_learnt_from(toys.Counter, normalize=True)
    assert (rewards, returned) == (pytest.approx(np.array([1, 2, 3]) / np.std([1, 2.5, 4.25])), 6)


def test_the_steps_on_the_way_to_a_target_stop_where_its_episode_does():
    class Logs(canter.SAC):
        def critic_loss(self, nets, batch):
            # Episodes of three steps leave 3, 2 or 1 of them, and so 2, 1 or 0 observations on the way.
            expected = jnp.select([batch.discount == 0.125, batch.discount == 0.25], [0.5 + 0.25, 0.5], 0.0)
            error = abs(batch.between[1].sum(-1) - expected).max()
            return super().critic_loss(nets, batch)[0], {"error": error, "discount": batch.discount}

    env, seen = toys.toy(ends="truncated", action_space=spaces.Box(-1, 1)), []
    algorithm = Logs(gamma=0.5, n_steps=4, rollout_steps=30, warmup_steps=0, updates=2)
    with canter.Trainer(env, algorithm, network=canter.Network(hidden=(4,)), num_envs=1, workers=0) as trainer:
        trainer.train(30, lambda _, progress: seen.append(progress.metrics))
    assert (seen[0]["error"], seen[0]["discount"]) == (0, pytest.approx(0.875 / 3, abs=0.03))


@pytest.mark.parametrize(
    ("pay", "ends", "value"), [(-7.0, "truncated", -5), (-7.0, "terminated", -2.5), (7.0, "truncated", 0)]
)
def test_dqn_starts_its_values_below_what_costs_add_up_to(pay, ends, value):
    dqn = canter.DQN(gamma=0.8, rollout_steps=32)
    with canter.Trainer(toys.toy(4, ends, pay=lambda self, action: pay), dqn, num_envs=1, workers=0) as trainer:
        trainer.train(32)
        assert trainer.policy.params["actor/out/b"].tolist() == pytest.approx([1.25 * value] * 2)


def test_atari_rewards_are_clipped_for_learning_alone():
    def make():  # The wrappers add up four frames.
        pays = iter(np.repeat([5.0, 0.125, -2.0], 4))
        game = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
        return gymnasium.wrappers.TransformReward(game, lambda reward: next(pays, 0.0) if reward == 0 else reward)

    def without_noops(*args, real=gymnasium.wrappers.AtariPreprocessing):
        return real(*args, noop_max=0)

    with mock.patch("gymnasium.wrappers.AtariPreprocessing", without_noops):
        assert rewards_learnt_from(make, atari=True)[0] == [1, 0.5, -1]


@given(st.integers(1, 70), st.integers(1, 8), st.integers(1, 5))
def test_each_epoch_holds_every_row_once_in_whole_sequences(rows, length, width):
    minibatches = shuffled(np.random.default_rng(0), rows, length, width, 2)
    for epoch in np.split(minibatches, 2):
        assert sorted(epoch[epoch >= 0]) == list(range(rows))
    assert (minibatches >= 0).any((1, 2)).all()
    assert ((np.diff(minibatches, axis=1) == 1) | (minibatches[:, 1:] < 0)).all()
    assert all(set(~one[one < 0]) <= set(one[one >= 0]) for one in minibatches)


def test_running_moments_equal_those_of_all_the_rows():
    rows = np.random.default_rng(0).normal(1e4, 3, (50, 2))
    running = merged(merged(None, rows[:7]), rows[7:])
    np.testing.assert_allclose(running, [[50, 50], rows.mean(0), rows.var(0)])


def test_discounted_sums_carry_across_batches_and_restart_with_each_episode():
    with canter.Collector(toys.Counter) as collector:
        carried = np.zeros(1)
        sums = [discounted_sums(collector.collect(steps), 0.5, carried).ravel().tolist() for steps in (2, 1, 5)]
    assert sums == [[1, 2.5], [4.25], [1, 2.5, 4.25, 1, 2.5]]
