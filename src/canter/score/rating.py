"""One player's rating on Elo's scale, from games against others whose ratings are fixed."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from canter.data.batch import Episode
from canter.data.ragged import Array

POINTS_FOR_TENFOLD_ODDS = 400
_SLOPE = math.log(10) / POINTS_FOR_TENFOLD_ODDS


class Rating(NamedTuple):
    """With its standard error. Random play is at 0."""

    value: float
    error: float


def points(games: Sequence[Episode], rivals: Collection[str]) -> Array:
    """Of whoever played those rivals: 1 for a win, 0.5 for a draw and 0 for a loss, whatever the stakes."""
    leads = np.array(
        [
            sum(-value if game.policies[agent] in rivals else value for agent, value in game.returns.items())
            for game in games
        ]
    )
    return 0.5 + 0.5 * np.sign(leads)  # type: ignore[no-any-return]


def rating_against(theirs: Array, earned: Array) -> Rating:
    """The likeliest, from each game's rival's rating and the points earned in it.

    One draw with the strongest rival is added, so that it is finite for a player who has never lost.
    """
    theirs, total = np.append(theirs, theirs.max()), earned.sum() + 0.5
    low, high = theirs.min() - 10 * POINTS_FOR_TENFOLD_ODDS, theirs.max() + 10 * POINTS_FOR_TENFOLD_ODDS
    while high - low > 1e-6:
        chance = 1 / (1 + np.exp(_SLOPE * (theirs - (rating := (low + high) / 2))))
        low, high = (rating, high) if chance.sum() < total else (low, rating)
    return Rating(float(rating), 1 / (_SLOPE * math.sqrt(chance @ (1 - chance))))
