"""Finds the rows of a rollout that are at the same step of the same paired episode."""

import numpy as np

from canter.data.group import TERMINATED, TRUNCATED
from canter.data.ragged import Array
from canter.envs.pairing import GROUP_SIZE
from canter.learn.sources.experience import Experience


class Pairs:
    """Names each episode as `Pairing` seeds it: by the round of its reset, and that reset's place in the round.

    A name depends on nothing that happens at or after the row's own action. A wrong one, as after a worker's restart,
    makes a control variate less useful but never biased.
    """

    def __init__(self, columns: int) -> None:
        self._round = 0
        self._open = np.zeros((columns, 3), np.int64)  # The round, the place and the age of each open episode.

    def of(self, experience: Experience) -> Array:
        """`[R]`, as the column `PAIR`."""
        self._round += 1
        done, keys = experience.outputs[TERMINATED] | experience.outputs[TRUNCATED], []
        columns, starts = np.unique(experience.column, return_index=True)
        for column, ends in zip(columns, np.split(done, starts[1:]), strict=True):
            # There is one entry more than there are rows, for the step that the next round begins with.
            nth, steps = np.concatenate([[0], ends.cumsum()]), np.arange(len(ends) + 1)
            began = np.concatenate([[0], ends.nonzero()[0] + 1])[nth]
            key = np.column_stack([np.full_like(nth, self._round), nth, steps - began])
            key[nth == 0] = self._open[column] + steps[nth == 0, None] * [0, 0, 1]
            self._open[column] = key[-1]
            keys.append(np.column_stack([np.full(len(ends), column // GROUP_SIZE), key[:-1]]))
        every = np.concatenate(keys)
        numbers: Array = np.unique(np.ravel_multi_index(every.T, every.max(0) + 1), return_inverse=True)[1]
        return numbers.astype(np.int32) + 1
