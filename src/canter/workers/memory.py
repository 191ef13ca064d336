"""Memory shared through anonymous files: they cannot leak, and do not count against `/dev/shm`."""

import math
import mmap
import os
import tempfile
from typing import Any

import numpy as np

from canter.data.ragged import Array

_CACHE_LINE = 64


def anonymous_file() -> int:
    """The descriptor of an empty file with no name."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("canter")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_file(descriptor: int, size: int, access: int = mmap.ACCESS_WRITE) -> memoryview:
    """Maps the whole file, after growing it to at least `size` bytes. The mapping lasts as long as any view of it."""
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)
    return memoryview(mmap.mmap(descriptor, 0, access=access))


def aligned(offset: int) -> int:
    return -(-offset // _CACHE_LINE) * _CACHE_LINE


class Carver:
    """Hands out consecutive parts of a buffer as arrays. Without a buffer it only counts the bytes."""

    def __init__(self, buffer: Any = None) -> None:
        self._buffer = buffer
        self.size = 0

    def __call__(self, shape: tuple[int, ...], dtype: Any) -> Array:
        offset = self.size
        self.size = aligned(offset + math.prod(shape) * np.dtype(dtype).itemsize)
        return np.zeros(shape, dtype) if self._buffer is None else np.ndarray(shape, dtype, self._buffer, offset)
