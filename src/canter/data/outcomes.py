"""What some episodes show about a constraint: that it is kept, that it is broken, or neither."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from canter.data.constraints import Constraint
from canter.data.intervals import LEAST_EPISODES, Sample

Verdict = Literal["kept", "broken", "not shown"]

CONFIDENCE, _MOST_EPISODES = 0.95, 10_000_000
_ERRORS_OF_MARGIN = 2.33  # One-sided, at 99%, since the best policy is picked from many.


class Outcome(NamedTuple):
    """How some episodes stand to a constraint.

    Attributes:
        value: The mean of the episodes' numbers.
        holds: Whether the constraint has been shown to be kept. It is False if that has not been shown.
        error: The standard error of `value`.
        verdict: `"kept"` or `"broken"`, each with 95% confidence, and otherwise `"not shown"`.
        episodes: The number of episodes.
        episodes_needed: If it is not shown, about how many such episodes would settle it. None if no number would.
        unfinished: How many episodes were stopped before their number was known.
        is_rate: Whether every number was 0 or 1, so that `value` is the rate of an event.
    """

    value: float
    holds: bool
    error: float
    verdict: Verdict
    episodes: int
    episodes_needed: int | None = None
    unfinished: int = 0
    is_rate: bool = False

    @classmethod
    def of(cls, constraint: Constraint, values: Sequence[float], is_unfinished: Sequence[bool] = ()) -> "Outcome":
        """Judges one number from each episode. An episode that never finished is no success.

        Its flag counts as a failure. Any other number of it could still pass the limit, so the limit is not kept. Only
        a mean over steps is known without the episode's end.
        """
        unfinished = 0 if constraint.over == "mean" else sum(is_unfinished)
        if unfinished and constraint.over == "end" and _are_flags(constraint, values):
            failure = float(constraint.sign > 0)
            values, unfinished = [failure if cut else one for one, cut in zip(values, is_unfinished, strict=True)], 0
        if not (numbers := [value for value in values if math.isfinite(value)]):
            return cls(math.nan, False, math.inf, "not shown", len(values), None, unfinished)
        sample = Sample.of(numbers)._replace(are_flags=_are_flags(constraint, numbers))
        verdict = _verdict(constraint, sample)
        if unfinished and verdict != "broken":
            return cls(sample.mean, False, sample.error, "not shown", len(values), None, unfinished)
        needed = _episodes_needed(constraint, sample) if verdict == "not shown" else None
        return cls(
            sample.mean, verdict == "kept", sample.error, verdict, len(values), needed, unfinished, sample.are_flags
        )

    def unconfirmed(self) -> "Outcome":
        """For figures from episodes that the policy itself did not play, such as those of training."""
        return self._replace(holds=False, verdict="not shown", episodes_needed=None) if self.holds else self

    def stored(self) -> dict[str, Any]:
        """As JSON, which has no NaN or infinity."""
        return {name: one if one == one and one != math.inf else None for name, one in self._asdict().items()}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Outcome":
        value, error = stored["value"], stored["error"]
        figures = {"value": math.nan if value is None else float(value)}
        return cls(**{**stored, **figures, "error": math.inf if error is None else float(error)})

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "not shown, since no episode has ended"
        figure = f"{self.value:.4g}" + (f" ± {self.error:.2g}" if 0 < self.error < math.inf else "")
        count = f" in {self.episodes:,} episode{'s' * (self.episodes != 1)}" if self.episodes else ""
        said = f"{self.verdict}, at {figure}{count}"
        if self.unfinished:
            return f"{said}, of which {self.unfinished:,} never finished"
        return said + (f" (about {self.episodes_needed:,} would settle it)" if self.episodes_needed else "")


def _are_flags(constraint: Constraint, values: Sequence[float]) -> bool:
    """Whether the limit is on the rate of an event."""
    return 0 <= constraint.limit <= 1 and all(value in (0, 1) for value in values if math.isfinite(value))


def _verdict(constraint: Constraint, sample: Sample) -> Verdict:
    if sample.size >= LEAST_EPISODES and constraint.allows(sample.bound(constraint.sign, CONFIDENCE)):
        return "kept"
    return "not shown" if constraint.allows(sample.bound(-constraint.sign, CONFIDENCE)) else "broken"


def _episodes_needed(constraint: Constraint, sample: Sample) -> int | None:
    """The fewest episodes that would give a verdict, if they had the same mean, spread and extremes."""
    sizes = range(sample.size + 1, _MOST_EPISODES)
    at = bisect.bisect(sizes, False, key=lambda size: _verdict(constraint, sample._replace(size=size)) != "not shown")
    return sizes[at] if at < len(sizes) else None


def shortfall(constraints: Sequence[Constraint], outcomes: Mapping[str, Outcome]) -> tuple[float, int]:
    """Ranks policies by their constraints, lowest first. It is `(0, 0)` if all of them are kept.

    The first number is how far the values are past their limits, with a margin for noise, each as a share of its limit.
    The second counts the constraints that are within that margin, and yet not shown to be kept.
    """
    distance = 0.0
    for constraint in constraints:
        outcome = outcomes[constraint.text]
        if math.isnan(outcome.value):
            return math.inf, 0
        if not constraint.allows(worst := outcome.value + constraint.sign * _margin(outcome)):
            distance += max(constraint.excess(worst) / (abs(constraint.limit) or 1.0), math.ulp(1.0))
        distance += outcome.unfinished / max(outcome.episodes, 1)
    return distance, 0 if distance else sum(not outcomes[constraint.text].holds for constraint in constraints)


def _margin(outcome: Outcome) -> float:
    if outcome.holds:
        return 0.0
    # A few episodes with no event have no standard error, and must not outrank many that had one.
    unseen = max(1 - outcome.episodes / LEAST_EPISODES, 0.0) if outcome.is_rate else 0.0
    error = outcome.error if math.isfinite(outcome.error) else 0.0
    return _ERRORS_OF_MARGIN * error + (unseen and unseen / (outcome.episodes + unseen))


def unmet(outcomes: Mapping[str, Outcome]) -> str:
    """A sentence on each constraint that has not been shown to be kept, or nothing if all have."""
    return " ".join(f"The constraint {text} is {one}." for text, one in outcomes.items() if not one.holds)
