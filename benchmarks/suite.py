"""`python -m benchmarks.suite ENV BUDGET SEED`: trains with nothing set, and prints what the user is handed.

A budget is a count of steps, or a time such as `2m`. A score runs from about what random play gets, at 0, to the RL
Baselines3 Zoo's PPO tuned for that env, or else the task's known best, at 1.
"""

import json
import subprocess
import sys
from functools import partial

from benchmarks.harness import Workload, seed

SUITE = {
    "Hopper-v5": (15, 2410),
    "MountainCarContinuous-v0": (0, 88),
    "MountainCar-v0": (-200, -110),
    "Taxi-v4": (-200, 7.9),
    "FrozenLake8x8-v1": (0, 0.85),
    "BipedalWalker-v3": (-100, 288),
    "LunarLander-v3": (-180, 242),
    "Walker2d-v5": (0, 3479),
    "minigrid:MiniGrid-DoorKey-8x8-v0": (0, 0.96),
    "Swimmer-v5": (0, 282),
    "HalfCheetah-v5": (-280, 5819),
    "popgym:popgym-PositionOnlyCartPoleEasy-v0": (0.1, 1),
    "Ant-v5": (-60, 1327),
    "popgym:popgym-RepeatPreviousEasy-v0": (-0.5, 1),
}
# Picked before any default was changed, and never used to choose one.
HELD_OUT = (
    "Blackjack-v1",
    "CliffWalking-v1",
    "Reacher-v5",
    "InvertedDoublePendulum-v5",
    "popgym:popgym-NoisyPositionOnlyPendulumEasy-v0",
    "minigrid:MiniGrid-LavaGapS5-v0",
)
HELD_OUT_STEPS = 200_000


def train(env, budget, seed):
    import canter

    obs_keys = ["image", "direction"] if "MiniGrid" in env else None
    with canter.Trainer(env, seed=seed, obs_keys=obs_keys) as trainer:
        summary = trainer.train(int(budget)) if budget.isdigit() else trainer.train(time=budget)
        mean = trainer.evaluate(20, best=True, max_steps=2000).mean
    figures = {"value": mean, "seconds": summary.seconds, "steps": summary.steps, "best at": summary.best_steps}
    if env in SUITE:
        floor, reference = SUITE[env]
        figures["score"] = (mean - floor) / (reference - floor)
    said = [finding.kind for finding in (*summary.findings, summary.outlook) if finding]
    said += [f"{name}={summary.choices[name].value}" for name in ("gamma", "frames") if name in summary.choices]
    return figures | {"evaluating": summary.time_shares["evaluating"]} | dict.fromkeys(said, 1)


def in_own_process(env, budget):
    command = [sys.executable, "-m", "benchmarks.suite", env, budget, str(seed())]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def workloads(prefix, envs, budget):
    names = {env: f"{prefix}-{env.rpartition(':')[2].removeprefix('popgym-').lower()}" for env in envs}
    return {name: Workload("return", {"canter": partial(in_own_process, env, budget)}) for env, name in names.items()}


WORKLOADS = workloads("suite", SUITE, "1000000") | workloads("timed", SUITE, "2m")
WORKLOADS |= workloads("unseen", HELD_OUT, str(HELD_OUT_STEPS))

if __name__ == "__main__":
    print("\n" + json.dumps(train(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
