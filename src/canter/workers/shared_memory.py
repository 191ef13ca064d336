"""Memory shared through anonymous files: they cannot leak, and do not count against `/dev/shm`."""

import ctypes
import math
import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np

from canter.data.ragged import Array

CACHE_LINE = 64

# Before Python 3.13, each `mmap.mmap` holds a descriptor of its own, and there is a mapping for each env with a table.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def anonymous_file() -> int:
    """The descriptor of an empty file with no name."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("canter")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_file(descriptor: int, size: int, private: bool = False) -> memoryview:
    """Maps the whole file, after growing it to at least `size` bytes. The mapping lasts as long as any view of it.

    Writes to a `private` mapping copy the page, and no other mapping sees them.
    """
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)
    size, sharing = os.fstat(descriptor).st_size, mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    if (address := _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing, descriptor, 0)) == -1:
        raise OSError(ctypes.get_errno(), f"Could not map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False  # Other exit handlers may still read it.
    return memoryview(memory).cast("B")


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
