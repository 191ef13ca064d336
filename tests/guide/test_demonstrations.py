"""Each algorithm starts from a teacher and outgrows it, and BC and IQL learn from logs alone."""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import toys
from gymnasium import spaces
from helpers import assert_same, dense_spaces
from hypothesis import given

import canter
from canter.cli.main import _run
from canter.extensions.demonstrations import Demonstrations
from canter.learn.sources.recorded import as_experience
from canter.store.folder import read_table


def balance(obs, mask):
    return int(obs[2] + obs[3] > 0)


def swing_up(obs, mask):
    """Pumps energy in, and catches the pendulum at the top."""
    cos, sin, speed = obs
    energy = speed**2 / 30 + cos - 1
    return np.float32([np.clip(-10 * sin - 2 * speed if cos > 0.85 else -4 * energy * speed, -2, 2)])


class Recalls:
    cue = None

    def __call__(self, obs, mask):
        if self.cue is None:
            self.cue = int(obs["entities"][0, 1] if len(obs["entities"]) else obs["picture"][4:].any())
        return self.cue


def sign_quiz():
    ask = lambda rng: (obs := rng.uniform(-1, 1, 1).astype(np.float32), int(obs[0] > 0))  # noqa: E731
    return toys.Quiz(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), ask)


def collected(env, steps, policy=None):
    with canter.Collector(env, policy, num_envs=4, workers=0) as collector:
        return canter.Dataset.read([collector.collect(steps // 4)])


@given(dense_spaces)
def test_an_action_maps_back_to_the_sample_that_gives_it(space):
    head = canter.Policy(toys.UNIT, space).model.head
    space.seed(0)
    actions = np.array([space.sample() for _ in range(3)])
    np.testing.assert_allclose(head.distributions[0].action(head.sample_of({"action": actions})), actions, atol=1e-5)


def test_recorded_steps_get_the_frames_that_acting_would_have_seen():
    env = gymnasium.make("CartPole-v1")
    policy = canter.Policy(env.observation_space, env.action_space, network=canter.Network(frames=3))
    with canter.Collector("CartPole-v1", policy, num_envs=1, workers=0) as collector:
        batch = collector.collect(60)
    inputs = {name: field[:-1, 0] for name, field in batch.trajectory.inputs.items()}
    ours = as_experience(canter.Dataset.read(batch).steps, policy.model).inputs["obs"][:60]
    assert_same(ours, policy.model.frames.stack(np, inputs, inputs["memory"])[0]["obs"])


def test_a_run_on_logs_alone_learns_says_what_it_cannot_know_resumes_and_exports(tmp_path):
    data = collected(sign_quiz, 800, lambda obs: (obs[:, 0] > 0).astype(int))
    with canter.Trainer(None, canter.BC(rollout_steps=50), demonstrations=data, out=tmp_path) as trainer:
        summary = trainer.train(updates=200)
        with pytest.raises(canter.UsageError, match="needs an env"):
            trainer.evaluate()
    assert (summary.steps, summary.outlook.kind) == (200, "return_unknown")
    assert summary.metrics["held_out_error"] < 0.05
    with pytest.raises(canter.UsageError, match="Pass them"):
        canter.load(tmp_path)
    with canter.load(tmp_path, demonstrations=data) as trainer:
        trainer.train(updates=50)
    assert [row["steps"] for row in read_table(tmp_path / "metrics.csv")] == ["50", "100", "150", "200", "250"]
    _run("report", [str(tmp_path)])
    assert (tmp_path / "report.html").read_text().count("return cannot be known") == 1
    session = onnxruntime.InferenceSession(canter.load_policy(tmp_path).to_onnx(tmp_path / "p.onnx"))
    assert session.run(["action"], {"obs": np.float32([[-0.5], [0.5]])})[0].tolist() == [0, 1]
    assert _run("eval", [str(tmp_path), "--env", f"{Path(__file__)}:sign_quiz", "--workers", "0"])[1]["mean"] > 0.9


def test_mistakes_with_logs_are_named():
    data = collected("CartPole-v1", 40)
    for env, algorithm, options, said in [
        (None, canter.PPO(), {"demonstrations": data}, "Only BC and IQL train without"),
        (None, canter.BC(), {}, "learns from demonstrations"),
        (None, canter.BC(), {"demonstrations": balance}, "needs an env"),
        (None, canter.IQL(), {"demonstrations": data, "constraints": ["x < 1"]}, "cannot go with constraints"),
        ("Acrobot-v1", None, {"demonstrations": data}, "The demonstrations observe"),
        ("CartPole-v1", None, {"demonstrations": "lg.csv"}, "There is no file"),
    ]:
        with pytest.raises(canter.UsageError, match=said):
            canter.Trainer(env, algorithm, workers=0, **options)


@pytest.mark.slow
def test_iql_finds_the_best_actions_in_a_log_of_random_play_and_cloning_does_not():
    data, returns = collected("CartPole-v1", 20_000), []
    for algorithm in (canter.BC(), canter.IQL()):
        with canter.Trainer("CartPole-v1", algorithm, demonstrations=data, workers=0) as trainer:
            trainer.train(updates=3000)
            returns.append(trainer.evaluate(best=True).mean)
    assert returns[1] > max(2 * returns[0], 150)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "teacher", "steps", "least"),
    [
        (canter.PPO(), "CartPole-v1", balance, 20_000, 400),
        (canter.DQN(), "CartPole-v1", balance, 5_000, 400),
        (canter.PPO(), "Pendulum-v1", swing_up, 20_000, -300),
        (canter.SAC(), "Pendulum-v1", swing_up, 3_000, -300),
        (canter.TD3(), "Pendulum-v1", swing_up, 3_000, -300),
    ],
)
def test_a_policy_starts_about_as_good_as_its_teacher_and_does_not_collapse(algorithm, env, teacher, steps, least):
    returns = []
    with canter.Trainer(env, algorithm, demonstrations=teacher, workers=0, total_steps=50_000) as trainer:
        for part in (1, *[steps // 4] * 4):
            trainer.train(part)
            returns.append(trainer.evaluate(10).mean)
    assert min(returns) > least


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps"), [(canter.PPO(), 100_000), (canter.DQN(), 60_000)])
def test_a_teacher_who_is_always_wrong_does_no_lasting_harm(algorithm, steps):
    returns = []
    for teacher in (lambda obs, mask: 0, None):  # That teacher gets 9.
        with canter.Trainer("CartPole-v1", algorithm, demonstrations=teacher, workers=0) as trainer:
            assert not trainer.train(steps).metrics.get("imitation_weight")
            returns.append(trainer.evaluate(20).mean)
    assert returns[0] > 0.9 * returns[1]


@pytest.mark.parametrize("algorithm", [canter.PPO(rollout_steps=8), canter.DQN(rollout_steps=8), canter.BC()])
def test_masks_dicts_sets_and_memory_are_cloned_and_a_resumed_run_asks_for_its_teacher(algorithm, tmp_path):
    options = {"network": canter.Network(memory=16), "workers": 0, "total_steps": 10_000, "out": tmp_path}
    with canter.Trainer(toys.Recall, algorithm, demonstrations=Recalls, **options) as trainer:
        trainer.train(1)
        assert trainer.evaluate(40).mean == 1
    with pytest.raises(canter.UsageError, match="Pass them"), canter.load(tmp_path, toys.Recall, workers=0) as trainer:
        trainer.train(1)
    with canter.load(tmp_path, toys.Recall, workers=0, demonstrations=Recalls) as trainer:
        trainer.train(1)
        assert trainer.evaluate(40).mean == 1


def test_a_clone_is_made_again_when_canter_adds_frames():
    def teacher(obs, mask, seen=[]):  # noqa: B006 (each episode gets a copy)
        seen.append(obs)
        return seen[max(len(seen) - 3, 0)] if np.random.random() < 0.7 else np.random.randint(3)

    with canter.Trainer(partial(toys.Echo, 2), demonstrations=teacher, workers=0, total_steps=50_000) as trainer:
        assert trainer.train(4_096).choices["frames"].value == 4
        assert trainer.evaluate(10).mean > 22


def test_the_command_trains_on_a_trace_and_a_run_teaches_another(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rule = ["--baseline", f"{Path(__file__)}:balance", "--workers", "0"]
    _run("eval", ["--env", "CartPole-v1", *rule, "--episodes", "10", "--trace", "log.csv"])
    words = ["CartPole-v1", *rule, "--eval-episodes", "5", "--demonstrations"]
    status, result = _run("train", [*words, "log.csv", "--algo", "bc", "--updates", "2000", "--out", "a"])
    assert (status, result["steps"], result["mean"] > 300) == (0, 2000, True)
    assert "held-out error" in capsys.readouterr().out
    assert _run("train", [*words, "a", "--steps", "10000", "--out", "b"])[1]["mean"] > 300


def test_a_run_that_ends_as_canter_adds_frames_still_hands_over_a_clone():
    class Differences:
        before = None

        def __call__(self, obs, mask):
            before, self.before = obs if self.before is None else self.before, obs
            return int(obs[1] + 50 * (obs[1] - before[1]) > 0)

    with canter.Trainer(
        partial(toys.without_velocity, "CartPole-v1"), demonstrations=Differences, workers=0
    ) as trainer:
        assert trainer.train(1000).choices["frames"].value > 1
        assert trainer.evaluate(5, best=True).mean > 100


def test_a_run_that_was_stored_before_it_began_asks_for_its_teacher(tmp_path):
    with canter.Trainer("CartPole-v1", demonstrations=balance, workers=0) as trainer:
        trainer.save(tmp_path)
    with canter.load(tmp_path, workers=0) as trainer, pytest.raises(canter.UsageError, match="Pass them"):
        trainer.train(1)


def test_a_teacher_plays_until_episodes_end_in_a_wide_batched_env():
    env = partial(gymnasium.make_vec, "CartPole-v1", 256, "vector_entry_point")
    with canter.Trainer(env, demonstrations=lambda obs, mask: 0, workers=0, total_steps=1000) as trainer:
        assert len(Demonstrations(trainer._runner).get(2000, None).returns) > 256
