"""Algorithms in the user's own file."""

import ast
import dataclasses
import enum
import inspect
import json
import math
import shutil
import subprocess
import sys
import warnings
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import own_algorithm
import pytest
import toy_games
import toys
from helpers import assert_same
from own_algorithm import A2C

import canter
from canter.store.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Sarsa(canter.OffPolicyAlgorithm):
    """Values the next observation by the mean over its actions, and has no target network."""

    warmup_steps: int = 0
    updates: int = 64
    gamma: float = 0.5
    learning_rate: float = 1e-2
    policy_kind = "greedy"

    def networks(self):
        return {"q": canter.Trainable("actor", self.loss)}

    def exploration(self, progress):
        return 1.0

    def loss(self, nets, batch):
        import jax

        value = nets.q(batch.obs)[jnp.arange(len(batch.action)), batch.action]
        target = batch.reward + batch.discount * jax.lax.stop_gradient(nets.q(batch.next_obs).mean(-1))
        return ((value - target) ** 2).mean(), {"q": value}


@pytest.mark.slow
def test_the_example_reaches_475_across_a_resume(tmp_path):
    assert own_algorithm.main(tmp_path) >= 475
    assert (tmp_path / "metrics.csv").read_text().splitlines()[0].count("policy_loss,value_loss,entropy,updates") == 1


def test_the_command_takes_its_flags_and_resumes_it_only_when_it_is_named_again(tmp_path):
    def run(words):
        command = [sys.executable, "-m", "canter", *words.split(), "--json", "--workers", "0"]
        return json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)

    shutil.copy(own_algorithm.__file__, tmp_path / "mine.py")
    run("train CartPole-v1 --algo mine.py:A2C --entropy-coef 0.25 --steps 256 --out r")
    assert "its own algorithm, A2C" in run("train --resume --out r --steps 512")["error"]
    assert run("train --resume --out r --steps 512 --algo mine.py:A2C")["steps"] == 512
    assert Checkpoint(tmp_path / "r").header["algorithm"]["settings"]["entropy_coef"] == 0.25
    (tmp_path / "mine.py").unlink()
    assert len(run("eval r --episodes 2")["returns"]) == 2


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (toys.Recall, {"network": canter.Network(hidden=(8,), memory=4)}),
        (partial(toy_games.CartPoles, 3), {"policy_for": str}),
    ],
    ids=["sets, pictures, masks and memory", "a population"],
)
def test_it_gets_all_that_canters_own_get(env, options):
    seen = []
    with canter.Trainer(env, A2C(), num_envs=2, workers=0, **options) as trainer:
        trainer.train(48, lambda _, progress: seen.append(progress.by_policy))
    assert [own["updates"] for own in seen[0].values()] == [1] * len(trainer.policies)


@pytest.mark.slow
def test_an_off_policy_algorithm_learns_the_values_that_its_loss_defines_and_resumes(tmp_path):
    env, seen = toys.toy(9, "truncated", observe=lambda self: [1], pay=lambda self, action: 2.0 * action), []
    with canter.Trainer(env, Sarsa(n_steps=2), workers=0, out=tmp_path, normalize=False) as trainer:
        trainer.train(640)
    with canter.load(tmp_path, env, algorithm=Sarsa(), workers=0) as loaded:
        assert_same(loaded.policy.params, trainer.policy.params)
        loaded.train(640, lambda _, progress: seen.append(progress.metrics["q"]))
    assert sum(seen) / len(seen) == pytest.approx(2, abs=0.15)


def test_a_subclass_changes_one_term_of_ppos_loss_and_never_loads_as_plain_ppo(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class NoCritic(canter.PPO):
        weights: tuple[float, ...] = (1.0,)
        squash: object = jnp.tanh

        def value_loss(self, batch):
            return self.weights[0] * self.squash(super().value_loss(batch))

    def critic(trainer):
        return trainer._policies.populations[0].actor_params(trainer._policies.state("default"))["critic/out/w"]

    with canter.Trainer("CartPole-v1", NoCritic(rollout_steps=8, weights=(0.0,)), workers=0, out=tmp_path) as trainer:
        before = critic(trainer)
        trainer.train(1)
    with pytest.raises(canter.UsageError, match="its own algorithm, NoCritic.*algorithm="):  # noqa: RUF043
        canter.load(tmp_path)
    with pytest.raises(canter.UsageError, match=r"has epochs=8\. To change that, pass epochs= to load"):
        canter.load(tmp_path, algorithm=NoCritic(epochs=2))
    with (
        pytest.warns(RuntimeWarning, match="used NoCritic, and goes on with Sarsa|does not have"),
        pytest.raises(canter.UsageError),
    ):
        canter.load(tmp_path, algorithm=Sarsa(), workers=0)
    with canter.load(tmp_path, algorithm=NoCritic(), workers=0) as loaded:
        assert loaded.train(1).steps == 128
        assert_same(critic(loaded), before)


def test_settings_come_back_in_their_own_types_or_with_a_warning(tmp_path):
    mode = enum.Enum("Mode", "A B")

    @dataclass(frozen=True, kw_only=True)
    class Odd(canter.PPO):
        beta: float
        window: object = None
        way: object = mode.A
        cap: float = 1.0

    first = Odd(beta=1.0, window=(1, 2), way=mode.B, cap=math.inf)
    with canter.Trainer("CartPole-v1", first, workers=0) as trainer:
        trainer.save(tmp_path)
        chosen = trainer.settings.algorithm
    with pytest.raises(canter.UsageError, match="has beta=1.0"):  # noqa: RUF043
        canter.load(tmp_path, algorithm=Odd(beta=5.0, way=mode.B, cap=math.inf))
    with pytest.warns(RuntimeWarning) as said, canter.load(tmp_path, algorithm=Odd(beta=1.0), workers=0) as loaded:
        assert loaded.settings.algorithm == dataclasses.replace(chosen, way=mode.A, cap=1.0)
    assert [str(one.message).partition(",")[0] for one in said] == [
        "This run had way=<Mode.B: 2>",
        "This run had cap=inf",
    ]
    with warnings.catch_warnings(action="error"), canter.load(tmp_path, algorithm=first, workers=0) as loaded:
        assert loaded.settings.algorithm == chosen


def test_a_subclass_with_a_constructor_of_its_own_opens_again(tmp_path):
    class Patient(canter.PPO):
        def __init__(self, **settings):
            super().__init__(gamma=0.9, **settings)

    with canter.Trainer("CartPole-v1", Patient(epochs=2), workers=0) as trainer:
        trainer.save(tmp_path)
    with canter.load(tmp_path, algorithm=Patient(), workers=0) as loaded:
        assert loaded.settings.algorithm == trainer.settings.algorithm
        assert (type(loaded.settings.algorithm), loaded.settings.algorithm.epochs) == (Patient, 2)


def test_a_scheduled_discount_reaches_the_targets_of_a_replay():
    learnt = []
    for algorithm in (Sarsa(gamma=0.0), variant(Sarsa, schedule=lambda self, progress: {"gamma": 0.0})):
        with canter.Trainer("CartPole-v1", algorithm, workers=0, seed=0) as trainer:
            trainer.train(1)
            learnt.append(trainer.policy.params)
    assert_same(*learnt)


def test_a_network_that_sits_out_the_end_of_a_round_still_has_its_metrics():
    seen = []
    with canter.Trainer("Pendulum-v1", canter.TD3(warmup_steps=0, updates=257), workers=0) as trainer:
        trainer.train(1, lambda _, progress: seen.append(progress.metrics["actor_loss"]))
    assert math.isfinite(seen[0])


def variant(base, **methods):
    return type("Mine", (base,), methods)()


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (canter.OnPolicyAlgorithm(), r"must define loss\(self, batch\)"),
        (variant(canter.OffPolicyAlgorithm, policy_kind="greedy"), r"Mine must define networks\(self\)"),
        (variant(canter.OffPolicyAlgorithm), "Mine must set policy_kind"),
        (variant(A2C, loss=lambda self, batch: -batch.log_prob), r"Mine.loss must return a scalar.*shape \(128,\)"),
        (variant(A2C, loss=lambda self, batch: None), "must return a scalar.*not a NoneType"),
        (
            variant(A2C, loss=lambda self, b: (b.mean(b.value), {"w": b.params["actor/0/w"]})),
            "must give 'w' as a scalar",
        ),
        (variant(A2C, targets=lambda self, rollout: rollout.reward), "Mine.targets must return a dict"),
        (variant(A2C, targets=lambda self, rollout: {"x": rollout.reward[1:]}), "must give 'x' as one number a row"),
        (variant(A2C, schedule=lambda self, progress: {"rate": 1.0}), "'rate', which is not one of its settings"),
        (variant(Sarsa, loss=lambda self, nets, batch: nets.q(batch.obs)), "Mine's loss for 'q' must return a scalar"),
        (variant(Sarsa, networks=lambda self: {"q": self.loss}), "must return a dict of canter.Trainable"),
        (variant(Sarsa, networks=lambda self: {"t": canter.Trainable("coefficient", self.loss)}), "just one actor"),
        (variant(A2C, schedule=lambda self, progress: {"epochs": 1}), "'epochs', but only a setting that is a float"),
        (variant(A2C, loss=lambda self, b: (b.mean(b.value), {"steps": 1.0})), "logs 'steps', and so does canter"),
        (
            variant(
                Sarsa,
                networks=lambda s: {
                    "q": canter.Trainable("actor", s.loss),
                    "t": canter.Trainable("coefficient", s.loss),
                },
            ),
            "logs 'q', and so does another part",
        ),
        (object(), "subclass of canter.OnPolicyAlgorithm"),
    ],
)
def test_a_wrong_algorithm_is_refused_at_construction_with_the_cause(algorithm, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.Trainer("CartPole-v1", algorithm, workers=0)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (
            variant(A2C, loss=lambda self, b: b.mean(jnp.sqrt(0 * b.value))),
            "Mine.loss was finite, but its gradient was not",
        ),
        (variant(A2C, loss=lambda self, b: b.mean(jnp.sqrt(-1 - b.value**2))), "Mine.loss was NaN or infinite"),
        (
            variant(Sarsa, loss=lambda self, nets, b: jnp.sqrt(0 * nets.q(b.obs)).mean()),
            "for 'q' was finite, but its gradient",
        ),
    ],
)
def test_a_nan_gradient_is_told_from_a_nan_loss_and_the_update_is_not_applied(algorithm, message):
    with canter.Trainer("CartPole-v1", algorithm, workers=0) as trainer:
        before = trainer.policy.params["actor/0/w"]
        with pytest.raises(FloatingPointError, match=message):
            trainer.train(1)
        assert_same(trainer.policy.params["actor/0/w"], before)


def test_a_setting_that_is_not_declared_as_one_gets_a_warning_and_another_librarys_name_a_hint():
    with pytest.warns(RuntimeWarning, match="Mine.epochs does not count as a setting"):
        canter.Trainer("CartPole-v1", variant(A2C, epochs=4), workers=0).close()
    with pytest.raises(TypeError, match="PPO has no setting n_steps. Did you mean rollout_steps"):  # noqa: RUF043
        canter.PPO(n_steps=2048)
    assert dataclasses.replace(canter.DQN(n_steps=3), buffer_size=1e3).buffer_size.bit_length() == 10


def test_td3_uses_only_public_names():
    tree = ast.parse(inspect.getsource(sys.modules[canter.TD3.__module__]))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "canter" in node.module]
    assert {"OffPolicyAlgorithm"} < {name.name for node in imports for name in node.names} <= set(canter.__all__)
