"""What goes wrong with processes, in every face of canter."""

import os
import random
import time
import warnings
from functools import partial

import numpy as np
import psutil
import pytest
import toys
from helpers import is_running, open_files, told

import canter

LONG = partial(toys.Counter, 100)


def vector(factories, steps, **options):
    with canter.VectorEnv(factories, autoreset_mode="SameStep", **options) as envs:
        envs.reset(seed=0)
        return [envs.step(np.zeros(len(factories), int)) for _ in range(steps)]


def stable_baselines(factories, steps, **options):
    from canter.sb3 import VecEnv

    envs = VecEnv(factories, **options)
    try:
        envs.reset()
        return [envs.step(np.zeros(len(factories), int)) for _ in range(steps)]
    finally:
        envs.close()


def collector(factories, steps, **options):
    with canter.Collector(factories, **options) as own:
        return own.collect(steps)


def trainer(factories, steps, **options):
    with canter.Trainer(factories, canter.PPO(rollout_steps=steps), **options) as own:
        return own.train(1)


faces = pytest.mark.parametrize("face", [vector, stable_baselines, collector, trainer])


def with_env_2(*args, **options):
    return [LONG, LONG, partial(toys.Faulty, *args, **options), LONG]


@faces
@pytest.mark.parametrize("where", ["constructor", "reset", "step"])
def test_an_envs_exception_keeps_its_type_and_gains_its_index_and_traceback(face, where, new_children):
    with pytest.raises(toys.Picky, match="code 7: planted") as caught:
        face(with_env_2("raise", where), 10, workers=2)
    assert caught.value.code == 7
    assert "env 2" in told(caught)
    assert ", in trip\n" in told(caught)
    assert not new_children()


@faces
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("kill", "exited with status 15" if toys.IS_WINDOWS else "killed by SIGKILL"),
        ("segfault", f"(?s){'an access violation' if toys.IS_WINDOWS else 'SIGSEGV'}.*in fail"),
    ],
)
def test_a_dead_worker_is_reported_with_its_signal_and_envs(face, how, cause, new_children):
    with pytest.raises(canter.WorkerError, match=cause) as caught:
        face(with_env_2(how), 10, workers=2)
    assert "envs 2 to 3" in str(caught.value)
    assert not new_children()


def test_a_death_is_reported_while_another_worker_is_still_busy():
    with pytest.raises(canter.WorkerError, match="exited with status 3"):
        vector([partial(toys.Faulty, "hang"), partial(toys.Faulty, "exit")], 10, workers=2)


@pytest.mark.posix
def test_a_death_is_seen_though_a_fork_of_the_worker_holds_its_pipes():
    def fork_and_die(self, action):
        toys.fail("kill" if os.fork() else "hang")

    with pytest.raises(canter.WorkerError, match="SIGKILL"):
        collector([toys.toy(pay=fork_and_die)], 1, workers=1)


@pytest.mark.parametrize(
    ("face", "how"), [(vector, "hang"), (stable_baselines, "hang"), (collector, "hang_in_c"), (trainer, "hang")]
)
def test_a_hang_is_reported_with_where_it_is_stuck(face, how, new_children):
    has_stack = not (toys.IS_WINDOWS and how == "hang_in_c")
    with pytest.raises(canter.WorkerError, match="(?s)hung in env 2" + r".*toys\.py.* in fail" * has_stack):
        face(with_env_2(how), 10, workers=2, timeout=1.5)
    assert not new_children()


def test_the_timeout_is_for_one_call_and_not_for_a_rollout():
    slow = toys.toy(pay=lambda self, action: time.sleep(0.05) or 0.0)
    assert collector([slow] * 4, 10, workers=1, timeout=1.0).reward.shape == (10, 4)


def test_the_imports_that_a_policy_needs_are_no_hang(tmp_path, monkeypatch):
    for part in range(8):
        (tmp_path / f"slow_part_{part}.py").write_text(
            f"import os, time\ntime.sleep(0.25 * (os.getpid() != {os.getpid()}))"
        )
    imports = "".join(f"import slow_part_{part}\n" for part in range(8))
    (tmp_path / "slow_policy.py").write_text(f"{imports}def act(obs):\n    return [0] * len(obs)")
    monkeypatch.syspath_prepend(tmp_path)
    from slow_policy import act

    with canter.Collector(toys.Counter, act, num_envs=2, workers=1, act_in="workers", timeout=1.0) as slow_to_start:
        assert slow_to_start.collect(3).reward.shape == (3, 2)


@pytest.mark.parametrize("how", ["kill", "hang"])
def test_a_vector_env_restarts_a_worker_and_truncates_its_episodes(how, tmp_path):
    with pytest.warns(RuntimeWarning, match="Restarting"):
        steps = vector(with_env_2(how, fuse=tmp_path / "fuse"), 6, workers=2, timeout=0.5, restarts=1)
    obs, reward, terminated, truncated, infos = steps[4]
    assert (obs.ravel().tolist(), reward.tolist()) == ([5, 5, 0, 0], [5, 5, 0, 0])
    assert (truncated.tolist(), terminated.any()) == ([False, False, True, True], False)
    assert infos["final_obs"][3].tolist() == [4]
    assert steps[5][0].ravel().tolist() == [6, 6, 1, 1]


def test_stable_baselines_and_training_carry_on_after_a_restart(tmp_path):
    with pytest.warns(RuntimeWarning, match="Restarting"):
        _, _, dones, infos = stable_baselines(with_env_2("kill", fuse=tmp_path / "one"), 5, workers=2, restarts=1)[-1]
    assert dones.tolist() == [info["TimeLimit.truncated"] for info in infos] == [False, False, True, True]
    with pytest.warns(RuntimeWarning, match="Restarting"):
        assert trainer(with_env_2("kill", fuse=tmp_path / "two"), 16, workers=2, restarts=1).agent_steps == 64


def assert_counts(batch):
    """Every transition is one that a `Counter` can make, and follows on from the one before."""
    assert batch.active.all()
    assert (batch.next_obs == batch.obs + 1).all()
    assert (batch.reward == batch.next_obs[..., 0]).all()
    assert (batch.obs[1:] == np.where(batch.trajectory.done[:-1, :, None], 0, batch.next_obs[:-1])).all()


@pytest.mark.parametrize("policy", [None, lambda obs: np.zeros(4, int)], ids=["in the workers", "in the caller"])
def test_a_collector_restarts_a_worker_and_invents_no_step(policy, tmp_path):
    with canter.Collector(with_env_2("kill", fuse=tmp_path / "fuse"), policy, workers=2, restarts=1) as own:
        seeds = own.call("np_random_seed")
        own.set_attr("length", 50)
        with pytest.warns(RuntimeWarning, match="Restarting"):
            batch = own.collect(10)
        assert [old == new for old, new in zip(seeds, own.call("np_random_seed"), strict=True)] == [
            True,
            True,
            False,
            False,
        ]
        assert own.call("length") == (50,) * 4
        assert own.collect(1).obs[0, :2, 0].tolist() == [10, 10]
    assert_counts(batch)
    assert batch.truncated.sum(0).tolist() == [0, 0, 1, 1]
    assert [(episode.env, episode.truncated) for episode in batch.episodes] == [(2, True), (3, True)]


def test_restarts_run_out_and_survive_warnings_being_errors(caplog):
    with warnings.catch_warnings(action="error"), pytest.raises(canter.WorkerError, match="used up"):
        collector(with_env_2("kill", at=2), 10, workers=2, restarts=2)
    assert caplog.text.count("Restarting") == 2


def test_a_collector_starts_new_episodes_after_an_envs_exception(tmp_path):
    with canter.Collector(with_env_2("raise", fuse=tmp_path / "fuse"), workers=2) as own:
        with pytest.raises(toys.Picky):
            own.collect(10)
        assert own.collect(2).obs[..., 0].tolist() == [[0] * 4, [1] * 4]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.timeout(600)
def test_a_soak_of_kills_hangs_and_exceptions_leaves_no_wrong_transition_and_nothing_behind(new_children):
    rng, faults = random.Random(0), int(os.environ.get("SOAK_FAULTS", 24))
    descriptors, pids = open_files(), set()
    with canter.Collector(
        partial(toys.Faulty, "raise", at=0, length=7), num_envs=4, workers=2, timeout=0.3, restarts=10**6
    ) as own:
        for _ in range(faults):
            own.set_policy(rng.choice([None, lambda obs: np.zeros(4, int)]))
            pids.update(living := own.call("pid"))
            how, victim, delay = (
                rng.choice(["kill", "segfault", "hang", "raise", "SIGKILL", "SIGSTOP"]),
                rng.choice(living),
                rng.randint(1, 12),
            )
            if how.startswith("SIG"):
                psutil.Process(victim).kill() if how == "SIGKILL" else psutil.Process(victim).suspend()
            else:
                own.call(
                    "run",
                    lambda env, v=victim, h=how, d=delay: (
                        env.pid() == v and vars(env).update(how=h, at=env.lifetime + d)
                    ),
                )
            try:
                batch = own.collect(12)
            except toys.Picky:
                assert how == "raise"
                own.call("run", lambda env: vars(env).update(at=0))
                batch = own.collect(12)
            else:
                assert victim not in own.call("pid")
            assert_counts(batch)
    assert not new_children()
    assert not any(map(is_running, pids))
    del own
    assert open_files() <= descriptors


@pytest.mark.parametrize("policy", [None, lambda obs: np.zeros(4, int)], ids=["in the workers", "in the caller"])
def test_a_restart_while_collecting_episodes_truncates_them(policy, tmp_path):
    envs = with_env_2("kill", fuse=tmp_path / "fuse", length=10)
    with canter.Collector(envs, policy, workers=2, restarts=1) as own, pytest.warns(RuntimeWarning):
        batch = own.collect(episodes=1)
    assert_counts(batch)
    assert [(e.env, e.length, e.truncated) for e in batch.episodes] == [(2, 4, True), (3, 4, True), (2, 10, False)]


def test_an_exception_in_a_rollout_that_a_stream_left_hangs_nothing():
    with canter.Collector(partial(toys.Faulty, "raise", at=4), workers=1) as own:
        next(own.stream(2))
        with pytest.raises(toys.Picky):
            own.call("pid")
        own.set_attr("at", 0)
        assert own.collect(2).obs.ravel().tolist() == [0, 1]
