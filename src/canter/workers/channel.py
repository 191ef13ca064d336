"""How the caller and one worker talk: one-byte signals over two pipes, and messages through shared memory."""

import io
import os
import pickle
import pkgutil
import select
import struct
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import cloudpickle

from canter.workers.shared_memory import aligned, map_file

STEP, MESSAGE, NOTHING, PING, CLOSE = b"s", b"m", b"n", b"p", b"c"

_SPIN_SECONDS = 0.002
_MAX_WAITS_WITHOUT_SPINNING = 4096
_HEADER = struct.Struct("qq")  # The bytes in use, and the number of parts.
_LARGE_ARRAY = 4096
STACK_BYTES = 1 << 16
"""The file starts with room for the stack of a worker that crashes or hangs, which saves a descriptor."""


class ReplyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the classes of the user's script back by name.

    They reached the worker by value. Sent back that way, they would be slow and would overwrite the originals' methods.
    """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<" not in obj.__qualname__:
            return pkgutil.resolve_name, (f"__main__:{obj.__qualname__}",)
        return super().reducer_override(obj)


class Channel:
    """One end of the link. The two ends take turns, so the shared file holds one message at a time.

    Args:
        incoming, outgoing: The descriptors of the pipes.
        file: That of the shared file, which grows as messages need.
    """

    def __init__(self, incoming: int, outgoing: int, file: int, pickler: Any = cloudpickle.Pickler) -> None:
        self.incoming, self._outgoing, self._file, self._pickler = incoming, outgoing, file, pickler
        self._poll = _poller([self]).poll
        self._waits_without_spinning, self._penalty = 0, 0.0
        self._map(1 << 16)

    def send(self, signal: bytes) -> None:
        try:  # noqa: SIM105 (this runs on every step, and `suppress` costs as much as the write)
            os.write(self._outgoing, signal)
        except BrokenPipeError:  # The other end is dead, which the next `receive` will show.
            pass

    def receive(self) -> bytes:
        """Sleeps until the next signal. It is empty if the other end has died."""
        return os.read(self.incoming, 1)

    def wait(self, seconds: float) -> bool:
        """Whether, within that time, there is something for `receive`."""
        return bool(self._poll(1000 * max(seconds, 0.0)))

    def spin(self) -> bool:
        """A brief `wait` that does not sleep, since waking a sleeper costs more than a fast env's step.

        It yields, as the other end may need this core. If another process takes the core instead, or the wait is long
        anyway, spinning is a loss. It is then skipped for a number of waits that grows with each such loss.
        """
        if self._waits_without_spinning:
            self._waits_without_spinning -= 1
            return False
        poll, deadline = self._poll, perf_counter() + _SPIN_SECONDS
        while not (ready := poll(0)) and perf_counter() < deadline:
            os.sched_yield()
        if perf_counter() < deadline:
            self._penalty *= 0.98
        else:
            self._waits_without_spinning = int(self._penalty)
            self._penalty = min(4 * self._penalty + 2, _MAX_WAITS_WITHOUT_SPINNING)
        return bool(ready)

    @property
    def is_spinning(self) -> bool:
        return not self._waits_without_spinning

    def _map(self, size: int) -> None:
        self._memory = map_file(self._file, STACK_BYTES + size)[STACK_BYTES:]

    def write(self, message: Any) -> None:
        """Puts a message in the shared file, to go with `MESSAGE`. Large arrays are copied in beside the pickle."""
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
            self._map(2 * starts[-1])
        struct.pack_into(f"{2 + len(sizes)}q", self._memory, 0, starts[-1], len(sizes), *sizes)
        for start, part in zip(starts, parts, strict=False):
            self._memory[start : start + part.nbytes] = part

    def read(self, copy: bool = True) -> Any:
        """Without `copy`, large arrays are views that the next message overwrites."""
        used, count = _HEADER.unpack_from(self._memory)
        if used > len(self._memory):
            self._map(used)
        sizes = struct.unpack_from(f"{count}q", self._memory, _HEADER.size)
        pickled, *arrays = (
            self._memory[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)
        )
        return pickle.loads(pickled, buffers=map(bytearray, arrays) if copy else arrays)


def wait_for_any(channels: Sequence[Channel], seconds: float) -> list[int]:
    """The places of those channels that, within that time, have something to receive."""
    ready = {descriptor for descriptor, _ in _poller(channels).poll(1000 * max(seconds, 0.0))}
    return [at for at, channel in enumerate(channels) if channel.incoming in ready]


def _poller(channels: Sequence[Channel]) -> Any:
    poller = select.poll()
    for channel in channels:
        poller.register(channel.incoming, select.POLLIN)
    return poller


def _starts(sizes: Any) -> list[int]:
    starts = [aligned(_HEADER.size + 8 * len(sizes))]
    for size in sizes:
        starts.append(aligned(starts[-1] + size))
    return starts
