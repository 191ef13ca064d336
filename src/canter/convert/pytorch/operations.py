"""The table from PyTorch's `aten` operations to `ops`. Each entry takes `ops`, and then PyTorch's own arguments.

A result is cast afterwards to the dtype that PyTorch gives it, so a change of dtype needs no code here.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from canter.convert.pytorch import layers
from canter.nets import activations
from canter.nets.activations import elu, sigmoid
from canter.nets.ops import Ops, Tensor

Operation = Callable[..., Any]


def _same(ops: Ops, x: Any, *_: Any, **__: Any) -> Any:
    return x


def _from_xp(name: str) -> Operation:
    return lambda ops, *args: getattr(ops.xp, name)(*args)


def _from_python(function: Operation) -> Operation:
    """Also for arithmetic on sizes, which must stay plain numbers."""
    return lambda ops, *args: function(*args)


def _detach(ops: Ops, x: Any) -> Any:
    return list(map(ops.stop_gradient, x)) if isinstance(x, list) else ops.stop_gradient(x)


def _divide(ops: Ops, x: Tensor, y: Tensor, rounding_mode: str | None = None) -> Tensor:
    return x / y if rounding_mode is None else x // y if rounding_mode == "floor" else ops.xp.trunc(x / y)


def _clamp(ops: Ops, x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    """At a bound the gradient passes whole, as in PyTorch."""
    x = x if min is None else ops.xp.where(x < min, min, x)
    return x if max is None else ops.xp.where(x > max, max, x)


def _softplus(ops: Ops, x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return ops.xp.where(beta * x > threshold, x, ops.xp.log1p(ops.xp.exp(_clamp(ops, beta * x, max=threshold))) / beta)


def _logsumexp(ops: Ops, x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    largest = ops.stop_gradient(_reduce("max", ops, x, dim, True))
    total = ops.xp.log(_reduce("sum", ops, ops.xp.exp(x - largest), dim, True)) + largest
    return _reduce("sum", ops, total, dim, keepdim)


def _reduce(method: str, ops: Ops, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return getattr(x, method)((tuple(dim) or None) if isinstance(dim, list) else dim, keepdims=keepdim)


def _extreme(method: str, ops: Ops, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """`max` or `min`: of two tensors, of all of one, or along an axis and then with the indices."""
    if dim is None:
        return getattr(x, method)()
    if not isinstance(dim, int):
        return getattr(ops.xp, f"{method}imum")(x, dim)
    index = _reduce(f"arg{method}", ops, x, dim, True)
    both = ops.xp.take_along_axis(x, index, dim), index
    return both if keepdim else [_squeeze(ops, part, dim) for part in both]


def _variance(
    ops: Ops, x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **more: Any
) -> Tensor:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    mean, correction = _reduce("mean", ops, x, dim, True), more.get("correction")
    count = math.prod(x.shape) // math.prod(mean.shape) - (unbiased if correction is None else correction)
    return _reduce("sum", ops, (x - mean) ** 2, dim, keepdim) / count


def _norm(ops: Ops, x: Tensor, ord: float | None = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    if ord == math.inf:
        return _reduce("max", ops, abs(x), dim, keepdim)
    total = _reduce("sum", ops, abs(x) ** (ord or 2), dim, keepdim)
    return ops.xp.where(
        total > 0, ops.xp.where(total > 0, total, 1.0) ** (1 / (ord or 2)), 0.0
    )  # No NaN gradient at 0.


def _reshape(x: Tensor, start: int, stop: int, sizes: Sequence[int]) -> Tensor:
    return x.reshape(*x.shape[:start], *sizes, *x.shape[stop:])


def _flatten(ops: Ops, x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, stop = start_dim % x.ndim, end_dim % x.ndim + 1
    return _reshape(x, start, stop, [math.prod(x.shape[start:stop])])


def _squeeze(ops: Ops, x: Tensor, dim: Any = None) -> Tensor:
    """Without `dim`, the first axis stays: the graph was traced on several rows, and there may now be one."""
    axes = range(1, x.ndim) if dim is None else np.atleast_1d(dim) % x.ndim
    return x.reshape([side for axis, side in enumerate(x.shape) if side != 1 or axis not in axes])


def _along(x: Tensor, dim: int, index: Any) -> Tensor:
    return x[(slice(None),) * (dim % x.ndim) + (index,)]


def _slice(ops: Ops, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return _along(x, dim, slice(start, None if end is None or end >= 1 << 31 else end, step))


def _split(ops: Ops, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    sizes = [sizes] * -(-x.shape[dim] // sizes) if isinstance(sizes, int) else sizes
    return [_along(x, dim, slice(*ends)) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _expand(ops: Ops, x: Tensor, sizes: Sequence[int], implicit: bool = False) -> Tensor:
    known = (1,) * (len(sizes) - x.ndim) + x.shape
    return ops.xp.broadcast_to(x, tuple(old if size == -1 else size for size, old in zip(sizes, known, strict=True)))


def _pad(ops: Ops, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    sides = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    if mode == "constant":
        return ops.xp.pad(x, sides, constant_values=value or 0)
    return ops.xp.pad(x, sides, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))


def _in_one_dimension(layer: Operation, *neutral: int | None) -> Operation:
    """A layer over images as one over lines. `neutral` has, for each later argument, its value for the added axis."""

    def run(ops: Ops, x: Tensor, *args: Any) -> Tensor:
        widened = [
            [first, *arg] if isinstance(arg, list) and arg else arg[:, :, None] if getattr(arg, "ndim", 0) == 3 else arg
            for arg, first in itertools.zip_longest(args, neutral[: len(args)])
        ]
        return layer(ops, x[:, :, None], *widened)[:, :, 0]

    return run


_PYTHON = "eq ne lt le gt ge neg abs mul pow matmul floordiv truediv mod getitem"
_XP = "tanh exp log log1p expm1 sqrt square sin cos floor ceil round sign minimum maximum where isnan isinf tile"

OPERATIONS: dict[str, Operation] = {
    # Layers
    **{
        name: getattr(layers, name)
        for name in ("linear", "embedding", "conv2d", "max_pool2d", "avg_pool2d", "scaled_dot_product_attention")
    },
    **{f"{kind}_norm": getattr(layers, f"{kind}_norm") for kind in ("layer", "rms", "group", "batch", "instance")},
    "conv1d": _in_one_dimension(layers.conv2d, None, None, 1, 0, 1),
    "max_pool1d": _in_one_dimension(layers.max_pool2d, 1, 1, 0, 1),
    "avg_pool1d": _in_one_dimension(layers.avg_pool2d, 1, 1, 0),
    **{f"adaptive_avg_pool{n}d": lambda ops, *args: layers.adaptive_pool(ops, "mean", *args) for n in (1, 2)},
    **{f"adaptive_max_pool{n}d": lambda ops, *args: [layers.adaptive_pool(ops, "max", *args)] for n in (1, 2)},
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout"), _same),
    # Activations
    **{name: getattr(activations, name) for name in ("sigmoid", "leaky_relu", "gelu", "silu")},
    "relu": lambda ops, x: ops.relu(x),
    "relu6": lambda ops, x: ops.relu(x) - ops.relu(x - 6),
    "prelu": lambda ops, x, slope: activations.leaky_relu(ops, x, slope.reshape(-1, *[1] * (x.ndim - 2))),
    "elu": lambda ops, x, alpha=1.0: elu(ops, x, alpha),
    "selu": lambda ops, x: 1.0507009873554805 * elu(ops, x, 1.6732632423543772),
    "softplus": _softplus,
    "mish": lambda ops, x: x * ops.xp.tanh(_softplus(ops, x)),
    "hardtanh": lambda ops, x, low=-1.0, high=1.0: ops.xp.where(x <= low, low, ops.xp.where(x >= high, high, x)),
    "hardsigmoid": lambda ops, x: _clamp(ops, x / 6 + 0.5, 0.0, 1.0),
    "hardswish": lambda ops, x: x * _clamp(ops, x / 6 + 0.5, 0.0, 1.0),
    "glu": lambda ops, x, dim=-1: (halves := _split(ops, x, x.shape[dim] // 2, dim))[0] * sigmoid(ops, halves[1]),
    "softmax": lambda ops, x, dim, dtype=None: ops.softmax(x, dim),
    "log_softmax": lambda ops, x, dim, dtype=None: x - _logsumexp(ops, x, dim, True),
    # Arithmetic
    **{name: _from_python(getattr(operator, name)) for name in _PYTHON.split()},
    **{name: _from_xp(name) for name in _XP.split()},
    **{
        f"{prefix}{name}": _from_python(getattr(operator, f"{name}_"))
        for name in ("and", "or")
        for prefix in ("", "bitwise_")
    },
    **{f"logical_{name}": _from_xp(f"logical_{name}") for name in ("and", "or", "not")},
    **dict.fromkeys(("mm", "bmm"), _from_python(operator.matmul)),
    "bitwise_not": _from_python(operator.invert),
    "floor_divide": _from_python(operator.floordiv),
    "remainder": _from_python(operator.mod),
    "atan2": _from_xp("arctan2"),
    "add": lambda ops, x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
    "sub": lambda ops, x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
    "rsub": lambda ops, x, y, alpha=1: y - alpha * x,
    "div": _divide,
    "reciprocal": lambda ops, x: 1 / x,
    "rsqrt": lambda ops, x: 1 / ops.xp.sqrt(x),
    "erf": lambda ops, x: ops.erf(x),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "clamp_max": lambda ops, x, high: _clamp(ops, x, max=high),
    "masked_fill": lambda ops, x, mask, value: ops.xp.where(mask, value, x),
    **dict.fromkeys(("addmm", "baddbmm"), lambda ops, c, a, b, beta=1, alpha=1: beta * c + alpha * (a @ b)),
    "einsum": lambda ops, equation, operands, path=None: ops.xp.einsum(equation, *operands),
    # Reductions
    **{name: partial(_reduce, name) for name in ("sum", "mean", "prod", "any", "all", "argmax", "argmin")},
    **{f"a{name}": partial(_reduce, name) for name in ("max", "min")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    "var": _variance,
    "std": lambda ops, *args, **kwargs: ops.xp.sqrt(_variance(ops, *args, **kwargs)),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    "logsumexp": _logsumexp,
    "cumsum": lambda ops, x, dim: ops.xp.cumsum(x, dim),
    # Shapes and indices
    **dict.fromkeys(("to", "_to_copy", "type_as", "contiguous", "clone", "alias", "lift_fresh_copy"), _same),
    **dict.fromkeys(("view", "reshape", "_unsafe_view"), lambda ops, x, shape: x.reshape(shape)),
    **dict.fromkeys(("view_as", "reshape_as"), lambda ops, x, other: x.reshape(other.shape)),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("cat", "concat", "concatenate"), lambda ops, parts, dim=0: ops.xp.concatenate(parts, dim)),
    **dict.fromkeys(("t", "numpy_T"), lambda ops, x: x.T),
    "detach": _detach,
    "sym_size": lambda ops, x, dim: x.shape[dim],
    "flatten": _flatten,
    "unflatten": lambda ops, x, dim, sizes: _reshape(x, dim % x.ndim, dim % x.ndim + 1, sizes),
    "squeeze": _squeeze,
    "unsqueeze": lambda ops, x, dim: _reshape(x, dim % (x.ndim + 1), dim % (x.ndim + 1), [1]),
    "permute": lambda ops, x, dims: x.transpose(dims),
    "transpose": lambda ops, x, one, other: x.swapaxes(one, other),
    "mT": lambda ops, x: x.swapaxes(-1, -2),
    "movedim": _from_xp("moveaxis"),
    "expand": _expand,
    "expand_as": lambda ops, x, other: ops.xp.broadcast_to(x, other.shape),
    "repeat": _from_xp("tile"),
    "flip": lambda ops, x, dims: ops.xp.flip(x, tuple(dims)),
    "pad": _pad,
    "stack": lambda ops, parts, dim=0: ops.xp.stack(parts, dim),
    "chunk": lambda ops, x, chunks, dim=0: _split(ops, x, -(-x.shape[dim] // chunks), dim),
    "unbind": lambda ops, x, dim=0: [_along(x, dim, at) for at in range(x.shape[dim])],
    "select": lambda ops, x, dim, index: _along(x, dim, index),
    "slice": _slice,
    "narrow": lambda ops, x, dim, start, length: _slice(ops, x, dim, start, start + length or None),
    "index": lambda ops, x, parts: ops.xp.asarray(x)[tuple(slice(None) if at is None else at for at in parts)],
    "index_select": lambda ops, x, dim, index: ops.xp.take(x, index, dim),
    "gather": lambda ops, x, dim, index: ops.xp.take_along_axis(x, index, dim),
    "one_hot": lambda ops, x, num_classes: x[..., None] == np.arange(num_classes, dtype=np.int32),
    **{name: _from_xp(name) for name in ("triu", "tril")},
    # New tensors
    **{name: _from_xp(name) for name in ("arange", "linspace", "zeros", "ones", "full", "eye")},
    **{f"{name}_like": _from_xp(f"{name}_like") for name in ("zeros", "ones", "full")},
    **{
        f"new_{name}": lambda ops, x, *args, new=name: getattr(ops.xp, new)(*args) for name in ("zeros", "ones", "full")
    },
    "scalar_tensor": _same,
}
