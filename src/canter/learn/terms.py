"""What an extension can add to the reward that an algorithm learns from, and to its actor's loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from canter.data.batch import Batch
from canter.data.ragged import Array
from canter.learn.sources.source import Source
from canter.nets.ops import Tensor


class RewardTerm(NamedTuple):
    """A term that is added to each step's reward for learning. It never enters a reported return.

    Attributes:
        values: `values(batch)` gives the term for each transition of a round, `[T, N]`. A replay buffer keeps it.
        weight: The term's present weight, in the units of the env's reward. It applies to old transitions too.
            With a list of K weights, the values are `[T, N, K]`.
        scale: A factor on the whole reward, with its terms.
    """

    values: Callable[[Batch], Array]
    weight: float | Sequence[float] = 1.0
    scale: float = 1.0


class LossTerm(NamedTuple):
    """A term that is added to the actor's loss in each gradient step.

    Attributes:
        source: Where its minibatches come from. `Control.source_of` makes one from a `Dataset`.
        loss: `loss(actor, batch)` gives a scalar. JAX traces it, so pass the same function each time.
        weight: The term's present weight. With 0 it is left out.
        rate: A factor on the actor's learning rate while the term is present.
    """

    source: Source
    loss: Callable[[Any, Any], Tensor]
    weight: float = 1.0
    rate: float = 1.0


class Terms(NamedTuple):
    """Those of all a run's extensions, by name."""

    rewards: Mapping[str, RewardTerm] = {}
    losses: Mapping[str, LossTerm] = {}
