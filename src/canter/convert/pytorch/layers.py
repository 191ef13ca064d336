"""PyTorch's layers, written against `ops`. Their arguments are those of its `aten` operations."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from canter.nets.layers import standardised
from canter.nets.ops import Ops, Tensor
from canter.nets.readers.images import blocks_to_channels

Pair = Sequence[int]

_LOWEST = float(np.finfo(np.float32).min)


def linear(ops: Ops, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    y = ops.multiplier(weight)(rows, weight.T)
    y = y if bias is None else y + bias
    return y if x.ndim == 2 else y.reshape(*x.shape[:-1], len(weight))


def embedding(ops: Ops, weight: Tensor, index: Tensor, padding_idx: int = -1, *_: bool) -> Tensor:
    rows = ops.take(weight, index)
    return rows if padding_idx < 0 else ops.xp.where((index == padding_idx)[..., None], ops.stop_gradient(rows), rows)


def _pair(values: Pair) -> list[int]:
    return [*values, *values][:2]


def _windows(x: Tensor, kernel: Pair, stride: Pair, dilation: Pair) -> Iterator[Tensor]:
    """For each place in the kernel, the pixels `[B, H', W', C]` of `x` `[B, H, W, C]` that come under it."""
    spans = [side - (size - 1) * gap for side, size, gap in zip(x.shape[1:3], kernel, dilation, strict=True)]
    for i, j in itertools.product(range(kernel[0]), range(kernel[1])):
        top, left = i * dilation[0], j * dilation[1]
        yield x[:, top : top + spans[0] : stride[0], left : left + spans[1] : stride[1]]


def _padded(ops: Ops, x: Tensor, sides: Sequence[tuple[int, int]], value: float = 0.0) -> Tensor:
    return ops.xp.pad(x, ((0, 0), *sides, (0, 0)), constant_values=value) if np.any(sides) else x


def conv2d(
    ops: Ops,
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    stride: Pair = (1,),
    padding: Pair | str = (0,),
    dilation: Pair = (1,),
    groups: int = 1,
) -> Tensor:
    """A matrix product over shifted slices with the channels last, as in `images.CNN`."""
    x, weight = x.transpose(0, 2, 3, 1), weight.transpose(0, 2, 3, 1)
    stride, dilation, kernel = _pair(stride), _pair(dilation), weight.shape[1:3]
    if isinstance(padding, str):
        totals = [(size - 1) * gap * (padding == "same") for size, gap in zip(kernel, dilation, strict=True)]
        x = _padded(ops, x, [(total // 2, total - total // 2) for total in totals])
    else:
        x = _padded(ops, x, [(side, side) for side in _pair(padding)])
    step = stride[0]
    if 1 < step == stride[1] and groups == 1 and dilation == [1, 1] and not (kernel[0] % step or kernel[1] % step):
        x = x[:, : x.shape[1] // step * step, : x.shape[2] // step * step]
        x, weight, stride = blocks_to_channels(ops, x, step), blocks_to_channels(ops, weight, step), [1, 1]
    windows = list(_windows(ops.stored(x), weight.shape[1:3], stride, dilation))
    sides, outputs, size = windows[0].shape[1:3], len(weight), math.prod(weight.shape[1:])
    if groups == 1:
        y = linear(ops, ops.xp.concatenate(windows, -1), weight.reshape(outputs, size))
    else:
        patches = ops.xp.concatenate([part.reshape(-1, groups, weight.shape[3]) for part in windows], -1)
        y = patches.transpose(1, 0, 2) @ weight.reshape(groups, -1, size).transpose(0, 2, 1)
        y = y.transpose(1, 0, 2).reshape(-1, *sides, outputs)
    return (y if bias is None else y + bias).transpose(0, 3, 1, 2)


def _pooling_windows(
    ops: Ops, x: Tensor, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool, fill: float
) -> Iterator[Tensor]:
    kernel, stride, padding, dilation = map(_pair, (kernel, stride or kernel, padding, dilation))
    sides = []
    for side, size, step, pad, gap in zip(x.shape[2:], kernel, stride, padding, dilation, strict=True):
        span = side + 2 * pad - (size - 1) * gap - 1
        more = -span % step if ceil_mode else 0
        sides.append((pad, pad + more * (span + more < side + pad)))  # No window may start beyond the image.
    return _windows(_padded(ops, x.transpose(0, 2, 3, 1), sides, fill), kernel, stride, dilation)


def max_pool2d(
    ops: Ops,
    x: Tensor,
    kernel: Pair,
    stride: Pair = (),
    padding: Pair = (0,),
    dilation: Pair = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    windows = _pooling_windows(ops, x, kernel, stride, padding, dilation, ceil_mode, _LOWEST)
    # Of equal values the first takes the whole gradient, as in PyTorch.
    return reduce(lambda best, other: ops.xp.where(other > best, other, best), windows).transpose(0, 3, 1, 2)


def avg_pool2d(
    ops: Ops,
    x: Tensor,
    kernel: Pair,
    stride: Pair = (),
    padding: Pair = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    total: Any = sum(_pooling_windows(ops, x, kernel, stride, padding, (1,), ceil_mode, 0.0))
    steps, counts = _pair(stride or kernel), []
    for side, size, step, pad, n in zip(
        x.shape[2:], _pair(kernel), steps, _pair(padding), total.shape[1:3], strict=True
    ):
        starts, margin = np.arange(n) * step - pad, pad * count_include_pad
        counts.append(np.minimum(starts + size, side + margin) - np.maximum(starts, -margin))
    return total.transpose(0, 3, 1, 2) / (divisor_override or np.outer(*counts).astype(np.float32))


def adaptive_pool(ops: Ops, reduction: str, x: Tensor, sizes: Sequence[int]) -> Tensor:
    """The `"mean"` or `"max"` over each of `sizes` parts of the last axes."""
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        side = x.shape[axis]
        parts = [x[(slice(None),) * axis + (slice(k * side // size, -(-(k + 1) * side // size)),)] for k in range(size)]
        x = ops.xp.concatenate([getattr(part, reduction)(axis, keepdims=True) for part in parts], axis)
    return x


def _affine(x: Tensor, weight: Tensor, bias: Tensor, trailing: int = 0) -> Tensor:
    each = (..., *[None] * trailing)
    x = x if weight is None else x * weight[each]
    return x if bias is None else x + bias[each]


def layer_norm(
    ops: Ops, x: Tensor, shape: Pair, weight: Tensor = None, bias: Tensor = None, eps: float = 1e-5, *_: bool
) -> Tensor:
    return _affine(standardised(ops, x.reshape(-1, math.prod(shape)), eps).reshape(x.shape), weight, bias)


def rms_norm(ops: Ops, x: Tensor, shape: Pair, weight: Tensor = None, eps: float | None = None) -> Tensor:
    squares = (x * x).mean(tuple(range(-len(shape), 0)), keepdims=True)
    return _affine(x / ops.xp.sqrt(squares + (2**-23 if eps is None else eps)), weight, None)


def group_norm(
    ops: Ops, x: Tensor, groups: int, weight: Tensor = None, bias: Tensor = None, eps: float = 1e-5, *_: bool
) -> Tensor:
    return _affine(layer_norm(ops, x, [math.prod(x.shape[1:]) // groups], eps=eps), weight, bias, x.ndim - 2)


def batch_norm(ops: Ops, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *rest: Any) -> Tensor:
    """In evaluation mode."""
    _, _, eps, _ = rest
    scale = 1 / ops.xp.sqrt(variance + eps)
    return _affine(_affine(x, scale, -mean * scale, x.ndim - 2), weight, bias, x.ndim - 2)


def instance_norm(ops: Ops, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    _, _, use_input_stats, _, eps, _ = rest
    if use_input_stats:
        return group_norm(ops, x, x.shape[1], weight, bias, eps)
    return batch_norm(ops, x, weight, bias, *rest)


def scaled_dot_product_attention(
    ops: Ops,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    xp = ops.xp
    scores = query @ key.swapaxes(-1, -2) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        attn_mask = np.tri(*scores.shape[-2:], dtype=bool)
    if attn_mask is None:
        return ops.softmax(scores) @ value
    is_allowed = attn_mask if attn_mask.dtype == bool else attn_mask > -math.inf
    scores = xp.where(is_allowed, scores if attn_mask.dtype == bool else scores + attn_mask, _LOWEST)
    return xp.where(is_allowed, ops.softmax(scores), 0.0) @ value  # A query that may see nothing gets zeros.
