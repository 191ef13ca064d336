import numpy as np
import pytest

import canter

LAST = "actor/out/w"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives a trainer, and its actor's last layer after each round of 8 gradient steps."""
    algorithm, layers = canter.SAC(warmup_steps=16, rollout_steps=16), []
    with canter.Trainer("Pendulum-v1", algorithm, workers=0, eval_every=0, out=tmp_path_factory.mktemp("a")) as trainer:

        def note(_, progress):
            population = trainer._policies.populations[0]
            layers.append(population.actor_params(population.states["default"])[LAST])

        trainer.train(960, note)
        yield trainer, layers


def test_the_policy_is_the_average_over_the_last_twentieth_of_the_steps(run):
    trainer, layers = run
    average = layers[0]
    for rounds, layer in enumerate(layers, 1):
        average = average + min(20 / rounds, 1) * (layer - average)
    np.testing.assert_allclose(trainer.policy.params[LAST], average, atol=1e-6)
    assert abs(average - layers[-1]).max() > 1e-3


def test_training_acts_with_the_latest_weights(run):
    trainer, layers = run
    sent = trainer._policies.take_changes(everything=True)[0][0]["default"]
    np.testing.assert_array_equal(trainer.policy.model.packing.unpack(sent)[LAST], layers[-1])


@pytest.mark.parametrize("algorithm", [None, canter.SAC(learning_rate=1e-3)])
def test_the_average_is_what_is_loaded_and_started_from(run, algorithm, tmp_path):
    file, average = run[0].save(tmp_path / "run.safetensors"), run[0].policy.params[LAST]
    np.testing.assert_array_equal(canter.load_policy(file).params[LAST], average)
    with canter.Trainer("Pendulum-v1", algorithm, start_from=file, workers=0) as later:
        np.testing.assert_array_equal(later.policy.params[LAST], average)
