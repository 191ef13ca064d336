"""`Trainable`: a network with its loss and its optimiser. Every algorithm is a dict of these."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from canter.nets.ops import Tensor

Loss: TypeAlias = Tensor | tuple[Tensor, dict[str, Tensor]]
"""A scalar, alone or with metrics to log by name. A metric is a scalar, or `[B]` to be averaged."""


class Sizes(NamedTuple):
    """What a module must know to make its weights.

    Attributes:
        inputs: The width of the first argument of its `apply`.
        features: The width of the encoder's output.
        action: The numbers in an action.
        choices: The values that discrete actions can take, or 0.
    """

    inputs: int
    features: int
    action: int
    choices: int


@runtime_checkable
class Module(Protocol):
    """A network of the user's own, written in JAX."""

    def init(self, rng: np.random.Generator, sizes: Sizes) -> Any:
        """New weights: any tree of arrays."""

    def apply(self, params: Any, inputs: Tensor, *args: Any) -> Any:
        """`inputs` is `[B, sizes.inputs]`, and `args` are whatever else a loss has passed."""


@dataclass(frozen=True)
class Trainable:
    """One network of an algorithm, and how it learns.

    Attributes:
        kind: A module with `init` and `apply`, which reads observations through an encoder of its own. Or one of
            canter's: the `"actor"` of an off-policy algorithm, the `"actor_critic"` of an on-policy one, `"critics"`,
            a `"value"` of the observation alone, or a `"coefficient"`, which is one
            positive number that is learnt through its logarithm.
        loss: `loss(nets, batch)`. Its gradient is taken for this network alone, so the others need no `stop_gradient`.
        count: The number of critics, or of copies of a module. They share an encoder, and are compiled once.
        every: It learns on one gradient step in this many.
        learning_rate: By default the algorithm's.
        max_grad_norm: Longer gradients are scaled down to this.
        optimizer: A function from the learning rate to an Optax optimiser, such as `optax.adamw`. By default Adam.
        heads: For an actor-critic, further modules by name, which read the actor's last hidden layer.
        tau: Gives it a target network, which moves this far towards it after each step on which all networks learn.
        target_interval: Gives it a target network, which is a copy made after this many transitions, between rounds.
        start: For a coefficient, its first value.
    """

    kind: Literal["actor", "actor_critic", "critics", "value", "coefficient"] | Module
    loss: Callable[[Any, Any], Loss]
    _: KW_ONLY
    count: int = 1
    every: int = 1
    learning_rate: float | None = None
    max_grad_norm: float | None = None
    optimizer: Any = None
    heads: Mapping[str, Module] = field(default_factory=dict)
    tau: float | None = None
    target_interval: int | None = None
    start: float = 1.0

    @property
    def has_target(self) -> bool:
        return self.tau is not None or self.target_interval is not None
