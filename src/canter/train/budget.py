"""When one call of `train` ends: at a count of steps, at a time, or at whichever comes first."""

import math
from time import perf_counter

_SHARE_AT_RISK, _MOST_SECONDS_AT_RISK, _LEAST_SECONDS_AT_RISK = 0.1, 300.0, 1.0


class Budget:
    """A call can only end between rounds, so it looks ahead by what the last round took.

    Args:
        start: The run's step count now.
        target: The run's step count at which to stop.
        seconds: From now.
    """

    def __init__(self, start: int, target: int | None, seconds: float | None) -> None:
        self._target = math.inf if target is None else target
        self._deadline = perf_counter() + (seconds or math.inf)
        self._round_seconds = 0.0
        self._steps_at_risk = _SHARE_AT_RISK * (self._target - start)
        self._seconds_at_risk = min(_SHARE_AT_RISK * (seconds or math.inf), _MOST_SECONDS_AT_RISK)

    def note_round(self, seconds: float) -> None:
        """What a round has taken, without any compiling or evaluating."""
        self._round_seconds = seconds

    def rounds_left(self, steps: int, round_steps: int, reserve: float) -> int:
        """With the next one, which is always taken. `reserve` is the seconds to leave over."""
        by_steps, seconds = (self._target - steps) / round_steps, self._deadline - perf_counter() - reserve
        by_time = seconds / self._round_seconds - 0.5 if self._round_seconds else 2 if seconds > 0 else 1
        return max(math.ceil(by_steps if seconds == math.inf else min(by_steps, by_time)), 1)

    def is_save_due(self, steps: int, seconds: float, round_steps: int) -> bool:
        """Whether that much unsaved work, and one more round, is over a tenth of the budget or five minutes."""
        is_too_much = steps + round_steps > self._steps_at_risk or seconds + self._round_seconds > self._seconds_at_risk
        return is_too_much and seconds > _LEAST_SECONDS_AT_RISK

    def seconds_left(self) -> float | None:
        return None if self._deadline == math.inf else max(self._deadline - perf_counter(), 0.0)
