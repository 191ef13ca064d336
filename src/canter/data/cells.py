"""An array with too many numbers for a column each, as one cell of text in a trace."""

import base64
import zlib
from typing import Any

import numpy as np

from canter.data.ragged import Array

PACKED = "zlib:"


def pack_cell(array: Array) -> str:
    """Its little-endian bytes, compressed, in Base64."""
    data = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).tobytes()
    return PACKED + base64.b64encode(zlib.compress(data, 1)).decode()


def unpack_cell(cell: bytes, dtype: np.dtype[Any], size: int) -> Array:
    """The flat array. It raises `ValueError` unless the cell holds exactly that many numbers."""
    try:
        # A damaged cell must not be inflated without end.
        data = zlib.decompressobj().decompress(base64.b64decode(cell[len(PACKED) :]), size * dtype.itemsize + 1)
    except zlib.error as error:
        raise ValueError(error) from None
    return np.frombuffer(data, dtype.newbyteorder("<")).reshape(size)
