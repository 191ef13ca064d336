"""Episodes of a log that are not learnt from, and how far a policy is from their actions."""

from typing import NamedTuple

import numpy as np

from canter.data.group import MASK, choice_counts
from canter.data.ragged import Array
from canter.datasets.dataset import Dataset
from canter.datasets.steps import Steps
from canter.errors import UsageError
from canter.policy import Policy

_ROWS_AT_ONCE = 512


class HeldOut(NamedTuple):
    """`extremes` has the least and the greatest value of each action leaf in the whole log."""

    steps: Steps
    extremes: dict[str, Array]

    @classmethod
    def split(cls, dataset: Dataset, rows: int, rng: np.random.Generator) -> tuple["HeldOut", Steps]:
        """About that many of its steps, and the rest."""
        held_out, rest = dataset.split(rows, rng)
        if not len(rest):
            raise UsageError(f"{dataset} is too small to hold any out.")
        extremes = {name: np.stack([array.min(0), array.max(0)]) for name, array in dataset.steps.outputs.items()}
        return cls(dataset.steps.take(held_out), extremes), dataset.steps.take(rest)

    def error(self, policy: Policy) -> float:
        """The mean over an action's numbers: 1 for another choice, and otherwise the distance as a share of its range.

        The range is that of the log's actions, since a space's bounds may be far wider, or absent.
        """
        model, (inputs, outputs, is_last) = policy.model, self.steps
        rows, errors = np.arange(len(is_last)), []
        is_choice = np.concatenate(
            [np.full(one.width, choice_counts(one.leaf) is not None) for one in model.head.distributions]
        )
        ranges = np.ptp(model.head.sample_of(self.extremes), axis=0)
        ranges[ranges == 0] = 2  # A number that never changes in the log is measured against its bounds.
        if model.memory_size:  # The episodes go side by side.
            waiting = [np.roll(is_last, 1).nonzero()[0]]
        else:
            waiting = np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE))
        state = None
        while waiting:
            rows = waiting.pop()
            read = {leaf.name: inputs[leaf.name][rows] for leaf in model.obs.leaves}
            chosen, state = policy.act_on_fields(read, state, True, inputs[MASK][rows] if MASK in inputs else None)
            logged = {name: array[rows] for name, array in outputs.items()}
            distance = abs(model.head.sample_of(chosen) - model.head.sample_of(logged))
            errors.append(np.where(is_choice, distance > 0, distance / ranges).mean(1))
            if state is not None and (goes_on := ~is_last[rows]).any():
                waiting, state = [rows[goes_on] + 1], state[goes_on]
        return float(np.concatenate(errors).mean())
