"""The returns and lengths of episodes, which may span many rollouts."""

from collections.abc import Sequence

import numpy as np

from canter.data.batch import Episode
from canter.data.group import POLICY, REWARD, STATUS, TERMINATED, TRUNCATED, Group
from canter.data.ragged import Array
from canter.data.trace import Trace
from canter.envs.frame import OPENING, READY

Names = Sequence[Sequence[str]]
"""For each group, the name of each policy number."""


def episode_ends(trace: Trace, num_envs: int) -> Array:
    """`[T, num_envs]`: the steps on which an env's episode ends, for all its agents."""
    if STATUS not in trace.inputs:
        return trace.done
    return trace.inputs[STATUS][1:].reshape(trace.steps, num_envs, -1)[..., 0] & OPENING > 0  # type: ignore[no-any-return]


class Ledger:
    """Follows the open episode of each env. It reads traces as they were stepped, one row per env step."""

    def __init__(self, groups: Sequence[Group], num_envs: int) -> None:
        self._groups, self._take_turns = groups, groups[0].take_turns
        self.lengths = np.zeros(num_envs, np.int64)
        shapes = [(num_envs, len(group.agents)) for group in groups]
        self._returns = [np.zeros(shape) for shape in shapes]
        self._moves = [np.zeros(shape) for shape in shapes]
        self._policies = [np.zeros(shape, np.int32) for shape in shapes]

    def add(self, traces: Sequence[Trace], envs: range, names: Names) -> list[Episode]:
        """The episodes that end in these steps of `envs`, in the order in which they end."""
        first, own = traces[0], slice(envs.start, envs.stop)
        reward = first.outputs[REWARD]
        if not self._take_turns and 1 not in first.outputs[TERMINATED].tobytes() + first.outputs[TRUNCATED].tobytes():
            # Nothing ended. This is most calls of `collect(1)`, which must cost next to nothing.
            self._returns[0][own, 0] += reward[0] if len(reward) == 1 else reward.sum(0)
            self.lengths[own] += len(reward)
            if POLICY in first.outputs:
                self._policies[0][own, 0] = first.outputs[POLICY][-1]
            return []

        def by_env(array: Array) -> Array:
            return array.reshape(len(array), len(envs), -1)

        over = episode_ends(first, len(envs))
        # Number the episodes: each env's that end, then the one that it leaves open.
        counts = over.sum(0) + 1
        last = counts.cumsum() - 1
        numbers = np.concatenate([np.zeros((2, len(envs)), int), over[:-1].cumsum(0)]) + (last + 1 - counts)
        steps, places = over.nonzero()
        ended = numbers[1:][over]

        def totals(running: Array, per_step: Array) -> Array:
            """Each ended episode's total `[episodes, A]`. Leaves those of the open ones in `running` `[N, A]`."""
            agents = running.shape[1]
            keys = numbers[..., None] * agents + np.arange(agents)
            sums = np.bincount(keys.ravel(), np.concatenate([running[None], per_step]).ravel(), counts.sum() * agents)
            running[:] = sums.reshape(-1, agents)[last]
            return sums.reshape(-1, agents)[ended]

        lengths = totals(self.lengths[own, None], np.ones((*over.shape, 1)))[:, 0].astype(int)
        truncated = np.zeros(len(ended), bool)
        tables = []
        for trace, returns, moves, policies in zip(traces, self._returns, self._moves, self._policies, strict=True):
            seats = by_env(trace.outputs.get(POLICY, np.zeros(trace.done.shape, np.int32)))
            policies[own] = seats[-1]
            made = totals(moves[own], by_env(trace.inputs[STATUS][:-1] & READY)) if self._take_turns else None
            tables.append((totals(returns[own], by_env(trace.outputs[REWARD])), made, seats[steps, places]))
            truncated |= by_env(trace.outputs[TRUNCATED] & ~trace.outputs[TERMINATED])[steps, places].any(-1)
        return self._episodes(places + envs.start, lengths, truncated, tables, names)

    def cut(self, envs: range, names: Names) -> list[Episode]:
        """Ends the open episodes of `envs` as truncated."""
        cut = np.array([env for env in envs if self.lengths[env]], int)
        tables = [
            (returns[cut], moves[cut] if self._take_turns else None, policies[cut])
            for returns, moves, policies in zip(self._returns, self._moves, self._policies, strict=True)
        ]
        episodes = self._episodes(cut, self.lengths[cut], np.ones(len(cut), bool), tables, names)
        for running in (self.lengths, *self._returns, *self._moves):
            running[cut] = 0
        return episodes

    def _episodes(
        self, envs: Array, lengths: Array, truncated: Array, tables: list[tuple[Array, Array | None, Array]], names: Names
    ) -> list[Episode]:
        """`tables` has each group's returns, moves and policies, `[episodes, A]`. Absent agents are left out."""
        rows = zip(envs.tolist(), lengths.tolist(), truncated.tolist(), strict=True)
        episodes = [Episode(env, length, {}, {}, was_cut) for env, length, was_cut in rows]
        for group, known, (returns, moves, policies) in zip(self._groups, names, tables, strict=True):
            present = np.ones(returns.shape, bool) if moves is None else (moves > 0) | (returns != 0)
            entries = (array.tolist() for array in (*present.nonzero(), returns[present], policies[present]))
            for at, place, value, number in zip(*entries, strict=True):
                episodes[at].returns[group.agents[place]] = value
                episodes[at].policies[group.agents[place]] = known[number if number < len(known) else 0]
        return episodes
