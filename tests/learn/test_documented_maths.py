"""What is learnt from is what the manual says: nothing is clipped, made up, forgotten or used twice."""

import dataclasses
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy_games
import toy_goals
import toys
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import canter
from canter.data.layout import Layout
from canter.learn.backend.jax_ops import JAX
from canter.learn.update.learner import _keys
from canter.learn.update.networks import ActionDistribution
from canter.nets.actions.head import Head
from canter.nets.ops import NUMPY
from canter.nets.readers.dense import TAIL, compressed

IDLE = canter.DQN(rollout_steps=64, warmup_steps=10**6, buffer_size=2000)
TINY = {"network": canter.Network(hidden=(4,)), "workers": 0}


@pytest.mark.parametrize("ops", [NUMPY, JAX])
def test_standardised_values_are_linear_up_to_ten_and_then_compressed(ops):
    values = np.float32([0, -3, 10, 30, -70, np.inf])
    assert compressed(ops, values, np.float32(TAIL)).tolist() == [0, -3, 10, 20, -25, 30]
    assert compressed(ops, values, np.float32(0)).tolist() == [0, -3, 10, 10, -10, 10]


@given(st.floats(-1e4, 1e4), st.floats(1.1, 10))
def test_compressing_keeps_values_in_order(value, factor):
    low, high = compressed(NUMPY, np.float32(sorted([value, value * factor + np.copysign(0.01, value)])), TAIL)
    assert -30 < low < high < 30


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 3, (16, 16, 1), np.uint8), spaces.Box(0, 3, (3,)), spaces.Box(0, 3, (3,), np.float64)]
)
def test_rare_codes_and_rare_large_values_stay_apart(space):
    def shown(code):
        obs = np.zeros(space.shape, space.dtype)
        obs.flat[1] = code
        return obs

    env = toys.toy(999, observation_space=space, observe=lambda self: shown({50: 2, 150: 3}.get(self.lifetime, 0)))
    with canter.Trainer(env, IDLE, **TINY) as trainer:
        trainer.train(1000)
        model, params = trainer.policy.model, trainer.policy.params
    read = model.features._readers[0].to_float(NUMPY, params)
    none, food, poison = (read(shown(code).ravel())[1] for code in (0, 2, 3))
    assert none < 0 < 10 < food < poison - 0.1


def test_a_run_has_the_same_losses_whatever_its_encoder():
    class Same:
        def init(self, rng, space):
            return {}

        def apply(self, ops, params, obs):
            return obs

    metrics, env = [], toys.toy(40, pay=lambda self, action: 5000.0 * (self.count == 39) + action)
    for encoder in (None, Same()):
        network, ppo = canter.Network(hidden=(4,), encoder=encoder), canter.PPO(rollout_steps=400, epochs=1)
        with canter.Trainer(env, ppo, network=network, normalize=True, num_envs=1, workers=0) as trainer:
            trainer.train(1, lambda _, progress: metrics.append(progress.metrics))
    # The two are compiled differently, and policy_loss is a mean of terms near 1 that cancel.
    assert metrics[0] == pytest.approx(metrics[1], rel=1e-5, abs=5e-6)


@pytest.mark.parametrize(
    ("env", "algorithm", "exploration"),
    [
        ("CartPole-v1", canter.DQN(updates=1, warmup_steps=None, rollout_steps=500, final_epsilon=0.25), [0.25]),
        ("Pendulum-v1", canter.TD3(updates=1, rollout_steps=500), [0, 0.1]),
    ],
)
def test_neither_a_longer_resume_nor_a_new_start_sends_a_policy_back_to_random_play(
    env, algorithm, exploration, tmp_path
):
    with canter.Trainer(env, algorithm, out=tmp_path, **TINY) as trainer:
        trainer.train(1500)
    seen, longer = [], canter.load(tmp_path, total_steps=10**7, workers=0, out=None)
    for trainer in (longer, canter.Trainer(env, start_from=tmp_path, workers=0)):
        with trainer:
            assert trainer.policy.params["exploration"].tolist() == pytest.approx(exploration)
            trainer.train(1, lambda _, progress: seen.append(progress.metrics.get("updates")))
            assert trainer.policy.params["exploration"].tolist() == pytest.approx(exploration)
    assert seen == [1, None]  # A new start first fills its replay.


class OneLegal(toys.Counter):
    action_space = spaces.Discrete(4)

    def action_masks(self):
        return np.arange(4) == self.count % 4


class MaskedBatch(gymnasium.vector.VectorWrapper):
    def action_masks(self):
        return np.arange(4) == np.array(self.unwrapped.get_attr("count"))[:, None] % 4


@pytest.mark.parametrize(
    "env",
    [
        partial(gymnasium.vector.SyncVectorEnv, [lambda: gymnasium.Wrapper(OneLegal(99))] * 2),
        lambda: gymnasium.vector.VectorWrapper(
            MaskedBatch(gymnasium.vector.SyncVectorEnv([toys.toy(99, action_space=spaces.Discrete(4))] * 2))
        ),
    ],
)
def test_a_mask_method_is_found_inside_a_vector_env_and_on_its_wrappers(env):
    with canter.Collector(env, workers=0) as collector:
        assert collector.collect(6).action.T.tolist() == [[0, 1, 2, 3, 0, 1]] * 2


@pytest.mark.parametrize(
    "method",
    [
        lambda self: np.arange(5) == 3,
        lambda self, agent: np.arange(5) == 3,
        lambda self: {agent: np.arange(5) == 3 for agent in self.possible_agents},
    ],
)
def test_a_pettingzoo_envs_mask_method_is_obeyed(method):
    with canter.Collector(type("Masked", (toy_games.Turns,), {"action_masks": method}), workers=0) as collector:
        batch = collector.collect(30)
    assert set(batch.action[batch.active].tolist()) == {3}


def test_a_mask_that_cannot_be_honoured_is_refused():
    late = toys.toy(step=lambda self, action: (*toys.Counter.step(self, action)[:4], {"action_mask": [1, 0]}))
    with (
        canter.Collector(late, workers=0) as collector,
        pytest.raises(canter.ContractError, match="not in that of reset"),
    ):
        collector.collect(3)
    with canter.Collector(late, workers=0, masks=False) as collector:
        assert collector.collect(3).reward.sum() == 6
    mixed = toys.toy(action_space=spaces.Tuple([spaces.Discrete(2), toys.UNIT]), action_masks=lambda self: [1, 0])
    with pytest.raises(canter.UsageError, match="partly continuous"):
        canter.Collector(mixed, workers=0)


def test_a_policy_that_was_trained_with_a_mask_never_acts_without_one(tmp_path):
    unmasked = toys.toy(action_space=spaces.Discrete(4))
    with canter.Trainer(OneLegal, IDLE, **TINY) as trainer:
        policy = canter.load_policy(trainer.save(tmp_path))
        for act in (
            partial(policy.act, [0]),
            partial(policy.act_batch, np.zeros((2, 1))),
            partial(trainer.evaluate, env=unmasked),
            partial(canter.Collector, unmasked, policy, workers=0),
        ):
            with pytest.raises(canter.UsageError, match="trained with an action mask"):
                act()
    assert policy.act([0], mask=[0, 0, 1, 0])[0] == 2


def test_a_loss_reads_the_true_metrics_of_a_network_that_sits_the_step_out():
    class Delayed(canter.SAC):
        def networks(self):
            networks = super().networks()
            return networks | {"actor": dataclasses.replace(networks["actor"], every=3)}

        def actor_loss(self, nets, batch):
            return super().actor_loss(nets, batch)[0], {"entropy": 7.0}

        def temperature_loss(self, nets, batch):
            return jnp.log(nets.temperature), {"read": batch.metrics["entropy"]}

    seen = []
    with canter.Trainer("Pendulum-v1", Delayed(warmup_steps=0, updates=4), **TINY) as trainer:
        trainer.train(1, lambda _, progress: seen.append(progress.metrics))
    assert (seen[0]["read"], seen[0]["entropy"]) == (7, 7)


@pytest.mark.parametrize(("kind", "constant"), [("squashed", [0.3]), ("deterministic", [0.3, 0.01])])
def test_whether_to_explore_is_drawn_apart_from_the_action(kind, constant):
    head = Head(Layout(spaces.Box(-1, 1, (2,)), "action"), kind, {})
    out = np.tile(np.float32([0, 0, -5, -5][: head.outputs]), (20_000, 1))
    actions = head.sample(out, np.float32(constant), head.noise(np.random.default_rng(0), (20_000,)))
    for share in ((actions > 0.4).mean(0), (actions < -0.4).mean(0)):
        assert share.tolist() == pytest.approx([0.3 * 0.3] * 2, abs=0.01)
    assert actions[abs(actions) < 0.05].mean() == pytest.approx(0, abs=3e-4)


def test_no_two_draws_of_an_update_share_their_numbers():
    class Draws(canter.DQN):
        def networks(self):
            return super().networks() | {"other": canter.Trainable("coefficient", self.other_loss)}

        def loss(self, nets, batch):
            jax.debug.callback(drawn.extend, jnp.stack([batch.normal(()), batch.normal(())]))
            return nets.q(batch.obs).mean()

        def other_loss(self, nets, batch):
            jax.debug.callback(drawn.append, batch.normal(()))
            return nets.other

    drawn = []
    with canter.Trainer("CartPole-v1", Draws(warmup_steps=0, updates=20, rollout_steps=4), **TINY) as trainer:
        trainer.train(8)
    assert len(set(map(float, drawn))) == len(drawn) == 2 * 20 * 3
    keys = [next(_keys((np.uint32(1), np.uint32(2)), place)) for place in range(2)]
    assert abs(np.corrcoef(*(jax.random.normal(key, (10_000,)) for key in keys))[0, 1]) < 0.03


def test_an_evaluations_actions_do_not_repeat_the_envs_own_random_numbers():
    def pay(self, action):
        return float(action == self.np_random.random(2).argmax())

    with canter.Trainer(toys.toy(200, pay=pay), num_envs=1, **TINY) as trainer:
        assert trainer.evaluate(1, deterministic=False).mean == pytest.approx(100, abs=30)


def test_her_does_without_a_compute_terminated_that_is_only_a_stub():
    stub = type("Stub", (toy_goals.Walk,), {"compute_terminated": lambda *_: toys.throw(NotImplementedError())})
    with canter.Trainer(stub, dataclasses.replace(IDLE, her=4), workers=0) as trainer:
        assert trainer._policies.populations[0]._hindsight._terminated is None


@pytest.mark.slow
@pytest.mark.parametrize("space", [spaces.Discrete(5000, start=-7), spaces.MultiDiscrete([3, 5000], start=[1, -7])])
def test_a_discrete_field_of_many_values_is_looked_up_and_learnt(space):
    def ask(rng):
        state = rng.integers(20)
        return (state * 250 - 7 if space.shape == () else np.array([rng.integers(1, 4), state * 250 - 7])), state % 2

    env = partial(toys.Quiz, space, spaces.Discrete(2), ask)
    with canter.Trainer(env, canter.PPO(rollout_steps=32), workers=0) as trainer:
        trainer.train(3000)
        assert (trainer.evaluate(50).mean, trainer.policy.model.multiplications < 10_000) == (1, True)


@pytest.mark.parametrize(
    ("space", "kind", "out", "action", "expected"),
    [
        (spaces.Discrete(3), "stochastic", np.log([0.2, 0.5, 0.3]), 2, (np.log(0.3), stats.entropy([2, 5, 3]), 1)),
        (
            spaces.Box(-1, 1),
            "squashed",
            [0.3, np.log(0.5)],
            [np.tanh(0.8)],
            (
                stats.norm.logpdf(0.8, 0.3, 0.5) + 2 * np.log(np.cosh(0.8)),
                stats.norm(0.3, 0.5).entropy() - stats.norm(0.3, 0.5).expect(lambda u: 2 * np.log(np.cosh(u)), -9, 9),
                np.tanh(0.3),
            ),
        ),
    ],
)
def test_an_actors_distribution_matches_worked_numbers_and_its_own_samples(space, kind, out, action, expected):
    rows, head = 20_000, Head(Layout(space, "action"), kind, {})
    one, many = (ActionDistribution(head, jnp.tile(jnp.float32(out), (count, 1)), {}) for count in (1, rows))
    found = one.log_prob(jnp.array([action])), one.entropy(), one.mode()
    assert [value.item() for value in found] == pytest.approx(expected, abs=1e-4)
    assert -many.log_prob(many.sample(jax.random.key(0))).mean() == pytest.approx(expected[1], abs=0.02)


def test_copies_of_a_module_are_traced_once_and_each_follows_any_optimiser():
    class Constant:
        def init(self, rng, sizes):
            return {"value": rng.normal(size=sizes.choices), "frozen": np.ones(1)}

        def apply(self, params, inputs):
            calls.append(inputs.shape)
            return params["value"] * params["frozen"]

    class Extra(canter.DQN):
        def networks(self):
            def optimizer(rate):
                return optax.multi_transform(
                    {"value": optax.sgd(rate), "frozen": optax.set_to_zero()},
                    lambda params: {name: name.rpartition("/")[2] for name in params},
                )

            more = canter.Trainable(Constant(), self.more_loss, count=5, learning_rate=0.25, optimizer=optimizer)
            return super().networks() | {"more": more}

        def more_loss(self, nets, batch):
            return (nets.more(batch.obs) ** 2).sum()

    calls = []
    with canter.Trainer("CartPole-v1", Extra(warmup_steps=0, updates=1, rollout_steps=4), **TINY) as trainer:
        optimizer = trainer._policies.populations[0].learner.optimizers["more"]
        before = optimizer.host_params(trainer._policies.state("default").arrays)
        trainer.train(1)
    assert calls == [(64, 4)] * 2  # Once to check it, and once to compile it.
    for name, after in optimizer.host_params(trainer._policies.state("default").arrays).items():
        np.testing.assert_allclose(after, before[name] / (2 if name.endswith("value") else 1), rtol=1e-5)
