"""Agents learn."""

import dataclasses
from functools import partial

import attention
import gymnasium
import numpy as np
import pytest
import toys
from gymnasium import spaces
from helpers import planned

import canter

SMALL = canter.Network(hidden=(32,), activation="relu")
EAGER_DQN = canter.DQN(rollout_steps=64, warmup_steps=64, target_interval=64, learning_rate=3e-3, updates=32)
EAGER_SAC = canter.SAC(warmup_steps=64, minibatch_size=32, learning_rate=3e-3, updates=64)


def trained(env, algorithm, steps, episodes=20, **options):
    with canter.Trainer(env, algorithm, **options) as trainer:
        trainer.train(steps)
        return trainer.evaluate(episodes).mean


def last_metrics(env, algorithm, steps, **options):
    metrics = []
    with canter.Trainer(env, algorithm, workers=0, **options) as trainer:
        trainer.train(steps, lambda _, progress: metrics.append(progress.metrics))
    return metrics[-1]


@pytest.mark.parametrize(
    ("env", "algorithm", "steps", "goal"),
    [
        pytest.param("Acrobot-v1", canter.PPO(), 200_000, -100, marks=pytest.mark.slow),
        pytest.param("Pendulum-v1", canter.PPO(), 300_000, -250, marks=pytest.mark.slow),
        pytest.param("Pendulum-v1", canter.SAC(), 20_000, -250, marks=pytest.mark.slow),
        pytest.param("Pendulum-v1", canter.TD3(), 20_000, -250, marks=pytest.mark.slow),
        pytest.param("CartPole-v1", canter.DQN(), 60_000, 475, marks=pytest.mark.slow),
    ],
)
def test_default_settings_solve_the_classics(env, algorithm, steps, goal):
    assert trained(env, algorithm, steps, workers=2) >= goal


def test_default_settings_soon_solve_cartpole():
    with canter.Trainer("CartPole-v1", stop_at=475, eval_every=4096, workers=2) as trainer:
        assert trainer.train(50_000).stopped_by == "stop_at"


@pytest.mark.slow
def test_most_seeds_end_with_cartpole_solved():
    # Now and then a seed slips after it has solved it.
    assert np.median([trained("CartPole-v1", canter.PPO(), 100_000, workers=2, seed=seed) for seed in range(3)]) >= 475


@pytest.mark.parametrize(("ends", "values"), [("truncated", [5.5, 5]), ("both", [1, 0.5])])
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_time_limit_bootstraps_from_the_final_observation(name, ends, values):
    """Episodes last one step and always lead to state 1, which pays 0.5 for ever. State 0 pays 1 once."""

    def reset(self, seed=None):
        gymnasium.Env.reset(self, seed=seed)
        self.count, self.state = 0, self.np_random.integers(2)
        return self.state, {}

    env = toys.toy(
        1,
        ends,
        observation_space=spaces.Discrete(2),
        reset=reset,
        observe=lambda self: 1,
        pay=lambda self, _: 1 - self.state / 2,
    )
    ppo = canter.PPO(gamma=0.9, rollout_steps=32, learning_rate=1e-2, anneal=True)
    dqn = canter.DQN(
        gamma=0.9, rollout_steps=32, warmup_steps=32, target_interval=32, learning_rate=3e-3, updates=32, n_steps=3
    )
    options = {"network": canter.Network(hidden=()), "num_envs": 2, "workers": 0, "normalize": False}
    with canter.Trainer(env, ppo if name == "ppo" else dqn, **options) as trainer:
        trainer.train(20_000)
        [optimizer] = trainer._policies.populations[0].learner.optimizers.values()
        params = optimizer.params(trainer._policies.state("default").arrays)
    layer = "critic/out" if name == "ppo" else "actor/out"
    # Bootstrapping from the next episode's first observation would give 7.75 and 7.25.
    assert (params[f"{layer}/w"] + params[f"{layer}/b"]).max(1) == pytest.approx(values, abs=0.05)


@pytest.mark.slow
def test_ppo_learns_every_kind_of_action_at_once():
    actions = spaces.Dict(
        {
            "many": spaces.MultiDiscrete([2, 3], start=[5, 5]),
            "bits": spaces.MultiBinary(2),
            "push": spaces.Box(0, 10, (1,)),
        }
    )

    def mark(action, cue):
        right = [*(action["many"] == [5 + cue, 7 - cue]), *(action["bits"] == [cue, 1 - cue])]
        return float(sum(right) - abs(action["push"][0] - 3 - 4 * cue) / 4)

    env = partial(toys.Quiz, spaces.Discrete(2), actions, lambda rng: (int(rng.integers(2)),) * 2, mark)
    assert trained(env, canter.PPO(rollout_steps=32), 15_000) > 3.8


@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [(canter.PPO(rollout_steps=32), 25_000), (EAGER_DQN, 5000)],
)
@pytest.mark.slow
def test_a_task_that_needs_one_entity_of_sets_that_are_sometimes_empty(algorithm, steps):
    with canter.Trainer(attention.FindTheMarked, algorithm) as trainer:
        trainer.train(steps)
        assert trainer.evaluate(100).mean > 0.95
        assert trainer._policies.populations[0].compiled.compiles <= 3


@pytest.mark.parametrize(
    ("shape", "brightest", "algorithm", "act_in"),
    [
        ((2, 16, 16), 255, canter.PPO(rollout_steps=16, epochs=4), "caller"),
        ((7, 7, 3), 2, canter.PPO(rollout_steps=16, epochs=4), "workers"),
        ((7, 7, 3), 2, EAGER_DQN, "workers"),
    ],
)
@pytest.mark.slow
def test_pixels_are_learnt_from_be_they_colours_or_small_codes(shape, brightest, algorithm, act_in):
    def ask(rng):
        picture, side = np.zeros(shape, np.uint8), rng.integers(2)
        picture[:, side * (shape[1] - 2) + rng.integers(2)] = brightest
        return picture, side

    env = partial(toys.Quiz, spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2), ask)
    assert trained(env, algorithm, 2500, act_in=act_in) == 1


@pytest.mark.slow
def test_minigrid_is_learnt_from_its_image_and_its_mission_is_named():
    with pytest.raises(canter.UsageError, match=r"obs\['mission'\].*obs_keys=\['direction', 'image'\]"):
        canter.Trainer("MiniGrid-Empty-8x8-v0", num_envs=1)
    assert (
        trained("MiniGrid-Empty-8x8-v0", canter.PPO(epochs=4, gamma=0.99), 40_000, 2, obs_keys=["image"], workers=2)
        > 0.9
    )


@pytest.mark.slow
def test_a_picture_entities_and_a_mask_are_remembered_together():
    network = canter.Network(hidden=(32,), memory=16, layer_norm=True)
    # Rollouts of 16 steps end in the middle of episodes of 3.
    assert trained(toys.Recall, canter.PPO(rollout_steps=16, epochs=4), 12_000, 50, network=network) > 0.95


def test_sac_reads_sets_and_pictures_and_keeps_to_its_bounds():
    space = spaces.Dict(
        {"set": spaces.Sequence(spaces.Discrete(2)), "picture": spaces.Box(0, 255, (5, 5, 1), np.uint8)}
    )

    def ask(rng):
        count = rng.integers(2)
        return {"set": (1,) * count, "picture": np.zeros((5, 5, 1), np.uint8)}, 12 + 5 * count

    env = partial(toys.Quiz, space, spaces.Box(10, 20, (1,)), ask, lambda action, answer: -abs(action[0] - answer))
    assert trained(env, EAGER_SAC, 1000, network=SMALL) > -0.7


@pytest.mark.parametrize("algorithm", [canter.PPO(rollout_steps=8), EAGER_DQN])
def test_one_legal_action_of_1400_gives_finite_losses(algorithm):
    metrics = []
    with canter.Trainer(partial(toys.OneLegal, "info"), algorithm, network=SMALL) as trainer:
        trainer.train(256, lambda _, progress: metrics.append(progress.metrics))
        assert trainer.evaluate(2).mean == 5
    assert np.isfinite(list(metrics[-1].values())).all()
    assert abs(metrics[-1].get("entropy", 0)) < 1e-6


def test_dqns_target_does_not_look_at_illegal_actions():
    env = toys.toy(
        9,
        "truncated",
        observe=lambda self: np.float32([1]),
        pay=lambda self, action: -1.0,
        info=lambda self: {"action_mask": [1, 0]},
    )
    dqn = canter.DQN(
        gamma=0.5, n_steps=1, warmup_steps=0, rollout_steps=64, updates=64, target_interval=64, learning_rate=1e-2
    )
    values = []
    with canter.Trainer(env, dqn, network=canter.Network(hidden=()), workers=0) as trainer:
        trainer.train(2000, lambda _, progress: values.append(progress.metrics["q"]))
    assert values[-1] == pytest.approx(-2, abs=0.02)  # The illegal action stays near 0, and would give -1.


def test_dqn_bootstraps_sanely_where_a_time_limit_leaves_no_legal_action():
    parts = {"observe": lambda self: np.float32([1]), "pay": lambda self, action: 1.0}
    env = toys.toy(5, "truncated", info=lambda self: {"action_mask": [self.count < 5] * 2}, **parts)
    dqn = canter.DQN(gamma=0.5, warmup_steps=0, rollout_steps=64, updates=64, target_interval=64, learning_rate=1e-2)
    assert last_metrics(env, dqn, 2000, network=canter.Network(hidden=()))["q"] == pytest.approx(2, abs=0.02)


@pytest.mark.slow
def test_sacs_values_do_not_depend_on_the_length_of_its_returns():
    """Nothing is paid, so a value is just the discounted entropy to come."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class FixedTemperature(canter.SAC):
        def temperature_loss(self, nets, batch):
            return 0 * nets.temperature

    parts = {"action_space": spaces.Box(-1, 1), "observe": lambda self: np.float32([1]), "pay": lambda self, _: 0.0}
    for n_steps in (1, 5):
        sac = FixedTemperature(gamma=0.8, n_steps=n_steps, tau=0.1, warmup_steps=0, updates=64, learning_rate=3e-3)
        metrics = last_metrics(toys.toy(7, "truncated", **parts), sac, 1000, network=SMALL)
        assert metrics["entropy"] == pytest.approx(np.log(2), abs=0.03)
        assert metrics["q"] == pytest.approx(0.8 / 0.2 * metrics["entropy"], rel=0.05)


@pytest.mark.parametrize("env", ["Pendulum-v1", toys.Recall])
def test_ppos_first_ratio_is_one_though_the_statistics_move(env):
    algorithm, divergences = canter.PPO(rollout_steps=16, epochs=1, minibatch_size=64, learning_rate=0.03), []
    with canter.Trainer(env, algorithm, num_envs=4, workers=0, normalize=True) as trainer:
        trainer.train(64 * 4, lambda _, progress: divergences.append(progress.metrics["kl"]))
        before = trainer.policy.params
        trainer.train(64)
        assert any(
            not np.array_equal(own, before[name]) for name, own in trainer.policy.params.items() if "/mean" in name
        )
    assert max(divergences) < 1e-7


def test_with_overlap_a_kl_target_counts_only_this_updates_own_movement():
    updates = {False: [], True: []}
    for overlap, own in updates.items():
        with canter.Trainer("CartPole-v1", canter.PPO(target_kl=3e-3), overlap=overlap, workers=0) as trainer:
            trainer.train(2048 * 8, lambda _, progress, own=own: own.append(progress.metrics["updates"]))
    assert min(updates[True]) > 1
    assert sum(updates[True]) > 0.4 * sum(updates[False])


def test_taxis_mask_is_used_and_announced_unless_it_is_turned_off(caplog):
    caplog.set_level("INFO", "canter")
    for masks in (True, False):
        caplog.clear()
        with canter.Trainer(toys.TAXI, masks=masks, num_envs=2, workers=0) as trainer:
            assert trainer.policy.needs_mask == masks
            assert ("action mask in the env's info" in caplog.text) == masks
            assert (trainer.evaluate(3, deterministic=False).mean >= -200) == masks  # Illegal pick-ups cost 10.


@pytest.mark.parametrize("sequence_length", [None, 3])
def test_the_first_minibatch_with_memory_sees_the_probabilities_that_acted(sequence_length):
    blind = lambda: gymnasium.make("CartPole-v1", max_episode_steps=7)  # noqa: E731
    algorithm = canter.PPO(
        rollout_steps=10, minibatch_size=8, epochs=2, learning_rate=0, sequence_length=sequence_length
    )
    network, metrics = canter.Network(memory=8), []
    with canter.Trainer(blind, algorithm, network=network, num_envs=3, workers=0, normalize=False) as trainer:
        member = trainer._policies.state("default")
        member.arrays["params"] = member.arrays["params"] * 20  # Sharp enough that a wrong memory would show.
        trainer.train(90, lambda _, progress: metrics.append(progress.metrics))
    assert max(own["kl"] for own in metrics) < 1e-6
    assert metrics[-1]["entropy"] < 0.69


@pytest.mark.parametrize(("sequence_length", "shape"), [(None, (32, 2)), (8, (8, 8)), (1000, (32, 2))])
def test_sequence_length_divides_a_minibatch_into_more_and_shorter_sequences(sequence_length, shape, monkeypatch):
    algorithm = canter.PPO(rollout_steps=32, minibatch_size=64, sequence_length=sequence_length)
    with canter.Trainer("CartPole-v1", algorithm, network=canter.Network(memory=4), num_envs=4, workers=0) as trainer:
        jobs = []
        monkeypatch.setattr(
            planned(trainer)._policies.populations[0], "_run", lambda own: jobs.extend(own["default"]) or {}
        )
        trainer.train(1)
    places = jobs[0].windows.lines["minibatches"].places
    assert places.shape == (8 * 2, *shape)
    assert (np.diff(places, axis=1) == 1).all()


@pytest.mark.parametrize(
    ("warmup_steps", "total_steps", "first"),
    [(None, 5_000, 1000), (None, 60_000, 3000), (None, 10**9, 10_000), (500, 10**9, 500)],
)
def test_the_warm_up_grows_with_the_run_unless_it_is_set(warmup_steps, total_steps, first):
    algorithm = canter.SAC(rollout_steps=500, updates=1, warmup_steps=warmup_steps, gamma=0.99, n_steps=1)
    network = canter.Network(frames=1)  # There is then no pilot, whose steps would count.
    with canter.Trainer("Pendulum-v1", algorithm, network=network, total_steps=total_steps, workers=0) as trainer:
        assert trainer.train(20_000, lambda _, progress: not progress.metrics).steps == first


def test_a_kl_target_stops_a_rounds_learning_early():
    updates = []
    with canter.Trainer("CartPole-v1", canter.PPO(target_kl=1e-3, learning_rate=1e-2), workers=0) as trainer:
        trainer.train(1, lambda _, progress: updates.append(progress.metrics["updates"]))
    assert 1 <= updates[0] < 16


@pytest.mark.parametrize(
    ("env", "algorithm", "options", "message"),
    [
        ("Pendulum-v1", canter.DQN(), {}, "DQN needs Discrete.*Use SAC or PPO"),
        ("CartPole-v1", canter.SAC(), {}, "SAC needs Box.*Use DQN or PPO"),
        (toys.toy(action_space=toys.UNIT), canter.SAC(), {}, "bounds on every action"),
        (
            "CartPole-v1",
            canter.DQN(buffer_size=10**12),
            {},
            r"would need 37,000.0 GB .* of 37 bytes.* GB of memory are free",
        ),
        ("CartPole-v1", canter.PPO(rollout_steps=10**11), {}, "Lower .*rollout_steps"),
        ("CartPole-v1", canter.DQN(rollout_steps=10**11), {}, "Lower rollout_steps"),
        ("CartPole-v1", canter.DQN(n_steps=10**11), {}, "Lower n_steps"),
        ("CartPole-v1", canter.DQN(minibatch_size=10**11), {}, "Lower minibatch_size"),
        ("CartPole-v1", canter.PPO(epochs=10**11), {}, "Lower epochs"),
        ("CartPole-v1", canter.PPO(), {"network": canter.Network(hidden=(10**6, 10**6))}, "sizes in hidden"),
        (
            "CartPole-v1",
            canter.PPO(minibatch_size=2048),
            {"network": canter.Network(hidden=(10**7,))},
            "sizes in hidden",
        ),
        ("CartPole-v1", canter.PPO(), {"eval_env": "Acrobot-v1"}, "but the env to evaluate on gives"),
        ("CartPole-v1", canter.PPO, {}, r"must be canter.PPO\(\)"),
        ("CartPole-v1", canter.PPO(), {"obs_keys": ["x"]}, "fields of a Dict"),
        ("CartPole-v1", canter.PPO(), {"device": "tpu"}, "JAX has no device 'tpu'"),
    ],
)
def test_what_an_algorithm_cannot_serve_is_refused_at_construction(env, algorithm, options, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.Trainer(env, algorithm, workers=0, **options)
