import linecache
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import patients
import pytest
import toys
import trading

import canter
from canter.data.timings import Timings
from canter.diagnose import env_checks, monitor
from canter.diagnose.monitor import _check_training
from canter.machine import usable_cores


def line_at(where):
    file, _, number = where.rpartition(":")
    return linecache.getline(file, int(number))


@pytest.mark.parametrize(
    ("patient", "kind", "said"),
    [
        ("RereadsItsEpisode", "step_time_grows", "into an episode. self.history has grown"),
        ("RereadsItsLife", "step_time_grows", "of the env's life. self.history has grown"),
        ("PausesOnceWhenProfiled", "step_time_grows", "np.median"),
        ("KeepsFrames", "memory_grows", "self.history has grown"),
        ("KeepsFramesGlobally", "memory_grows", "HOARD has grown"),
        ("SleepsInReset", "slow_reset", "time is resetting"),
        ("RebuildsInReset", "slow_reset", "time is resetting"),
        ("OneIsSlow", "straggler", "A step of env 2"),
        ("Stalls", "straggler", "steps stalled"),
        ("Sleeps", "waits_on_io", "workers={best.workers}, num_envs={best.num_envs}."),
        ("AsksAServer", "waits_on_io", "workers={best.workers}, num_envs={best.num_envs}."),
    ],
)
def test_a_planted_fault_is_found_with_its_line(patient, kind, said):
    diagnosis = canter.doctor(getattr(patients, patient), seconds=3, workers=2)
    [finding] = [finding for finding in diagnosis.findings if finding.kind == kind]
    assert said.format(best=diagnosis) in str(finding)
    assert line_at(finding.where).endswith("# here\n")


@pytest.mark.parametrize(("life", "said"), [(256, "into an episode"), (16384, "of the env's life")])
def test_growth_that_has_lasted_many_episodes_is_put_down_to_the_envs_life(life, said):
    rising = lambda last: {last >> 3 - at: 1e-4 * 2**at for at in range(4)}  # noqa: E731
    stats = SimpleNamespace(by_age=rising(256), by_life=rising(life), growing=None)
    assert said in next(env_checks.step_time_grows([[stats]])).finding.message


def test_one_slow_look_does_not_put_off_the_next_but_two_do(monkeypatch):
    clock = iter([0, 1, 10, 11])
    with canter.Trainer("CartPole-v1", workers=0) as trainer:
        (watching := monitor.Monitor()).attach(trainer._resources.envs.pool)
        monkeypatch.setattr(monitor, "monotonic", lambda: next(clock))
        for due in (2, 110):
            watching.look([])
            assert watching._next_look == due


def test_the_profile_waits_for_a_stall_that_comes_seldom():
    [finding] = canter.doctor(patients.StallsSeldom, workers=2).findings
    assert (finding.kind, line_at(finding.where).strip()) == ("straggler", "time.sleep(0.25)  # here")


def test_no_line_is_blamed_for_stalls_that_the_profile_never_saw():
    [finding] = canter.doctor(patients.StallsUnlessProfiled, seconds=3, workers=2).findings
    assert ("steps stalled" in finding.message, finding.where) == (True, None)


@pytest.mark.parametrize(
    ("patient", "kind", "said"),
    [
        ("PictureInInfo", "heavy_info", "120 kB, mostly in 'picture'"),
        ("LogInInfo", "heavy_info", "mostly in 'log'"),
        ("WideBlas", "too_many_threads", "openblas with 4"),
        ("BusyThreads", "too_many_threads", "threads busy"),
        ("PaddedRows", "padded_observation", "shape (100, 10)"),
        ("PaddedVector", "padded_observation", "shape (2048,)"),
        ("OutOfBounds", "contract", "holds 101, which is outside"),
        ("NotANumber", "contract", "reward is NaN"),
        ("Unseeded", "contract", "same seed and actions gave a different obs"),
        ("WrongShape", "contract", "expected shape (2,), got shape (1,)"),
    ],
)
def test_a_planted_fault_is_found(patient, kind, said):
    findings = canter.doctor(getattr(patients, patient), seconds=4 if kind == "too_many_threads" else 1).findings
    assert any(finding.kind == kind and said in finding.message for finding in findings)


@pytest.mark.parametrize("env", ["CartPole-v1", "LunarLander-v3", "classic/connect_four-v3", patients.OneHot])
def test_a_healthy_env_gets_figures_and_no_finding(env):
    diagnosis = canter.doctor(env, seconds=2)
    assert diagnosis.findings == []
    assert diagnosis.workers == usable_cores()


def test_the_doctors_figures_are_those_of_the_env():
    def reset(self, seed=None):
        time.sleep(0.02)
        return toys.Counter.reset(self, seed=seed)

    diagnosis = canter.doctor(toys.toy(4, reset=reset, pay=lambda self, action: time.sleep(0.005) or action), seconds=1)
    # A sleep is never shorter than asked, and a step with its share of the resets is 10 ms.
    assert (0.005 <= diagnosis.step_seconds < 0.02 <= diagnosis.reset_seconds) is True
    assert 30 < diagnosis.limit / diagnosis.workers < 110


def test_a_long_episode_is_a_note_and_not_a_finding():
    diagnosis = canter.doctor(toys.toy(-1, pay=lambda self, action: float(action)), seconds=1)
    assert (diagnosis.findings, "No episode ended" in diagnosis.notes[0]) == ([], True)


def test_plain_training_names_the_slow_line_of_the_trading_env_once(caplog, tmp_path):
    def until_a_while_after(trainer, progress):
        new = [one for one in progress.findings if one.kind != "endless_episodes"]  # Which is true of it too.
        found.extend(new)
        return not found or new != []

    found = []
    with canter.Trainer(partial(trading.SlowTrading, trading.market(100_000)), num_envs=2, out=tmp_path) as trainer:
        trainer.train(150_000, until_a_while_after)
    [finding] = found
    assert (finding.kind, "np.diff" in line_at(finding.where), "self.net_worths" in finding.message) == (
        "step_time_grows",
        True,
        True,
    )
    assert (
        caplog.text.count("step_time_grows") == (tmp_path / "findings.json").read_text().count("step_time_grows") == 1
    )


def sleep(trainer, progress):
    time.sleep(0.5)


def plot_everything(trainer, progress):
    start = time.perf_counter()
    while time.perf_counter() < start + 0.5:
        np.sort(np.sin(np.arange(1e5)))


@pytest.mark.parametrize(
    ("kind", "env", "algorithm", "callback"),
    [
        ("slow_callback", "CartPole-v1", canter.PPO(), sleep),
        ("slow_callback", "CartPole-v1", canter.PPO(), plot_everything),
        ("slow_learner", "CartPole-v1", canter.PPO(epochs=500, minibatch_size=64), None),
        ("slow_learner", "CartPole-v1", canter.DQN(warmup_steps=0, updates=1024), None),
        ("repeated_compiles", partial(patients.Crowds, 1), canter.PPO(rollout_steps=2, epochs=1, gamma=0.99), None),
        (
            "repeated_compiles",
            partial(patients.Crowds, 2),
            canter.DQN(**patients.FORGETFUL, gamma=0.99, n_steps=5),
            None,
        ),
    ],
)
def test_a_fault_on_the_learners_side_is_found_in_training(kind, env, algorithm, callback, monkeypatch):
    def until_found(trainer, progress):
        return all(finding.kind != kind for finding in progress.findings) and time.monotonic() < deadline

    monkeypatch.setattr(monitor, "_LEAST_LEARNING_SECONDS", 0.5)
    deadline = time.monotonic() + 90
    network = canter.Network(pointer="")  # A pilot would use up the steps in which the crowds grow fastest.
    with canter.Trainer(env, algorithm, network=network, num_envs=1, workers=0) as trainer:
        summary = trainer.train(10**9, [until_found, *filter(None, [callback])])
    assert [finding.kind for finding in summary.findings].count(kind) == 1


def test_agents_that_come_and_go_are_not_taken_for_stalls():
    assert canter.doctor(patients.Throng, seconds=2, num_envs=1).findings == []


@pytest.mark.parametrize(
    ("seconds", "compiles", "kinds"),
    [
        ({"learning": 30, "env_step": 5}, 1, ["slow_learner"]),
        ({"learning": 30, "env_step": 30, "compiling": 20}, 11, ["repeated_compiles"]),
        ({"compiling": 9, "env_step": 1}, 4, ["repeated_compiles"]),
        ({"compiling": 3, "learning": 1, "callbacks": 1}, 1, []),
    ],
)
def test_the_learners_own_time_is_judged_once_there_is_enough_of_it(seconds, compiles, kinds):
    assert [finding.kind for finding in _check_training(Timings(seconds), compiles)] == kinds
