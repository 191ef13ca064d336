"""Time to solve: seconds from the start of the process until the policy is good. `solve.py` is that process."""

import json
import os
import subprocess
import sys
import time
from functools import partial

from benchmarks.harness import Workload, seed
from benchmarks.solve import TASKS

PEER = "Stable-Baselines3"
QUICK = ("solve-cartpole", "solve-acrobot")


def seconds(library, name):
    """A run that never gets there counts with the time at which it gave up."""
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-m", "benchmarks.solve", library, name, str(seed()), str(time.time())]
    run = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    note = f"seed {seed()}{'' if run['solved'] else ' gave up at'}:"
    return {
        "value": run["seconds"],
        "from the first update": run["seconds"] - run["first update"],
        "steps": run["steps"],
        note: run["seconds"],
    }


def workload(name):
    contenders = {"canter": partial(seconds, "canter", name)}
    if name.startswith("solve"):
        contenders[PEER] = partial(seconds, "sb3", name)
    return Workload("s", contenders, slow=frozenset(() if name in QUICK else [PEER]), seeds=5, slow_rounds=2)


WORKLOADS = {name: workload(name) for name in TASKS}
