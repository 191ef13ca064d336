import dataclasses
import importlib
import json
import os
import re
import shutil
import signal
import subprocess
import sysconfig
from html.parser import HTMLParser
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import toys

import canter
from canter.cli.main import _run
from canter.cli.train import Command
from canter.cli.train_flags import given_settings
from canter.learn.catalogue import ALGORITHMS
from canter.store.checkpoint import Checkpoint
from canter.store.run import Run

CANTER = shutil.which("canter", path=sysconfig.get_path("scripts"))
QUICK = ["--num-envs", "2", "--rollout-steps", "32", "--eval-episodes", "2"]
MODULES = {"eval": "evaluate"}
CODE = {"encoder", "algorithm", "network", "total_steps", "total_time", "policy_for", "matchmaker", "extensions"}
NOISY = """
import os, warnings, gymnasium
warnings.simplefilter("error")
print("at import")
def make(size=None, words=None):
    assert (size, words) == ((3, 4), "a b")
    os.write(1, b"from C")
    return gymnasium.make("CartPole-v1")
"""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words, status=0):
    done = subprocess.run([CANTER, *words], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if "--json" in words else done.stdout


def test_train_resume_eval_film_and_report():
    lines = run("train", "CartPole-v1", "--steps", "128", *QUICK).splitlines()
    assert any(line.startswith("steps 128 / 128 | speed") and "compiling" in line for line in lines)
    assert "\x1b" not in "".join(lines)
    resumed = run("train", "CartPole-v1", "--resume", "--steps", "2.56e2", "--json")
    [folder] = Path("runs").iterdir()
    assert (resumed["out"], resumed["steps"], resumed["agent_steps"]) == (str(folder), 256, 128)
    evaluated = run("eval", str(folder), "--episodes", "2", "--video", "film.mp4", "--json")
    assert (evaluated["returns"], evaluated["mean"]) == (resumed["returns"], resumed["mean"])
    assert imageio_ffmpeg.count_frames_and_secs("film.mp4")[0] == evaluated["returns"][0]
    assert Path(run("report", str(folder), "--json")["report"]).read_text().count("<svg") >= 4


def test_json_stays_valid_when_the_env_prints_and_turns_warnings_into_errors():
    Path("noisy.py").write_text(NOISY)
    trained = run(
        "train",
        "noisy.py:make",
        "--env-kwargs",
        "size=(3,4)",
        "words=a b",
        "--steps",
        "1",
        "--out",
        "r",
        "--json",
        *QUICK,
    )
    assert "pass env again" in run("eval", "r", "--json", status=2)["error"]
    assert run("eval", "r", "--env", "noisy:make", "--episodes", "2", "--json")["returns"] == trained["returns"]


def test_a_failed_run_exits_with_one_and_shows_the_envs_own_traceback():
    Path("broken.py").write_text("def make():\n    return 1 / 0\n")
    error = run("train", "broken.py:make", "--json", status=1)["error"]
    assert error.startswith("ZeroDivisionError")
    assert 'broken.py", line 2' in error


def test_the_doctor_exits_with_one_only_for_a_finding():
    assert "limit" in run("doctor", "CartPole-v1", "--seconds", "1")
    Path("wild.py").write_text(
        "import gymnasium as g\nmake = lambda: g.wrappers.TransformReward(g.make('CartPole-v1'), lambda r: r * 1e999)"
    )
    [finding] = run("doctor", "wild.py:make", "--seconds", "1", "--json", status=1)["findings"]
    assert (finding["kind"], finding["where"]) == ("contract", None)


def test_self_play_that_breaks_even_says_how_to_measure_it():
    with canter.Trainer("classic/tictactoe-v3", num_envs=1, workers=0) as trainer:
        trainer.save("r")
    *_, advice = run("eval", "r", "--episodes", "1").splitlines()
    *_, flag, seat = advice.split()
    assert (flag, seat) == ("--lineup", "player_2=random")
    against_random = run("eval", "r", "--episodes", "1", flag, seat)
    assert "  random: " in against_random
    assert (
        against_random.partition("Mean return ")[2].split()[0]
        == against_random.partition("default: ")[2].split()[0]
        != "0"
    )
    assert "--lineup" not in against_random


def test_eval_repeats_the_atari_wrappers():
    with canter.Trainer("ALE/Pong-v5", atari=True, num_envs=1, workers=0) as trainer:
        trainer.save("pong")
    assert run("eval", "pong", "--episodes", "1", "--max-steps", "5", "--json")["unfinished"] == 1


@pytest.mark.posix
def test_a_terminal_gets_a_live_display_and_ctrl_c_saves():
    ours, theirs = os.openpty()
    words = [CANTER, "train", "classic/tictactoe-v3", "--policy-per-agent", "--out", "r", *QUICK]
    with subprocess.Popen(
        words, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    ) as process:
        os.close(theirs)
        screen = b""
        for awaited in (b"policies", b"--resume"):
            while awaited not in screen:
                screen += os.read(ours, 1 << 16)
            if awaited == b"policies":
                process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    os.close(ours)
    assert all(text in screen for text in (b"\x1b[", b"steps/s", b"left", b"player_2"))
    assert set(run("eval", "r", "--lineup", "player_2=random", "--json")["by_policy"]) == {"player_1", "random"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train", "Name an env"),
        ("train cartpole-v1", "Did you mean 'CartPole-v1'?"),
        ("train CartPole-v1 --lr 0.1", "Did you mean learning_rate (--learning-rate)?"),
        ("train CartPole-v1 --n-steps 64", "Did you mean rollout_steps"),
        ("train CartPole-v1 --epochs 1.5", "--epochs takes a whole number"),
        ("train CartPole-v1 --config nested.toml", "[ppo.network] must be a table of its own, [network]"),
        ("train CartPole-v1 --config widths.toml", "as in [64, 64], not '64,64'"),
        ("train CartPole-v1 --algo toys:Counter", "must be a subclass of canter.OnPolicyAlgorithm"),
        ("train --resume --out STORED --algo dqn", "--resume cannot change that"),
        ("train CartPole-v1 --lerning-rate 1", "Did you mean --learning-rate?"),
        ("train CartPole-v1 --epochs many", "--epochs"),
        ("train CartPole-v1 --gamma 2", "gamma must be a number from 0 to 1"),
        ("train CartPole-v1 --tau 0.1", "setting of sac or td3 or iql, not of ppo"),
        ("train CartPole-v1 --algo a2c", "algo must be one of"),
        ("train CartPole-v1 --steps 0", "steps must be"),
        ("train CartPole-v1 --env-kwargs colour", "KEY=VALUE"),
        ("train CartPole-v1 --env-kwargs colour=red --workers 0", "unexpected keyword argument 'colour'"),
        ("train CartPole-v1 --config setings.toml", "Did you mean 'settings.toml'?"),
        ("train CartPole-v1 --config settings.toml", "Did you mean 'epochs'?"),
        ("train CartPole-v1 --config pasted.toml", r"""line 2, column 8), in 'algo = \u201cppo\u201d'"""),
        ("train CartPole-v1 --config quoted.toml", "gamma must be a number from 0 to 1, not '0.9'"),
        ("train CartPole-v1 --num-envs 10000000000", "num_envs must be a number from 1 to"),
        ("train CartPole-v1 --video film.txt", ".mp4 or .gif"),
        ("train CartPole-v1 --resume", "no run of CartPole-v1"),
        ("train --resume --out STORED --hidden 5", "--resume cannot change that"),
        ("train CartPole-v1 --out STORED", "holds another run"),
        ("train CartPole-v1 --out settings.toml", "is a file"),
        ("eval", "Name a run"),
        ("eval nowhere", "no run or checkpoint"),
        ("report .", "not the folder of a run"),
    ],
)
def test_a_mistake_gets_one_clear_line(words, message, capsys):
    Path("settings.toml").write_text("epocs = 3")
    Path("pasted.toml").write_text("epochs = 3\nalgo = \u201cppo\u201d\n", "utf-8")
    Path("nested.toml").write_text("[ppo.network]\nhidden = [8]")
    Path("widths.toml").write_text('hidden = "64,64"')
    Path("quoted.toml").write_text('gamma = "0.9"')
    command, *rest = [
        str(Path(__file__).parents[1] / "train/format-1/ppo") if w == "STORED" else w for w in words.split()
    ]
    assert _run(command, rest)[0] == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "text",
    [
        'algo = "dqn"\nsteps = 100_000\nlearning_rate = 0.01\nhidden = [8]\ngamma = 0.9\nenv_kwargs = {a = 1}',
        "\ufeffsteps = 1e5\r\n[dqn]\r\nlearning-rate = 1e-2\r\n[network]\r\nhidden = [8]\r\n[env_kwargs]\r\na = 1\r\n",
    ],
)
def test_a_settings_file_is_read_as_people_save_it_and_flags_override_it(text):
    Path("s.toml").write_bytes(text.encode())
    words = ["E", "--config=s.toml", "--gamma", "0.5", "--no-double", "--env-kwargs", '{"b": true}']
    given = given_settings(words, Command, "train")
    assert given == {
        "env": "E",
        "algo": "dqn",
        "steps": 100_000,
        "config": "s.toml",
        "env_kwargs": {"a": 1, "b": True},
        "learning_rate": 0.01,
        "hidden": [8],
        "gamma": 0.5,
        "double": False,
    }


@pytest.mark.parametrize(
    ("words", "line", "expected"),
    [
        ("--normalize E", "normalize = true", {"normalize": True}),
        ("--normalize True E", "normalize = true", {"normalize": True}),
        ("--no-normalize E", "normalize = false", {"normalize": False}),
        ("E --normalize false", "normalize = false", {"normalize": False}),
        (
            "E --normalize=None --target-kl None",
            'normalize = "None"\ntarget_kl = "None"',
            {"normalize": None, "target_kl": None, "algo": "ppo"},
        ),
        (
            "E --total-steps 1e6 --eval_every=1e4",
            "total_steps = 1e6\neval-every = 1e4",
            {"steps": 10**6, "eval_every": 10**4},
        ),
        (
            "E --hidden 64 --obs-keys my_key",
            'hidden = 64\nobs_keys = "my_key"',
            {"hidden": [64], "obs_keys": ["my_key"]},
        ),
        (
            "E --hidden=8 8 --seed 9_007_199_254_740_993",
            "hidden = [8, 8]\nseed = 9007199254740993",
            {"hidden": [8, 8], "seed": 2**53 + 1},
        ),
        ("E --hidden", "hidden = []", {"hidden": []}),
    ],
)
def test_a_setting_in_a_file_acts_as_its_flag_does(words, line, expected):
    Path("s.toml").write_text(line)
    from_file, from_flags = (
        given_settings(["E", "--config", "s.toml"], Command, "train"),
        given_settings(words.split(), Command, "train"),
    )
    del from_file["config"]
    assert repr(sorted(from_file.items())) == repr(sorted(from_flags.items()))
    assert from_flags == {"env": "E", **expected}


def test_json_and_resume_work_from_a_file_and_resume_saves_without_a_run_json():
    with canter.Trainer("CartPole-v1", canter.DQN(rollout_steps=8), workers=0) as trainer:
        trainer.train(8)
        trainer.save("r")
    Path("s.toml").write_text(
        'json = true\nresume = true\nout = "r"\nsteps = 24\neval_episodes = 1\nworkers = 0\ndouble = true'
    )
    assert json.loads(run("train", "--config", "s.toml"))["steps"] == Checkpoint("r").header["counters"]["steps"] == 24
    assert (
        "copy it into a new folder"
        in run("train", "--resume", "--out", "r/best.safetensors", "--json", status=2)["error"]
    )


@pytest.mark.parametrize("command", ["eval", "doctor", "report", *(f"train --algo {name}" for name in ALGORITHMS)])
def test_every_flag_is_documented(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    name, *words = command.split()
    with pytest.raises(SystemExit):
        _run(name, [*words, "--help"])
    entries = re.split(r"\n  (?=[-A-Z])", capsys.readouterr().out.partition("positional arguments:")[2])[1:]
    helps = {entry.split()[0].rstrip(","): re.split(r"\s{2,}", entry)[1:2] for entry in entries}
    kinds = [importlib.import_module(f"canter.cli.{MODULES.get(name, name)}").Command]
    kinds += [ALGORITHMS[words[1]], canter.Network, Run] if words else []
    fields = {field.name for kind in kinds for field in dataclasses.fields(kind) if field.init} - CODE
    assert {flag.strip("-").replace("-", "_").lower() for flag in helps} == fields | {"h"}
    assert [flag for flag, text in helps.items() if not text or text[0].startswith("(default")] == []


class Screen(toys.Counter):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, kind="floats", render_mode=None):
        assert kind != "human only" or render_mode is None
        super().__init__(8)
        self.kind = kind

    def render(self):
        shape = {"grey": (32, 48, 1), "flat": (32, 48), "growing": (32, 48 + 8 * self.count, 3), "planes": (3, 32, 48)}
        return (
            None
            if self.kind == "blank"
            else np.full(shape[self.kind], 204, np.uint8)
            if self.kind in shape
            else np.full((32, 48, 3), 0.8)
        )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", ["floats", "grey", "flat", "growing", "planes", "human only", "blank"])
def test_odd_frames_are_filmed_and_an_env_that_cannot_render_is_named(kind):
    with canter.Trainer(Screen, env_kwargs={"kind": kind}, num_envs=1, workers=0, out="r") as trainer:
        trainer.save("r")
    status, result = _run("eval", ["r", "--env", f"{__name__}:Screen", "--workers", "0", "--video", "film.mp4"])
    if kind in ("human only", "blank"):
        assert (status, "--video cannot film this env" in result["error"]) == (2, True)
        return
    about, *frames = imageio_ffmpeg.read_frames("film.mp4")
    assert (about["size"], len(frames)) == ((48, 32), 8)
    assert np.frombuffer(b"".join(frames), np.uint8) == pytest.approx(204, abs=4)


def test_users_text_in_a_report_stays_text_while_the_run_is_going():
    from canter.report.page import write_report

    class Page(HTMLParser):
        tags, text = set(), ""

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)
            assert not any(name in ("src", "href") for name, _ in attributes)

        def handle_data(self, data):
            self.text += data

    def report(trainer, progress):
        if progress.rounds == 3:
            page.feed(write_report(Path("r")).read_text())
            return False
        return True

    page, odd = Page(), '_<script>$x^{$,"{}"</script>'
    with canter.Trainer(
        "classic/tictactoe-v3", num_envs=1, workers=0, out="r", self_play=False, policy_for=lambda agent: odd + agent
    ) as trainer:
        trainer.train(10_000, report)
    assert "script" not in page.tags
    assert odd + "player_1" in page.text
    assert "384 of 10,000 steps" in page.text


def test_a_budget_of_time_chooses_ends_with_the_best_policy_and_gives_way_to_one_of_steps():
    result = run("train", "CartPole-v1", "--time", "20s", "--out", "r", "--json")
    assert (result["choices"]["algorithm"]["value"], result["best_steps"] > 0) == ("ppo", True)
    assert f"The best policy is that of step {result['best_steps']:,}." in run("eval", "r")
    longer = run("train", "--resume", "--out", "r", "--steps", str(result["steps"] + 1), "--json")
    assert longer["steps"] == result["steps"] + 2048
    assert "such as 90s, 5m" in run("train", "CartPole-v1", "--time", "5ms", "--json", status=2)["error"]
