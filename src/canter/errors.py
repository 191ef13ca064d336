"""The errors that canter raises itself. An env's own exception keeps its type."""

import difflib
import importlib
import logging
import math
import re
import warnings
from collections.abc import Collection, Iterable
from datetime import timedelta
from numbers import Integral, Real
from typing import Any

_UNITS = "d|days?", "h|hrs?|hours?", "m|mins?|minutes?", "s|secs?|seconds?"
_DURATION = re.compile("".join(rf"(?:(\d{{1,9}}(?:\.\d{{1,9}})?) ?(?:{unit}) ?)?" for unit in _UNITS), re.IGNORECASE)


class UsageError(ValueError):
    """The call was wrong: an unknown name, a setting out of range, a path that holds something else."""


class ContractError(ValueError):
    """An env returned something that its spaces or its API do not allow."""


class WorkerError(RuntimeError):
    """A worker process died, or hung for longer than `timeout`."""


def warn(message: str) -> None:
    """A `RuntimeWarning` that never ends a run: where warnings are errors, it is logged instead."""
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        logging.getLogger("canter").warning(message)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `word`, or nothing if none is near."""
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]!r}?" if near else ""


def import_extra(module: str, feature: str, packages: str | None = None) -> Any:
    """A module that only `feature` needs, or an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise UsageError(
            f"{feature} needs a package that is not installed: pip install {packages or error.name}"
        ) from None


def whole(value: Any) -> Any:
    """An int for a float such as 1e6, which is how people write large counts. Anything else is left as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_seconds(name: str, value: object) -> float:
    """A length of time: seconds, a `timedelta`, or text such as "90", "5m", "2 min" or "1h30m"."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    # A bare number is seconds only by itself: "1h30" could mean minutes.
    if isinstance(value, str) and (match := _DURATION.fullmatch(re.sub(r"^([\d.]+)$", r"\1s", value.strip()))):
        seconds = sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    if not (_is_finite(seconds) and seconds > 0):  # type: ignore[operator]
        raise UsageError(f"{name} must be a length of time, such as 90s, 5m or 1h30m, not {value!r}.")
    return float(seconds)  # type: ignore[arg-type]


def require_counts(settings: object, *names: str, least: int = 1, optional: bool = False) -> None:
    """Checks those fields of a frozen dataclass, and turns a float such as 1e6 among them into an int."""
    for name in names:
        object.__setattr__(settings, name, value := whole(getattr(settings, name)))
        if not (optional and value is None):
            require_count(name, value, least)


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_between(name: str, value: object, low: float, high: float = math.inf) -> None:
    if not (_is_finite(value) and low <= value <= high):  # type: ignore[operator]
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UsageError(f"{name} must be a number {bounds}, not {value!r}.")


def require_positive(name: str, value: object) -> None:
    if not (_is_finite(value) and value > 0):  # type: ignore[operator]
        raise UsageError(f"{name} must be a number above 0, not {value!r}.")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
