"""The settings of a network."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np

from canter.errors import UsageError, require_choice, require_count, require_counts, whole
from canter.nets.ops import Ops, Params, Tensor


@runtime_checkable
class Encoder(Protocol):
    """Turns observations into features, in place of the default. It must use `ops` and `ops.xp` for all arithmetic."""

    def init(self, rng: np.random.Generator, space: Any) -> Params:
        """New parameters for observations from `space`: a flat dict of NumPy arrays."""

    def apply(self, ops: Ops, params: Params, obs: Any) -> Tensor:
        """Features `[B, F]` of B observations, nested as the space is. A `Sequence` comes as a `Ragged`."""


@dataclass(frozen=True, kw_only=True)
class Network:
    """An encoder, then an optional LSTM, then hidden layers. Actor and critic each have the last two."""

    hidden: Sequence[int] = (64, 64)
    """The width of each hidden layer."""
    activation: Literal["tanh", "relu"] = "tanh"
    """What follows each hidden layer."""
    memory: int = 0
    """The number of LSTM units, or 0 for no memory."""
    layer_norm: bool = False
    """Normalise the hidden layers, and the LSTM's gates and cell."""
    encoder: Encoder | None = None
    """By default vectors are flattened, choices made one-hot, images convolved and sequences pooled."""

    def __post_init__(self) -> None:
        if isinstance(self.hidden, str) or not isinstance(self.hidden, Sequence):
            raise UsageError(f"hidden must list the layers' widths, as in (64, 64), not be {self.hidden!r}.")
        for width in self.hidden:
            require_count("Each width in hidden", whole(width))
        object.__setattr__(self, "hidden", tuple(map(int, self.hidden)))
        require_choice("activation", self.activation, ("tanh", "relu"))
        require_counts(self, "memory", least=0)
        require_choice("layer_norm", self.layer_norm, (False, True))
        if self.encoder is not None and (isinstance(self.encoder, type) or not isinstance(self.encoder, Encoder)):
            raise UsageError("encoder must be an object with init(rng, space) and apply(ops, params, obs).")

    def count_weights(self, inputs: int, outputs: int) -> int:
        """Of the LSTM and the dense layers of one actor or critic, without building them."""
        widths = self.memory or inputs, *self.hidden, outputs
        return 4 * self.memory * (inputs + self.memory) + sum(a * b for a, b in itertools.pairwise(widths))
