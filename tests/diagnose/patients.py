"""Envs with planted faults. The line at fault ends in `# here`."""

import hashlib
import socket
import sys
import threading
import time

import numpy as np
import pettingzoo
from gymnasium import spaces
from toys import Counter

HOARD = []


class Patient(Counter):
    def __init__(self):
        super().__init__(200)
        self.history = []


class RereadsItsEpisode(Patient):
    def reset(self, *, seed=None, options=None):
        self.history, self.length = [], 20_000
        return super().reset(seed=seed)

    def pay(self, action):
        self.history.append(0.5)
        return sum(x * x for x in self.history)  # here


class RereadsItsLife(Patient):
    def pay(self, action):
        self.history.append(-self.lifetime)
        return float(np.median(self.history) > 0)  # here


class PausesOnceWhenProfiled(RereadsItsLife):
    """As if the machine were taken away for a moment, on an innocent line."""

    paused = False

    def pay(self, action):
        if sys.gettrace() and not type(self).paused:
            type(self).paused = True
            time.sleep(0.25)
        return super().pay(action)


class KeepsFrames(Patient):
    def pay(self, action):
        self.history.append(b"x" * (1500 + self.count))  # here
        return 0.0


class KeepsFramesGlobally(Patient):
    def pay(self, action):
        HOARD.append(np.ones(200))  # here
        return 0.0


class SleepsInReset(Patient):
    def reset(self, *, seed=None, options=None):
        time.sleep(0.03)  # here
        return super().reset(seed=seed)


class RebuildsInReset(Patient):
    def reset(self, *, seed=None, options=None):
        self.map = np.sort(np.sin(np.arange(1e6)))  # here
        return super().reset(seed=seed)


class OneIsSlow(Patient):
    def pay(self, action):
        return float(sum(range(50_000)) if self.np_random_seed == 2 else 0)  # here


class Stalls(Patient):
    def pay(self, action):
        if self.lifetime % 300 == 0:
            time.sleep(0.04)  # here
        return 0.0


class StallsSeldom(Patient):
    """Thousands of ordinary steps come between two stalls."""

    def pay(self, action):
        if self.lifetime % 2000 == 0:
            time.sleep(0.25)  # here
        return float(action)


class StallsUnlessProfiled(Stalls):
    def pay(self, action):
        return float(action) + (0.0 if sys.gettrace() else super().pay(action))


class PictureInInfo(Patient):
    def info(self):
        return {"score": 1, "picture": np.zeros((200, 200, 3), np.uint8)}


class LogInInfo(Patient):
    def info(self):
        return {"log": [{"order": k, "price": 0.5 * k} for k in range(4000)]}


class WideBlas(Patient):
    def pay(self, action):
        if self.lifetime == 1:
            import threadpoolctl

            threadpoolctl.threadpool_limits(4)
        return float((np.ones((300, 300)) @ np.ones((300, 300)))[0, 0])


class BusyThreads(Patient):
    def __init__(self):
        super().__init__()
        for _ in range(2):
            threading.Thread(target=self.churn, daemon=True).start()

    def churn(self):
        while True:
            hashlib.sha256(bytes(1 << 22))


class Sleeps(Patient):
    def pay(self, action):
        time.sleep(0.003)  # here
        return 0.0


class AsksAServer(Patient):
    def __init__(self):
        super().__init__()
        self.ours, theirs = socket.socketpair()
        threading.Thread(target=self.serve, args=[theirs], daemon=True).start()

    def serve(self, theirs):
        while theirs.recv(1):
            time.sleep(0.005)
            theirs.send(b"1")

    def pay(self, action):
        self.ours.send(b"?")
        return float(self.ours.recv(1))  # here


class PaddedRows(Patient):
    observation_space = spaces.Box(0, 1, (100, 10))

    def observe(self):
        return np.float32(np.arange(1000).reshape(100, 10) < 10 * self.np_random.integers(9))


class PaddedVector(Patient):
    observation_space = spaces.Box(0, 9, (2048,), np.int32)

    def observe(self):
        return np.int32(np.arange(2048) < self.count)


class OneHot(Patient):
    observation_space = spaces.Box(0, 1, (2048,))

    def pay(self, action):
        return float(action)

    def observe(self):
        return np.float32(np.arange(2048) == self.count)


class OutOfBounds(Patient):
    observation_space = spaces.Box(0, 100, (1,))


class NotANumber(Patient):
    def pay(self, action):
        return np.nan if self.count == 150 else 0.0


class Unseeded(Patient):
    def observe(self):
        return np.float32([np.random.random()])


class WrongShape(Patient):
    observation_space = spaces.Box(0, 1, (2,))


class Crowds(Patient):
    """Every two steps one of its sets swells fivefold, up to a limit."""

    def __init__(self, sets):
        super().__init__()
        self.observation_space = spaces.Tuple([spaces.Sequence(spaces.Box(0, 1, (1,)), stack=True)] * sets)

    def observe(self):
        sets = len(self.observation_space)
        sizes = [5 ** (min(self.lifetime // 2 + k, 4 * sets) // sets) for k in range(sets)]
        return tuple(np.zeros((size, 1), np.float32) for size in sizes)


FORGETFUL = {"rollout_steps": 2, "warmup_steps": 0, "buffer_size": 2, "minibatch_size": 2}


class Throng(pettingzoo.ParallelEnv):
    """Healthy. All but one of its agents leave after the first step, so that step is far longer than the others."""

    def __init__(self):
        self.possible_agents = list(range(3000))

    def observation_space(self, agent):
        return Counter.observation_space

    def action_space(self, agent):
        return Counter.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.count = self.possible_agents, 0
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        self.count += 1
        for _ in actions:
            sum(range(500))
        self.agents = [0] if self.count < 50 else []
        return dict.fromkeys(actions, np.float32([self.count])), {0: float(actions[0])}, {}, {}, {}
