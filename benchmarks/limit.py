"""The limit: one independent process per core, stepping its share of the envs in a bare loop and storing nothing."""

import itertools
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.envs import FACTORIES
from benchmarks.harness import Figures, rate

SECONDS = 0.4


@contextmanager
def limit(env: str, num_envs: int = 16) -> Iterator[Callable[[], float]]:
    """Gives a function that measures it. Between calls the processes sleep."""
    from canter.machine import usable_cores

    def measure() -> float:
        for child in children:  # They start together, so each is timed under the load of the others.
            print(file=child.stdin, flush=True)
        return sum(float(child.stdout.readline()) for child in children)

    cores, pipes = min(usable_cores(), num_envs), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "benchmarks.limit", env, str(num_envs // cores)]
    with ExitStack() as stack:
        children = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(cores)]
        for child in children:
            while child.stdout.readline() not in ("ready\n", ""):
                pass
        yield measure


def beside_the_limit(env: str, work: Callable[[], int], turns: int) -> Figures:
    """Takes short turns with the limit, since a machine's speed may drift within seconds."""
    with limit(env) as measure:
        work()
        pairs = [(rate(work, SECONDS, warm_up=False), measure()) for _ in range(turns)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return {"value": ours, "limit": theirs, "share of the limit": statistics.median(a / b for a, b in pairs)}


def bare_loop(env: str, count: int) -> None:
    from canter.envs.bypass import bypassed

    envs = [FACTORIES[env]() for _ in range(count)]
    for seed, one in enumerate(envs):
        one.reset(seed=seed)
        one.step(one.action_space.sample())
        bypassed(one)  # As canter does, so that the share measures canter alone.
    actions = itertools.cycle([[one.action_space.sample() for one in envs] for _ in range(997)])

    def work() -> int:
        for row in itertools.islice(actions, 16):
            for one, action in zip(envs, row):  # noqa: B905
                _, _, terminated, truncated, _ = one.step(action)
                if terminated or truncated:
                    one.reset()
        return 16 * count

    for _ in range(16):  # Until episodes no longer end together.
        work()
    print("ready", flush=True)
    for _ in sys.stdin:
        print(rate(work, SECONDS), flush=True)


if __name__ == "__main__":
    bare_loop(sys.argv[1], int(sys.argv[2]))
