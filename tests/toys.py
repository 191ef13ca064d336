"""Small real envs for the tests. Workers import this module, so it must stay light."""

import copy
import ctypes
import faulthandler
import os
import random
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-np.inf, np.inf, (1,))
TAXI = "Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3"
IS_WINDOWS = sys.platform == "win32"
KILL = signal.SIGTERM if IS_WINDOWS else signal.SIGKILL


class Counter(gymnasium.Env):
    """Shows how many steps its episode has taken, pays that much, and ends at `length`."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def __init__(self, length=3, ends="terminated"):
        self.length, self.ends, self.lifetime = length, ends, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        self.lifetime += 1
        over = self.count == self.length
        return (
            self.observe(),
            self.pay(action),
            over and self.ends != "truncated",
            over and self.ends != "terminated",
            self.info(),
        )

    def observe(self):
        return np.float32([self.count])

    def pay(self, action):
        return float(self.count)

    def info(self):
        return {}

    def pid(self):
        return os.getpid()

    def run(self, function):
        return function(self)


def toy(length=3, ends="terminated", **parts):
    """A factory of `Counter`s with some attributes or methods replaced."""
    return lambda: type("Toy", (Counter,), parts)(length, ends)


class Ledger(Counter):
    """Its info has its profit so far, which is its level times the steps taken, and a note."""

    def __init__(self, level=1, length=3):
        super().__init__(length)
        self.level = level

    def info(self):
        return {"profit": self.level * self.count, "note": "=1+1", "is_success": self.count == self.length}


class Picky(Exception):
    """Its `__init__` takes other arguments than it passes on, so it does not unpickle."""

    def __init__(self, code, detail):
        super().__init__(f"code {code}: {detail}")
        self.code = code


def stuck_here():
    time.sleep(1000)


def fail(how):
    if how == "raise":
        raise Picky(7, "planted")
    if how == "kill":
        os.kill(os.getpid(), KILL)
    if how == "segfault":
        faulthandler._read_null() if IS_WINDOWS else ctypes.string_at(0)  # There, ctypes turns a crash into an OSError.
    if how == "exit":
        sys.exit(3)
    if how == "hang_in_c":
        # PyDLL keeps the interpreter's lock.
        ctypes.PyDLL("kernel32").Sleep(10**6) if IS_WINDOWS else ctypes.PyDLL(None).sleep(1000)
    stuck_here()


class Faulty(Counter):
    """Fails in `where`, at that step of its life. Given a `fuse`, a file, it fails only while that is missing."""

    def __init__(self, how, where="step", at=5, fuse=None, length=100):
        super().__init__(length)
        self.how, self.where, self.at, self.fuse = how, where, at, fuse
        self.trip("constructor")

    def trip(self, where):
        if where == self.where and not (self.fuse and os.path.exists(self.fuse)):
            if self.fuse:
                open(self.fuse, "w").close()
            fail(self.how)

    def reset(self, *, seed=None, options=None):
        self.trip("reset")
        return super().reset(seed=seed)

    def step(self, action):
        if self.lifetime + 1 == self.at:
            self.trip("step")
        return super().step(action)


class Parent(Counter):
    """Starts a process of its own, as a simulator would."""

    def __init__(self):
        super().__init__()
        self.child = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(1000)"]).pid


class Lonely(Counter):
    """Allows one instance per process."""

    def __init__(self):
        super().__init__()
        if os.environ.get("LONELY") == str(os.getpid()):
            raise RuntimeError("the simulator is already running")
        os.environ["LONELY"] = str(os.getpid())


class Superstitious(Counter):
    """Draws on the global generators, and only in `step`."""

    def pay(self, action):
        return np.random.random() + random.random()


class InPlace(Counter):
    """Returns the same array and the same info every time."""

    def __init__(self):
        super().__init__()
        self.obs, self.notes = np.zeros(1, np.float32), {"count": 0, "history": [0]}

    def observe(self):
        self.obs[0] = self.count
        return self.obs

    def info(self):
        self.notes["count"] = self.notes["history"][0] = self.count
        return self.notes


class Sampling(gymnasium.Env):
    """Shows random values of any space, and reports its actions and other things in its info."""

    def __init__(self, observation_space, action_space, infos=True):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.infos, self.dial = infos, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {"options": repr(options), "dial": self.dial} if self.infos else {}

    def step(self, action):
        rng = self.np_random
        every = {
            "action": repr(action),
            "float": rng.random(),
            "int": int(rng.integers(9)),
            "single": np.float32(rng.random()),
            "flag": bool(rng.integers(2)),
            "numpy_flag": np.bool_(rng.integers(2)),
            "array": rng.random(2),
            "nested": {"deep": rng.random()},
        }
        keys = [[], ["float", "int", "single", "flag"], list(every)][rng.integers(3)] if self.infos else []
        info = {key: every[key] for key in keys if len(keys) < 5 or rng.random() < 0.7}
        return self.observation_space.sample(), rng.normal(), rng.random() < 0.2, rng.random() < 0.1, info

    def turn(self, by=1):
        self.dial += by
        return self.dial


class Quiz(gymnasium.Env):
    """One-step episodes: `ask(rng)` gives an observation and an answer, and `mark(action, answer)` the reward."""

    def __init__(self, observation_space, action_space, ask, mark=lambda action, answer: float(action == answer)):
        self.observation_space, self.action_space, self.ask, self.mark = observation_space, action_space, ask, mark

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs, self.answer = self.ask(self.np_random)
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.obs, self.mark(action, self.answer), True, False, {}


class OneLegal(gymnasium.Env):
    """Of many actions one is legal, or none. It says which in its observation, its info, or by a method."""

    def __init__(self, source, actions=1400, legal=1):
        self.source, self.legal, self.action_space = source, legal, spaces.Discrete(actions)
        with_mask = spaces.Dict({"x": UNIT, "action_mask": spaces.MultiBinary(actions)})
        self.observation_space = with_mask if source == "observation" else UNIT
        if source == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show()

    def step(self, action):
        assert self.mask[action], "an illegal action"
        self.steps += 1
        obs, info = self.show()
        return obs, 1.0, False, self.steps == 5, info

    def show(self):
        self.mask = np.zeros(self.action_space.n, np.int8)
        self.mask[self.np_random.integers(len(self.mask), size=self.legal)] = 1
        obs = {"x": np.float32([1]), "action_mask": self.mask} if self.source == "observation" else np.float32([1])
        return obs, {"action_mask": self.mask} if self.source == "info" else {}


class Recall(gymnasium.Env):
    """Shows a cue among entities or in a picture, then three blanks, then wants it back. One action is masked."""

    observation_space = spaces.Dict(
        {
            "picture": spaces.Box(0, 255, (8, 8, 1), np.uint8),
            "entities": spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
            "action_mask": spaces.MultiBinary(3),
        }
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = self.np_random.integers(2), 0
        picture, entities = np.zeros((8, 8, 1), np.uint8), np.zeros((0, 2), np.float32)
        if self.np_random.integers(2):
            picture[4 * self.cue : 4 * self.cue + 4] = 255
        else:
            entities = np.eye(2, dtype=np.float32)[[self.cue] * self.np_random.integers(1, 4)]
        return {"picture": picture, "entities": entities, "action_mask": np.int8([1, 1, 0])}, {}

    def step(self, action):
        assert action != 2
        self.steps += 1
        blank = {"picture": np.zeros((8, 8, 1), np.uint8), "entities": [], "action_mask": np.int8([1, 1, 0])}
        return blank, float(self.steps == 3 and action == self.cue), self.steps == 3, False, {}


def throw(error):
    """`raise`, for a lambda."""
    raise error


def without_velocity(name):
    """CartPole or Pendulum, showing its positions alone."""
    kept = {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1]}[name]
    space = spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make(name), lambda obs: obs[kept], space)


class Echo(gymnasium.Env):
    """Shows a random card at each step, and pays for naming the one of `lag` steps ago or, given None, the first."""

    observation_space = action_space = spaces.Discrete(3)

    def __init__(self, lag=2, length=24):
        self.lag, self.length = lag, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cards = [self.np_random.integers(3)]
        return self.cards[0], {}

    def step(self, action):
        wanted = self.cards[0 if self.lag is None else max(len(self.cards) - 1 - self.lag, 0)]
        self.cards.append(self.np_random.integers(3))
        return self.cards[-1], float(action == wanted), len(self.cards) > self.length, False, {}


class Slow(gymnasium.Wrapper):
    """Sleeps in each step."""

    def __init__(self, name, seconds=0.002):
        super().__init__(gymnasium.make(name))
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Turnstile(gymnasium.Env):
    """Ends, and pays, once both actions have been taken. All looks alike, so the likeliest action never ends it."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.taken = []
        return np.float32([0]), {}

    def step(self, action):
        self.taken.append(action)
        is_through = len(set(self.taken)) == 2
        return np.float32([0]), float(is_through), is_through, len(self.taken) == 30, {}
