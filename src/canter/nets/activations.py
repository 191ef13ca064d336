"""Activation functions, with PyTorch's default constants."""

import math
from collections.abc import Callable
from functools import partial

from canter.nets.ops import Ops, Tensor


def sigmoid(ops: Ops, x: Tensor) -> Tensor:
    return 0.5 * ops.xp.tanh(0.5 * x) + 0.5  # Unlike the form with `exp`, this cannot overflow.


def leaky_relu(ops: Ops, x: Tensor, negative_slope: Tensor = 0.01) -> Tensor:
    return ops.xp.where(x > 0, x, negative_slope * x)


def elu(ops: Ops, x: Tensor, alpha: float = 1.0) -> Tensor:
    return ops.xp.where(x > 0, x, alpha * ops.xp.expm1(ops.xp.where(x > 0, 0.0, x)))


def gelu(ops: Ops, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + ops.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + ops.erf(x / math.sqrt(2)))


def silu(ops: Ops, x: Tensor) -> Tensor:
    return x * sigmoid(ops, x)


ACTIVATIONS: dict[str, Callable[[Ops], Callable[[Tensor], Tensor]]] = {
    "tanh": lambda ops: ops.xp.tanh,
    "relu": lambda ops: ops.relu,
    "leaky_relu": lambda ops: partial(leaky_relu, ops),
    "elu": lambda ops: partial(elu, ops),
    "gelu": lambda ops: partial(gelu, ops),
    "silu": lambda ops: partial(silu, ops),
}
"""By the name that `Network` takes: what gives the function for some `ops`."""
