"""Laying arrays out in shared memory."""

import math
from typing import Any

import numpy as np

from canter.data.ragged import Array

CACHE_LINE = 64


def aligned(offset: int) -> int:
    return -(-offset // CACHE_LINE) * CACHE_LINE


class Allocator:
    """Hands out consecutive parts of a buffer as arrays. Without a buffer it only counts the bytes."""

    def __init__(self, buffer: Any = None) -> None:
        self._buffer = buffer
        self.size = 0

    def __call__(self, shape: tuple[int, ...], dtype: Any) -> Array:
        offset = self.size
        self.size = aligned(offset + math.prod(shape) * np.dtype(dtype).itemsize)
        return np.zeros(shape, dtype) if self._buffer is None else np.ndarray(shape, dtype, self._buffer, offset)
