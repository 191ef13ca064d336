"""Import time, a worker's memory, the time to build many envs, and whether a long run stays flat."""

import statistics
import subprocess
import sys
import time
from functools import partial

import psutil

import canter
from benchmarks.harness import Workload

BARE = """import gymnasium, psutil
envs = [gymnasium.make("LunarLander-v3") for _ in range(8)]
for env in envs:
    env.reset()
    env.step(0)
print(psutil.Process().memory_info().rss)"""


def python(program):
    return subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.splitlines()[-1]


def import_time(statement):
    program = f"import time\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    return {"value": 1000 * statistics.median(float(python(program)) for _ in range(3))}


def worker_memory():
    with canter.Collector("LunarLander-v3", num_envs=16, workers=2) as collector:
        collector.set_policy(canter.Policy(collector.observation_space, collector.action_space))
        for _ in range(3):
            collector.collect(1024)
        return {"value": max(child.memory_info().rss for child in psutil.Process().children()) / 1e6}


def long_run():
    """The last tenth of 5M steps against the second tenth."""
    me, clock, memory = psutil.Process(), [], []

    def note(trainer, progress):
        clock.append(time.perf_counter())
        if progress.rounds % 8 == 0:
            memory.append(sum(process.memory_info().rss for process in (me, *me.children())) / 1e6)

    with canter.Trainer("CartPole-v1", canter.PPO(rollout_steps=512, epochs=2)) as trainer:
        trainer.train(5_000_000, note)
    rounds = [later - earlier for earlier, later in zip(clock, clock[1:], strict=False)]  # noqa: RUF007

    def tenth(values, number):
        return statistics.median(values[len(values) * number // 10 : len(values) * (number + 1) // 10])

    return {"value": tenth(rounds, 9) / tenth(rounds, 1), "MB early": tenth(memory, 1), "MB late": tenth(memory, 9)}


def build_seconds(num_envs):
    canter.Collector("CartPole-v1", num_envs=10, workers=0).close()  # Imports.
    start = time.perf_counter()
    with canter.Collector("CartPole-v1", num_envs=num_envs, workers=0):
        return {"value": time.perf_counter() - start}


IMPORTS = {
    "canter": "import canter",
    "gymnasium": "import gymnasium",
    "canter.Collector": "from canter import Collector",
}
WORKLOADS = {
    "import": Workload("ms", {name: partial(import_time, statement) for name, statement in IMPORTS.items()}),
    "worker-memory": Workload(
        "MB", {"canter": worker_memory, "bare process": lambda: {"value": float(python(BARE)) / 1e6}}
    ),
    "build-envs": Workload("s", {"canter": partial(build_seconds, 10_000), "1,000 envs": partial(build_seconds, 1000)}),
    "long-run": Workload("× time per round", {"canter": long_run}, rounds=1),
}
