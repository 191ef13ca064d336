"""Flight control: turn a Cessna 172 to a random heading and hold its height, in JSBSim, for a minute.

pip install jsbgym==0.4.3 jsbsim==1.3.3   (MIT; JSBSim is LGPL 2.1)

No shim. The rule is a usual autopilot: heading to bank to aileron, and height to pitch to elevator.
"""

import gymnasium
import numpy as np


def make():
    import jsbgym  # noqa: F401

    return gymnasium.make("C172-TurnHeadingControlTask-Shaping.STANDARD-NoFG-v0")


def rule(obs, mask=None, most_bank=0.9, turn=0.08, climb=0.008):
    _, pitch, roll, _, _, _, p, q, _, too_high, off_track = obs
    bank = np.clip(-turn * off_track, -most_bank, most_bank)
    nose = np.clip(-climb * too_high, -0.2, 0.2)
    return np.clip([1.5 * (bank - roll) - 0.2 * p, 3 * (pitch - nose) + 0.3 * q, 0.0], -1, 1)
