"""What every source of experience does."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from canter.data.group import REWARD
from canter.data.ragged import Array
from canter.learn.interface.batches import Windows
from canter.learn.sources.experience import Experience


class RewardShaping(NamedTuple):
    """What an algorithm is shown as a step's reward: the env's, plus each weighted term, times `scale`."""

    scale: float = 1.0
    weights: Mapping[str, Array] = {}

    def of(self, columns: Mapping[str, Array]) -> Array:
        reward = columns[REWARD]
        for name, weight in self.weights.items():
            reward = reward + columns[name] @ weight
        return reward * self.scale


class Source:
    """Holds one policy's experience until it is learnt from. By default it keeps nothing between rounds."""

    def add(self, experience: Experience) -> None:
        """Takes in a round's."""
        raise NotImplementedError

    def draw(
        self, rng: np.random.Generator, now: Any, shaping: RewardShaping, reads: Collection[str]
    ) -> Iterator[Windows]:
        """The round's minibatches, in pieces that fit in memory.

        Args:
            now: The algorithm, with its schedules where they now are.
            reads: The lines of observations that it reads. Any others may be left out.
        """
        raise NotImplementedError

    def minibatches(self, rng: np.random.Generator, count: int) -> Windows:
        """Up to that many minibatches for a further loss, which repeats them if there are fewer."""
        raise NotImplementedError

    def note_gap(self) -> None:
        """Some experience has been missed, so the next must not be joined on to what is here."""

    def tensors(self) -> dict[str, Array]:
        """What a checkpoint must keep of it."""
        return {}

    def restore(self, tensors: Any, term_widths: Mapping[str, int]) -> None:
        """Fills a new one from those. `term_widths` names the reward terms among them."""
