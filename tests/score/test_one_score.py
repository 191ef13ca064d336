"""A score means the same wherever it is taken, and what is said of it is true."""

import contextlib
import csv
from functools import partial
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import toys
from gymnasium import spaces
from toy_games import Comings

import canter
from canter.cli.display import Display
from canter.cli.main import _run
from canter.score.evaluation import is_far_below, standard_error
from canter.store.checkpoint import Checkpoint

IDLE = canter.DQN(rollout_steps=6, warmup_steps=10**6, buffer_size=1000)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluate(words, status=0):
    found, result = _run("eval", ["run", "--workers", "0", "--episodes", "2", *words.split()])
    assert found == status, result
    return result


class Filmed(toys.Counter):
    def __init__(self, length=3, render_mode=None):
        super().__init__(length)

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


def held_out(length=5):
    return toys.Counter(length)


def test_the_command_its_trace_and_its_film_use_the_held_out_keywords():
    env = f"{__name__}:Filmed"
    with canter.Trainer(env, IDLE, env_kwargs={"length": 2}, eval_env_kwargs={"length": 4}, workers=0) as trainer:
        trainer.save("run")
    assert evaluate(f"--env {env} --trace steps.csv --video film.mp4")["mean"] == 10
    assert len(list(csv.DictReader(Path("steps.csv").read_text().splitlines()))) == 8
    assert imageio_ffmpeg.count_frames_and_secs("film.mp4")[0] == 4
    assert evaluate(f"--env {env} --no-held-out")["mean"] == 3
    assert evaluate(f"--env {env} --env-kwargs length=1")["mean"] == 1


def test_an_eval_env_that_is_code_must_be_passed_again_and_stays_on_record():
    held = f"{__name__}:held_out"
    with canter.Trainer("toys:Counter", IDLE, eval_env=held, eval_every=6, out="run", workers=0) as trainer:
        trainer.train(6)
    assert "pass eval_env again" in evaluate("--env toys:Counter", status=2)["error"]
    assert "pass eval_env again" in _run("train", ["toys:Counter", "--resume", "--out", "run"])[1]["error"]
    with canter.load("run", toys.Counter, workers=0) as loaded:
        with pytest.raises(canter.UsageError, match="pass eval_env again"):
            loaded.train(6)
        loaded.save("run")
    assert [evaluate(words)["mean"] for words in (f"--eval-env {held}", f"--env {held}")] == [15, 15]
    assert evaluate(f"--env {__name__}:Filmed")["mean"] == evaluate("--env toys:Counter --no-held-out")["mean"] == 6


class Reporting(Comings):
    """Each agent's last info has its own return."""

    def step(self, actions):
        *rest, _ = super().step(actions)
        return *rest, {agent: {"worth": {"leaver": 3, "joiner": 15}.get(agent, 21)} for agent in rest[1]}


def test_only_players_that_learn_count_in_training_in_any_lineup_and_in_the_command():
    lineup, env = {"leaver": "old", "joiner": "random"}, f"{__name__}:Reporting"
    options = {"eval_lineup": lineup, "matchmaker": lambda agents, rng: lineup, "info_keys": ["worth"], "workers": 0}
    with canter.Trainer(env, IDLE, **options) as trainer:
        trainer.add_policy("old", copy_of="default", frozen=True)
        summary = trainer.train(24)
        scores = [trainer.evaluate(1, lineup=one) for one in (None, lineup)]
        nobody_learns = trainer.evaluate(
            1, lineup=dict.fromkeys(trainer._policies.default_lineup, "random") | {"leaver": "old"}
        )
        trainer.save("run")
    assert [summary.mean_return, *(score.mean for score in scores), evaluate(f"--env {env}")["mean"]] == [21] * 4
    assert (summary.info["worth"], scores[1].score("worth"), nobody_learns.mean) == (21, 21, 3)


@pytest.mark.parametrize(("episodes", "played"), [(1, 4), (6, 8), (8, 8)])
def test_each_of_a_list_of_envs_weighs_the_same(episodes, played):
    with canter.Trainer([partial(toys.Counter, length) for length in (1, 2, 3, 4)], IDLE, workers=0) as trainer:
        result = trainer.evaluate(episodes)
    assert (result.mean, len(result.returns)) == (5, played)


class Rising(toys.Counter):
    level = 0

    def pay(self, action):
        return float(Rising.level)


@pytest.mark.parametrize(("eval_every", "stop"), [(12, None), (1000, None), (12, 18)])
def test_the_last_weights_are_a_candidate_for_the_best_however_the_run_ends(eval_every, stop):
    def improve(trainer, progress):
        Rising.level = progress.steps
        return progress.steps != stop

    with canter.Trainer(Rising, IDLE, eval_every=eval_every, patience=1, out="run", workers=0) as trainer:
        trainer.train(600 if stop else 18, improve)
    assert Checkpoint("run/best.safetensors").header["counters"]["steps"] == 18


def test_a_users_name_for_a_number_never_takes_the_place_of_canters(capsys):
    def make(name):
        return toys.toy(
            step=lambda self, action: (*toys.Counter.step(self, action)[:4], {"Return": -1, "return": -2})
        )()

    with canter.Trainer(
        make, IDLE, env_kwargs={"name": 7}, info_keys=["Return", "return"], out="run", workers=0
    ) as run:
        run.train(6)
    page = Path(_run("report", ["run"])[1]["report"]).read_text()
    for part in (
        "<h2>Return</h2>",
        "<h2>info[&#x27;Return&#x27;]</h2>",
        "<td>a callable</td>",
        "<td>name</td><td>7</td>",
    ):
        assert page.count(part) == 1
    timed = type("Timed", (canter.PPO,), {"loss": lambda self, batch: (batch.mean(batch.value), {"time/acting": 1.0})})
    with pytest.raises(canter.UsageError, match="logs 'time/acting', and so does canter"):
        canter.Trainer(toys.Counter, timed(), workers=0)


@pytest.mark.parametrize(
    ("returns", "error", "trend"),
    [
        ([-1e5, -900, -600, -400, -300], 5, ", rising"),
        ([0, 100, 200, 300, 290], 1, ", falling"),
        ([0, 100, 200, 300, 400], 50, ", flat"),
        ([0, 500, 500, 500, 500], 0, ", flat"),
    ],
)
def test_a_return_is_flat_only_if_its_change_is_within_its_noise(returns, error, trend):
    with contextlib.closing(Display()) as display:
        for steps, value in enumerate(returns):
            display._note_return(1000 * steps, value, error)
        assert display._trend() == trend


def test_a_gap_must_be_both_sure_and_large():
    assert standard_error([1, 2, 3, 6]) == pytest.approx(np.std([1, 2, 3, 6], ddof=1) / 2)
    training = [90, 110] * 50
    assert [is_far_below(returns, training) for returns in ([50] * 10, [90] * 99, [75], [-900, 500])] == [
        True,
        False,
        False,
        False,
    ]


class Corridor(toys.Counter):
    """The first action gets nowhere, and the second ends the episode."""

    action_space = spaces.Discrete(2)

    def step(self, action):
        self.count += 1
        return np.float32([0]), -1.0, action == 1, self.count == 50, {}


def test_a_last_score_far_below_training_says_why(capsys):
    flags = ["--rollout-steps", "100", "--num-envs", "1", "--steps", "100", "--learning-rate", "0", "--workers", "0"]
    assert _run("train", [f"{__name__}:Corridor", "--out", "run", *flags])[1]["mean"] == -50
    assert "It took the likeliest actions" in capsys.readouterr().out.splitlines()[-1]
    _run("train", ["toys:Counter", "--eval-env-kwargs", "length=1", "--out", "other", *flags])
    assert "far below the 6 of training's last episodes. It is on another env" in capsys.readouterr().out
