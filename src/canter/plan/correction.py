"""Chooses the scale of a continuous correction to a base policy."""

import numpy as np
from gymnasium import spaces

from canter.data.choice import Choice
from canter.data.group import Group
from canter.data.ragged import Array
from canter.datasets.steps import Steps
from canter.nets.actions.distributions import has_bounds
from canter.store.run import Run

_SHARE_OF_RANGE = 0.05


def is_unset(run: Run, group: Group) -> bool:
    return run.base_policy is not None and run.correction_scale is None and isinstance(group.action.space, spaces.Box)


def scale(group: Group, steps: Steps | None) -> Choice:
    """`steps` are the rule's own. A range is often far wider than the actions that work, so it is the last resort."""
    leaf = group.action.leaves[0]
    half = (leaf.space.high.astype(float) / 2 - leaf.space.low / 2).ravel()
    half = np.where((half > 0) & has_bounds(leaf.space).ravel(), half, 1.0)
    spread = 0 * half if steps is None else steps.outputs[leaf.name].reshape(-1, len(half)).astype(float).std(0) / half
    if not (varies := spread > 1e-6).any():
        return Choice(
            _rounded(2 * _SHARE_OF_RANGE * half), "the rule's actions were not seen to vary, so it is 5% of their range"
        )
    # A number that the rule hardly moves may still be worth moving.
    spread = np.maximum(spread, np.median(spread[varies]))
    least = 0.0 if leaf.dtype.kind == "f" else 0.5  # Whole numbers are rounded, and less would change none.
    units = np.maximum(spread * half, least)
    return Choice(_rounded(units), "it is the standard deviation of the rule's actions")


def _rounded(units: Array) -> list[float]:
    return [float(f"{unit:.2g}") for unit in units]
