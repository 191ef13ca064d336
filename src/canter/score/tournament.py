"""Every pair of players against each other, and a rating for each."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from canter.collect.weights import Lineup
from canter.data.group import Agent
from canter.data.ragged import Array
from canter.errors import UsageError
from canter.score.evaluation import Evaluation
from canter.score.rating import POINTS_FOR_TENFOLD_ODDS

_MEAN_RATING = 1500


class Record(NamedTuple):
    """One player's games against another, from both seats. The higher return wins."""

    wins: int
    draws: int
    losses: int


@dataclass(frozen=True)
class Tournament:
    """The outcome of `Trainer.tournament`. Print it for a table.

    Attributes:
        results: `results[a][b]` has the `wins`, `draws` and `losses` of `a` against `b`.
        ratings: On Elo's scale, with a mean of 1500, from best to worst. 400 points more means tenfold odds.
    """

    results: dict[str, dict[str, Record]]
    ratings: dict[str, float]

    def __str__(self) -> str:
        rows = [["", "rating", *self.ratings]]
        for name, rating in self.ratings.items():
            records = ("-".join(map(str, self.results[name].get(other, ()))) for other in self.ratings)
            rows.append([name, f"{rating:.0f}", *records])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "Each row's wins, draws and losses against each column."])


def play_tournament(names: Sequence[str], seats: Sequence[Agent], play: Callable[[Lineup], Evaluation]) -> Tournament:
    if len(seats) != 2:
        raise UsageError(f"A tournament needs an env with two agents, and this one has {len(seats)}.")
    counts = np.zeros((len(names), len(names), 3), int)
    for one, other in itertools.permutations(range(len(names)), 2):
        for episode in play({seats[0]: names[one], seats[1]: names[other]}).episodes:
            lead = int(np.sign(episode.returns.get(seats[0], 0.0) - episode.returns.get(seats[1], 0.0)))
            counts[one, other, 1 - lead] += 1
            counts[other, one, 1 + lead] += 1
    results = {
        name: {other: Record(*counts[a, b].tolist()) for b, other in enumerate(names) if a != b}
        for a, name in enumerate(names)
    }
    rated = zip(names, ratings(counts[..., 0] + counts[..., 1] / 2).tolist(), strict=True)
    return Tournament(results, dict(sorted(rated, key=lambda pair: -pair[1])))


def ratings(points: Array) -> Array:
    """The Bradley-Terry model's likeliest strengths, by Newton's method, from each row's points against each column.

    Each pair is given one more draw, so that a player who has never lost has a finite rating.
    """
    points = points + 0.5 * (1 - np.eye(len(points)))
    games, strengths = points + points.T, np.zeros(len(points))
    for _ in range(50):
        chance = 1 / (1 + np.exp(strengths - strengths[:, None]))
        weights = games * chance * (1 - chance)
        step = np.linalg.lstsq(np.diag(weights.sum(1)) - weights, (points - games * chance).sum(1))[0]
        strengths += step / max(1.0, abs(step).max())
    return _MEAN_RATING + POINTS_FOR_TENFOLD_ODDS * (strengths - strengths.mean()) / np.log(10)  # type: ignore[no-any-return]
