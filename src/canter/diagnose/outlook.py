"""Where a run stands at its end: whether it has stalled, declined, levelled off or is still improving."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from canter.diagnose.findings import Finding

_PARTS, _MOST_POINTS, _FIRST_EPISODES, _LEAST_EPISODES = 5, 400, 16, 4


class Point(NamedTuple):
    """The returns of some episodes, up to a step count."""

    steps: int
    episodes: int
    mean: float
    variance: float


class Curve:
    """The returns of a run's episodes along its steps, in a bounded number of points.

    Args:
        is_new: False for a run that was loaded, whose first returns were not those of an untrained policy.
    """

    def __init__(self, is_new: bool) -> None:
        self._is_new, self._first = is_new, list[float]()
        self._points: list[Point] = []

    def add(self, steps: int, returns: Sequence[float]) -> None:
        if len(self._first) < _FIRST_EPISODES:
            self._first += returns
        if returns:
            self._points.append(_point(steps, returns))
        if len(self._points) > _MOST_POINTS:
            self._points = [_pooled(self._points[at : at + 2]) for at in range(0, len(self._points), 2)]

    def outlook(self, *, has_past: bool, horizon: float, length: float) -> Finding | None:
        """It compares the fifths of the run. None if some of them have too few episodes.

        Args:
            has_past: Whether the network has memory or frames.
            horizon: How many steps ahead the discount looks.
            length: Of the last episodes.
        """
        if len(self._first) < _FIRST_EPISODES:
            return None
        edges = np.linspace(self._points[0].steps, self._points[-1].steps, _PARTS + 1)[1:-1]
        fifths = [[point for point in self._points if edges.searchsorted(point.steps) == at] for at in range(_PARTS)]
        if any(sum(point.episodes for point in points) < _LEAST_EPISODES for points in fifths):
            return None
        parts, first = list(map(_pooled, fifths)), _point(0, self._first)
        *_, before, last = parts
        peak = max(parts, key=lambda part: part.mean)
        if self._is_new and not _is_above(peak, first):
            advice = "Reward progress towards the goal, or start some episodes near it."
            if not has_past and any(part.variance for part in parts):
                advice = "If the observation hides something that matters, set memory=64. Otherwise, train for longer."
            return Finding(
                "stalled", f"The return is {last.mean:.4g}, no better than the {first.mean:.4g} at first.", advice
            )
        gained = peak.mean - first.mean if self._is_new else max(peak.mean - first.mean, abs(peak.mean))
        if _is_above(peak, last, gained / 4):
            message = (
                f"The return has fallen from {peak.mean:.4g}, at about {peak.steps:,.0f} steps, to {last.mean:.4g}."
            )
            return Finding("declined", message, "Train again with a third of the learning_rate.")
        if _is_above(last, before, gained / 30, errors=2):
            message = f"In the last fifth of the run, the return rose from {before.mean:.4g} to {last.mean:.4g}."
            return Finding("still_improving", message, "Resume it with twice the budget.")
        advice = "If that is too low, try another seed, or search for settings with canter tune."
        if length > 3 * horizon:
            advice = f"If that is too low, look further ahead than {horizon:.0f} steps: set gamma={1 - 1 / length:.4g}."
        return Finding("levelled_off", f"The return has levelled off at {last.mean:.4g}.", advice)


def _point(steps: int, returns: Sequence[float]) -> Point:
    return Point(steps, len(returns), statistics.fmean(returns), float(np.var(returns)))


def _pooled(points: Sequence[Point]) -> Point:
    steps, counts, means, variances = np.transpose(points)
    mean = np.average(means, weights=counts)
    return Point(steps[-1], counts.sum(), mean, np.average(variances + (means - mean) ** 2, weights=counts))


def _is_above(one: Point, other: Point, least: float = 0.0, errors: float = 3) -> bool:
    """By that many standard errors, and by `least`."""
    error = math.sqrt(one.variance / one.episodes + other.variance / other.episodes)
    return one.mean - other.mean > max(errors * error, least, 1e-9 * abs(other.mean))
