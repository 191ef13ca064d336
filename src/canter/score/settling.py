"""How many more episodes an evaluation plays, where a constraint is neither shown to be kept nor to be broken."""

import math
from time import perf_counter

from canter.score.evaluation import Evaluation

_SPARE, _MOST_EXTENSIONS, _MOST_EPISODES = 1.5, 3, 100_000


class Settling:
    """Extends one evaluation. It does so only a few times, since each look is a further chance of a false verdict.

    Args:
        seconds: About how long the whole evaluation may take, from now.
        episodes: The most that it may play.
    """

    def __init__(self, *, seconds: float = math.inf, episodes: int = _MOST_EPISODES) -> None:
        self._start, self._seconds, self._most, self._extensions = perf_counter(), seconds, episodes, 0

    def __call__(self, evaluation: Evaluation, episode_seconds: float) -> int:
        """The number of episodes that the evaluation should have in all."""
        outcomes, played = evaluation.constraints.values(), len(evaluation.episodes)
        needed = max((outcome.episodes_needed or 0 for outcome in outcomes), default=0)
        if self._extensions == _MOST_EXTENSIONS or any(outcome.verdict == "broken" for outcome in outcomes):
            return played
        self._extensions += 1
        affordable = (self._seconds - (perf_counter() - self._start)) / max(episode_seconds, 1e-9)
        return int(min(_SPARE * needed, played + affordable, self._most))
