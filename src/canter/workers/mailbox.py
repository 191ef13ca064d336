"""Messages between two processes, through one growing piece of shared memory."""

import io
import pickle
import pkgutil
import struct
from typing import Any

import cloudpickle

from canter.workers.memory import aligned, map_file

_HEADER = struct.Struct("qq")  # The bytes in use, and the number of parts.
_LARGE_ARRAY = 4096


class ReplyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the classes of the user's script back by name.

    They reached the worker by value. Sent back that way, they would be slow and would overwrite the originals' methods.
    """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<" not in obj.__qualname__:
            return pkgutil.resolve_name, (f"__main__:{obj.__qualname__}",)
        return super().reducer_override(obj)


class Mailbox:
    """Holds one message at a time. Large arrays are copied in as they are, beside the pickle of the rest.

    The two sides take turns, and tell each other by other means when there is something to read.
    """

    def __init__(self, descriptor: int, pickler: Any = cloudpickle.Pickler) -> None:
        self.descriptor, self._pickler = descriptor, pickler
        self._memory = map_file(descriptor, 1 << 16)

    def write(self, message: Any) -> None:
        pickled = io.BytesIO()
        arrays: list[memoryview] = []

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes >= _LARGE_ARRAY:
                arrays.append(raw)
            return raw.nbytes < _LARGE_ARRAY

        self._pickler(pickled, protocol=5, buffer_callback=keep_in_pickle).dump(message)
        parts = [pickled.getbuffer(), *arrays]
        sizes = [part.nbytes for part in parts]
        starts = _starts(sizes)
        if starts[-1] > len(self._memory):
            self._memory = map_file(self.descriptor, 2 * starts[-1])
        struct.pack_into(f"{2 + len(sizes)}q", self._memory, 0, starts[-1], len(sizes), *sizes)
        for start, part in zip(starts, parts, strict=False):
            self._memory[start : start + part.nbytes] = part

    def read(self, copy: bool = True) -> Any:
        """Without `copy`, large arrays are views that the next message overwrites."""
        used, count = _HEADER.unpack_from(self._memory)
        if used > len(self._memory):
            self._memory = map_file(self.descriptor, used)
        sizes = struct.unpack_from(f"{count}q", self._memory, _HEADER.size)
        pickled, *arrays = (
            self._memory[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)
        )
        return pickle.loads(pickled, buffers=map(bytearray, arrays) if copy else arrays)


def _starts(sizes: Any) -> list[int]:
    starts = [aligned(_HEADER.size + 8 * len(sizes))]
    for size in sizes:
        starts.append(aligned(starts[-1] + size))
    return starts
