"""The limit: one independent process per core, stepping its share of the envs in a bare loop and storing nothing."""

import itertools
import subprocess
import sys

from benchmarks.envs import FACTORIES
from benchmarks.harness import Figures, rate


def limit(env: str, num_envs: int = 16) -> Figures:
    from canter.workers.cores import usable_cores

    cores = min(usable_cores(), num_envs)
    command = [sys.executable, "-m", "benchmarks.limit", env, str(num_envs // cores)]
    children = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(cores)
    ]
    for child in children:
        while child.stdout.readline() not in ("ready\n", ""):
            pass
    for child in children:  # They start together, so each is timed under the load of the others.
        child.stdin.close()
    return {"value": sum(float(child.stdout.read()) for child in children)}


def bare_loop(env: str, count: int) -> float:
    envs = [FACTORIES[env]() for _ in range(count)]
    for seed, one in enumerate(envs):
        one.reset(seed=seed)
    actions = itertools.cycle([[one.action_space.sample() for one in envs] for _ in range(997)])

    def work() -> int:
        for row in itertools.islice(actions, 16):
            for one, action in zip(envs, row):  # noqa: B905
                _, _, terminated, truncated, _ = one.step(action)
                if terminated or truncated:
                    one.reset()
        return 16 * count

    print("ready", flush=True)
    sys.stdin.read()
    return rate(work)


if __name__ == "__main__":
    print(bare_loop(sys.argv[1], int(sys.argv[2])))
