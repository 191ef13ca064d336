"""EV charging: make 20 public chargers follow a power set point through a day.

pip install ev2gym==2.0.0   (MIT)

Shims: a stand-in for pkg_resources; empty ones for the grid solver's imports, which this scenario never calls;
and it is built from the package's parent folder, since its config has relative paths.
The scenario is the package's PublicPST, with its default state and reward. The rule shares the set point among the cars
that are not full, and corrects its guess of a car's power from the meter.
"""

import contextlib
import importlib.resources
import sys
import types
from unittest import mock

import numpy as np


def find(package, name):
    return str(importlib.resources.files(package) / name)


def make():
    sys.modules.setdefault("pkg_resources", types.SimpleNamespace(resource_filename=find))
    for name in ("numba", "pandapower", "pandapower.topology", "multicopula"):
        sys.modules.setdefault(name, mock.MagicMock())
    from ev2gym.models.ev2gym_env import EV2Gym

    with contextlib.chdir(find("ev2gym", "..")):
        return EV2Gym(config_file=find("ev2gym", "example_config_files/PublicPST.yaml"))


class rule:
    def __init__(self, kw=9.0, rate=0.3):
        self.kw, self.rate, self.asked = kw, rate, 0.0

    def __call__(self, obs, mask=None):
        if self.asked > 0.5:
            self.kw += self.rate * (np.clip(obs[2] / self.asked, 3, 12) - self.kw)
        waiting = obs[3::3] == 0.5
        action = waiting * min(obs[1] / (self.kw * max(waiting.sum(), 1)), 1.0)
        self.asked = action.sum()
        return action
