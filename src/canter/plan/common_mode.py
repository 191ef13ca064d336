"""Tests whether the numbers of an action work mostly through their sum, as the powers of a fleet of chargers do.

Independent noise all but cancels in a sum, so a policy that has only that hardly explores what matters.
"""

import math

import numpy as np

from canter.data.choice import Choice
from canter.data.group import REWARD, Group
from canter.data.ragged import Array
from canter.datasets.steps import Steps
from canter.plan.start import shapes_own_noise
from canter.store.run import Run

_LEAST_NUMBERS = 10  # With fewer, their own noise moves their sum enough.
_LEAST_ERRORS, _LEAST_SHARE = 5.0, 0.5
_MOST_BYTES = 8192


def is_unset(run: Run, group: Group) -> bool:
    is_wide = math.prod(group.action.space.shape or ()) >= _LEAST_NUMBERS
    return run.common_mode is None and is_wide and shapes_own_noise(run, group)


def choices(run: Run, group: Group, steps: Steps | None) -> dict[str, Choice]:
    """`steps` are of random play. It gives none if the setting stays off."""
    if steps is None or not is_unset(run, group):
        return {}
    rows = len(steps.is_last)
    outcomes = {"the reward": steps.outputs[REWARD]}
    if group.obs.nbytes <= _MOST_BYTES:
        outcomes |= {f"a number of {leaf.name}": steps.inputs[leaf.name][steps.next] for leaf in group.obs.dense}

    def changes(array: Array) -> Array:
        """They leave out most of what the state does."""
        return np.diff(array.reshape(rows, -1).astype(float), axis=0)[~steps.is_last[:-1]]

    actions = changes(steps.outputs[group.action.leaves[0].name])
    for name, outcome in outcomes.items():
        if follows_sum(actions, changes(outcome)).any():
            return {"common_mode": Choice(True, f"{name} follows the sum of the action's numbers")}
    return {}


def follows_sum(actions: Array, outcomes: Array) -> Array:
    """`[K]`: whether the sum has a clear effect on each of the outcomes `[R, K]`, and most of the actions' effect."""
    signs = np.sign(outcomes)  # So no outlier decides.
    errors = actions.T @ signs / (np.sqrt((actions**2).T @ signs**2) + 1e-300)  # Each effect, in standard errors.
    of_sum = errors.sum(0) ** 2 / len(errors)
    of_rest = (errors**2).sum(0) - of_sum - (len(errors) - 1)  # Chance adds 1 for each direction.
    return np.asarray((of_sum > _LEAST_ERRORS**2) & (of_sum > _LEAST_SHARE * (of_sum + of_rest)))
