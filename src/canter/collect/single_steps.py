"""`collect(1)` at little more than the env's cost: one rollout stays open, and is handed out a step at a time."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from time import perf_counter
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
from canter.steps import kernel
from canter.workers.worker import SharedLayout

_SLAB_BYTES, _MOST_SLAB_STEPS = 1 << 15, 256


def steps_per_slab(layout: SharedLayout, acting: Acting, actor: Actor) -> int:
    """How many single steps may share a recording. Holding one of them keeps it alive, so it must be small."""
    group = layout.groups[0]
    if group.multi_agent or group.flag or layout.config.info_keys or group.obs.dense != group.obs.leaves:
        return 0
    numbers = acting.memory_size + 3 * acting.head.outputs if isinstance(acting, Model) else 0
    row = group.row_bytes + actor.extra_bytes + 4 * numbers + (mask_size(group.action) or 0) * bool(group.mask_source)
    row += 2 * group.obs.nbytes  # `obs` and `next_obs`.
    return min(_SLAB_BYTES // (row * layout.num_envs), _MOST_SLAB_STEPS)


class SingleSteps:
    """An open rollout of `steps` steps. Rewards are added to their episodes only when one ends, and by `settle`.

    The batches are made beforehand, around arrays that each step then fills. An env's step pushes all else out of
    the processor's caches, so the same work takes several times as long between two steps as in a loop of its own.
    """

    def __init__(self, loop: RolloutLoop, steps: int, episodes: EpisodeTracker, policy_names: Sequence[str]) -> None:
        loop.begin(steps)
        self._loop, self._recording, self._seconds = loop, loop.buffers[0].recording, 0.0
        self._act, self._step, self._record = loop.parts_of_step()
        self._episodes, self._names = episodes, policy_names
        self.steps, self.taken, self._settled = steps, 0, 0
        recording, buffers = self._recording, loop.actors[0].buffers
        self._finals, group, names = (
            recording.finals,
            recording.group,
            [leaf.name for leaf in recording.group.obs.leaves],
        )
        # Whatever a later step reads has a second copy, so a caller may change any field in place.
        obs, next_obs = ({name: recording.inputs[name].copy() for name in names} for _ in range(2))
        actions = {leaf.name: recording.outputs[leaf.name] for leaf in group.action.leaves}
        rewards = np.empty_like(recording.outputs[REWARD])
        pairs = [
            (own[name][first:], buffers.inputs[name]) for own, first in ((obs, 1), (next_obs, 0)) for name in names
        ]
        self._fill = kernel.recorder([*pairs, (rewards, buffers.reward)])
        fields = _rows(group.obs, obs), _rows(group.obs, next_obs), _rows(group.action, actions), rewards[:, None]
        self._batches = list(map(partial(StepBatch, recording, policy_names), range(steps), *fields))
        self._batches[0].follow(episodes.is_open(recording.envs))

    def take(self) -> Batch:
        start, t = perf_counter(), self.taken
        self._step((self._act(t),))
        self._record(t)
        self._fill(t)
        self.taken = t + 1
        batch = self._with_ends(t) if t in self._finals else self._batches[t]
        self._seconds += perf_counter() - start
        return batch

    def take_seconds(self) -> float:
        """Those of the steps since the last call. It brings the loop up to date with them too."""
        seconds, self._seconds = self._seconds, 0.0
        self._loop.count_steps(self.taken, seconds)
        return seconds

    def _with_ends(self, t: int) -> Batch:
        self.settle()
        recording, row = self._recording, self._recording.row(t)
        ended = row.done[0].nonzero()[0]
        episodes = self._episodes.end(ended, ~row.outputs[TERMINATED][0, ended])
        for following in self._batches[t + 1 : t + 2]:
            following.follow(self._episodes.is_open(recording.envs))
        return Batch(row, recording.group, recording.envs, episodes, self._batches[t].continues, self._names)

    def settle(self) -> None:
        rows, outputs = slice(self._settled, self.taken), self._recording.outputs
        if self._settled < self.taken:
            policy_ids = outputs[POLICY][self.taken - 1] if POLICY in outputs else 0
            self._episodes.add_without_ends(outputs[REWARD][rows], policy_ids)
        self._settled = self.taken


class StepBatch(Batch):
    """One step on which no episode ended. The fields that everyone reads are there at once, and the rest on use."""

    _episodes, _lengths = (), None

    def __init__(
        self, recording: Recording, names: Sequence[str], t: int, obs: Tree, next_obs: Tree, action: Tree, reward: Array
    ) -> None:
        self._recording, self._policy_names, self._t, self.group = recording, names, t, recording.group
        self.obs, self.next_obs, self.action, self.reward, self._envs = obs, next_obs, action, reward, recording.envs

    def follow(self, continues: Array) -> None:
        """For a step before which some episodes have ended, or may have."""
        self.continues = continues.copy()

    @cached_property
    def terminated(self) -> Array:
        return np.zeros(self.reward.shape, bool)

    @cached_property
    def truncated(self) -> Array:
        return np.zeros(self.reward.shape, bool)

    @cached_property
    def continues(self) -> Array:  # type: ignore[override]
        return np.ones(self.reward.shape[1], bool)

    @cached_property
    def trajectory(self) -> Trajectory:  # type: ignore[override]
        return self._recording.row(self._t)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a plain batch, without the recording."""
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return Batch, (self.trajectory, self.group, self._envs, [], self.continues, self._policy_names), fields


def _rows(layout: Layout, arrays: dict[str, Array]) -> Iterable[Tree]:
    """For each step, views `[1, N, ...]` that are nested as the space is."""
    if layout.is_leaf:
        return arrays[layout.name][:, None]
    steps = zip(*(array[:, None] for array in arrays.values()), strict=True)
    return (layout.join(dict(zip(arrays, views, strict=True))) for views in steps)
