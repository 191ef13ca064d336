"""Arrays that act as NumPy's do, and record each operation as ONNX nodes."""

from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.lib.array_utils import normalize_axis_tuple

from canter.data.ragged import Array

_END = np.iinfo(np.int64).max
_UFUNCS = {
    **{
        name: name.capitalize() for name in ("add", "tanh", "exp", "log", "sqrt", "sin", "cos", "sign", "floor", "ceil")
    },
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "absolute": "Abs",
    "maximum": "Max",
    "minimum": "Min",
    "fmax": "Max",
    "fmin": "Min",
    "rint": "Round",
    "matmul": "MatMul",
    "equal": "Equal",
    "less": "Less",
    "greater": "Greater",
    "isnan": "IsNaN",
    "isinf": "IsInf",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
}
_ON_BOOLEANS = {"logical_and": "And", "logical_or": "Or", "logical_not": "Not"}
_ON_BOOLEANS |= {"bitwise_and": "And", "bitwise_or": "Or", "invert": "Not", "multiply": "And", "add": "Or"}
_COMPOSED: dict[str, Callable[..., Any]] = {
    "not_equal": lambda x, y: ~(x == y),
    "log1p": lambda x: np.log(1 + x),
    "expm1": lambda x: np.exp(x) - 1,
    "square": lambda x: x * x,
}


class Sizes(NamedTuple):
    """A constant that is a shape, and so may follow the number of rows."""

    sides: tuple[int, ...]


class Node(NamedTuple):
    """An input is the name of an earlier result, a constant or `Sizes`."""

    operator: str
    inputs: list[str | Array | Sizes]
    attributes: dict[str, Any]


class Recorded(np.lib.mixins.NDArrayOperatorsMixin):
    """A value in the graph `nodes`. NumPy works out an `example` of it alongside, which gives its shape and dtype."""

    def __init__(self, nodes: list[Node], name: str, example: Any) -> None:
        self.nodes, self.name, self.example = nodes, name, np.asarray(example)
        self.shape, self.dtype, self.ndim = self.example.shape, self.example.dtype, self.example.ndim

    def record(self, operator: str, inputs: Sequence[Any], example: Any, **attributes: Any) -> "Recorded":
        plain = [x.name if isinstance(x, Recorded) else x if isinstance(x, Sizes) else np.asarray(x) for x in inputs]
        self.nodes.append(Node(operator, plain, attributes))
        return Recorded(self.nodes, f"%{len(self.nodes) - 1}", example)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        name = ufunc.__name__
        if name in _COMPOSED:
            return _COMPOSED[name](*inputs)
        result, dtype = ufunc(*examples(inputs)), np.result_type(*examples(inputs))
        if name in _ON_BOOLEANS and result.dtype == bool:
            return self.record(_ON_BOOLEANS[name], [cast(x, bool) for x in inputs], result)
        if method != "__call__" or name not in _UFUNCS:
            raise NotImplementedError(f"it uses {name}")
        dtype = dtype if result.dtype == bool else result.dtype
        wide = np.int64 if dtype.kind in "biu" else dtype  # Runtimes have few kernels for narrow integers.
        done = self.record(_UFUNCS[name], [cast(x, wide) for x in inputs], result.astype(wide))
        return Recorded(self.nodes, done.name, result) if result.dtype == bool else done.astype(result.dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _FUNCTIONS:
            return _FUNCTIONS[function](self, function(*examples(args), **kwargs), *args, **kwargs)
        if hasattr(Recorded, function.__name__) and args[0] is self:
            return getattr(self, function.__name__)(*args[1:], **kwargs)
        raise NotImplementedError(f"it uses {function.__name__}")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("it reads an array's values in Python, or passes it to another library")

    __bool__ = __float__ = __index__ = __array__

    def __len__(self) -> int:
        return len(self.example)

    def __getitem__(self, key: Any) -> "Recorded":
        parts = list(key) if isinstance(key, tuple) else [key]
        result = self.example[tuple(examples(parts))]
        used = sum(part is not None and part is not ... for part in parts)
        at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
        parts[at : at + 1] = [slice(None)] * (self.ndim - used)
        arrays = [part for part in parts if not isinstance(part, int | np.integer | slice | None)]
        if len(arrays) > 1 or any(np.asarray(examples(part)).dtype == bool for part in arrays):
            raise NotImplementedError("it indexes with several arrays, or with a mask")
        x, axis = self, 0
        for part in parts:
            example = x.example[(slice(None),) * axis + (examples(part),)]
            if part is None:
                x = x.record("Unsqueeze", [x, [axis]], example)
            elif not isinstance(part, slice):
                x = x.record("Gather", [x, cast(part, np.int64)], example, axis=axis)
            elif part != slice(None):
                step = part.step or 1
                start = (0 if step > 0 else -1) if part.start is None else part.start
                stop = (_END if step > 0 else -_END) if part.stop is None else part.stop
                x = x.record("Slice", [x, [start], [stop], [axis], [step]], example)
            axis += 1 if isinstance(part, slice | None) else np.ndim(examples(part))
        if x.shape != result.shape:  # NumPy moves the axes of an index array that a slice parts from a number.
            raise NotImplementedError("it indexes with both an array and a number")
        return x

    def astype(self, dtype: Any, copy: bool = True) -> "Recorded":
        if self.dtype == dtype:
            return self
        to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.record("Cast", [self], self.example.astype(dtype), to=to)

    def reshape(self, *shape: Any) -> "Recorded":
        result = self.example.reshape(*shape)
        return self.record("Reshape", [self, Sizes(result.shape)], result)

    def transpose(self, *axes: Any) -> "Recorded":
        order = normalize_axis_tuple(np.ravel(axes).tolist(), self.ndim) if axes else range(self.ndim)[::-1]
        return self.record("Transpose", [self], self.example.transpose(order), perm=list(order))

    @property
    def T(self) -> "Recorded":
        return self.transpose()

    def swapaxes(self, one: int, other: int) -> "Recorded":
        order = list(range(self.ndim))
        order[one], order[other] = order[other], order[one]
        return self.transpose(order)

    def moveaxis(self, source: Any, destination: Any) -> "Recorded":
        return self.transpose(np.moveaxis(np.empty(range(self.ndim)), source, destination).shape)

    def round(self) -> Any:
        return np.rint(self)

    def clip(self, low: Any, high: Any) -> Any:
        return np.minimum(np.maximum(self, low), high)

    def cumsum(self, axis: int) -> "Recorded":
        result = self.example.cumsum(axis)
        return self.record("CumSum", [self.astype(result.dtype), axis], result)

    def _reduce(self, method: str, axis: Any = None, keepdims: bool = False) -> "Recorded":
        result = getattr(self.example, method)(axis, keepdims=keepdims)
        if method.startswith("arg"):
            return self.record(f"Arg{method[3:].capitalize()}", [self], result, axis=axis, keepdims=int(keepdims))
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        inputs = [self.astype(result.dtype), list(axes)]
        return self.record(f"Reduce{method.capitalize()}", inputs, result, keepdims=int(keepdims))

    sum, mean, prod = partialmethod(_reduce, "sum"), partialmethod(_reduce, "mean"), partialmethod(_reduce, "prod")
    max, argmax = partialmethod(_reduce, "max"), partialmethod(_reduce, "argmax")
    min, argmin = partialmethod(_reduce, "min"), partialmethod(_reduce, "argmin")


def examples(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(map(examples, x))
    return x.example if isinstance(x, Recorded) else x


def cast(x: Any, dtype: Any) -> Any:
    return x.astype(dtype) if isinstance(x, Recorded) else np.asarray(x, dtype)


# Each of these takes some recorded argument and NumPy's result, and then the arguments of NumPy's function.


def _concatenate(any_: Recorded, result: Array, parts: Sequence[Any], axis: int = 0) -> Recorded:
    return any_.record("Concat", [cast(part, result.dtype) for part in parts], result, axis=axis)


def _stack(any_: Recorded, result: Array, parts: Sequence[Any], axis: int = 0) -> Recorded:
    axis %= result.ndim
    return _concatenate(any_, result, [part[(slice(None),) * axis + (None,)] for part in parts], axis)


def _where(any_: Recorded, result: Array, condition: Any, x: Any, y: Any) -> Recorded:
    return any_.record("Where", [cast(condition, bool), cast(x, result.dtype), cast(y, result.dtype)], result)


def _pad(
    x: Recorded, result: Array, _: Any, sides: Any, mode: str = "constant", constant_values: float = 0
) -> Recorded:
    pads = np.array(sides, np.int64).T.ravel()
    return x.record("Pad", [x, pads, cast(constant_values, x.dtype)], result, mode=mode)


def _broadcast_to(x: Recorded, result: Array, _: Any, shape: Any) -> Recorded:
    return x.record("Expand", [x, Sizes(result.shape)], result)


def _take(any_: Recorded, result: Array, x: Any, index: Any, axis: int) -> Recorded:
    return any_.record("Gather", [x, cast(index, np.int64)], result, axis=axis)


def _take_along_axis(any_: Recorded, result: Array, x: Any, index: Any, axis: int) -> Recorded:
    return any_.record("GatherElements", [x, cast(index, np.int64)], result, axis=axis)


def _einsum(any_: Recorded, result: Array, equation: str, *operands: Any) -> Recorded:
    return any_.record("Einsum", [cast(x, result.dtype) for x in operands], result, equation=equation)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.where: _where,
    np.pad: _pad,
    np.broadcast_to: _broadcast_to,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.einsum: _einsum,
    **dict.fromkeys((np.zeros_like, np.ones_like, np.full_like), lambda any_, result, *_: result),
}
