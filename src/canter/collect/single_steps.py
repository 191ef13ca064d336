"""`collect(1)` at little more than the env's cost: one rollout stays open, and is handed out a step at a time."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from canter.collect.actors import Actor
from canter.collect.episodes import EpisodeTracker
from canter.collect.rollout_loop import Acting, Recording, RolloutLoop
from canter.data.batch import Batch
from canter.data.group import POLICY, REWARD, TERMINATED, mask_size
from canter.data.layout import Layout
from canter.data.ragged import Array, Tree
from canter.data.trajectory import Trajectory
from canter.nets.model import Model
from canter.workers.worker import SharedLayout

_SLAB_BYTES, _MOST_SLAB_STEPS = 1 << 15, 256


def steps_per_slab(layout: SharedLayout, acting: Acting, actor: Actor) -> int:
    """How many single steps may share a recording. Holding one of them keeps it alive, so it must be small."""
    group = layout.groups[0]
    if group.multi_agent or group.flag or layout.config.info_keys or group.obs.dense != group.obs.leaves:
        return 0
    numbers = acting.memory_size + 3 * acting.head.outputs if isinstance(acting, Model) else 0
    row = group.row_bytes + actor.extra_bytes + 4 * numbers + (mask_size(group.action) or 0) * bool(group.mask_source)
    return min(_SLAB_BYTES // (row * layout.num_envs), _MOST_SLAB_STEPS)


class SingleSteps:
    """An open rollout of `steps` steps. Rewards are added to their episodes only when one ends, and by `settle`."""

    def __init__(self, loop: RolloutLoop, steps: int, episodes: EpisodeTracker, policy_names: Sequence[str]) -> None:
        loop.begin(steps)
        self._advance, self._recording = loop.advance, loop.buffers[0].recording
        self._episodes, self._names = episodes, policy_names
        self.steps, self.taken, self._settled = steps, 0, 0
        self._continues = episodes.is_open(self._recording.envs)
        self._all_continue = np.ones_like(self._continues)

    def take(self) -> Batch:
        self._advance(1)
        recording, t = self._recording, self.taken
        self.taken, continues, self._continues = t + 1, self._continues, self._all_continue
        if t not in recording.finals:
            return StepBatch(recording, t, continues, self._names)
        self.settle()
        row = recording.row(t)
        ended = row.done[0].nonzero()[0]
        episodes = self._episodes.end(ended, ~row.outputs[TERMINATED][0, ended])
        self._continues = self._episodes.is_open(recording.envs)
        return Batch(row, recording.group, recording.envs, episodes, continues.copy(), self._names)

    def settle(self) -> None:
        rows, outputs = slice(self._settled, self.taken), self._recording.outputs
        if self._settled < self.taken:
            policy_ids = outputs[POLICY][self.taken - 1] if POLICY in outputs else 0
            self._episodes.add_without_ends(outputs[REWARD][rows], policy_ids)
        self._settled = self.taken


class StepBatch(Batch):
    """One step on which no episode ended. The fields that everyone reads are copied at once, and the rest on use."""

    _episodes, _lengths = (), None

    def __init__(self, recording: Recording, t: int, continues: Array, policy_names: Sequence[str]) -> None:
        self._recording, self._t, self._continues, self._policy_names = recording, t, continues, policy_names
        self.group = group = recording.group
        self._envs = recording.envs
        row, following, outputs = slice(t, t + 1), slice(t + 1, t + 2), recording.outputs
        self.obs, self.next_obs = _copy(group.obs, recording.inputs, row), _copy(group.obs, recording.inputs, following)
        self.action, self.reward = _copy(group.action, outputs, row), outputs[REWARD][row].copy()

    @cached_property
    def terminated(self) -> Array:
        return np.zeros(self.reward.shape, bool)

    @cached_property
    def truncated(self) -> Array:
        return np.zeros(self.reward.shape, bool)

    @cached_property
    def continues(self) -> Array:  # type: ignore[override]
        return self._continues.copy()

    @cached_property
    def trajectory(self) -> Trajectory:  # type: ignore[override]
        return self._recording.row(self._t)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a plain batch, without the recording."""
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return Batch, (self.trajectory, self.group, self._envs, [], self.continues, self._policy_names), fields


def _copy(layout: Layout, arrays: dict[str, Array], rows: slice) -> Tree:
    if layout.is_leaf:
        return arrays[layout.name][rows].copy()
    return layout.join({leaf.name: arrays[leaf.name][rows].copy() for leaf in layout.leaves})
