"""What lives on the learner's device. A second CPU device stands in for a GPU."""

import os
from functools import partial

import jax
import numpy as np
import pytest
import toy_games
import toys
from gymnasium import spaces
from helpers import assert_same, planned

import canter
from canter.data.timings import Timings
from canter.learn.backend import compiled
from canter.learn.backend.device import find_devices
from canter.learn.backend.options import Work
from canter.learn.sources import replay

DQN = canter.DQN(rollout_steps=20, warmup_steps=0, updates=3, minibatch_size=8, buffer_size=50, target_interval=40)
ALGORITHMS = [
    ("CartPole-v1", canter.PPO(rollout_steps=8, epochs=1)),
    ("CartPole-v1", DQN),
    ("Pendulum-v1", canter.SAC(rollout_steps=8, warmup_steps=0, updates=2, minibatch_size=8)),
]


@pytest.mark.parametrize(("env", "algorithm"), ALGORITHMS, ids=["PPO", "DQN", "SAC"])
def test_after_the_first_update_no_state_crosses_to_the_device(env, algorithm, monkeypatch):
    device, padded = jax.devices()[1], compiled.Compiled._padded
    # With the round's data sent on purpose, the guard refuses whatever else would cross.
    monkeypatch.setattr(
        compiled.Compiled, "_padded", lambda self, *job: jax.device_put(padded(self, *job), self._whole)
    )
    with canter.Trainer(env, algorithm, device="cpu:1", workers=0) as trainer:
        trainer.train(1)
        with jax.transfer_guard_host_to_device("disallow"), jax.transfer_guard_device_to_device("disallow"):
            trainer.train(400)
        assert all(array.devices() == {device} for array in trainer._policies.state("default").arrays.values())


SPLIT = {
    "PPO": ("CartPole-v1", canter.PPO(rollout_steps=8, epochs=2, minibatch_size=33, gamma=0.9), {}),
    "SAC": (*ALGORITHMS[2], {}),
    "DQN": ("CartPole-v1", DQN, {}),
    "memory": (*ALGORITHMS[0], {"network": canter.Network(memory=8)}),
    "population": (partial(toy_games.CartPoles, 3), DQN, {"policy_for": str}),
}


@pytest.mark.parametrize(("env", "algorithm", "settings"), SPLIT.values(), ids=SPLIT)
def test_an_update_on_two_devices_equals_that_on_one(env, algorithm, settings, monkeypatch):
    monkeypatch.setattr(replay, "free_device_memory", lambda _: 10**9)
    results = []
    for device, is_split in (("cpu", False), ("cpu:0,1", True)):
        with canter.Trainer(env, algorithm, device=device, workers=0, eval_every=0, **settings) as trainer:
            [population], [name, *_] = planned(trainer)._policies.populations, trainer.policies
            before = population.weights(name, 0.0)
            metrics = trainer.train(1).metrics
        results.append((population.weights(name, 0.0), list(metrics.values())))
        assert abs(results[-1][0] - before).max() > 1e-3
        assert {"all-reduce" in program.as_text() for program in population.compiled._programs.values()} == {is_split}
    for on_one, on_two in zip(*results, strict=True):
        np.testing.assert_allclose(on_two, on_one, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("names", "found"),
    [
        ("cpu:1,0", [1, 0]),
        ("cpu:0, cpu:1", [0, 1]),
        ("cpu:1,1", "twice"),
        ("cpu:0,2", "no device"),
        ("cpu:-1", "no device"),
    ],
)
def test_devices_are_named_as_a_list(names, found):
    if isinstance(found, str):
        with pytest.raises(canter.UsageError, match=found):
            find_devices(names)
    else:
        assert [device.id for device in find_devices(names)] == found


def test_a_replay_that_fits_is_drawn_on_the_device_and_gives_the_same_run(tmp_path, monkeypatch):
    fields = {"bytes": spaces.Box(0, 255, (3,), np.uint8), "wide": spaces.Box(0, 1, (2,), np.float64)}

    def observe(self):
        return {"bytes": self.np_random.integers(256, size=3, dtype=np.uint8), "wide": self.np_random.random(2)}

    env, results = toys.toy(7, observation_space=spaces.Dict(fields), observe=observe), []
    for free, on_device in ((100, []), (10**9, ["obs['bytes']"])):
        monkeypatch.setattr(replay, "free_device_memory", lambda _, free=free: free)
        with canter.Trainer(env, DQN, device="cpu:1", workers=0, out=tmp_path / str(free)) as trainer:
            trainer.train(120)  # The ring wraps round.
        with canter.load(tmp_path / str(free), env, device="cpu:1", workers=0) as trainer:
            trainer.train(40)
            drawn = trainer._policies.state("default").source.buffer.draw(np.random.default_rng(0), 4, 1).inputs
            results.append(trainer.policy.params)
        there = {name: field.devices() for name, field in drawn.items() if isinstance(field, jax.Array)}
        assert there == {name: {jax.devices()[1]} for name in on_device}
    assert_same(*results)


def test_stacked_policies_draw_from_replays_on_the_device(monkeypatch):
    monkeypatch.setattr(replay, "free_device_memory", lambda _: 10**9)
    results = []
    for chunk in (1, 16):
        with canter.Trainer(partial(toy_games.CartPoles, 3), DQN, policy_for=str, workers=0) as trainer:
            [population] = planned(trainer, 40)._policies.populations
            update, devices = population.learner.update, jax.devices()[:1]
            population.compiled = compiled.Compiled(update, devices, Work(0), chunk=chunk)
            trainer.train(40)
            results.append(population.weights("cart_2", 0.0))
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize(("policies", "stacked"), [(1, 1), (2, 2), (5, 8), (40, 16)])
def test_few_policies_are_not_padded_to_many(policies, stacked):
    add = compiled.Compiled(lambda state, job: (state, job.sum()), jax.devices()[:1], Work(0), chunk=16)
    results = add(
        [{"own": np.full(2, k)} for k in range(policies)], [np.full(3, k) for k in range(policies)], Timings()
    )
    assert [(state["own"][0], total) for state, total in results] == [(k, 3 * k) for k in range(policies)]
    assert [chunk for _, chunk, _ in add._programs] == [stacked]


@pytest.mark.parametrize(
    ("chosen", "preallocates"),
    [({}, "false"), ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"), ({"XLA_CLIENT_MEM_FRACTION": ".5"}, None)],
)
def test_jax_takes_memory_as_it_needs_it_unless_the_user_has_chosen(chosen, preallocates, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(chosen))
    find_devices(None)
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == preallocates


def test_an_encoder_of_unknown_cost_may_use_every_core():
    class Encoder:
        def init(self, rng, space):
            return {}

        def apply(self, ops, params, obs):
            return obs

    def limits(encoder):
        with canter.Trainer("CartPole-v1", network=canter.Network(encoder=encoder), workers=0) as trainer:
            options = trainer._policies.populations[0].compiled._options
        return "xla_cpu_scheduler_type" in options or "parallel" in options["xla_disable_hlo_passes"]

    assert limits(None)
    assert not limits(Encoder())
