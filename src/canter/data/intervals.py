"""Confidence bounds on a mean that hold for rare events, heavy tails and few episodes.

Student's t alone has no width where an event has not been seen, and is too narrow on the side of a long tail. So each
bound here is the further of t's and a second one, which adds one episode with an extreme value to the sample and
weights all the episodes at random (Learned-Miller and Thomas, 2019). For values of 0 and 1, that second bound is
Clopper and Pearson's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEAST_EPISODES = 30
"""Fewer episodes miss an event that comes once in ten too often for any interval to allow for it."""

_TAIL = 2.0  # How far past the furthest value the added one lies, in distances of the furthest from the median.


class Sample(NamedTuple):
    """What the bounds need to know of some values. `variance` is their mean squared deviation."""

    size: int
    mean: float
    variance: float
    least: float
    median: float
    most: float
    are_flags: bool

    @classmethod
    def of(cls, values: Sequence[float]) -> "Sample":
        array = np.array(values, np.float64)
        least, median, most = np.quantile(array, [0, 0.5, 1]).tolist()
        # The mean of equal numbers must be exact, so that a policy that sits on its limit is not past it.
        mean, variance = (least, 0.0) if least == most else (float(array.mean()), float(array.var()))
        return cls(len(array), mean, variance, least, median, most, bool(np.isin(array, (0, 1)).all()))

    @property
    def error(self) -> float:
        """The standard error of the mean. One value has none that can be measured."""
        return math.sqrt(self.variance / (self.size - 1)) if self.size > 1 else math.inf

    def bound(self, side: int, confidence: float, *, trusts_symmetry: bool = False) -> float:
        """An upper bound on the true mean for a `side` of 1, and a lower bound for -1.

        Args:
            trusts_symmetry: Allow for unseen values only as far as the sample leans to that side.
        """
        from scipy.special import betaincinv, stdtrit  # Workers import this module, and have no need of SciPy.

        if self.size < 2:
            return side * math.inf
        # From here on the values are measured from the end that is opposite the bound, and towards the bound.
        near, far = ((0.0, 1.0) if self.are_flags else (self.least, self.most))[::side]
        share = min(self.size / LEAST_EPISODES, 1.0)  # A small sample shows less of a tail, and less of its symmetry.
        tail = (abs(far - self.median) - trusts_symmetry * share * abs(self.median - near)) / share
        span = abs(far - near) + (0.0 if self.are_flags else _TAIL * max(tail, 0.0))
        if not span:
            return self.mean
        mean, count = abs(self.mean - near) / span, self.size + 1
        first = (self.size * mean + 1) / count
        spread = (self.size * (self.variance / span**2 + (mean - first) ** 2) + (1 - first) ** 2) / count / (count + 1)
        # The randomly weighted mean is close to the beta distribution that has the same two moments.
        weight = first * (1 - first) / spread - 1 if spread else 0.0
        reach = float(betaincinv(first * weight, (1 - first) * weight, confidence)) if weight > 0 else 1.0
        by_t = 0.0 if self.are_flags else mean + float(stdtrit(self.size - 1, confidence)) * self.error / span
        return near + side * span * max(reach, by_t)
