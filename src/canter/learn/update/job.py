"""What goes into one call of the update, and what comes out."""

from typing import NamedTuple

from canter.learn.interface.batches import Windows
from canter.nets.ops import Tensor


class Lessons(NamedTuple):
    """Minibatches of demonstrations, and the weight with which imitating them joins the actor's loss."""

    windows: Windows
    weight: Tensor


class Job(NamedTuple):
    """The arguments of one call of the update."""

    windows: Windows
    statistics: Tensor  # [1, n]
    settings: dict[str, Tensor]
    copies: dict[str, Tensor]  # For each network with a target_interval, whether to copy it to its target first.
    seed: tuple[Tensor, ...]  # Two words, if any loss draws random numbers.
    lessons: Lessons | None


class Report(NamedTuple):
    """What one call of the update says of itself."""

    metrics: Tensor  # [metrics], each a mean over the call's gradient steps
    updates: Tensor
    faults: Tensor  # [networks], the first fault of each
    is_finite: Tensor  # Of the new parameters.
