"""Returns over several seeds, beside published ones. `canter train` runs the files in `examples/settings`."""

import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import Workload

SETTINGS = Path(__file__).parents[1] / "examples" / "settings"
# CleanRL has one setting for all envs and three seeds; the Zoo tunes for each env and runs once.
PUBLISHED = {
    "ppo-acrobot": {"CleanRL": -86.4, "RL Baselines3 Zoo": -73.5},
    "ppo-lunar": {"RL Baselines3 Zoo (v2)": 242},
    "ppo-hopper": {"CleanRL (v4)": 2383, "RL Baselines3 Zoo (v3)": 2410},
    "ppo-cheetah": {"CleanRL (v4)": 1443, "RL Baselines3 Zoo (v3)": 5819},
    "dqn-cartpole": {"CleanRL": 489, "RL Baselines3 Zoo": 500},
    "dqn-lunar": {"RL Baselines3 Zoo (v2)": 154},
}


def train(settings, seed):
    """The workers are fixed, since with the seed they decide the run."""
    with tempfile.TemporaryDirectory() as out:
        flags = ["--config", settings, "--seed", seed, "--workers", 2, "--eval-episodes", 20, "--out", out, "--json"]
        command = [sys.executable, "-m", "canter", "train", *map(str, flags)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def returns(settings):
    """Of the final policy over 20 episodes, and of the last 100 training episodes. Nothing here is timed."""
    with ThreadPoolExecutor() as threads:
        runs = list(threads.map(partial(train, settings), range(3 if settings.stem == "sac-cheetah" else 5)))
    by_seed = {f"seed {seed}:": run["mean"] for seed, run in enumerate(runs)}
    training = statistics.fmean(run["mean_return"] for run in runs)
    return {"value": statistics.fmean(by_seed.values()), **by_seed, "in training": training}


WORKLOADS = {
    f"return-{file.stem}": Workload(
        "", {"canter": partial(returns, file)}, rounds=1, published=PUBLISHED.get(file.stem, {})
    )
    for file in sorted(SETTINGS.glob("*.toml"))
}
