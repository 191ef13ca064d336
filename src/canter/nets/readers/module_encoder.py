"""What encoders made of a PyTorch or a Flax module have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from canter.data.group import bounds
from canter.data.layout import Layout, Leaf
from canter.data.ragged import Array
from canter.data.spaces import to_json
from canter.errors import UsageError, require_choice
from canter.nets.network import Encoder
from canter.nets.ops import Ops, Params, Tensor


class TracedModule(Encoder, Protocol):
    """A module as an encoder for one observation space.

    Attributes:
        frozen: The names of the weights that must not be trained.
        multiplications: For one observation.
    """

    @property
    def frozen(self) -> Collection[str]: ...

    multiplications: int


class ModuleEncoder(ABC):
    """An encoder made of a module, by `from_torch` or `from_flax`."""

    needs_jax = False

    def __init__(self, frozen: bool) -> None:
        require_choice("frozen", frozen, (False, True))
        self._is_frozen = frozen
        self._traced: dict[str, TracedModule] = {}

    def traced(self, layout: Layout) -> TracedModule:
        """The module for these observations, or a `UsageError` if it cannot serve them."""
        key = json.dumps(to_json(layout.space, bounds=False))
        if key not in self._traced:
            if odd := [leaf for leaf in layout.leaves if leaf not in layout.dense]:
                raise UsageError(
                    f"A module takes arrays of fixed shape, and {odd[0].name} is a {type(odd[0].space).__name__}. "
                    "Use the default encoder, write one against ops, or leave the field out with obs_keys."
                )
            self._traced[key] = self._trace(layout)
        self._latest = self._traced[key]
        return self._latest

    def init(self, rng: np.random.Generator, space: Any) -> Params:
        return self.traced(Layout(space, "obs")).init(rng, space)

    def apply(self, ops: Ops, params: Params, obs: Any) -> Tensor:
        return self._latest.apply(ops, params, obs)

    def trained(self, policy: Any) -> Any:
        """The weights that a `Policy` has, in the module's own form. The module that was passed in is not changed.

        Returns:
            A copy of a PyTorch or NNX module with those weights, or the variables of a Linen module.
        """
        if type(policy.model.network.encoder) is not type(self):
            raise UsageError(f"{policy} was not trained with this encoder.")
        features = policy.model.features
        return self._with_weights(features.layout, features.encoder_params(policy.params))

    @abstractmethod
    def _trace(self, layout: Layout) -> TracedModule: ...

    @abstractmethod
    def _with_weights(self, layout: Layout, params: Params) -> Any: ...


def module_dtype(leaf: Leaf) -> Any:
    """Whole numbers stay whole, for an embedding. Bytes and bits become floats, which a dense layer needs."""
    is_whole = leaf.dtype.kind in "iu" and not isinstance(leaf.space, spaces.MultiBinary)
    return np.int32 if is_whole and not (isinstance(leaf.space, spaces.Box) and leaf.dtype == np.uint8) else np.float32


def example_fields(layout: Layout, rows: int) -> dict[str, Array]:
    """Observations inside the space and not all alike, as a module gets them."""
    rng, fields = np.random.default_rng(0), {}
    for leaf in layout.leaves:
        shape = (rows, *leaf.shape)
        drawn = rng.normal(size=shape) if leaf.dtype.kind == "f" else rng.integers(4, size=shape)
        fields[leaf.name] = np.clip(drawn, *bounds(leaf)).astype(module_dtype(leaf))
    return fields


def require_features(output: Any, rows: int, layer: str) -> None:
    shape = getattr(output, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != rows:
        came = f"a {type(output).__name__}" if shape is None else f"shape {tuple(shape)}"
        raise UsageError(f"An encoder must return [rows, features]. For {rows} rows, {layer} returned {came}.")
