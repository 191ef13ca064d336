"""The steps and the time that one call of `train` has left."""

import math
from time import perf_counter

from canter.plan.pilot import Budget

_SHARE_AT_RISK, _MOST_SECONDS_AT_RISK, _LEAST_SECONDS_AT_RISK = 0.1, 300.0, 1.0


class Countdown:
    """Whichever of the steps and the seconds is spent first ends the call. Its time runs from now.

    Args:
        first_steps: The run's step count now.
    """

    def __init__(self, budget: Budget, first_steps: int) -> None:
        self.budget, self.first_steps, self._start = budget, first_steps, perf_counter()
        self._target = first_steps + (budget.steps or math.inf)
        self._seconds, self._round_seconds = budget.seconds or math.inf, 0.0

    def elapsed(self) -> float:
        return perf_counter() - self._start

    def note_round(self, seconds: float) -> None:
        """Takes in how long a round has taken, without any compiling or evaluating."""
        self._round_seconds = seconds

    def rounds_left(self, steps: int, round_steps: int, reserve: float) -> int:
        """The rounds that fit, with the next one, which is always taken. `reserve` is the seconds to leave over."""
        by_steps, seconds = (self._target - steps) / round_steps, self._seconds - self.elapsed() - reserve
        by_time = seconds / self._round_seconds - 0.5 if self._round_seconds else 2 if seconds > 0 else 1
        return max(math.ceil(by_steps if seconds == math.inf else min(by_steps, by_time)), 1)

    def is_save_due(self, steps: int, seconds: float, round_steps: int) -> bool:
        """Whether that much unsaved work, and one more round, is over a tenth of the budget or five minutes."""
        too_many_steps = steps + round_steps > _SHARE_AT_RISK * (self._target - self.first_steps)
        too_long = seconds + self._round_seconds > min(_SHARE_AT_RISK * self._seconds, _MOST_SECONDS_AT_RISK)
        return (too_many_steps or too_long) and seconds > _LEAST_SECONDS_AT_RISK

    def seconds_left(self) -> float | None:
        return None if self._seconds == math.inf else max(self._seconds - self.elapsed(), 0.0)
