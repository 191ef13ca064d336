"""The settings of a network."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, runtime_checkable

import numpy as np

from canter.errors import UsageError, require_between, require_choice, require_count, require_counts, whole
from canter.nets.activations import ACTIVATIONS
from canter.nets.ops import Ops, Params, Tensor

_MOST_LAYERS, _MOST_FRAMES, _WIDEST_FILTER = 100, 1000, 17


@runtime_checkable
class Encoder(Protocol):
    """Turns observations into features, in place of the default. It must use `ops` and `ops.xp` for all arithmetic."""

    def init(self, rng: np.random.Generator, space: Any) -> Params:
        """New parameters for observations from `space`: a flat dict of NumPy arrays."""

    def apply(self, ops: Ops, params: Params, obs: Any) -> Tensor:
        """Features `[B, F]` of B observations, nested as the space is. A `Sequence` comes as a `Ragged`.

        A `Graph` comes as one `GraphInstance` whose parts are each a `Ragged`.
        """


@dataclass(frozen=True, kw_only=True)
class Network:
    """An encoder, then an optional LSTM, then hidden layers. Actor and critic each have the last two."""

    hidden: Sequence[int] = (64, 64)
    """The width of each hidden layer."""
    critic_hidden: Sequence[int] | None = None
    """The same for the critics, if they should differ from the actor."""
    activation: Literal["tanh", "relu", "leaky_relu", "elu", "gelu", "silu"] = "tanh"
    """What follows each hidden layer."""
    memory: int | None = None
    """The number of LSTM units, or 0 for none. If neither this nor frames is set, canter measures what is needed."""
    frames: int | None = None
    """How many of the latest observations the network reads, the present one included."""
    layer_norm: bool = False
    """Normalise the hidden layers, and the LSTM's gates and cell."""
    attention: int = 0
    """Layers in which the entities of each set, or the nodes of each graph, attend to one another."""
    graph_layers: int = 3
    """Rounds of message passing in a Graph field. Each carries news one edge further."""
    pointer: str | None = None
    """The Sequence or Graph field whose entity a Discrete action picks: its key, "obs" for all, or "" for none."""
    one_hot_up_to: int = 128
    """A Discrete field with more values than this is read through a learnt embedding, which costs far less."""
    flatten_up_to: int = 256
    """An image of no more numbers than this, such as a small board, is read as a vector and not convolved."""
    board_filter: int = 0
    """The side of the filters that read a small Box of two or three axes as a board. canter sets it for a game."""
    encoder: Encoder | None = None
    """By default vectors are flattened, choices made one-hot, images convolved and sequences pooled."""

    def __post_init__(self) -> None:
        for name in ["hidden"] if self.critic_hidden is None else ["hidden", "critic_hidden"]:
            if isinstance(widths := getattr(self, name), str) or not isinstance(widths, Sequence):
                raise UsageError(f"{name} must list the layers' widths, as in (64, 64), not be {widths!r}.")
            for width in widths:
                require_count(f"Each width in {name}", whole(width))
            object.__setattr__(self, name, tuple(map(int, widths)))
        require_choice("activation", self.activation, ACTIVATIONS)
        require_counts(self, "attention", "graph_layers", "one_hot_up_to", "flatten_up_to", "board_filter", least=0)
        require_counts(self, "memory", least=0, optional=True)
        require_counts(self, "frames", optional=True)
        require_between("frames", self.frames or 1, 1, _MOST_FRAMES)
        for name in ("attention", "graph_layers"):
            require_between(name, getattr(self, name), 0, _MOST_LAYERS)
        require_between("board_filter", self.board_filter, 0, _WIDEST_FILTER)
        if not isinstance(self.pointer, str | None):
            raise UsageError(f"pointer must be the name of a field, not {self.pointer!r}.")
        require_choice("layer_norm", self.layer_norm, (False, True))
        if self.encoder is not None and (isinstance(self.encoder, type) or not isinstance(self.encoder, Encoder)):
            raise UsageError(
                "encoder must be an object with init(rng, space) and apply(ops, params, obs). "
                "Make one of a module with canter.from_torch or canter.from_flax."
            )
        if self.encoder is not None and (self.attention or self.pointer):
            raise UsageError("attention and pointer belong to the default encoder, so they cannot go with encoder.")

    def settled(self) -> Self:
        """The same, with no memory, one frame and no pointer where those are unset."""
        return dataclasses.replace(self, memory=self.memory or 0, frames=self.frames or 1, pointer=self.pointer or None)

    def for_critic(self) -> Self:
        """The same, with the critics' widths as `hidden`."""
        return self if self.critic_hidden is None else dataclasses.replace(self, hidden=self.critic_hidden)

    def count_weights(self, inputs: int, outputs: int) -> int:
        """Of the LSTM and the dense layers of one actor or critic, without building them."""
        memory = self.memory or 0
        widths = memory or inputs, *self.hidden, outputs
        return 4 * memory * (inputs + memory) + sum(a * b for a, b in itertools.pairwise(widths))
