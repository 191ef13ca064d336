"""Turns the traces that workers send into the batches that users get."""

from collections.abc import Sequence

import numpy as np

from canter.collect.ledger import Ledger, Names
from canter.collect.turns import Turns
from canter.data.batch import Batch, Episode
from canter.data.group import Group
from canter.data.trace import Trace


class Bookkeeper:
    """Keeps what outlasts a rollout: open episodes and open transitions."""

    def __init__(self, groups: Sequence[Group], spans: Sequence[range]) -> None:
        self._groups, self._spans = groups, spans
        self._ledger = Ledger(groups, spans[-1].stop)
        self._turns = [Turns([group.columns(span) for span in spans]) for group in groups if group.take_turns]
        self._cut: list[Episode] = []
        self._skipped: set[int] = set()
        self._envs, self._all_continue = range(spans[-1].stop), False
        self._everyone = np.broadcast_to(True, len(self._envs))

    def batches(self, traces: Sequence[Trace], workers: range, names: Names) -> list[Batch]:
        """A batch for each group, from the next steps of those workers."""
        whole = len(workers) == len(self._spans)
        if whole and self._all_continue and self._ledger.add_uneventful(traces[0]):
            return [Batch(traces[0], self._groups[0], self._envs, [], self._everyone, names[0])]
        envs = range(self._spans[workers[0]].start, self._spans[workers[-1]].stop)
        continues = self._ledger.is_open(envs)
        episodes = self._ledger.add(traces, envs, names)
        if self._cut:
            episodes = [episode for episode in self._cut if episode.env in envs] + episodes
            self._cut = [episode for episode in self._cut if episode.env not in envs]
        if self._skipped:
            for worker in self._skipped.intersection(workers):
                continues[np.array(self._spans[worker]) - envs.start] = False
                self._skipped.remove(worker)
        if not self._turns:
            self._all_continue = whole and bool(self._ledger.is_open(envs).all())
            return [Batch(traces[0], self._groups[0], envs, episodes, continues, names[0])]
        batches = []
        for turns, stepped, group, known in zip(self._turns, traces, self._groups, names, strict=True):
            trace, lengths, continues = turns.close(stepped, workers)
            batches.append(Batch(trace, group, envs, episodes, continues, known, lengths))
        return batches

    def skip(self, traces: Sequence[Trace], worker: int, names: Names) -> None:
        """Accounts for steps that nobody will get. Their episodes are reported with the next batch."""
        episodes = self.batches(traces, range(worker, worker + 1), names)[0].episodes
        self._cut += episodes
        self._skipped.add(worker)
        self._all_continue = False
        for turns in self._turns:
            turns.forget_predecessors(worker)

    def cut(self, worker: int, names: Names) -> None:
        """The worker's envs have been reset from outside. The next batch reports their episodes as truncated."""
        self._cut += self._ledger.cut(self._spans[worker], names)
        self._all_continue = False
