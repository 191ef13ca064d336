"""A run is never lost, rolled back or taken for another, and nor is anything else that canter writes."""

import contextlib
import dataclasses
import itertools
import json
import random
import shutil
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import toys
from gymnasium import spaces
from helpers import eventually, script

import canter
from canter import files
from canter.cli.main import _run
from canter.store.checkpoint import Checkpoint
from canter.store.folder import read_table
from canter.workers import backend

IDLE = canter.DQN(rollout_steps=6, warmup_steps=10**6, buffer_size=1000, gamma=0.9, n_steps=1)
FLAGS = "--algo dqn --rollout-steps 6 --warmup-steps 1e6 --buffer-size 1000 --workers 0 --eval-episodes 1"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def steps_in(path):
    return Checkpoint(path).header["counters"]["steps"]


def train(words, status=0):
    found, result = _run("train", [*words.split(), *FLAGS.split()])
    assert found == status, result
    return result


class Tagged(toys.Counter):
    """Each step of training shows a number that no other does. An evaluation scores what the test has set."""

    observation_space, tags, score = spaces.Box(0, 1e7, (1,)), itertools.count(1), 0.0

    def observe(self):
        return np.float32([next(Tagged.tags)])

    def pay(self, action):
        return Tagged.score / 3


class Killed(BaseException):
    pass


def steps_learnt_from(file):
    checkpoint = Checkpoint(file)
    has_replay = checkpoint.header["policies"][0]["has_replay"]
    return set(checkpoint.tensor("policies/0/replay/inputs/obs/0").ravel().tolist()) if has_replay else set()


def latest_best(folder):
    """The step count of the last best policy that an evaluation chose. Each has beaten those before it."""
    bests = map(Checkpoint, Path(folder).glob("best*.safetensors"))
    return max((best.steps for best in bests if best.header["is_best"]), default=0)


@pytest.mark.filterwarnings("ignore:The env or the way of scoring", "ignore:run.json is only a record")
@pytest.mark.parametrize("seed", range(5))
def test_whatever_is_done_with_a_run_no_finished_step_and_no_best_policy_is_lost(seed, monkeypatch):
    rng, replace, writes_left = random.Random(seed), files._replace, [np.inf]
    held_steps, held_bests, refusals = {}, {}, 0

    def replace_unless_killed(new, old):
        writes_left[0] -= 1
        if writes_left[0] < 0:
            raise Killed
        replace(new, old)

    def after_round(trainer, progress):
        if progress.evaluation:  # By now the best has been saved.
            held_bests[str(trainer.settings.out)] = trainer.best_steps
        Tagged.score = rng.random()

    monkeypatch.setattr(files, "_replace", replace_unless_killed)
    options = {"eval_every": 12, "eval_episodes": 1, "checkpoint_every": 18, "total_steps": 1000}
    trainers = [
        canter.Trainer(Tagged, IDLE, out="a", workers=0, network=canter.Network(hidden=(2,), frames=1), **options)
    ]
    trainers[0].train(6, after_round)
    for _ in range(30):
        action = rng.choice(["train", "train", "train", "kill", "load", "branch", "best", "change", "save"])
        trainer, folders = rng.choice(trainers), sorted(str(run.parent) for run in Path().glob("*/checkpoint*"))
        folder, other = rng.choice(folders), rng.choice("abc")
        try:
            if action == "train":
                source = trainer._policies.state("default").source  # A branch from a best checkpoint has none.
                held = len(source.buffer) if source else 0
                taken = trainer.train(rng.choice([6, 18, 30]), after_round).steps
                assert len(steps_learnt_from(trainer.settings.out)) == held + taken
            elif action == "kill":
                writes_left[0] = rng.randrange(6)
                with contextlib.suppress(Killed):
                    trainer.train(600, after_round)
                trainers.remove(trainer)
                writes_left[0] = np.inf
                trainers.append(canter.load(folder, Tagged, workers=0, out=folder))
            elif action == "save":
                trainer.save(other)
            elif action == "change":
                change = rng.choice([{"learning_rate": rng.random()}, {"eval_episodes": rng.choice([1, 2])}])
                trainers.append(canter.load(folder, Tagged, workers=0, out=folder, **change))
            else:
                best = next(Path(folder).glob("best*"), folder)
                out = folder if action == "load" else other
                trainers.append(canter.load(best if action == "best" else folder, Tagged, workers=0, out=out))
        except canter.UsageError:
            refusals += 1
        finally:
            writes_left[0] = np.inf
        for file in Path().glob("*/checkpoint.safetensors"):
            name, learnt, best = str(file.parent), steps_learnt_from(file), latest_best(file.parent)
            if Path(name, "run.json").exists():
                assert learnt >= held_steps.get(name, set()), action
                held_steps[name] = learnt
            assert best >= held_bests.get(name, 0), action
            held_bests[name] = best
    assert 0 < refusals < 25


def test_a_trainer_that_is_behind_its_folder_cannot_train_or_save_there():
    with canter.Trainer(toys.Counter, IDLE, out="base", workers=0) as left_open:
        left_open.train(6)
        with canter.load("base", toys.Counter, workers=0) as later:
            later.train(60)
            later.save("copy.safetensors")
        for overwrite in (partial(left_open.train, 600), partial(left_open.save, "base")):
            with pytest.raises(canter.UsageError, match="66 steps"):
                overwrite()
        with pytest.raises(canter.UsageError, match="further on"):
            left_open.save("copy.safetensors")
        with pytest.raises(canter.UsageError, match="keeps the run's best"):
            later.save("base/best.safetensors")
        left_open.save("base/early.safetensors")
    with pytest.raises(canter.UsageError, match="66 steps"):
        canter.load("base/early.safetensors", toys.Counter, out="base")
    assert (steps_in("base"), len(Path("base/metrics.csv").read_text().splitlines())) == (66, 12)


def test_a_branch_or_a_copy_is_a_run_of_its_own_and_a_resumed_or_moved_run_is_not():
    def run_id(path, **options):
        with canter.load(path, toys.Counter, workers=0, **options) as trainer:
            return Checkpoint(trainer.save(f"{len(ids)}.safetensors")).header["run_id"]

    with canter.Trainer(toys.Counter, IDLE, out="base", workers=0) as trainer:
        trainer.train(6)
        trainer.save("file.safetensors")
    ids = [Checkpoint("base").header["run_id"]]
    shutil.copytree("base", "copy")
    for path, options in [("base", {"out": "new"}), ("copy", {}), ("file.safetensors", {"gamma": 0.5})]:
        ids.append(run_id(path, **options))
    assert len(set(ids)) == 4
    assert run_id("base", gamma=0.5) == run_id("file.safetensors") == ids[0]
    Path("base").rename("moved")
    assert run_id("moved") == ids[0]


def write_envs():
    for name, length in (("easy", 4), ("hard", 2)):
        Path(name).mkdir()
        source = f"import toys\n\ndef make(more=0):\n    return toys.Counter({length} + more)\n"
        Path(name, "world.py").write_text(source)


def test_envs_whose_names_end_alike_are_told_apart_in_resuming_and_in_reports():
    write_envs()
    hard, longer = train("hard/world.py:make --steps 6"), train("hard/world.py:make --steps 6 --env-kwargs more=1")
    easy = train("easy/world.py:make --steps 6")
    assert Path(hard["out"]).name.startswith("hard-world-make-")
    assert train("./hard/world.py:make --resume --steps 12")["out"] == longer["out"]
    assert train("easy/world.py:make --resume --steps 12")["out"] == easy["out"]
    assert train("hard/world.py:make --resume --steps 12 --env-kwargs more=0")["out"] == hard["out"]
    assert "no run of" in train("hard/world.py:make --resume --env-kwargs more=7", status=2)["error"]
    train("easy/world.py:make --steps 6 --out two/easy"), train("hard/world.py:make --steps 6 --out two/hard")
    _run("report", ["two"])
    assert "<td>which env</td><td>number 1</td><td>number 2</td>" in Path("two/report.html").read_text()


def test_a_study_is_not_carried_on_with_another_env_of_the_same_name():
    write_envs()
    options = {"trials": 1, "steps": 6, "out": "study", "final_seeds": 0, "workers": 0}
    canter.tune("easy/world.py:make", IDLE, **options)
    assert canter.tune("./easy/world.py:make", IDLE, **options).score == 10
    with pytest.raises(canter.UsageError, match=r"has env='make from .*easy.world\.py', not .*hard"):
        canter.tune("hard/world.py:make", IDLE, **options)


def test_commands_that_start_in_the_same_second_get_a_folder_each(monkeypatch):
    from canter.cli.train import _folder

    monkeypatch.setattr(time, "strftime", lambda _: "now")
    with _folder({"env": "A-v0"}) as one, _folder({"env": "A-v0"}) as other:
        assert (one.name, other.name) == ("A-v0-now", "A-v0-now-2")


def test_a_write_that_fails_leaves_the_old_file_and_one_that_is_killed_is_cleared_by_the_next(tmp_path, monkeypatch):
    policy, file = canter.Policy(toys.UNIT, spaces.Discrete(2)), Path("out/policy.onnx")
    whole = policy.to_onnx(file).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):  # noqa: PT012
        patch.setattr(Path, "write_bytes", lambda path, data: path.write_text("half") and toys.throw(OSError("full")))
        policy.to_onnx(file)
    source = """import pathlib, time
from canter.files import replacing
with replacing(pathlib.Path("out/policy.onnx")) as staged:
    staged.with_name(".tmp123456").write_text("half")
    print(flush=True)
    time.sleep(99)"""
    with script(tmp_path, source) as writer:
        writer.stdout.readline()
        files.write_text(Path("out/other"), "")
        assert len(list(Path("out").rglob(".tmp*"))) == 1  # Its writer lives.
        writer.kill()
    files.write_text(Path("out/other"), "")
    assert (sorted(path.name for path in Path("out").iterdir()), file.read_bytes()) == (["other", "policy.onnx"], whole)


def odd_env(shape, blank, name, table=None):
    assert (shape, blank, name) == ((3, 4), None, {"python_literal": 1})
    return toys.Counter(4)


def test_best_toml_gives_the_run_that_was_tuned_or_says_what_it_lacks():
    kwargs = {"shape": (3, 4), "blank": None, "name": {"python_literal": 1}}
    options = {"trials": 1, "steps": 6, "final_seeds": 0, "workers": 0, "seed": 5, "space": {"gamma": [0.5]}}
    dqn = canter.DQN(rollout_steps=6, warmup_steps=None, learning_rate=0.1, buffer_size=9, n_steps=5)
    env = f"{__name__}:odd_env"
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        tuning = canter.tune(env, dqn, out="whole", env_kwargs=kwargs, eval_env_kwargs={"table": None}, **options)
    assert _run("train", ["--config", str(tuning.config), "--out", "run", "--workers", "0"])[1]["mean"] == 10
    with canter.load("run", env, workers=0) as loaded:
        run = loaded.settings
    assert (run.env_kwargs, run.eval_env_kwargs, run.seed, run.algorithm) == (
        kwargs,
        {"table": None},
        5,
        dataclasses.replace(tuning.algorithm, warmup_steps=1000, target_interval=512),
    )
    with pytest.warns(RuntimeWarning, match="cannot hold env_kwargs.table"):
        tuning = canter.tune(env, dqn, out="part", env_kwargs=kwargs | {"table": np.ones(2)}, **options)
    words = ["--config", str(tuning.config), "--workers", "0"]
    assert "env_kwargs.table, which a file cannot hold" in _run("train", words)[1]["error"]
    assert _run("train", [*words, "--env-kwargs", "table=1"])[0] == 0


@pytest.mark.posix
@pytest.mark.parametrize("how", ["the command, in the background", "a script"])
def test_sigterm_saves_and_ends_a_run(how):
    command = ["-m", "canter", "train", "CartPole-v1", "--steps", "1e9", "--out", "run", *FLAGS.split()]
    program = "import canter; canter.Trainer('CartPole-v1', canter.DQN(warmup_steps=10**9), workers=0, out='run')"
    words = ["-c", program + ".train(10**9)"] if how == "a script" else command
    shell = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", sys.executable]
    with subprocess.Popen([*shell, *words], stdout=subprocess.DEVNULL) as job:
        eventually(lambda: read_table(Path("run/metrics.csv")), 90)
        job.terminate()
        assert job.wait(30) == (143 if how == "a script" else 130)
    assert steps_in("run") >= int(Path("run/metrics.csv").read_text().splitlines()[-1].split(",")[0]) > 0


class Fragile(toys.Counter):
    steps_left, error = np.inf, KeyboardInterrupt

    def pay(self, action):
        Fragile.steps_left -= 1
        return 1.0 if Fragile.steps_left != -1 else toys.throw(Fragile.error())


@pytest.mark.parametrize(
    ("steps_left", "error"), [(13, KeyboardInterrupt), (17, KeyboardInterrupt), (24, KeyboardInterrupt), (0, NameError)]
)
def test_interrupted_seeds_end_as_uninterrupted_ones_do(steps_left, error, monkeypatch, capsys):
    def ends(result):
        return [(run["steps"], run["stopped_by"], run["mean"]) for run in result["runs"]]

    words = f"{__name__}:Fragile --seeds 0 1 --steps 600 --stop-at 1 --eval-every 12"
    assert ends(train(f"{words} --out whole")) == [(12, "stop_at", 3)] * 2
    monkeypatch.setattr(Fragile, "steps_left", steps_left)
    monkeypatch.setattr(Fragile, "error", error)
    train(f"{words} --out cut", status=130 if error is KeyboardInterrupt else 1)
    advice = capsys.readouterr().out.splitlines()[-1].partition("To carry on: canter train ")[2]
    again = train(f"{words} --out cut") if error is NameError else _run("train", advice.split())[1]
    assert ends(again) == [(12, "stop_at", 3)] * 2


class SlowToClose(toys.Counter):
    def __init__(self, file, step_seconds=0.0):
        super().__init__()
        self.file, self.step_seconds = Path(file), step_seconds

    def pay(self, action):
        time.sleep(self.step_seconds)
        return 0.0

    def close(self):
        time.sleep(1.5)
        self.file.write_text("whole")


@pytest.mark.parametrize("is_busy", [False, True])
def test_an_env_is_given_as_long_as_it_needs_to_close_and_the_wait_is_explained(is_busy, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "_SECONDS_IN_SILENCE", 0.2)
    monkeypatch.setattr("canter.workers.process.SECONDS_TO_STOP", 1.0)
    envs = canter.VectorEnv([partial(SlowToClose, tmp_path / "saved", 60 * is_busy)], workers=1)
    envs.reset(seed=0)
    if is_busy:
        envs.step_async(np.zeros(1, int))
        time.sleep(0.2)
    with pytest.warns(RuntimeWarning, match="still in close"):
        envs.close()
    assert Path("saved").read_text() == "whole"


class OnlyOnce(toys.Counter):
    """Holds a licence that no other copy can, in any process."""

    def __init__(self, licence, length=3):
        super().__init__(length)
        self.licence = Path(licence)
        self.licence.touch(exist_ok=False)

    def close(self):
        self.licence.unlink()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_simulator_that_opens_only_once_is_scored_in_training_and_by_the_command(workers, tmp_path):
    options = {"env_kwargs": {"licence": str(tmp_path / "licence")}, "eval_env_kwargs": {"length": 4}}
    seen, env = [], f"{__name__}:OnlyOnce"
    with canter.Trainer(env, IDLE, eval_every=6, eval_episodes=2, out="run", workers=workers, **options) as trainer:
        assert trainer.train(12, lambda _, progress: seen.append(progress.evaluation.mean)).mean_return == 6
    assert (seen, _run("eval", ["run", "--env", env, "--workers", str(2 * workers)])[1]["mean"]) == ([10, 10], 10)


def test_arguments_that_could_be_credentials_reach_no_logger_report_or_warning():
    class Logger:
        def open(self, run):
            seen.append(json.dumps(run))

        def log(self, row):
            pass

    seen, secrets = [], {"url": "db://me:hunter2@host", "pin": 918273, "options": {"token": "abc123"}}
    for name, size in (("a", "8x8"), ("b", "4x4")):
        options = {"env_kwargs": secrets | {"length": 5, "size": size}, "eval_env_kwargs": {"url": "hunter3"}}
        make = lambda length, **_: toys.Counter(length)  # noqa: E731
        with canter.Trainer(make, IDLE, out=f"runs/{name}", loggers=[Logger()], workers=0, **options) as trainer:
            trainer.train(6)
    with pytest.warns(RuntimeWarning, match="not given its") as said:
        canter.load("runs/a", "toys:Counter", eval_env_kwargs={}, workers=0).close()
    pages = [Path(_run("report", words)[1]["report"]).read_text() for words in (["runs/a"], ["runs"])]
    for text in (*seen, *pages, str(said[0].message)):
        assert not [secret for secret in ("hunter", "918273", "abc123", "8x8", "fingerprint") if secret in text]
    assert ("<td>length</td><td>5</td>" in pages[0], "hidden value 2" in pages[1]) == (True, True)
    assert "8x8" in Path(_run("report", ["runs", "--show", "size"])[1]["report"]).read_text()
