"""A module's exported graph as plain data, and running it with `ops`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from canter.convert.pytorch.operations import OPERATIONS
from canter.data.layout import Layout
from canter.nets.ops import Ops, Params, Tensor
from canter.nets.readers.module_encoder import module_dtype


class Value(NamedTuple):
    """An argument that is the result of an earlier node, or an input."""

    name: str


class Node(NamedTuple):
    """One operation. `dtype` is that of its result, if that is one tensor, and `layer` says whose it is."""

    name: str
    operation: str
    args: list[Any]
    kwargs: dict[str, Any]
    dtype: Any
    layer: str


@dataclass
class Program:
    """Implements `TracedModule`.

    Attributes:
        weights: By their names in the module's `state_dict`.
        sources: For each input of the graph that is a weight, the name of that weight.
        constants: The inputs of the graph that are neither weights nor observations.
        inputs: The input of the graph for each leaf of `layout`.
    """

    layout: Layout
    nodes: list[Node]
    output: str
    inputs: list[str]
    weights: Params
    sources: dict[str, str]
    constants: Params
    frozen: set[str]
    multiplications: int

    def init(self, rng: np.random.Generator, space: Any) -> Params:
        return {name: array.copy() for name, array in self.weights.items()}

    def apply(self, ops: Ops, params: Params, obs: Any) -> Tensor:
        values = self.constants | {name: params[source] for name, source in self.sources.items()}
        for name, leaf, dtype in self._fields:
            values[name] = ops.xp.asarray(leaf.pick(obs), dtype)
        try:
            for node, function, arguments in self._steps:
                args, kwargs = arguments(values)
                result = function(ops, *args, **kwargs)
                # NumPy promotes to wider types than PyTorch does.
                is_promoted = node.dtype is not None and getattr(result, "dtype", None) != node.dtype
                values[node.name] = ops.xp.asarray(result, node.dtype) if is_promoted else result
        except Exception as error:
            error.add_note(f"In {node.operation}, in {node.layer}.")
            raise
        return values[self.output]

    @cached_property
    def _fields(self) -> list[tuple[str, Any, Any]]:
        return [(name, leaf, module_dtype(leaf)) for name, leaf in zip(self.inputs, self.layout.leaves, strict=True)]

    @cached_property
    def _steps(self) -> list[tuple[Node, Callable[..., Any], Callable[[Params], Any]]]:
        return [(node, OPERATIONS[node.operation], _arguments(node.args, node.kwargs)) for node in self.nodes]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def _arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[Params], Any]:
    """A function that fills in a node's arguments. Most nodes take only earlier results, which is quicker."""
    if not kwargs and all(isinstance(arg, Value) for arg in args):
        names = [arg.name for arg in args]
        return lambda values: (map(values.__getitem__, names), kwargs)
    return lambda values: (_filled(args, values), {key: _filled(arg, values) for key, arg in kwargs.items()})


def _filled(arg: Any, values: Params) -> Any:
    if isinstance(arg, Value):
        return values[arg.name]
    return [_filled(part, values) for part in arg] if isinstance(arg, list) else arg
