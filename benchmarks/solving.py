"""Time to solve: seconds from the start of the process until the policy is good. `solve.py` is that process."""

import json
import os
import subprocess
import sys
import time
from functools import partial

from benchmarks.compare import speedup
from benchmarks.harness import Workload, seed
from benchmarks.solve import TASKS

PEER = "Stable-Baselines3"
FROM_FIRST_UPDATE = "from the first update"


def seconds(library, name):
    """A run that never gets there counts with the time at which it gave up."""
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-m", "benchmarks.solve", library, name, str(seed()), str(time.time())]
    run = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    note = f"seed {seed()}{'' if run['solved'] else ' gave up at'}:"
    return {
        "value": run["seconds"],
        FROM_FIRST_UPDATE: run["seconds"] - run["first update"],
        "steps": run["steps"],
        note: run["seconds"],
    }


def workload(name):
    contenders = {"canter": partial(seconds, "canter", name)}
    if name.startswith("solve"):
        contenders[PEER] = partial(seconds, "sb3", name)
    rounds = 1 if name == "solve-cheetah" else 3
    return Workload("s", contenders, slow=frozenset([PEER]), seeds=10, slow_rounds=rounds)


def comparison(results, other):
    """Gives lines that compare canter with another checkout from the first update on. `results` are by workload."""
    ours, theirs = (
        {name: [run[FROM_FIRST_UPDATE] for run in runs[who]] for name, runs in results.items() if name in TASKS}
        for who in ("canter", other)
    )
    groups = {name: [name] for name in ours} | ({"all of these": list(ours)} if len(ours) > 1 else {})
    for label, names in groups.items():
        ratio = speedup([theirs[name] for name in names], [ours[name] for name in names])
        yield f"{label}: from the first update, canter is {ratio} times as fast as {other}."


WORKLOADS = {name: workload(name) for name in TASKS}
