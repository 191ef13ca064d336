"""Supply chain: order along 11 links of a network of factories, distributors and a shop, for 30 days.

pip install gym-invmgmt==0.2.1   (MIT)

No shim. Each order may be from 0 to 3,100, and demand is about 20 a day. The rule is base stock, on the quickest route.
"""

import itertools

import gymnasium
import numpy as np

LINKS = [(2, 1), (3, 1), (4, 2), (4, 3), (5, 2), (6, 2), (6, 3), (7, 4), (7, 5), (8, 5), (8, 6)]
LEADS = [5, 3, 8, 10, 9, 11, 12, 0, 1, 2, 0]
STARTS = 8 + np.cumsum([0, *LEADS])


def make():
    import gym_invmgmt  # noqa: F401

    return gymnasium.make("GymInvMgmt/MultiEchelon-v0")


def rule(obs, mask=None, shop=140, depot=220):
    backlog, stock = obs[1], obs[2:8]
    coming = [obs[start:end].sum() for start, end in itertools.pairwise(STARTS)]
    order = np.zeros(11)
    need = max(shop - (stock[0] - backlog + coming[0] + coming[1]), 0)
    order[1] = min(need, stock[2])
    order[0] = min(need - order[1], stock[1])
    order[2] = max(depot - (stock[1] - order[0] + coming[2]), 0)  # The factories start with enough for the month.
    return order
