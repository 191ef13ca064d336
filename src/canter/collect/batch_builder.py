"""Turns the trajectories that workers send into the batches that users get."""

from collections.abc import Iterable, Sequence

import numpy as np

from canter.collect.agent_transitions import TransitionBuilder
from canter.collect.episodes import EpisodeTracker, Names
from canter.data.batch import Batch, Episode
from canter.data.group import IS_STAND_IN, RESETTING, STATUS, TERMINATED, Group
from canter.data.trajectory import Trajectory, join_steps
from canter.envs.buffers import READY
from canter.errors import warn

_PIECE_BYTES = 1 << 24
_FINAL_IS_HIDDEN = (
    "This batched env resets on the step that ends an episode, and gives no info['final_obs']. So each episode's last "
    "observation is lost. The one before stands in for it in next_obs, and a time limit bootstraps from that one's "
    "value. Give final_obs, or use another autoreset mode."
)


class BatchBuilder:
    """Keeps what outlasts a rollout: open episodes and open transitions.

    Attributes:
        most_steps: For one call of `add`. A trajectory has a row for every agent at every step, whoever moved. So with
            many agents, steps are taken in pieces, and only the transitions are kept of each.
    """

    def __init__(self, groups: Sequence[Group], spans: Sequence[range], names: Names) -> None:
        self._groups, self._spans, self._names = groups, spans, names
        self._envs, self._all_workers = range(spans[-1].stop), range(len(spans))
        self.episodes = EpisodeTracker(groups, len(self._envs), names)
        self._transitions = [TransitionBuilder(group, len(self._envs)) for group in groups if group.multi_agent]
        step_bytes = len(self._envs) * sum(len(group.agents) * group.row_bytes for group in groups)
        self.most_steps = max(_PIECE_BYTES // step_bytes, 1) if self._transitions else 1 << 62
        self._pieces: list[Sequence[Trajectory]] = []
        self._steps = 0
        self._unreported: list[Episode] = []
        self._skipped: set[int] = set()
        self._has_warned = False

    def add(self, trajectories: Sequence[Trajectory]) -> None:
        """Takes in some steps of all envs, to come first in the next batch."""
        if self._transitions and sum(piece[0].steps for piece in self._pieces) >= self.most_steps:
            self._unreported += self._close(self._joined(), self._envs)
        self._pieces.append(trajectories)
        self._steps += trajectories[0].steps

    def build(self, trajectories: Sequence[Trajectory], workers: range | None = None) -> list[Batch]:
        """A batch for each group, of what has been added and then these steps, of all workers or of those given."""
        steps = trajectories[0].steps
        if self._steps:
            self.add(trajectories)
            trajectories, steps, self._steps = self._joined(), self._steps, 0
        chosen = workers or self._all_workers
        envs = range(self._spans[chosen[0]].start, self._spans[chosen[-1]].stop)
        continues = self.episodes.is_open(envs)
        episodes = self._close(trajectories, envs)
        if self._unreported:
            episodes = [*(episode for episode in self._unreported if episode.env in envs), *episodes]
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
        [trajectory], [group] = trajectories, self._groups
        if group.flag == IS_STAND_IN and not self._has_warned and _bootstraps_from_stand_in(trajectory):
            self._has_warned = True
            warn(_FINAL_IS_HIDDEN)
        trajectory, counts = trajectory.without_resets() if group.flag == RESETTING else (trajectory, None)
        return [Batch(trajectory, group, envs, episodes, continues, self._names[0], counts)]

    def skip(self, trajectories: Sequence[Trajectory], worker: int) -> None:
        """Accounts for steps that nobody will get. Their episodes are reported with the next batch."""
        episodes = self.build(trajectories, range(worker, worker + 1))[0].episodes
        self._unreported += episodes
        self._skipped.add(worker)
        for builder in self._transitions:
            builder.note_gap(self._spans[worker])

    def truncate(self, worker: int) -> None:
        """The worker's envs have been reset from outside, which truncates their episodes."""
        span = self._spans[worker]
        if self._pieces:
            pairs = zip(self._pieces[-1], self._groups, strict=True)
            self._pieces[-1] = [truncated(trajectory, group.columns(span)) for trajectory, group in pairs]
        else:
            self._unreported += self.episodes.cut(span)

    def start_again(self, report: bool) -> None:
        """All envs have been reset. Their open episodes come with the next batch, as truncated, or not at all."""
        self._pieces, self._steps = [], 0
        cut = self.episodes.cut(self._envs)
        self._unreported = self._unreported + cut if report else []
        self._transitions = [TransitionBuilder(group, len(self._envs)) for group in self._groups if group.multi_agent]

    def _joined(self) -> list[Trajectory]:
        pieces, self._pieces = self._pieces, []
        return [join_steps(parts) for parts in zip(*pieces, strict=True)]

    def _close(self, trajectories: Sequence[Trajectory], envs: range) -> Iterable[Episode]:
        for builder, trajectory in zip(self._transitions, trajectories, strict=False):
            builder.add(trajectory, envs)
        return self.episodes.add(trajectories, envs)


def _bootstraps_from_stand_in(trajectory: Trajectory) -> bool:
    return bool((trajectory.finals[IS_STAND_IN] & ~trajectory.outputs[TERMINATED][trajectory.done]).any())


def truncated(trajectory: Trajectory, columns: slice) -> Trajectory:
    """The same steps, with the open episodes of those columns truncated at the last one."""
    chosen = np.zeros(trajectory.done.shape[1], bool)
    # An agent that awaits its turn has no observation to end on.
    chosen[columns] = trajectory.inputs[STATUS][-1, columns] == READY if STATUS in trajectory.inputs else True
    if RESETTING in trajectory.inputs:  # A step that only reset is no transition to cut.
        chosen &= ~trajectory.inputs[RESETTING][-2]
    return trajectory.cut(chosen)
