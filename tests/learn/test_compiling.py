"""What a run compiles, when, and what it leaves for the next."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import psutil
import pytest
import toys
from gymnasium import spaces
from helpers import assert_same

import canter
from canter.learn import population
from canter.learn.backend import disk_cache
from canter.learn.update.learner import Learner

pytestmark = pytest.mark.linux  # Elsewhere XDG_CACHE_HOME does not move the cache.

QUICK = {"rollout_steps": 8, "warmup_steps": 0, "updates": 2, "minibatch_size": 4, "gamma": 0.9}
SMALL = canter.Network(hidden=(4,), frames=1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "canter" / "updates"


@pytest.fixture
def train(monkeypatch):
    """Gives a run's weights, and whether it traced a loss."""
    loss, traces = Learner._loss, []
    monkeypatch.setattr(Learner, "_loss", lambda *given: traces.append(1) or loss(*given))

    def train(algorithm=None, env="CartPole-v1", steps=8, **settings):
        traces.clear()
        settings = {"network": SMALL, "workers": 0, "eval_every": 0} | settings
        with canter.Trainer(env, algorithm or canter.DQN(**QUICK), **settings) as trainer:
            trainer.train(steps)
            return trainer.policy.params, bool(traces)

    return train


def test_a_second_run_traces_nothing_and_a_damaged_entry_is_replaced(folder, train):
    first, has_traced = train()
    assert has_traced
    assert_same(train(), (first, False))
    assert not train(canter.DQN(**QUICK, learning_rate=0.1), seed=1)[1]
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert_same([train(), train()], [(first, True), (first, False)])


@pytest.mark.slow
def test_whatever_changes_the_update_finds_no_entry(folder, train, monkeypatch):
    def bounded(high):
        return toys.toy(observation_space=spaces.Box(0, high, (2,), np.uint8), observe=lambda _: np.ones(2, np.uint8))

    train()
    assert train(canter.DQN(**QUICK, double=False))[1]
    assert train(network=dataclasses.replace(SMALL, activation="relu"))[1]
    assert train(normalize=False)[1]
    assert [train(env=bounded(high), normalize=False)[1] for high in (2, 2, 3)] == [True, False, True]
    first = train()[0]
    monkeypatch.setattr(canter.DQN, "target", lambda self, nets, batch: -batch.reward)
    assert not np.array_equal(train()[0]["actor/out/b"], first["actor/out/b"])


@pytest.mark.slow
def test_code_of_the_users_is_known_by_what_it_computes(folder, train, capfd):
    def shifted(by, prints=False):
        class Shifted(canter.DQN):
            def target(self, nets, batch):
                if prints:
                    jax.debug.print("stepped")
                return batch.reward + by

        return Shifted(**QUICK)

    up, again, down = (train(shifted(by))[0] for by in (5.0, 5.0, -500.0))
    assert_same(up, again)
    assert not np.array_equal(up["actor/out/b"], down["actor/out/b"])
    train(shifted(5.0, prints=True)), train(shifted(5.0, prints=True))
    assert (len(list(folder.iterdir())), capfd.readouterr().out.count("stepped")) == (2, 4)


@pytest.mark.slow
def test_updates_that_differ_only_in_the_argument_that_they_read_are_not_confused(folder, train):
    def reading(name):
        class Scheduled(canter.DQN):
            def schedule(self, progress):
                return {"final_epsilon": 1.0, "exploration_fraction": 0.0}

            def target(self, nets, batch):
                return 200 * getattr(self, name) - 100 * batch.reward

        return train(Scheduled(**QUICK))[0]["actor/out/b"]

    assert reading("final_epsilon").sum() > reading("exploration_fraction").sum()


def test_patched_or_edited_code_shares_no_entry(folder, monkeypatch):
    with canter.Trainer("CartPole-v1", canter.DQN(**QUICK), workers=0) as trainer:
        recipe = trainer._policies.populations[0].recipe
    names = {recipe.name(), recipe.name()}
    for target, value in (("ppo._MIN_ADVANTAGE_STD", 0.2), ("update.optimizer.Optimizer.step", lambda: None)):
        monkeypatch.setattr(f"canter.learn.{target}", value)
        names.add(recipe.name())
    assert len(names) == 3
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: 0.0)
    monkeypatch.setattr(disk_cache, "_installation", disk_cache._installation.__wrapped__)
    assert [disk_cache.cached("same", lambda made=made: made) for made in (1, 2)] == [1, 2]


def test_a_folder_that_others_can_write_is_not_used_and_the_oldest_entries_go(folder, monkeypatch):
    def add(name):
        disk_cache.cached(name, int)
        return set(folder.iterdir())

    [first] = add("first")
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 2.5 * first.stat().st_size)
    [second] = add("second") - {first}
    add("first")
    assert (kept := add("third")) & {first, second} == {first}
    folder.chmod(0o777)
    assert add("fourth") == kept


@pytest.mark.slow
def test_a_long_run_compiles_again_and_learns_the_same_to_rounding(train, monkeypatch):
    if jax.__version_info__[:2] != (0, 10):
        pytest.skip("Only this release of JAX is compiled for in a hurry.")
    algorithm, weights = canter.PPO(rollout_steps=8, epochs=2, gamma=0.9), []
    for steps, programs in ((10**9, [True]), (2, [True, False]), (0, [False])):
        monkeypatch.setattr(population, "_STEPS_IN_A_HURRY", steps)
        with canter.Trainer("CartPole-v1", algorithm, network=canter.Network(frames=1), workers=0) as trainer:
            trainer.train(256)
            [learning] = trainer._policies.populations
        assert [hurry for *_, hurry in learning.compiled._programs] == programs
        weights.append(learning.weights("default", 0.0))
    np.testing.assert_allclose(weights[:2], [weights[2]] * 2, atol=1e-5)


STARTING = """
import sys, canter
from canter.workers.process import Process
start = Process.__init__
Process.__init__ = lambda *given: print("jax" in sys.modules) or start(*given)
canter.Trainer("CartPole-v1", canter.PPO(), workers=1).close()
print("jax" in sys.modules)
"""


def test_workers_start_before_jax_is_imported():
    assert subprocess.check_output([sys.executable, "-c", STARTING], text=True).split() == ["False", "True"]


@pytest.mark.parametrize(
    ("algorithm", "settings", "overlaps"),
    [
        (canter.DQN, {}, True),
        (canter.DQN, {"overlap": False}, False),
        (canter.DQN, {"act_in": "caller"}, False),
        (canter.DQN, {"workers": 0}, False),
        (canter.PPO, {}, False),
    ],
)
def test_only_an_off_policy_run_whose_workers_act_overlaps_by_default(algorithm, settings, overlaps):
    with canter.Trainer(toys.Counter, algorithm(), num_envs=1, **settings) as trainer:
        assert trainer._parts.envs.overlaps is overlaps
