"""Whether an env's action picks one item of a set in its observation, so that the network needs a pointer."""

import numpy as np
from gymnasium import spaces

from canter.data.group import MASK, REWARD, Group
from canter.data.layout import Sets
from canter.data.ragged import Array, Ragged, tree_leaves
from canter.datasets.steps import Steps
from canter.plan.memory import leaves_read
from canter.store.run import Run

_LEAST_ROWS, _LEAST_ERRORS = 30, 4.5


def candidate(run: Run, group: Group) -> Sets | None:
    """The one set that a `Discrete` action could index, unless the user has settled the question."""
    is_settled = run.network is not None and (run.network.pointer is not None or run.network.encoder is not None)
    if is_settled or group.multi_agent or not isinstance(group.action.space, spaces.Discrete):
        return None
    read = {leaf.name for leaf in leaves_read(run, group)}
    sets = [leaf for leaf in group.obs.leaves if isinstance(leaf, Sets) and leaf.name in read]
    return sets[0] if len(sets) == 1 else None


def is_indexed(steps: Steps, leaf: Sets, group: Group, fails_past_end: bool) -> bool:
    """A pointer rules out each action past the set's end, so it takes evidence, and a set of the right size is none.

    The evidence is an error for such an action, a mask that follows the set's size, or that the item at the action's
    index predicts what the step does.
    """
    rows, space = len(steps.is_last), group.action.space
    assert isinstance(space, spaces.Discrete)
    field: Ragged = steps.inputs[leaf.name]
    lengths, index = field.lengths[:rows], steps.outputs[group.action.leaves[0].name] - space.start
    if not 1 < lengths.max() <= space.n:
        return False
    if MASK in steps.inputs:
        is_present, mask = np.arange(space.n) < np.maximum(lengths, 1)[:, None], steps.inputs[MASK][:rows]
        if (mask & ~is_present).any():
            return False
        if lengths.min() < lengths.max() and (mask == is_present).all():
            return True
    is_past, rewards = index >= np.maximum(lengths, 1), steps.outputs[REWARD]
    if _differ_by_action(rewards[is_past], index[is_past]):  # Such an action means something, as one that waits does.
        return False
    return fails_past_end or _picked_item_matters(steps, field, index, ~is_past & (lengths > 1))


def _differ_by_action(rewards: Array, index: Array) -> bool:
    if not len(rewards) or not rewards.std():
        return False
    counts, sums = np.bincount(index), np.bincount(index, rewards - rewards.mean())
    return bool((abs(sums) > _LEAST_ERRORS * rewards.std() * np.sqrt(counts)).any())


def _picked_item_matters(steps: Steps, field: Ragged, index: Array, is_choice: Array) -> bool:
    """Whether some feature of the item predicts the reward, or the change in the set, for odd and even actions alike.

    One action may concern the first item of a sorted set for other reasons, as "attack the nearest" does.
    """
    items = np.column_stack([part.reshape(len(part), -1) for part in tree_leaves(field.values)]).astype(np.float64)
    totals = np.diff(np.concatenate([np.zeros((1, items.shape[1])), items.cumsum(0)])[field.offsets], axis=0)
    rows = is_choice.nonzero()[0]
    picked = items[field.offsets[rows] + index[rows]] - totals[rows] / field.lengths[rows, None]
    effects = np.column_stack([steps.outputs[REWARD][rows], totals[steps.next[rows]] - totals[rows]])
    scores = []
    for parity in (0, 1):
        if (chosen := index[rows] % 2 == parity).sum() < _LEAST_ROWS:
            return False
        x, y = (_standardised_by(part[chosen], index[rows][chosen]) for part in (picked, effects))
        scores.append(x.T @ y / np.sqrt(np.maximum(x.T**2 @ y**2, 1e-12)))
    return bool(((np.minimum(*map(abs, scores)) > _LEAST_ERRORS) & (scores[0] * scores[1] > 0)).any())


def _standardised_by(values: Array, index: Array) -> Array:
    """Each column less its mean for that action. One that varies only by rounding becomes 0."""
    centred = values.copy()
    for action in np.unique(index):
        centred[index == action] -= values[index == action].mean(0)
    deviation = centred.std(0)
    return centred / np.where(deviation > 1e-6 * (1 + abs(values).max(0)), deviation, np.inf)
