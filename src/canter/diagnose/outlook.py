"""Where a run stands at its end: whether it has stalled, declined, levelled off or is still improving."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from canter.diagnose.findings import Finding

_PARTS, _MOST_POINTS, _FIRST_EPISODES, _LEAST_EPISODES = 5, 400, 16, 4
_SMALL_SHARE, _SMALL_DEVIATIONS = 0.03, 0.1  # A change that is below either does not matter.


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

    def outlook(self) -> Finding | None:
        """It compares the fifths of the run. None if some of them have too few episodes."""
        if len(self._first) < _FIRST_EPISODES:
            return None
        edges = np.linspace(self._points[0].steps, self._points[-1].steps, _PARTS + 1)[1:-1]
        fifths = [[point for point in self._points if edges.searchsorted(point.steps) == at] for at in range(_PARTS)]
        if any(sum(point.episodes for point in points) < _LEAST_EPISODES for points in fifths):
            return None
        parts, first = list(map(_pooled, fifths)), _point(0, self._first)
        *_, third, before, last = parts
        peak = max(parts, key=lambda part: part.mean)
        if self._is_new and not _is_above(peak, first):
            message = (
                f"The return is {last.mean:.4g}, and no fifth of the run was clearly above the first {first.mean:.4g}."
            )
            is_constant = not any(part.variance or part.mean != first.mean for part in parts)
            advice = "Every episode had that return. Reward progress, or start some episodes near the goal."
            return Finding("stalled", message, advice if is_constant else "")
        gained = peak.mean - first.mean if self._is_new else max(peak.mean - first.mean, abs(peak.mean))
        if _is_above(peak, last, gained / 4):
            message = (
                f"The return has fallen from {peak.mean:.4g}, at about {peak.steps:,.0f} steps, to {last.mean:.4g}."
            )
            return Finding("declined", message, "Evaluate the last weights before you use them.")
        # Random play may be so bad that the whole gain dwarfs what is left, so the return's own size counts too.
        small = max(_SMALL_SHARE * min(gained, abs(last.mean)), _SMALL_DEVIATIONS * math.sqrt(last.variance))
        rise, error = last.mean - before.mean, _error(last, before)
        if _is_above(last, before, small / 3, errors=2):
            return _still_improving("fifth", before, last)
        if abs(rise) + 2 * error <= small:
            return _levelled_off("fifth", before, last)
        if _is_above(last, third, small, errors=2):
            return _still_improving("two fifths", third, last)
        if abs(last.mean - third.mean) + 2 * _error(last, third) <= 2 * small:
            return _levelled_off("two fifths", third, last)
        message = (
            f"The return is {last.mean:.4g}. In the last fifth of the run it changed by {_change(rise, error)}, "
            "which does not show whether it has levelled off."
        )
        return Finding("unclear", message, "")


def _still_improving(span: str, before: Point, last: Point) -> Finding:
    message = f"In the last {span} of the run, the return rose from {before.mean:.4g} to {last.mean:.4g}."
    return Finding("still_improving", message, "Resume it with a larger budget.")


def _levelled_off(span: str, before: Point, last: Point) -> Finding:
    change = _change(last.mean - before.mean, _error(last, before))
    message = f"The return is {last.mean:.4g}. In the last {span} of the run it changed by {change}."
    return Finding("levelled_off", message, "")


def _change(rise: float, error: float) -> str:
    return f"{rise:+.2g}" + (f" ± {2 * error:.2g}" if error else "")


def _point(steps: int, returns: Sequence[float]) -> Point:
    return Point(steps, len(returns), statistics.fmean(returns), float(np.var(returns)))


def _pooled(points: Sequence[Point]) -> Point:
    steps, counts, means, variances = np.transpose(points)
    mean = np.average(means, weights=counts)
    return Point(steps[-1], counts.sum(), mean, np.average(variances + (means - mean) ** 2, weights=counts))


def _error(one: Point, other: Point) -> float:
    return math.sqrt(one.variance / one.episodes + other.variance / other.episodes)


def _is_above(one: Point, other: Point, least: float = 0.0, errors: float = 3) -> bool:
    """By that many standard errors, and by `least`."""
    return one.mean - other.mean > max(errors * _error(one, other), least, 1e-9 * abs(other.mean))
