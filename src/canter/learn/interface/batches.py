"""What a source hands to the compiled update, and what every loss's batch has."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from canter.data.group import STATE
from canter.data.ragged import Field
from canter.learn.backend.deferred import jax
from canter.learn.backend.jax_ops import JAX
from canter.nets.ops import Tensor

HISTORY = "history"
"""With off-policy memory, the line of the stretches that a minibatch comes from, and an input that is a `History`."""


class History(NamedTuple):
    """What led up to B observations: S stretches of L steps.

    Attributes:
        inputs: `[L * S, ...]`, time-major.
        starts: `[L, S]`, where the memory is empty.
        rows: `[B]`, where each of the observations is among the inputs.
    """

    inputs: dict[str, Field]
    starts: Tensor
    rows: Tensor


class Windows(NamedTuple):
    """The minibatches of one call of the update.

    Attributes:
        number: How many there are. All the arrays may be padded beyond that.
        inputs: A table of observations.
        lines: Each has a line of that table's row numbers for each minibatch. The learner turns them into `Lines`.
        columns: Rewards, actions and so on, by name.
        states: For a central critic, a table of the env's distinct states, to which the input `STATE` points.
    """

    number: Tensor
    inputs: dict[str, Field]
    lines: dict[str, Any]
    columns: dict[str, Tensor]
    states: dict[str, Tensor] = {}  # noqa: RUF012 (it is never changed)

    def observations(self, name: str, line: Tensor) -> dict[str, Field]:
        inputs: dict[str, Field] = self.lines[name].take(self.inputs, line)
        return inputs | {key: JAX.take(table, inputs[STATE]) for key, table in self.states.items()}


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Some transitions, as an algorithm is shown them."""

    normalized: bool = False
    """Whether rewards have been brought to a standard scale, as they are by default."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """What the earlier losses of this gradient step have logged."""
    random_keys: Iterator[Tensor] = field(default_factory=lambda: iter(()))

    def key(self) -> Tensor:
        """A new key for `jax.random`, from the run's seed."""
        return next(self.random_keys)

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        """New standard normal numbers."""
        # A flat array is drawn in whole vectors, however short the last axis.
        return JAX.stored(jax.random.normal(self.key(), (int(np.prod(shape)),))).reshape(shape)

    def mean(self, x: Tensor) -> Tensor:
        """The mean over the rows."""
        return x.mean(0)
