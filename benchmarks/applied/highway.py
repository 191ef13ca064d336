"""Motorway driving: choose a lane and a speed among other cars, for 30 seconds.

pip install --no-deps highway-env   (MIT)

No shim. The rule speeds up on a free lane, overtakes where it can, and otherwise slows down.
"""

import gymnasium
import numpy as np

LEFT, IDLE, RIGHT, FASTER, SLOWER = range(5)
LANES, LANE_WIDTH = 3, 1 / 3
METRES, SPEED = 200, 80  # The units of an observation's distances, and of its speeds in m/s.


def make():
    import highway_env  # noqa: F401

    return gymnasium.make("highway-fast-v0")


def rule(obs, mask=None, near=15, far=25, seconds=2.0):
    lane, cars = round(obs[0, 2] / LANE_WIDTH), obs[1:][obs[1:, 0] > 0]

    def gap(side, behind):
        """To the next car in that lane, as it will be in some seconds if it is the slower."""
        ahead, speed = (cars[np.round(cars[:, 2] / LANE_WIDTH) == side][:, [1, 3]] * [METRES, SPEED]).T
        return (ahead + seconds * np.minimum(speed, 0))[ahead > -behind].min(initial=np.inf)

    if gap(0, 0) > far:
        return FASTER
    for side, action in ((1, RIGHT), (-1, LEFT)):
        if 0 <= lane + side < LANES and gap(side, 10) > far and gap(0, 0) > near / 2:
            return action
    return SLOWER if gap(0, 0) < near else IDLE
