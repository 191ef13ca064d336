"""Workers start anywhere, take little, and never outlive their caller."""

import gc
import glob
import os
import signal
import subprocess
import tempfile
import time
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
import threadpoolctl
import toys
from gymnasium import spaces
from helpers import eventually, is_running, script, told

import canter
from canter.machine import free_memory, usable_cores

ENDINGS = {
    "returns": "",
    "raises": "raise KeyError",
    "ctrl-c": "envs.call('run', lambda env: toys.fail('hang'))",
    "killed": "envs.call('run', lambda env: toys.fail('hang_in_c'))",
    "killed after a fork": "import os, time\nos.fork() or os.close(1)\ntime.sleep(99)",
}


ENDINGS["interrupts itself"] = f"""import signal, threading
threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
{ENDINGS["ctrl-c"]}"""
NEED_POSIX = ("ctrl-c", "killed after a fork")


def shared_files():
    return {*glob.glob("/dev/shm/*"), *glob.glob(os.path.join(tempfile.gettempdir(), "canter-" + "?" * 24))}


@pytest.mark.parametrize(
    "ending", [pytest.param(own, marks=[pytest.mark.posix] * (own in NEED_POSIX)) for own in ENDINGS]
)
def test_nothing_outlives_a_script_that_never_closes(ending, tmp_path):
    shared = shared_files()
    source = "import canter, toys\nenvs = canter.VectorEnv([toys.Parent] * 2, workers=2)\n"
    source += f"print(*envs.call('pid'), *envs.call('child'), flush=True)\n{ENDINGS[ending]}"
    with script(tmp_path, source, stderr=subprocess.DEVNULL) as process:
        pids = list(map(int, process.stdout.readline().split()))
        time.sleep(0.3)
        forks = (
            [child for child in psutil.Process(process.pid).children() if child.pid not in pids]
            if "fork" in ending
            else []
        )
        if ending not in ("returns", "raises", "interrupts itself"):
            process.send_signal(signal.SIGINT if ending == "ctrl-c" else toys.KILL)
        process.wait(20)
    assert len(pids) == 4
    eventually(lambda: not any(map(is_running, pids)))
    eventually(lambda: shared_files() <= shared)
    for fork in forks:
        fork.kill()


def test_closing_closes_each_env_and_ends_what_it_started(tmp_path):
    def make():
        env = toys.Parent()
        env.close = (tmp_path / str(env.child)).touch
        return env

    with canter.Collector(make, num_envs=3) as collector:
        children = collector.call("child")
    assert {int(path.name) for path in tmp_path.iterdir()} == set(children)
    eventually(lambda: not any(map(is_running, children)))
    with pytest.raises(canter.UsageError, match="closed"):
        collector.collect(1)


@pytest.mark.timeout(600)
@pytest.mark.linux
def test_pools_that_are_made_and_dropped_leave_nothing(new_children):
    me, seen = psutil.Process(), []
    for number in range(int(os.environ.get("SOAK_POOLS", 12))):
        make = (
            partial(canter.VectorEnv, [toys.Counter])
            if number % 2
            else partial(canter.Collector, toys.Counter, workers=1)
        )
        make().call("pid")
        assert not new_children()
        gc.collect()
        seen.append((me.num_fds(), sum("memfd:canter" in mapping.path for mapping in me.memory_maps(grouped=False))))
    assert all(last <= first for first, last in zip(seen[1], seen[-1], strict=True))


def test_a_script_needs_no_main_guard_and_may_define_and_register_its_own_env(tmp_path):
    source = """
import enum, gymnasium, canter, toys
print("the script ran")
Mood = enum.Enum("Mood", "GLAD")
class Mine(toys.Counter):
    def info(self):
        return {"mood": Mood.GLAD}
gymnasium.register("Class-v0", Mine)
gymnasium.register("Name-v0", "__main__:Mine", max_episode_steps=2)
with canter.VectorEnv([Mine, lambda: gymnasium.make("Class-v0")], workers=2) as envs:
    assert all(mood is Mood.GLAD for mood in envs.reset()[1]["mood"])
assert canter.Collector("Name-v0", workers=1).collect(2).truncated[1]
assert "jax" not in sys.modules
"""
    with script(tmp_path, source) as process:
        assert process.stdout.read() == "the script ran\n"
    assert process.returncode == 0


@pytest.mark.parametrize("memfd", [True, False])
@pytest.mark.linux
def test_200_mb_of_buffers_take_nothing_from_dev_shm(memfd, monkeypatch):
    if not memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)  # conda-forge's Python may have none.
    picture = spaces.Box(0, 255, (1000, 1000), np.uint8)
    large = toys.toy(100, observation_space=picture, observe=lambda self: np.full((1000, 1000), self.count, np.uint8))
    with canter.Collector(large, num_envs=4, workers=2) as collector:
        assert collector.collect(50).obs[:, 3, -1, -1].tolist() == list(range(50))
        mapped = {mapping.path for mapping in psutil.Process(collector.call("pid")[0]).memory_maps()}
    assert any("memfd:canter" in path for path in mapped) == hasattr(os, "memfd_create")
    assert not any(path.startswith("/dev/shm") for path in mapped)


def test_a_simulator_that_allows_one_instance_suggests_a_worker_for_each():
    with pytest.raises(RuntimeError, match="already running") as caught:
        canter.Collector(toys.Lonely, num_envs=2, workers=1)
    assert "workers=num_envs" in told(caught)
    with canter.Collector(toys.Lonely, num_envs=3, workers=3) as collector:
        assert len(set(collector.call("pid"))) == 3


def test_idle_workers_use_no_cpu_have_one_thread_and_no_jax():
    def threads(env):
        import sys

        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}, "jax" in sys.modules

    mine, environment = threadpoolctl.threadpool_info(), dict(os.environ)
    with canter.VectorEnv([toys.Counter] * 2, workers=2) as envs:
        assert envs.call("run", threads) == (({1}, False),) * 2
        workers = list(map(psutil.Process, envs.call("pid")))
        envs.reset()
        envs.step(np.zeros(2, int))
        eventually(lambda: toys.IS_WINDOWS or all(worker.status() == psutil.STATUS_SLEEPING for worker in workers))
        before = [worker.num_ctx_switches() for worker in workers]
        time.sleep(0.3)
        assert toys.IS_WINDOWS or [worker.num_ctx_switches() for worker in workers] == before
        cpu_seconds = partial(envs.call, "run", lambda env: time.process_time())
        before = cpu_seconds()
        time.sleep(0.5)
        assert max(np.subtract(cpu_seconds(), before)) < 0.1
    assert (threadpoolctl.threadpool_info(), dict(os.environ)) == (mine, environment)


@pytest.mark.linux
def test_under_taskset_only_the_allowed_core_is_used():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        with canter.VectorEnv([toys.Counter] * 4) as envs:
            envs.reset()
            for _ in range(200):
                envs.step(np.zeros(4, int))
            [pid] = set(envs.call("pid"))
            assert os.sched_getaffinity(pid) == {max(allowed)}
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "other/cpu.max": "50000 100000"}, None),
        ("2:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "500", "cpu/a/cpu.cfs_period_us": "1000"}, 1),
    ],
)
@pytest.mark.linux
def test_a_quota_on_any_group_that_the_process_is_in_limits_the_cores(membership, files, cores, tmp_path):
    assert usable_cores(*cgroups(tmp_path, membership, files)) == (cores or len(os.sched_getaffinity(0)))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/memory.max": "900", "a/memory.current": "500", "a/memory.stat": "anon 7\ninactive_file 100"}),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "900", "memory/a/memory.usage_in_bytes": "400"}),
    ],
)
def test_a_containers_limit_bounds_the_free_memory(membership, files, tmp_path):
    assert free_memory(*cgroups(tmp_path, membership, files)) == 500


def cgroups(root, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root, root / "membership"


@pytest.mark.posix
def test_a_worker_costs_three_descriptors_and_an_env_with_a_table_none(tmp_path):
    source = """import resource, numpy, psutil, canter, toys
resource.setrlimit(resource.RLIMIT_NOFILE, (20, 70))
table = numpy.ones(1 << 18)
def make():
    env = toys.Counter()
    env.table = table
    return env
with canter.Collector(make, num_envs=800, workers=8) as collector:
    print(collector.collect(2).reward.sum(), psutil.Process().num_fds() < 3 * 8 + 12)
try:
    canter.Collector(make, num_envs=30, workers=30)
except canter.UsageError as error:
    print(error)"""
    with script(tmp_path, source) as process:
        collected, refused = process.stdout.read().splitlines()
    assert (collected, "ulimit -n allows 70" in refused) == ("2400.0 True", True)


def test_workers_do_not_inherit_the_callers_place_in_an_mpi_job(monkeypatch):
    for name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "MY_RANK"):
        monkeypatch.setenv(name, "0")
    with canter.Collector(toys.Counter, workers=1) as collector:
        assert collector.call("run", lambda env: [name for name in os.environ if name.endswith("_RANK")]) == (
            ["MY_RANK"],
        )


def test_a_factory_that_cannot_travel_says_what_to_do():
    import threading

    lock = threading.Lock()
    with pytest.raises(canter.UsageError, match="cannot be sent to a worker.*workers=0"):  # noqa: RUF043
        canter.Collector(lambda: lock and toys.Counter(), workers=1)


@pytest.mark.parametrize("kind", ["array", "frame"])
def test_a_table_reaches_all_envs_as_one_copy_and_a_write_stays_private(kind):
    import pandas

    table = np.ones((1_000_000, 8))
    held = pandas.DataFrame(table) if kind == "frame" else table

    def entry(table):
        env = toys.Counter()
        env.table = table
        return env

    def scribble(env):
        cells = getattr(env.table, "iloc", env.table)
        before = np.asarray(env.table).sum()
        cells[0, 0] += 1
        return before

    gymnasium.register(f"Table-{kind}-v0", entry)
    with canter.Collector(f"Table-{kind}-v0", env_kwargs={"table": held}, num_envs=6, workers=2) as collector:
        assert collector.call("run", scribble) == (table.size,) * 6
        assert collector.call("run", scribble) == (table.size + 1,) * 6
        if psutil.LINUX:  # Three copies and an interpreter would be far more.
            assert max(psutil.Process(pid).memory_full_info().uss for pid in collector.call("pid")) < 2 * table.nbytes
    del gymnasium.registry[f"Table-{kind}-v0"]
    assert table.sum() == table.size
