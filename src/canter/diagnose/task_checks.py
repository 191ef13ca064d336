"""Findings about envs that cannot be learnt from as they are, from their data and their wrappers."""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.data.batch import Batch
from canter.data.group import REWARD
from canter.data.layout import Leaf, Sets
from canter.data.ragged import Array, Ragged, arrays_of, flatten_steps, tree_leaves
from canter.diagnose.findings import Finding
from canter.nets.readers.images import image_axes
from canter.workers.worker import Worker

_LEAST_STEPS, _LEAST_EPISODES, _LONGEST_EPISODE = 2_000, 300, 20_000
_LARGE, _SMALL = 100.0, 1e-3
_ROWS_CHECKED = 256
_STATISTICS = ("obs_rms", "return_rms", "ret_rms")


class Variety:
    """Whether rewards and observations have ever differed, and episodes ended. Once they have, it costs nothing.

    Args:
        leaves: For each group, the fields that are learnt from.
    """

    def __init__(self, leaves: Sequence[Sequence[Leaf]]) -> None:
        self._leaves = leaves
        self._rewards: set[float] = set()
        self._first_obs: dict[int, list[bytes]] = {}
        self._obs_differ = self._terminates = False
        self._steps = self._episodes = 0

    def add(self, batches: Sequence[Batch], steps: int) -> None:
        """`steps` is the count over all envs."""
        self._steps += steps
        self._episodes += len(batches[0].episodes)
        for at, batch in enumerate(batches):
            if not self.is_informative and len(rewards := batch.reward[batch.active]):
                self._rewards |= {float(rewards.min()), float(rewards.max())}
                self._terminates |= bool(batch.terminated.any())
            if not self._obs_differ and batch.active.any():
                rows = [batch.trajectory.inputs[leaf.name][:-1][batch.active] for leaf in self._leaves[at]]
                first = [array.tobytes() for field in rows for array in arrays_of(field[:1])]
                self._obs_differ = self._first_obs.setdefault(at, first) != first or not all(map(_is_constant, rows))

    @property
    def is_informative(self) -> bool:
        """A reward that never differs still tells, if it is not 0 and actions can end the episode."""
        return len(self._rewards) > 1 or (self._terminates and self._rewards != {0.0})

    def findings(self) -> Iterator[Finding]:
        if self._steps < _LEAST_STEPS:
            return
        if self._rewards and not self.is_informative and self._episodes >= _LEAST_EPISODES:
            yield Finding(
                "constant_reward",
                f"Every reward of {self._steps:,} steps and {self._episodes:,} episodes was {min(self._rewards):g}.",
                "No action is seen to be better than another. Reward progress, or start some episodes near the goal.",
            )
        # With episodes of one step it is a bandit, which needs no observation.
        if self._first_obs and not self._obs_differ and self._steps > 2 * self._episodes:
            yield Finding(
                "constant_observation",
                f"All {self._steps:,} observations were the same, so the policy can only ever do one thing.",
                "Have step return the new state.",
            )

    def endless(self, num_envs: int) -> Iterator[Finding]:
        if not self._episodes and self._steps >= _LONGEST_EPISODE * num_envs:
            yield Finding(
                "endless_episodes",
                f"No episode has ended in {self._steps // num_envs:,} steps of each env, so there is no return to "
                "log or to choose the best checkpoint by, and a policy that gets stuck stays stuck.",
                "Wrap the env in gymnasium.wrappers.TimeLimit.",
            )


def _is_constant(rows: Any) -> bool:
    if not isinstance(rows, Ragged):
        return rows.dtype != object and bool((rows == rows[0]).all())
    if (rows.lengths != rows.lengths[0]).any():
        return False
    return all(_is_constant(values.reshape(len(rows), values.size // len(rows))) for values in tree_leaves(rows.values))


def out_of_scale(batch: Batch, leaves: Sequence[Leaf], rewards: bool) -> Iterator[Finding]:
    """For a run that does not normalise. Bytes and images are standardised in any case."""
    advice = "Set normalize=True."
    for leaf in leaves if batch.active.any() else ():
        field = batch.trajectory.inputs[leaf.name][:-1][batch.active][:_ROWS_CHECKED]
        parts = [(p, p.pick(field.values)) for p in leaf.element.dense] if isinstance(leaf, Sets) else [(leaf, field)]
        for part, rows in parts:
            is_raw = isinstance(part.space, spaces.Box) and part.dtype != np.uint8 and not image_axes(part)
            if is_raw and rows.size and (size := _odd_size(rows.reshape(len(rows), -1))):
                message = f"{part.name} holds numbers of about {size:.2g}, and networks learn from those near 1."
                yield Finding("unscaled_observation", message, advice)
    paid = batch.trajectory.outputs[REWARD][batch.active]
    if rewards and paid.any() and (size := _odd_size(paid[:, None])):
        yield Finding("unscaled_reward", f"Rewards are about {size:.2g}, and a critic learns those near 1.", advice)


def _odd_size(rows: Array) -> float | None:
    """The root mean square of the largest column, if that is far from 1."""
    size = float(np.sqrt(np.square(rows, dtype=np.float64).mean(0)).max())
    return size if size > _LARGE or 0 < abs(rows).max() < _SMALL else None


def indexes_a_set(batch: Batch, leaves: Sequence[Leaf]) -> Iterator[Finding]:
    """A set that has as many items as there are actions, or as are legal, and whose items do not say which they are."""
    action = batch.group.action.space
    if not isinstance(action, spaces.Discrete) or batch.active.sum() < 100:
        return
    for leaf in (leaf for leaf in leaves if isinstance(leaf, Sets)):
        sets = flatten_steps(batch.trajectory.inputs[leaf.name][:-1])[batch.active.ravel()][:_ROWS_CHECKED]
        lengths, mask = sets.lengths, batch.action_mask
        if mask is not None and lengths.min() < lengths.max():
            is_match = (mask[batch.active][:_ROWS_CHECKED].sum(-1) == lengths).all()
        else:
            is_match = lengths.min() > 0 and lengths.max() == action.n
        if is_match and lengths.max() > 1 and not _says_its_place(sets):
            yield Finding(
                "action_indexes_set",
                f"There is an action for each item of {leaf.name}, up to {lengths.max()}. A Sequence is pooled, "
                "so the network cannot see which item is at which place.",
                f"If action i means item i, set pointer={leaf.field_name!r} in Network (--pointer), "
                f"or give each item its place, as a field Discrete({action.n}).",
            )


def _says_its_place(sets: Ragged) -> bool:
    """Whether some number in an item follows from its place alone, and differs between places."""
    place = np.arange(sets.offsets[-1]) - np.repeat(sets.offsets[:-1], sets.lengths)
    longest = sets.offsets[sets.lengths.argmax()] + place
    columns = np.concatenate([values.reshape(len(place), -1) for values in tree_leaves(sets.values)], 1)
    return bool(((columns == columns[longest]).all(0) & (columns != columns[0]).any(0)).any())


def wrapper_findings(worker: Worker) -> list[Finding]:
    """Runs in a worker."""
    found: dict[type, Finding] = {}
    waiting = list(worker.env_batch.envs)
    while waiting:
        env = waiting.pop()
        name, attributes = type(env).__name__, getattr(env, "__dict__", {})
        if any(key in attributes for key in _STATISTICS):
            message = (
                f"{name} keeps statistics in each env. They start afresh in evaluation and are not stored, "
                "so the policy will not work without them."
                if "obs_rms" in attributes
                else f"{name} scales rewards by statistics in each env, so the returns shown are not the env's own."
            )
            found[type(env)] = Finding("stateful_wrapper", message, "Remove it: canter normalises by itself.")
        elif isinstance(env, gymnasium.RewardWrapper | gymnasium.vector.VectorRewardWrapper):
            message = f"{name} changes the rewards, so the returns shown are not the env's own."
            advice = "If it only rescales or clips them, remove it: canter scales rewards by itself."
            found[type(env)] = Finding("reward_wrapper", message, advice)
        if attributes.get("env") is not None:
            waiting.append(attributes["env"])
        elif isinstance(env, gymnasium.vector.SyncVectorEnv):
            waiting += env.envs
    return list(found.values())
