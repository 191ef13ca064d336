"""The returns and lengths of episodes, which may span many rollouts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from canter.data.batch import Episode
from canter.data.group import POLICY, RESETTING, REWARD, SOLE_AGENT, STATUS, TERMINATED, TRUNCATED, Group
from canter.data.ragged import Array
from canter.data.trajectory import Trajectory, accumulate
from canter.envs.buffers import OPENING, READY

Names = Sequence[Sequence[str]]
"""For each group, the name of each policy id."""


def episode_ends(trajectory: Trajectory, num_envs: int) -> Array:
    """`[T, num_envs]`: the steps on which an env's episode ends, for all its agents."""
    if STATUS not in trajectory.inputs:
        return trajectory.done
    return trajectory.inputs[STATUS][1:].reshape(trajectory.steps, num_envs, -1)[..., 0] & OPENING > 0  # type: ignore[no-any-return]


class EpisodeTracker:
    """Follows the open episode of each env. It reads trajectories as they were stepped, one row per env step."""

    def __init__(self, groups: Sequence[Group], num_envs: int, names: Names) -> None:
        self._groups, self._multi_agent, self._names = groups, groups[0].multi_agent, names
        self._lengths = np.zeros(num_envs, np.int64)
        shapes = [(num_envs, len(group.agents)) for group in groups]
        self._returns = [np.zeros(shape) for shape in shapes]
        self._moves = [np.zeros(shape) for shape in shapes]
        self._policies = [np.zeros(shape, np.int32) for shape in shapes]

    def add_without_ends(self, rewards: Array, policy_ids: Array | int) -> None:
        """A quicker `add`, for rewards `[T, num_envs]` of one agent."""
        self._returns[0][:, 0] = np.add.accumulate(np.concatenate([self._returns[0].T, rewards]))[-1]
        self._lengths += len(rewards)
        self._policies[0][:, 0] = policy_ids

    def is_open(self, envs: range) -> Array:
        """Whether each env's episode has taken a step."""
        return self._lengths[envs.start : envs.stop] > 0

    def add(self, trajectories: Sequence[Trajectory], envs: range) -> Iterable[Episode]:
        """The episodes that end in these steps of `envs`, in the order in which they end."""
        first, span = trajectories[0], slice(envs.start, envs.stop)

        def by_env(array: Array) -> Array:
            return array.reshape(len(array), len(envs), -1)

        over = episode_ends(first, len(envs))
        steps, places = np.divmod(np.flatnonzero(over), len(envs))
        # Number the episodes: each env's that end, then the one that it leaves open. Row 0 is what came before.
        counts = np.bincount(places, minlength=len(envs)) + 1
        last = counts.cumsum() - 1
        numbers = np.zeros((len(over) + 1, len(envs)), np.intp)
        numbers[0], numbers[2:] = last + 1 - counts, over[:-1]
        accumulate(numbers)
        ended = numbers[steps + 1, places]

        def totals(running: Array, per_step: Array) -> Array:
            """Each ended episode's total `[episodes, A]`. Leaves those of the open ones in `running` `[N, A]`."""
            agents = running.shape[1]
            keys = numbers if agents == 1 else numbers[..., None] * agents + np.arange(agents)
            sums = np.bincount(keys.ravel(), np.concatenate([running[None], per_step]).ravel(), counts.sum() * agents)
            running[:] = sums.reshape(-1, agents)[last]
            return sums.reshape(-1, agents)[ended]  # type: ignore[no-any-return]

        # An episode runs from the step after the one before, or from its second step if the first only resets.
        ends = np.full(last[-1] + 1, len(over))
        ends[ended] = steps + 1
        spans = np.diff(ends, prepend=0)
        spans[numbers[0]] = ends[numbers[0]] + self._lengths[span]
        if RESETTING in first.inputs:
            spans -= np.bincount(
                numbers[1:].ravel()[np.flatnonzero(first.inputs[RESETTING][:-1])], minlength=len(spans)
            )
        self._lengths[span], lengths = spans[last], spans[ended]
        truncated = np.zeros(len(ended), bool)
        tables = []
        for trajectory, returns, moves, policies in zip(
            trajectories, self._returns, self._moves, self._policies, strict=True
        ):
            policy_ids = by_env(trajectory.outputs.get(POLICY, np.broadcast_to(0, trajectory.outputs[REWARD].shape)))
            policies[span] = policy_ids[-1]
            made = (
                totals(moves[span], by_env(trajectory.inputs[STATUS][:-1] & READY))
                if self._multi_agent
                else policy_ids[:0]
            )
            tables.append((totals(returns[span], by_env(trajectory.outputs[REWARD])), made, policy_ids[steps, places]))
            truncated |= by_env(trajectory.outputs[TRUNCATED] & ~trajectory.outputs[TERMINATED])[steps, places].any(-1)
        return _Unbuilt(
            partial(_episodes, self._groups, list(self._names), places + envs.start, lengths, truncated, tables)
        )

    def cut(self, envs: range) -> list[Episode]:
        """Ends the open episodes of `envs` as truncated."""
        cut = np.array([env for env in envs if self._lengths[env]], int)
        return self.end(cut, np.ones(len(cut), bool))

    def end(self, envs: Array, truncated: Array) -> list[Episode]:
        """Ends the open episodes of `envs` with the steps that have been added."""
        tables = [
            (returns[envs], moves[envs], policies[envs])
            for returns, moves, policies in zip(self._returns, self._moves, self._policies, strict=True)
        ]
        episodes = _episodes(self._groups, self._names, envs, self._lengths[envs], truncated, tables)
        for running in (self._lengths, *self._returns, *self._moves):
            running[envs] = 0
        return episodes


class _Unbuilt:
    """Episodes that are made into objects only if they are read. A batched env can end fifty on each step."""

    def __init__(self, build: Callable[[], list[Episode]]) -> None:
        self._build = build

    def __iter__(self) -> Iterator[Episode]:
        return iter(self._build())


def _episodes(
    groups: Sequence[Group],
    names: Names,
    envs: Array,
    lengths: Array,
    truncated: Array,
    tables: list[tuple[Array, Array, Array]],
) -> list[Episode]:
    """`tables` has each group's returns, moves and policies, `[episodes, A]`. Absent agents are left out."""
    rows = zip(envs.tolist(), lengths.tolist(), truncated.tolist(), strict=True)
    if not groups[0].multi_agent:  # Short episodes are many, and the workers wait meanwhile.
        [(returns, _, policies)], [known] = tables, names
        return [
            Episode(env, length, {SOLE_AGENT: value}, {SOLE_AGENT: known[number]}, was_cut)
            for (env, length, was_cut), value, number in zip(
                rows, returns[:, 0].tolist(), policies[:, 0].tolist(), strict=True
            )
        ]
    episodes = [Episode(env, length, {}, {}, was_cut) for env, length, was_cut in rows]
    for group, known, (returns, moves, policies) in zip(groups, names, tables, strict=True):
        present = np.logical_or(moves, returns)
        entries = (array.tolist() for array in (*present.nonzero(), returns[present], policies[present]))
        for at, place, value, number in zip(*entries, strict=True):
            episodes[at].returns[group.agents[place]] = value
            episodes[at].policies[group.agents[place]] = known[number]
    return episodes
