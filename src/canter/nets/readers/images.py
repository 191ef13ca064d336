"""The convolutional network for image fields."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from canter.data.layout import Leaf
from canter.nets.layers import Function, dense_params
from canter.nets.ops import Ops, Params, Tensor


class _Convolution(NamedTuple):
    kernel: int
    stride: int
    channels: int


# By the least side that each can take: the convolutions, and the width of the layer after them.
_SIZES = {
    36: ([_Convolution(8, 4, 32), _Convolution(4, 2, 64), _Convolution(3, 1, 64)], 512),  # Mnih et al., 2015.
    12: ([_Convolution(4, 2, 16), _Convolution(3, 1, 32)], 128),
    4: ([_Convolution(2, 1, 16), _Convolution(2, 1, 32)], 128),
}
_WORK_IN_PIECE = 1 << 28  # In multiplications. That is 32 of Atari's stacks of frames.


def image_axes(leaf: Leaf) -> tuple[int, int] | None:
    """The axes of height and width, if the leaf is an image. Any other axes are channels or stacked frames."""
    shape = leaf.shape
    if not isinstance(leaf.space, spaces.Box) or len(shape) not in (2, 3, 4):
        return None
    if len(shape) == 2:
        return (0, 1) if leaf.dtype == np.uint8 and min(shape) >= 12 else None
    height = height_axis(shape)
    # Small arrays of floats are more often stacked tables than pictures.
    least_side = 12 if leaf.dtype.kind == "f" else 4
    return (height, height + 1) if min(shape[height : height + 2]) >= least_side else None


def height_axis(shape: tuple[int, ...]) -> int:
    """A square pair of axes is the picture. Failing that, the shorter end holds the channels."""
    first, middle, last = shape[-3:]
    channels_last = first == middle or (middle != last and last <= first)
    return len(shape) - 3 + (not channels_last)


class CNN:
    """Images `[B, ...]` to features `[B, size]`.

    A convolution of stride s is one of stride 1 over s × s blocks of pixels moved into the channels,
    and that is a matrix product over shifted slices. NumPy can do it, and XLA on a CPU does it
    several times faster than its own convolution inside a loop.
    """

    def __init__(self, name: str, shape: tuple[int, ...], axes: tuple[int, int]) -> None:
        self._name, self._axes = name, axes
        self._sides = height, width = shape[axes[0]], shape[axes[1]]
        self._channels = channels = math.prod(shape) // (height * width)
        self._layers, self.size = next(plan for side, plan in _SIZES.items() if min(height, width) >= side)
        self._shapes = []
        self.multiplications = 0
        for kernel, stride, out in self._layers:
            height, width = (-(-side // stride) - kernel // stride + 1 for side in (height, width))
            self._shapes.append((kernel * kernel * channels, out))
            self.multiplications += height * width * kernel * kernel * channels * out
            channels = out
        self._shapes.append((height * width * channels, self.size))

    def init(self, rng: np.random.Generator) -> Params:
        layers = [dense_params(rng, f"{self._name}/{depth}", *shape) for depth, shape in enumerate(self._shapes)]
        return {name: array for layer in layers for name, array in layer.items()}

    def bind(self, ops: Ops, params: Params, to_float: Function) -> Function:
        """`to_float` comes after the first rearranging, which is cheaper done on bytes."""
        *convolutions, (last_w, last_b) = [
            (params[f"{self._name}/{depth}/w"], params[f"{self._name}/{depth}/b"]) for depth in range(len(self._shapes))
        ]

        def convolved(x: Tensor) -> Tensor:
            x = ops.xp.moveaxis(x, (self._axes[0] + 1, self._axes[1] + 1), (1, 2))
            x = x.reshape(len(x), *self._sides, self._channels)
            for depth, (layer, (w, b)) in enumerate(zip(self._layers, convolutions, strict=True)):
                x = blocks_to_channels(ops, x, layer.stride)
                x = to_float(ops.stored(x)) if depth == 0 else x
                x = ops.relu(ops.kept(ops.correlate(x, w, layer.kernel // layer.stride) + b))
            return x.reshape(len(x), len(last_w))

        def forward(x: Tensor) -> Tensor:
            x = ops.in_pieces(convolved, x, 1 << (_WORK_IN_PIECE // self.multiplications >> 1).bit_length())
            return ops.relu(ops.multiplier(last_w)(x, last_w) + last_b)

        return forward


def blocks_to_channels(ops: Ops, x: Tensor, side: int) -> Tensor:
    """`[B, H, W, C]` to `[B, H / side, W / side, side * side * C]`, padding so that no edge is dropped."""
    if side == 1:
        return x
    rows, height, width, channels = x.shape
    if height % side or width % side:
        x = ops.xp.pad(x, ((0, 0), (0, -height % side), (0, -width % side), (0, 0)))
    height, width = x.shape[1] // side, x.shape[2] // side
    x = x.reshape(rows, height, side, width, side * channels).transpose(0, 1, 3, 2, 4)
    return x.reshape(rows, height, width, side * side * channels)
