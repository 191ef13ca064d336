"""Every env gets a profile that names the right line, wherever the env was defined and whoever steps it."""

import json
import linecache
import os
import subprocess
import sys
import time
from xml.etree import ElementTree

import gymnasium
import numpy as np
import patients
import planted
import pytest
from helpers import script

import canter
from canter.cli.main import _run
from canter.diagnose.attributes import Growth
from canter.diagnose.forecast import env_share, forecast
from canter.diagnose.patterns import PATTERNS, pattern_findings
from canter.profiling.profile import Profile
from canter.profiling.sampler import Samples, Stack
from canter.profiling.tracing import Cost
from canter.profiling.tree import Site


def is_planted(where):
    file, _, number = where.rpartition(":")
    return linecache.getline(file, int(number)).endswith("# here\n")


@pytest.mark.parametrize("env", planted.PATTERNS, ids=lambda env: env.__name__)
def test_the_first_line_is_the_planted_one_and_a_known_pattern_gets_its_advice(env):
    diagnosis = canter.doctor(env, seconds=1.5, workers=1, num_envs=1)
    first = diagnosis.profile[0]
    assert (is_planted(first.where), first.text.endswith("# here"), first.share > 0.4) == (True, True, True)
    found = [one for one in diagnosis.findings if one.kind in {pattern.kind for pattern in PATTERNS}]
    assert [one.kind for one in found] == list(filter(None, [planted.PATTERNS[env]]))
    assert all(is_planted(one.where) and "times as fast" in one.advice for one in found)
    assert first.text in str(diagnosis)


@pytest.mark.parametrize(
    ("env", "calls"), [(planted.Copies, "copy.deepcopy"), (planted.Clips, "numpy.clip"), (planted.Sleeps, "time.sleep")]
)
def test_the_function_underneath_is_named(env, calls):
    first = canter.doctor(env, seconds=0.3, workers=0).profile[0]
    assert (first.calls, first.function) == (calls, f"{env.__name__}.work")


def test_a_wrapper_has_its_own_share_and_a_function_that_of_all_it_calls():
    diagnosis = canter.doctor(lambda: gymnasium.wrappers.TimeLimit(planted.Toll(planted.Thirds()), 9), seconds=1)
    wrappers, functions = ({one.name: one.share for one in part} for part in (diagnosis.wrappers, diagnosis.functions))
    assert wrappers == pytest.approx({"Toll": 1 / 3, "TimeLimit": 0}, abs=0.06)
    assert functions["Thirds.work"] == pytest.approx(2 / 3, abs=0.07)


def test_an_env_in_a_script_or_a_notebook_has_its_file_and_its_text(tmp_path):
    cell = "class InCell(planted.Sound):\n    def work(self):\n        sorted(range(9000), key=abs)\n"
    source = f"""import canter, linecache, planted
class InScript(planted.Sound):
    def work(self):
        sorted(range(9000), key=str)
linecache.cache["<cell-1>"] = (0, None, {cell!r}.splitlines(True), "<cell-1>")  # As IPython does.
exec(compile({cell!r}, "<cell-1>", "exec"))
for env in InScript, InCell:
    first = canter.doctor(env, seconds=0.3, workers=1).profile[0]
    print(first.where, first.text)"""
    with script(tmp_path, source) as process:
        said = process.stdout.read().splitlines()
    assert said == [
        f"{tmp_path / 'script.py'}:5 sorted(range(9000), key=str)",
        "<cell-1>:3 sorted(range(9000), key=abs)",
    ]


def test_an_installed_env_is_its_own_code_and_its_libraries_are_not():
    lines = canter.doctor("Acrobot-v1", seconds=0.5, workers=0).profile
    assert lines[0].where.rpartition(":")[0].endswith("acrobot.py")
    assert not any("numpy" in line.where or "canter" in line.where.split(os.sep) for line in lines)


def test_training_gives_the_profile_and_a_forecast_in_the_summary_the_command_and_the_report(tmp_path, capsys):
    words = [
        f"{planted.__file__}:Copies",
        "--steps",
        "20000",
        "--epochs",
        "1",
        "--workers",
        "1",
        "--out",
        str(tmp_path),
    ]
    result, said = _run("train", words)[1], capsys.readouterr().out
    assert is_planted(result["profile"][0]["where"])
    assert "deepcopy" in [one["kind"] for one in result["findings"]]
    # Another test may have the worker's core, and waiting for it is then rightly named.
    assert result["forecast"]["bottleneck"] in (
        ["env"] if result["forecast"]["core_wait"] < 0.3 else ["env", "waiting"]
    )
    _run("report", [str(tmp_path)])
    page = (tmp_path / "report.html").read_text()
    for text in (said, page):
        assert all(part in text for part in ("copy.deepcopy(self.orders)", "A million steps take", "Copies.work"))
    assert os.path.dirname(planted.__file__) not in page


def test_a_forecast_leaves_out_what_happens_once_and_knows_what_overlap_hides():
    seconds = {"env_step": 5, "env_reset": 1, "acting": 1, "waiting": 1, "learning": 2, "compiling": 3}
    seconds |= {"pilot": 1, "recording": 0}
    found = forecast(seconds, 14, 100_000, overlaps=False, core_wait=0)
    assert (found.million_steps_seconds, found.bottleneck, found.share) == (100, "env", 0.6)
    assert (found.gain_from_twice_the_cores, env_share(seconds, 14, overlaps=False)) == (10 / 6, 0.6)
    assert forecast(seconds, 14, 100_000, overlaps=False, core_wait=0.5).bottleneck == "waiting"
    hidden = seconds | {"learning": 8}
    assert forecast(hidden, 12, 100_000, overlaps=True, core_wait=0).gain_from_twice_the_cores == 1
    assert env_share(hidden, 12, overlaps=True) == 0


@pytest.mark.parametrize(
    ("share", "env_share", "steps", "advice"),
    [
        (0.5, 1, 1000, "env at most 2.0"),
        (0.5, 0.4, 1000, "run at most 1.2"),
        (0.1, 1, 1000, None),
        (0.5, 0.1, 1000, None),
    ],
)
def test_a_pattern_is_named_only_if_it_holds_a_real_share(share, env_share, steps, advice):
    sites = Site("own", "env.py", 1, "step"), Site("library", "copy.py", 1, "copy.deepcopy")
    profile = Profile([Samples([Stack("step", sites, Cost(share, 0, 1))], [], 1.0, steps, 5)])
    assert [advice in one.advice for one in pattern_findings(profile, env_share)] == [True] * bool(advice)


def test_a_flame_graph_opens_in_a_browser_or_in_speedscope(tmp_path):
    for name in ("graph.svg", "graph.json"):
        _run("doctor", [f"{planted.__file__}:Searches", "--seconds", "0.3", "--flamegraph", str(tmp_path / name)])
    titles = [one.text for one in ElementTree.parse(tmp_path / "graph.svg").findall(".//{*}title")]
    assert any(title.startswith("Searches.work (") and "planted.py:" in title for title in titles)
    stored = json.loads((tmp_path / "graph.json").read_text())
    [profile], frames = stored["profiles"], stored["shared"]["frames"]
    assert frames[profile["samples"][np.argmax(profile["weights"])][-1]]["name"].startswith("Searches.work")
    with pytest.raises(canter.UsageError, match=r"\.svg or \.html"):
        canter.doctor(planted.Searches, flamegraph=tmp_path / "graph.png")


@pytest.mark.linux
def test_waiting_for_a_busy_core_is_told_from_the_envs_own_cost():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                diagnosis = canter.doctor(planted.Thirds, seconds=2, workers=1)
            finally:
                busy.kill()
    finally:
        os.sched_setaffinity(0, allowed)
    assert diagnosis.step_seconds < 0.0009
    assert any("busy core" in note for note in diagnosis.notes)


def test_an_env_that_waits_for_its_frame_rate_gets_only_the_advice_on_rendering(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    findings = canter.doctor("CartPole-v1", env_kwargs={"render_mode": "human"}, seconds=3, workers=1).findings
    assert [one.kind for one in findings] == ["rendering"]


def test_growth_in_a_turn_based_envs_observe_is_found():
    class Rereads(planted.toy_games.Nim):
        moves = 0

        def observe(self, agent):
            self.moves += 1
            sorted(range(self.moves * 5), key=abs)  # here
            return super().observe(agent)

    findings = canter.doctor(Rereads, seconds=3, workers=1, num_envs=1).findings
    assert [is_planted(one.where) for one in findings if one.kind == "step_time_grows"] == [True]


def stepper(kind, env, **options):
    """The envs, and a function that takes some steps of them."""
    if kind == "Collector":
        collector = canter.Collector(env, num_envs=2, **options)
        return collector, lambda: collector.collect(1)
    if kind == "VecEnv":
        from canter.sb3 import VecEnv as Envs
    else:
        Envs = canter.VectorEnv
    envs = Envs([env] * 2, **options)
    envs.reset()
    return envs, lambda: envs.step(np.zeros(2, int))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["VectorEnv", "VecEnv", "Collector"])
def test_those_who_keep_their_learner_get_shares_a_profile_and_findings(kind, workers):
    envs, step = stepper(kind, planted.Sleeps, workers=workers)
    assert (envs.profile, envs.findings, sum(envs.time_shares.values())) == ([], [], 0)
    own, began = 0.0, time.perf_counter()
    for _ in range(400):
        step()
        start = time.perf_counter()
        time.sleep(0.001)
        own += time.perf_counter() - start
    shares, own = envs.time_shares, own / (time.perf_counter() - began)
    envs.close()
    assert (list(shares), sum(shares.values())) == (["env", "waiting", "canter", "caller"], pytest.approx(1))
    assert shares["caller"] == pytest.approx(own, abs=0.05)
    assert shares["env"] > shares["canter"] > 0
    assert is_planted(envs.profile[0].where)
    assert "waits_on_io" in [one.kind for one in envs.findings]


def test_a_function_that_acts_for_a_collector_is_the_callers_own_code():
    with canter.Collector(planted.Sound, lambda obs: time.sleep(0.002) or np.zeros(1, int)) as collector:
        collector.collect(100)
        assert collector.time_shares["caller"] > 0.8


@pytest.mark.parametrize("kind", ["VectorEnv", "VecEnv", "Collector"])
def test_they_are_warned_once_when_a_step_grows_slower(kind, caplog):
    (envs, step), deadline = stepper(kind, patients.RereadsItsEpisode, workers=1), time.monotonic() + 60
    while "step_time_grows" not in caplog.text:
        assert time.monotonic() < deadline
        step()
    deadline = time.monotonic() + 2.5
    while time.monotonic() < deadline:
        step()
    [finding] = [one for one in envs.findings if one.kind == "step_time_grows"]
    envs.close()
    assert (caplog.text.count("step_time_grows"), is_planted(finding.where)) == (1, True)


def test_an_array_that_only_appears_has_not_grown():
    env, growth = planted.Sound(), Growth()
    growth.look(env, 0, 0)
    env.table = np.zeros(5000)
    growth.look(env, 10, 10)
    assert growth.growing() is None
    env.table = np.zeros(6000)
    growth.look(env, 20, 20)
    assert growth.growing() == ("self.table", 6000)
