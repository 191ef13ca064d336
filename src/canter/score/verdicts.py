"""What some episodes show about a policy beside a baseline."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from canter.data.intervals import LEAST_EPISODES, Sample

_CONFIDENCE = 0.975  # On each side.


def standard_error(values: Sequence[float]) -> float:
    """Of their mean. One value has none that can be measured."""
    if len(values) < 2:
        return math.inf
    mean = statistics.fmean(values)
    return math.sqrt(statistics.fmean([(value - mean) * (value - mean) for value in values]) / (len(values) - 1))


class Difference(NamedTuple):
    """The mean of a policy's score less a baseline's, with its 95% interval.

    Attributes:
        measure: What was compared: `"return"`, or the info key `best_by`.
        minimize: Whether a lower value is the better.
        is_paired: Whether the two played the same episodes. If they did not, the interval does not count on it.
    """

    mean: float
    low: float
    high: float
    measure: str = "return"
    minimize: bool = False
    is_paired: bool = True

    @classmethod
    def between(
        cls, ours: Sequence[float], theirs: Sequence[float], measure: str, *, minimize: bool, is_paired: bool
    ) -> "Difference":
        """From one score of each for every seed.

        A few episodes may all miss a rare, large loss. So as with a constraint, a verdict in the policy's favour takes
        `LEAST_EPISODES`.
        """
        differences = [one - other for one, other in zip(ours, theirs, strict=True)]
        if not all(map(math.isfinite, differences)):
            return cls(math.nan, -math.inf, math.inf, measure, minimize, is_paired)
        sample = Sample.of(differences)._replace(are_flags=False)
        if not is_paired:
            variance = Sample.of(ours).variance + Sample.of(theirs).variance
            sample = sample._replace(variance=max(sample.variance, variance))
        low, high = (sample.bound(side, _CONFIDENCE, trusts_symmetry=True) for side in (-1, 1))
        if sample.size < LEAST_EPISODES:
            low = low if minimize and sample.variance else -math.inf
            high = high if not minimize and sample.variance else math.inf
        return cls(sample.mean, low, high, measure, minimize, is_paired)

    @property
    def verdict(self) -> Literal["better", "worse", "no clear difference"]:
        if self.low <= 0 <= self.high:
            return "no clear difference"
        return "better" if (self.low > 0) != self.minimize else "worse"

    def __str__(self) -> str:
        if math.isnan(self.mean):
            return f"{self.verdict}, since some episodes ended with no number for {self.measure}"
        interval = f"{'' if self.is_paired else 'unpaired '}95% interval {self.low:+.4g} to {self.high:+.4g}"
        if math.isinf(self.high - self.low) and self.verdict != "worse":
            interval = f"an interval takes {LEAST_EPISODES} episodes"
        return f"{self.verdict}, {self.mean:+.4g} in {self.measure} ({interval})"
