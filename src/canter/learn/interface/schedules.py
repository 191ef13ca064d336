"""Settings that change over a run."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from canter.errors import UsageError, require_between

if TYPE_CHECKING:
    Schedule: TypeAlias = Any  # In a loss it is a number, whichever it was given as.
    OpenSchedule: TypeAlias = Any  # These may be None, but canter has filled them in before any loss reads them.
    OpenFloat: TypeAlias = Any
    OpenInt: TypeAlias = Any
else:
    Schedule = float | Sequence[tuple[float, float]]
    OpenSchedule, OpenFloat, OpenInt = Schedule | None, float | None, int | None


class Points(tuple[tuple[float, float], ...]):
    """Pairs of a share of the run's budget and a value, joined by lines. It is flat beyond its ends."""

    def at(self, progress: float) -> float:
        return float(np.interp(progress, *np.transpose(self)))


def require_schedule(settings: object, name: str, require_number: Callable[[str, object], None] | None = None) -> None:
    """Checks a field of a frozen dataclass that is a number or pairs, and turns pairs into `Points`."""
    value = getattr(settings, name)
    if not isinstance(value, list | tuple) and not callable(value):
        return require_number(name, value) if require_number else require_between(name, value, 0)
    if callable(value) or not value or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        raise UsageError(
            f"{name} must be a number, or pairs of (share of the run, value) as in [(0, 1e-3), (1, 1e-5)], "
            f"not {value!r}."
        )
    for share, number in value:
        require_between(f"Each share of the run in {name}", share, 0, 1)
        require_between(f"Each value in {name}", number, 0)
    if any(later[0] < earlier[0] for earlier, later in itertools.pairwise(value)):
        raise UsageError(f"The shares of the run in {name} must rise, from 0 at the start to 1 at the end.")
    return object.__setattr__(settings, name, Points((float(share), float(number)) for share, number in value))
