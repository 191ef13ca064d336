"""From a command to its first update on CartPole, with default settings and imports included."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from benchmarks.harness import Workload

STABLE_BASELINES = """from stable_baselines3 import PPO
model = PPO("MlpPolicy", "CartPole-v1")
model.train = lambda: print("steps", flush=True)
model.learn(1)"""


def seconds_to_first_line_of_steps(arguments, folder):
    start, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": folder}
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, cwd=folder, env=environment) as process:
        next(line for line in process.stdout if line.startswith(b"steps"))
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def start_up(arguments, runs=1):
    """canter is timed to the end of its first update, and Stable-Baselines3 only to the start of its own."""
    with tempfile.TemporaryDirectory() as folder:
        return {"value": [seconds_to_first_line_of_steps(arguments, folder) for _ in range(runs)][-1]}


OURS = ["-m", "canter", "train", "CartPole-v1", "--steps", "1"]
WORKLOADS = {
    "start-up": Workload(
        "s",
        {
            "canter": partial(start_up, OURS),
            "canter, second run": partial(start_up, OURS, runs=2),
            "Stable-Baselines3": partial(start_up, ["-c", STABLE_BASELINES]),
        },
    )
}
