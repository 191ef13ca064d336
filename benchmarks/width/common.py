"""What the `width-*` workloads share."""

import statistics
import subprocess
import sys
import time

import gymnasium

SIZES = {"small": (8, (64, 64)), "large": (400, (512, 512))}
"""The numbers in an observation, and the hidden layers."""


class Noise(gymnasium.Env):
    """It costs next to nothing, and its episodes last 200 steps."""

    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, size=8):
        self.observation_space = gymnasium.spaces.Box(-1, 1, (size,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observation(), {}

    def step(self, action):
        self._steps += 1
        return self._observation(), float(action == 0), False, self._steps == 200, {}

    def _observation(self):
        return self.np_random.random(self.observation_space.shape, "float32")


NOISE = f"{__name__}:Noise"


def seconds(work, times=3):
    """Gives the median of that many calls, after one that is not timed."""
    work()
    spent = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        spent.append(time.perf_counter() - start)
    return statistics.median(spent)


def python_seconds(*arguments, times=1):
    """Times a whole process."""
    command = [sys.executable, *map(str, arguments)]
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True), times)


def command_seconds(*arguments):
    return python_seconds("-m", "canter", *arguments)
