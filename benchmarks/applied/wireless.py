"""Wireless: choose the cells that serve five moving phones, from three base stations.

pip install mobile-env==2.1.0   (MIT)

No shim. An action toggles one link for each phone.
The rule keeps only the strongest link, which beat shares of 0.1 to 0.6.
"""

import gymnasium
import numpy as np


def make():
    import mobile_env  # noqa: F401

    return gymnasium.make("mobile-small-central-v0")


def rule(obs, mask=None, share=1.0):
    action = []
    for phone in obs.reshape(5, 7):
        linked, signal = phone[:3] > 0, phone[3:6]
        wanted = signal >= share
        drop, add = linked & ~wanted, wanted & ~linked
        if add[signal.argmax()] or (add.any() and not drop.any()):
            action.append(1 + np.argmax(signal * add))
        else:
            action.append(1 + np.argmax(drop) if drop.any() else 0)
    return np.array(action)
