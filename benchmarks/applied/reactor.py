"""Process control: move a stirred-tank reactor's concentration through three set points, by its cooling jacket.

pip install --no-deps pcgym==0.1.8 casadi

Shim: empty stand-ins for the solvers that this set-up never calls. The rule is a PI controller.
"""

import sys
from unittest import mock

import numpy as np

STEPS = 60


def make():
    for name in ("do_mpc", "diffrax"):
        sys.modules.setdefault(name, mock.MagicMock())
    import pcgym

    settings = {
        "model": "cstr",
        "N": STEPS,
        "tsim": 26,
        "SP": {"Ca": np.repeat([0.85, 0.9, 0.87], STEPS // 3).tolist()},
        "x0": np.array([0.8, 330, 0.85]),
        "o_space": {"low": np.array([0.7, 300, 0.8]), "high": np.array([1, 350, 0.9])},
        "a_space": {"low": np.array([295]), "high": np.array([302])},
        "r_scale": {"Ca": 1e3},
        "normalise_a": True,
        "normalise_o": True,
        "noise": True,
        "noise_percentage": 0.001,
    }
    return pcgym.make_env(settings)


class rule:
    def __init__(self, gain=50.0, rate=2.0):
        self.gain, self.rate, self.integral = gain, rate, 0.0

    def __call__(self, obs, mask=None):
        excess = 0.15 * obs[0] - 0.05 * obs[2]  # Over the set point, in mol/l. A warmer reactor uses it up.
        self.integral = np.clip(self.integral + self.rate * excess, -1, 1)
        return np.clip([self.gain * excess + self.integral], -1, 1)
