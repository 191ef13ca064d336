"""Players that search, which a policy never meets in training."""

import functools

import numpy as np

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
BITS = 2 ** (7 * np.arange(7) + np.arange(6)[::-1, None])  # A board as one number: 7 bits to a column, from the bottom.


@functools.cache
def noughts_values(mine, theirs):
    """The outcome of each free cell, with perfect play."""
    values = {}
    for cell in set(range(9)) - mine - theirs:
        has_won = any(set(line) <= mine | {cell} for line in LINES)
        values[cell] = 1 if has_won else -max(noughts_values(theirs, mine | {cell}).values(), default=0)
    return values


def best_of(values):
    return np.random.choice([move for move, value in values.items() if value == max(values.values())])


def perfect_noughts(obs, mask):
    return best_of(noughts_values(*(frozenset(np.flatnonzero(obs["observation"][..., at]).tolist()) for at in (0, 1))))


def has_four(board):
    return any((pairs := board & board >> gap) & pairs >> 2 * gap for gap in (1, 6, 7, 8))


def four_values(mine, theirs, plies):
    """The outcome of each open column, as far as that many moves show it. A sooner win counts for more."""
    values = {}
    for column in range(7):
        if not (both := mine | theirs) >> 7 * column + 5 & 1:
            after = mine | (both + (1 << 7 * column)) & ~both
            if has_four(after):
                return {column: plies}
            values[column] = -max(four_values(theirs, after, plies - 1).values(), default=0) if plies > 1 else 0
    return values


def search(plies, obs, mask):
    return best_of(four_values(*(int((obs["observation"][..., at] * BITS).sum()) for at in (0, 1)), plies))


def chances(policy, obs, draws=40_000):
    """Of each action, as a user gets them from `act_batch`."""
    return np.bincount(policy.act_batch(np.full(draws, obs))[0], minlength=3) / draws
