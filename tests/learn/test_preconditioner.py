import jax
import numpy as np
import pytest

import canter
from canter.learn.update.optimizer import Optimizer
from canter.learn.update.preconditioner import Preconditioner
from canter.nets.packing import Packing

SHAPES = {"scale": (3,), "a/w": (4, 2), "a/b": (2,), "wide/w": (300, 1), "wide/b": (1,), "lone/w": (2, 2)}


def regression(precondition, steps):
    """Gives the errors of a linear fit whose inputs vary thirty times more in one direction than in another."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(64, 6)) * np.logspace(0, -1.5, 6) @ np.linalg.qr(rng.normal(size=(6, 6)))[0]).astype(
        np.float32
    )
    true = rng.normal(size=(6, 8)).astype(np.float32)
    first = {"fit/w": np.zeros((6, 8), np.float32), "fit/b": np.zeros(8, np.float32)}
    optimizer = Optimizer("params", first, epsilon=1e-12, precondition=precondition)

    def loss(params):
        return ((x @ params["fit/w"] + params["fit/b"] - x @ true) ** 2).mean(), {}

    state, step = optimizer.init(first), jax.jit(lambda state: optimizer.step(loss, state, 0.03).state)
    for count in range(steps):
        state = optimizer.refreshed(step(state), count, count + 1)
    return abs(optimizer.host_params(state)["fit/w"] - true)


def test_it_finds_weights_along_directions_in_which_adam_crawls():
    assert regression(True, 600).mean() < regression(False, 600).mean() / 3


def test_its_first_step_is_that_of_adam():
    np.testing.assert_allclose(regression(True, 1), regression(False, 1), atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_new_basis_diagonalises_the_covariance_and_keeps_the_moments(seed):
    rng, packing = np.random.default_rng(seed), Packing({name: np.empty(shape) for name, shape in SHAPES.items()})
    gradients = rng.normal(size=(4, packing.size)).astype(np.float32)
    preconditioner = Preconditioner("p", packing)
    state = preconditioner.init() | {"mean": gradients[0], "square": gradients[0] ** 2}
    for gradient in gradients:
        state |= preconditioner.rotated(state, gradient)[1]
    state = preconditioner.refreshed(state, "mean", "square")

    layers = [preconditioner.rotated(state, gradient)[0][3:13].reshape(5, 2) for gradient in gradients]
    covariance = sum(0.99 ** (3 - age) * layer @ layer.T for age, layer in enumerate(layers))
    np.testing.assert_allclose(covariance, np.diag(np.diag(covariance)), atol=1e-4)
    np.testing.assert_allclose(preconditioner.rotated_back(state, state["mean"]), gradients[0], atol=1e-5)
    assert state["square"].sum() == pytest.approx((gradients[0] ** 2).sum(), rel=1e-5)
    # Only the small layer that has a bias is rotated.
    assert (state["mean"] != gradients[0]).nonzero()[0].tolist() == list(range(3, 13))


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [("CartPole-v1", canter.PPO(precondition=True)), ("Pendulum-v1", canter.SAC(precondition=True, warmup_steps=64))],
)
def test_a_stored_run_keeps_its_basis_and_its_average(env, algorithm, tmp_path):
    with canter.Trainer(env, algorithm, workers=0, eval_every=0) as trainer:
        trainer.train(600)
        arrays, file = trainer._policies.state("default").arrays, trainer.save(tmp_path / "run.safetensors")
    assert any(name.endswith("/basis") and np.count_nonzero(array) > len(array) / 2 for name, array in arrays.items())
    with canter.load(file) as loaded:
        np.testing.assert_equal(jax.device_get(loaded._policies.state("default").arrays), jax.device_get(arrays))
    with pytest.raises(canter.UsageError, match="precondition=True, which its stored weights depend on"):
        canter.load(file, precondition=False)
