"""The values of `info_keys` at the ends of episodes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from canter.errors import suggest, warn

_EPISODES_BEFORE_WARNING = 100


def as_number(value: Any) -> float:
    """NaN for anything but one number or flag."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, int | float) else math.nan


def finite_mean(values: Iterable[Any]) -> float:
    numbers = [number for number in map(as_number, values) if math.isfinite(number)]
    return math.fsum(numbers) / len(numbers) if numbers else math.nan


class KeyWatch:
    """Warns, once for each, of keys for which no episode ends with a number."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._unseen, self._episodes = dict.fromkeys(keys), 0
        self._present: dict[Any, Any] = {}

    def add(self, infos: Iterable[Mapping[str, Any]]) -> None:
        for info in infos if self._unseen else ():
            self._episodes += 1
            self._present |= dict.fromkeys(getattr(info, "all_keys", ())) | dict(info)
            self._unseen = {key: None for key in self._unseen if math.isnan(as_number(info.get(key)))}
        if self._episodes >= _EPISODES_BEFORE_WARNING:
            self.warn()

    def warn(self) -> None:
        if not self._episodes:
            return
        unseen, self._unseen = self._unseen, {}
        for key in unseen:
            if key in self._present:
                warn(f"info[{key!r}] is not a number, so it has no mean. An evaluation and its trace still show it.")
            else:
                others = [str(other) for other in self._present]
                known = (
                    f"The last infos have {others}.{suggest(key, others)}" if others else "The last infos are empty."
                )
                warn(f"No episode has ended with {key!r} in its info. {known}")
