"""The values of `info_keys` at the ends of episodes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from canter.data.group import Agent
from canter.data.infos import as_number
from canter.errors import suggest, warn

_EPISODES_BEFORE_WARNING = 100

FinalInfo = tuple[Agent, Mapping[str, Any]]
"""An agent, and the info that came with the end of its episode."""


def mean_of_all(values: Iterable[Any]) -> float:
    """The mean over all episodes, and never over only those that have a number, which are seldom typical.

    A flag that an episode lacks is False. If an episode lacks any other number, the mean is NaN.
    """
    numbers = list(map(as_number, values))
    present = [number for number in numbers if math.isfinite(number)]
    is_known = present and (len(present) == len(numbers) or set(present) <= {0, 1})
    return math.fsum(present) / len(numbers) if is_known else math.nan


class KeyWatch:
    """Learns which agents report each key, and whether it is a flag. It warns once of each key that has no mean."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._reporters: dict[str, set[Agent]] = {key: set() for key in keys}
        self._absent_for: dict[str, set[Agent]] = {key: set() for key in keys}
        self._not_flags: set[str] = set()
        self._unwarned, self._episodes = list(keys), 0
        self._present: dict[Any, Any] = {}

    def add(self, infos: Iterable[FinalInfo]) -> None:
        for agent, info in infos if self._reporters else ():
            self._episodes += 1
            for key, reporters in self._reporters.items():
                if math.isfinite(number := as_number(info.get(key))):
                    reporters.add(agent)
                    if number not in (0, 1):
                        self._not_flags.add(key)
                else:
                    self._absent_for[key].add(agent)
                    self._present |= dict.fromkeys(getattr(info, "all_keys", ())) | dict(info)
        if self._episodes >= _EPISODES_BEFORE_WARNING:
            self.warn()

    def values(self, key: str, infos: Iterable[FinalInfo]) -> list[Any]:
        """The key's value in each of some infos that have been added, except those of agents that never report it.

        A flag that is absent is 0, and any other value that is absent is NaN.
        """
        reporters = self._reporters.get(key)
        absent = 0.0 if reporters and key not in self._not_flags else math.nan
        return [info.get(key, absent) for agent, info in infos if not reporters or agent in reporters]

    def warn(self) -> None:
        for key in list(self._unwarned) if self._episodes else ():
            if problem := self._problem(key):
                self._unwarned.remove(key)
                warn(problem)

    def _problem(self, key: str) -> str | None:
        if key in self._not_flags and self._reporters[key] & self._absent_for[key]:
            return (
                f"Some episodes end with a number in info[{key!r}], and others do not. A mean over the former alone "
                "would mislead, so it is NaN wherever an episode lacks the key. Give it at the end of every episode."
            )
        if self._reporters[key]:
            return None
        if key in self._present:
            return f"info[{key!r}] is not a number, so it has no mean. An evaluation and its trace still show it."
        others = [str(other) for other in self._present]
        known = f"The last infos have {others}.{suggest(key, others)}" if others else "The last infos are empty."
        return f"No episode has ended with {key!r} in its info. {known}"
