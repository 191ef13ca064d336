"""`TrainState`: all that one policy has as it learns."""

from dataclasses import dataclass, field

import numpy as np

from canter.learn.backend.compiled import State
from canter.learn.sources.source import Source
from canter.learn.update.normalizer import Moments
from canter.nets.ops import Params


@dataclass(frozen=True)
class TrainState:
    """One policy as it learns. Its population replaces it at each change, and all else has copies of its weights.

    Attributes:
        arrays: What the compiled update replaces: parameters, optimisers and targets. They never change in place,
            and after the first update they are on the device.
        statistics: The parameters that normalise observations, which follow `moments`.
        transitions: How many it has been given to learn from.
        explored: Once it has learnt, the furthest that its schedule of exploration has run.
        frozen_at: If it is frozen, how far the schedules had run then.
        source: Of its experience, once it has had any.
    """

    arrays: State
    statistics: Params
    rng: np.random.Generator
    moments: Moments = field(default_factory=dict)
    transitions: int = 0
    explored: float | None = None
    frozen_at: float | None = None
    source: Source | None = None

    @property
    def frozen(self) -> bool:
        return self.frozen_at is not None

    def note_gap(self) -> None:
        if self.source is not None:
            self.source.note_gap()
