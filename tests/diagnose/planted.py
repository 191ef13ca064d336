"""Small envs that are slow on every step, each for another reason. The line at fault ends in `# here`."""

import copy
import json
import logging
import os
import tempfile
import time

import gymnasium
import numpy as np
import toy_games
from gymnasium import spaces


class Sound(gymnasium.Env):
    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.begin()
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.work()
        self.steps += 1
        obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return obs, float(action), False, self.steps == 20, {}

    def begin(self):
        pass

    def work(self):
        pass


class Copies(Sound):
    orders = tuple({"id": number, "items": [number]} for number in range(50))

    def work(self):
        self.backup = copy.deepcopy(self.orders)  # here


class Indexes(Sound):
    def __init__(self):
        import pandas as pd

        self.table = pd.DataFrame({"price": np.arange(100.0), "day": np.arange(100)})

    def work(self):
        self.price = self.table.iloc[self.steps]["price"]  # here


class Clips(Sound):
    def work(self):
        for number in range(40):
            self.level = np.clip(number / 10, 0.0, 1.0)  # here


class TakesSines(Sound):
    def work(self):
        for angle in range(60):
            self.level = np.maximum(np.sin(angle), np.cos(angle))  # here


class Sleeps(Sound):
    def work(self):
        time.sleep(0.0005)  # here


class Prints(Sound):
    def work(self):
        with open(os.devnull, "w") as sink:
            for _ in range(10):
                print(*range(100), file=sink, flush=True)  # here


class Logs(Sound):
    def __init__(self):
        self.log = logging.Logger("planted")
        self.log.addHandler(logging.FileHandler(os.devnull))

    def work(self):
        for number in range(10):
            self.log.warning("order %d", number)  # here


class Loads(Sound):
    def __init__(self):
        self.file = tempfile.TemporaryFile("w+")  # noqa: SIM115
        json.dump(list(range(50_000)), self.file)

    def begin(self):
        self.file.seek(0)
        self.table = json.load(self.file)  # here


class Multiplies(Sound):
    """The line calls nothing, so a sampler that uses signals would blame a later one."""

    matrix = np.ones((150, 150))

    def work(self):
        self.square = self.matrix @ self.matrix  # here


class Searches(Sound):
    def work(self):
        self.best = max(index * index % 17 for index in range(2000))  # here


class Saves(Sound):
    """Only one step in 200 is slow."""

    life = 0

    def work(self):
        self.life += 1
        if self.life % 200 == 0:
            self.digits = sorted(range(400_000), key=str)  # here


class Draws(Sound):
    def work(self):
        self.render()

    def render(self):
        self.frame = np.full((400, 400, 3), self.steps) * 2  # here


class Stares(toy_games.Nim):
    def observe(self, agent):
        sorted(range(5000), key=abs)  # here
        return super().observe(agent)


def spin(seconds):
    """Works for that long, in compiled code."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(500))


class Thirds(Sound):
    def work(self):
        spin(0.0006)


class Toll(gymnasium.Wrapper):
    def step(self, action):
        spin(0.0003)
        return super().step(action)


PATTERNS = {
    Copies: "deepcopy",
    Indexes: "pandas_in_step",
    Clips: "numpy_on_scalars",
    TakesSines: "numpy_on_scalars",
    Sleeps: "waits_on_io",
    Prints: "printing",
    Logs: "printing",
    Loads: "loads_in_reset",
    Draws: "rendering",
    Multiplies: None,
    Searches: None,
    Saves: None,
    Stares: None,
}
