"""What a run compiles, when, and what it leaves for the next."""

import dataclasses
import os
import subprocess
import sys

import jax.numpy as jnp
import optax
import pytest
import toys

import canter

PROGRAM = """
import functools, logging, sys, optax, canter
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("jax._src.compiler").setLevel(logging.DEBUG)
optax.adam = functools.partial(optax.adam, b1=float(sys.argv[1]))
small = canter.Network(hidden=(8,), frames=1)
with canter.Trainer("CartPole-v1", canter.PPO(rollout_steps=16), network=small, workers=0) as trainer:
    trainer.train(256)
    print(sum(float(abs(array).sum()) for array in trainer.policy.params.values()))
"""


@pytest.mark.linux  # Elsewhere XDG_CACHE_HOME does not move the cache.
def test_a_later_run_finds_its_update_on_disk_unless_the_maths_differs_or_others_can_write_there(tmp_path):
    def train(beta):
        settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        said = subprocess.check_output([sys.executable, "-c", PROGRAM, beta], env=settings, text=True)
        return float(said.split()[-1]), "cache hit for 'jit__update_each'" in said

    first, again, other = map(train, ("0.9", "0.9", "0.1"))
    assert (first[1], again, other[1]) == (False, (first[0], True), False)
    assert other[0] != first[0]
    [folder] = (tmp_path / "canter").iterdir()
    folder.chmod(0o777)
    assert train("0.1") == other


def test_an_optimiser_that_multiplies_gradients_by_matrices_trains():
    def whitened(rate):
        def whiten(gradient):
            if gradient.ndim != 2:
                return gradient
            left, right = (jnp.linalg.qr(g @ g.T + jnp.eye(len(g)))[0] for g in (gradient, gradient.T))
            return left @ jnp.tanh(left.T @ gradient @ right) @ right.T

        turn = optax.stateless(lambda gradients, _: {name: whiten(one) for name, one in gradients.items()})
        return optax.chain(turn, optax.adam(rate))

    class Whitened(canter.PPO):
        def networks(self):
            return {name: dataclasses.replace(one, optimizer=whitened) for name, one in super().networks().items()}

    with canter.Trainer("CartPole-v1", Whitened(), network=canter.Network(memory=0), workers=0) as trainer:
        trainer.train(2048)
        assert trainer.policy.params["actor/out/w"].any()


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
        assert trainer._runner.rollouts.overlaps is overlaps
