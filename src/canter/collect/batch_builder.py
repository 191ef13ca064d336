"""Turns the trajectories that workers send into the batches that users get."""

from collections.abc import Sequence

import numpy as np

from canter.collect.episodes import EpisodeTracker, Names
from canter.collect.transitions import TransitionBuilder
from canter.data.batch import Batch, Episode
from canter.data.group import STATUS, Group
from canter.data.trajectory import Trajectory, join_steps
from canter.envs.buffers import READY

_PIECE_BYTES = 1 << 24


class BatchBuilder:
    """Keeps what outlasts a rollout: open episodes and open transitions.

    Attributes:
        most_steps: For one call of `add`. A trajectory has a row for every agent at every step, whoever moved. So with
            many agents, steps are taken in pieces, and only the transitions are kept of each.
    """

    def __init__(self, groups: Sequence[Group], spans: Sequence[range], names: Names) -> None:
        self._groups, self._spans, self._names = groups, spans, names
        self._envs, self._all_workers = range(spans[-1].stop), range(len(spans))
        self._episodes = EpisodeTracker(groups, len(self._envs), names)
        self._transitions = [TransitionBuilder(group, len(self._envs)) for group in groups if group.multi_agent]
        step_bytes = len(self._envs) * sum(len(group.agents) * group.row_bytes for group in groups)
        self.most_steps = max(_PIECE_BYTES // step_bytes, 1) if self._transitions else 1 << 62
        self._pieces: list[Sequence[Trajectory]] = []
        self._steps = 0
        self._unreported: list[Episode] = []
        self._skipped: set[int] = set()
        self._all_continue, self._all_true = False, np.broadcast_to(True, len(self._envs))

    def add(self, trajectories: Sequence[Trajectory]) -> None:
        """Takes in some steps of all envs, to come first in the next batch."""
        if self._transitions and sum(piece[0].steps for piece in self._pieces) >= self.most_steps:
            self._close(self._joined(), self._envs)
        self._pieces.append(trajectories)
        self._steps += trajectories[0].steps

    def build(self, trajectories: Sequence[Trajectory], workers: range | None = None) -> list[Batch]:
        """A batch for each group, of what has been added and then these steps, of all workers or of those given."""
        steps = trajectories[0].steps
        if self._steps:
            self.add(trajectories)
            trajectories, steps, self._steps = self._joined(), self._steps, 0
        if workers is None and self._all_continue and self._episodes.add_if_none_ends(trajectories[0]):
            return [Batch(trajectories[0], self._groups[0], self._envs, [], self._all_true, self._names[0])]
        chosen = workers or self._all_workers
        envs = range(self._spans[chosen[0]].start, self._spans[chosen[-1]].stop)
        continues = self._episodes.is_open(envs)
        self._close(trajectories, envs)
        episodes = [episode for episode in self._unreported if episode.env in envs]
        self._unreported = [episode for episode in self._unreported if episode.env not in envs]
        if self._transitions:
            grids = (builder.take(envs, steps) for builder in self._transitions)
            return [
                Batch(trajectory, group, envs, episodes, follows_on, names, lengths)
                for (trajectory, lengths, follows_on), group, names in zip(
                    grids, self._groups, self._names, strict=True
                )
            ]
        for worker in self._skipped.intersection(chosen):
            continues[np.array(self._spans[worker]) - envs.start] = False
            self._skipped.remove(worker)
        self._all_continue = workers is None and bool(self._episodes.is_open(envs).all())
        return [Batch(trajectories[0], self._groups[0], envs, episodes, continues, self._names[0])]

    def skip(self, trajectories: Sequence[Trajectory], worker: int) -> None:
        """Accounts for steps that nobody will get. Their episodes are reported with the next batch."""
        episodes = self.build(trajectories, range(worker, worker + 1))[0].episodes
        self._unreported += episodes
        self._skipped.add(worker)
        for builder in self._transitions:
            builder.note_gap(self._spans[worker])

    def truncate(self, worker: int) -> None:
        """The worker's envs have been reset from outside, which truncates their episodes."""
        span, self._all_continue = self._spans[worker], False
        if self._pieces:
            pairs = zip(self._pieces[-1], self._groups, strict=True)
            self._pieces[-1] = [truncated(trajectory, group.columns(span)) for trajectory, group in pairs]
        else:
            self._unreported += self._episodes.cut(span)

    def start_again(self, report: bool) -> None:
        """All envs have been reset. Their open episodes come with the next batch, as truncated, or not at all."""
        self._pieces, self._steps, self._all_continue = [], 0, False
        self._unreported = self._unreported + self._episodes.cut(self._envs)
        self._unreported *= report
        self._transitions = [TransitionBuilder(group, len(self._envs)) for group in self._groups if group.multi_agent]

    def _joined(self) -> list[Trajectory]:
        pieces, self._pieces = self._pieces, []
        return [join_steps(own) for own in zip(*pieces, strict=True)]

    def _close(self, trajectories: Sequence[Trajectory], envs: range) -> None:
        self._unreported += self._episodes.add(trajectories, envs)
        for builder, trajectory in zip(self._transitions, trajectories, strict=False):
            builder.add(trajectory, envs)


def truncated(trajectory: Trajectory, columns: slice) -> Trajectory:
    """The same steps, with the open episodes of those columns truncated at the last one."""
    chosen = np.zeros(trajectory.done.shape[1], bool)
    # An agent that awaits its turn has no observation to end on.
    chosen[columns] = trajectory.inputs[STATUS][-1, columns] == READY if STATUS in trajectory.inputs else True
    return trajectory.cut(chosen)
