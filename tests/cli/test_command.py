import json
import os
import pty
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import imageio_ffmpeg
import pytest

import canter
from canter.cli.main import _run
from canter.cli.train_flags import given_settings

CANTER = str(Path(sys.executable).with_name("canter"))
QUICK = ["--num-envs", "2", "--rollout-steps", "32", "--eval-episodes", "2"]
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
    assert "--lineup" not in against_random


def test_eval_repeats_the_atari_wrappers():
    with canter.Trainer("ALE/Pong-v5", atari=True, num_envs=1, workers=0) as trainer:
        trainer.save("pong")
    assert run("eval", "pong", "--episodes", "1", "--max-steps", "5", "--json")["unfinished"] == 1


def test_a_terminal_gets_a_live_display_and_ctrl_c_saves():
    ours, theirs = pty.openpty()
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
        ("train highway-v0", "pip install highway-env"),
        ("train CartPole-v1 --lerning-rate 1", "Did you mean --learning-rate?"),
        ("train CartPole-v1 --epochs many", "--epochs"),
        ("train CartPole-v1 --gamma 2", "gamma must be a number from 0 to 1"),
        ("train CartPole-v1 --tau 0.1", "setting of sac, not of ppo"),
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
        ("train --resume --out STORED --gamma 0.5", "--resume cannot change that"),
        ("train CartPole-v1 --out STORED", "holds another run"),
        ("train CartPole-v1 --out settings.toml", "is a file"),
        ("eval", "canter eval --help"),
        ("eval nowhere", "no run or checkpoint"),
        ("report .", "not the folder of a run"),
    ],
)
def test_a_mistake_gets_one_clear_line(words, message, capsys):
    Path("settings.toml").write_text("epocs = 3")
    Path("pasted.toml").write_text("epochs = 3\nalgo = \u201cppo\u201d\n", "utf-8")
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
    given = given_settings(["E", "--config=s.toml", "--gamma", "0.5", "--no-double", "--env-kwargs", '{"b": true}'])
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


def test_every_flag_is_documented():
    text = " ".join(run("train", "--algo", "sac", "--help").split())
    assert all(part in text for part in ("--tau", "target critics", "--obs-keys", "LSTM units"))


def test_users_text_in_a_report_stays_text_while_the_run_is_going():
    from canter.train.report import write_report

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
        "classic/tictactoe-v3", num_envs=1, workers=0, out="r", policy_for=lambda agent: odd + agent
    ) as trainer:
        trainer.train(10_000, report)
    assert "script" not in page.tags
    assert odd + "player_1" in page.text
    assert "384 of 10,000 steps" in page.text
