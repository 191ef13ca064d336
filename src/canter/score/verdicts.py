"""What some episodes show: whether a policy beats a baseline, and whether it keeps a limit."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from canter.data.constraints import Constraint

_ERRORS_OF_MARGIN = 2.33  # One-sided, at 99%, since the best is picked from many.


def standard_error(values: Sequence[float]) -> float:
    """Of their mean. One value has none that can be measured."""
    if len(values) < 2:
        return math.inf
    mean = statistics.fmean(values)
    return math.sqrt(statistics.fmean([(value - mean) * (value - mean) for value in values]) / (len(values) - 1))


class Difference(NamedTuple):
    """The mean of a policy's return less a baseline's on the same episodes, and the ends of its 95% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def paired(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Difference":
        """By Student's t."""
        from scipy.special import stdtrit  # Workers import this module, and have no need of SciPy.

        differences = [one - other for one, other in zip(ours, theirs, strict=True)]
        reach = float(stdtrit(max(len(differences) - 1, 1), 0.975)) * standard_error(differences)
        return cls(mean := statistics.fmean(differences), mean - reach, mean + reach)

    @property
    def verdict(self) -> Literal["better", "worse", "no clear difference"]:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no clear difference"

    def __str__(self) -> str:
        return f"{self.verdict}, {self.mean:+.4g} in return (95% interval {self.low:+.4g} to {self.high:+.4g})"


class Outcome(NamedTuple):
    """How some episodes stand to a constraint: their mean, whether that is within the limit, and its standard error."""

    value: float
    holds: bool
    error: float

    @classmethod
    def of(cls, constraint: Constraint, values: Iterable[object]) -> "Outcome":
        numbers = [value for value in values if isinstance(value, float) and math.isfinite(value)]
        # That of equal numbers is exact, so a policy that sits on its limit keeps it.
        value = numbers[0] if len(set(numbers)) == 1 else statistics.fmean(numbers or [math.nan])
        return cls(value, constraint.allows(value), standard_error(numbers))

    def __str__(self) -> str:
        return f"{self.value:.4g} ± {self.error:.2g}, {'kept' if self.holds else 'NOT kept'}"


def shortfall(constraints: Sequence[Constraint], outcomes: Mapping[str, Outcome]) -> float:
    """0 if all are kept, with a margin for noise. Otherwise how far off they are, each as a share of its limit."""
    total = 0.0
    for constraint in constraints:
        value, _, error = outcomes[constraint.text]
        if math.isnan(value):
            return math.inf
        worst = value + constraint.sign * _ERRORS_OF_MARGIN * (error if math.isfinite(error) else 0.0)
        if not constraint.allows(worst):
            total += max(constraint.excess(worst) / (abs(constraint.limit) or 1.0), math.ulp(1.0))
    return total
