"""The returns, lengths and info keys of a run's last episodes."""

import math
import statistics
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from canter.data.batch import Batch, episodes_of
from canter.data.group import RANDOM_POLICY, Agent, Group
from canter.data.infos import as_number
from canter.data.outcomes import Outcome
from canter.data.ragged import Array
from canter.score.evaluation import mean_return
from canter.score.infos import FinalInfo, KeyWatch, mean_of_all
from canter.score.objective import Recent
from canter.score.tally import Tally
from canter.store.checkpoint import Checkpoint
from canter.store.env_record import describe_env, same_env
from canter.store.run import Run

_RECENT, _FIRST = 100, 1000


class RecentEpisodes:
    """Keeps the last hundred episodes of training.

    Attributes:
        new_returns: Those of the last round.
        new_ends: The number of agents whose episodes ended with an info in the last round.
        tallies: For each group, by its agents, what adds up the measures that are sums or means over steps.
        step_values: For each group, what its tally's `add` gave for the last round.
    """

    def __init__(self, run: Run, groups: Sequence[Group], key_watch: KeyWatch) -> None:
        self._run, self._key_watch = run, key_watch
        self._episodes = deque[tuple[float, int]](maxlen=_RECENT)
        self._info: dict[str, deque[float | None]] = {}
        self.new_returns, self.new_ends = list[float](), 0
        self.tallies = {
            group.agents: Tally(run.required_measures, (run.num_envs or 1) * len(group.agents), run.restarts > 0)
            for group in (groups if run.required_measures else ())
        }
        self.step_values: dict[tuple[Agent, ...], tuple[Array, Array]] = {}

    def recall(self, stored: Checkpoint) -> None:
        """Takes a checkpoint's episodes, unless the run goes on in another env."""
        with stored.reading():
            if same_env(stored.header["env"], describe_env(self._run.env, self._run.env_kwargs)):
                self.restore(stored.header["counters"])

    def restore(self, counters: Mapping[str, Any]) -> None:
        self._episodes.extend((float(value), int(length)) for value, length in counters["recent"])
        self._info = {key: deque(map(_finite, values), _RECENT) for key, values in counters["recent_info"].items()}

    def counters(self) -> dict[str, Any]:
        return {"recent": self._episodes, "recent_info": self._info}

    def tally(self, batches: Sequence[Batch]) -> None:
        """Writes each ended episode's sums and means into its last info. It raises if a required key is missing."""
        for batch in batches if self.tallies else ():
            self.step_values[batch.group.agents] = self.tallies[batch.group.agents].add(batch)

    def add(self, batches: Sequence[Batch], infos: Sequence[FinalInfo], learners: Collection[str]) -> None:
        """A game between players that do not learn says nothing of those that do, so it is left out."""
        episodes = episodes_of(batches)
        if learners:
            episodes = [episode for episode in episodes if any(name in learners for name in episode.policies.values())]
        self.new_returns, self.new_ends = [], len(infos)
        # The first round's returns are the yardstick for all that follows, so more of them are read.
        for episode in episodes[-(_RECENT if self._episodes else _FIRST) :]:
            opponents = [name for name in episode.policies.values() if name not in learners and name != RANDOM_POLICY]
            self.new_returns.append(mean_return(episode, opponents))
            self._episodes.append((self.new_returns[-1], episode.length))
        self._key_watch.add(infos)
        for key in self._run.measures:
            values = self._key_watch.values(key, infos)[-_RECENT:]
            self._info.setdefault(key, deque(maxlen=_RECENT)).extend(map(_finite, values))

    def __len__(self) -> int:
        return len(self._episodes)

    @property
    def returns(self) -> list[float]:
        return [value for value, _ in self._episodes]

    @property
    def mean_length(self) -> float:
        return mean(length for _, length in self._episodes)

    @property
    def longest_to_play(self) -> int:
        """A limit on an evaluation episode's steps, so that a policy that loops for ever cannot hold up a run."""
        return 100 + 4 * max(length for _, length in self._episodes)

    def numbers(self, key: str) -> list[float]:
        """The episodes' numbers for a measure, where they have one."""
        return [number for number in self._info.get(key, ()) if number is not None]

    def by_measure(self) -> Recent:
        return {None: self.returns, **{key: self.numbers(key) for key in self._run.measures}}

    def mean_info(self) -> dict[str, float]:
        return {key: mean_of_all(self._info.get(key, ())) for key in self._run.measures}

    def outcomes(self) -> dict[str, Outcome]:
        return {one.text: Outcome.of(one, self.numbers(one.measure)) for one in self._run.required_measures}


def _finite(value: Any) -> float | None:
    return number if math.isfinite(number := as_number(value)) else None


def mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [math.nan])


def mean_over_policies(metrics: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    reported = [values for values in metrics.values() if values]
    return {name: mean(values[name] for values in reported) for name in (reported[0] if reported else ())}
