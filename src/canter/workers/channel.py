"""How the caller and one worker talk: signals and messages in shared memory, and a link to sleep on."""

import io
import pickle
import pkgutil
import struct
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import cloudpickle

from canter.steps import kernel
from canter.steps.plain import NONE_YET, SLEEPS
from canter.workers.shared_memory import CACHE_LINE, aligned
from canter.workers.system import Link, map_file, sleep_on_any

NOTHING, MESSAGE, STEP, ADVANCE, CLOSE, DEAD = *range(5), NONE_YET
"""What a request or a reply is. `DEAD` is never sent: it is what is received once the other end has died."""

_CLOSING = 2  # Its place among an end's bytes.
_SPIN_SECONDS = 0.002
_MAX_WAITS_WITHOUT_SPINNING = 4096
_HEADER = struct.Struct("qq")  # The bytes in use, and the number of parts.
_LARGE_ARRAY = 4096
STACK_BYTES = 1 << 16
"""The file starts with room for the stack of a worker that crashes or hangs, which saves a descriptor."""
_MESSAGE_START = STACK_BYTES + 2 * CACHE_LINE
FIRST_FILE_BYTES = _MESSAGE_START + (1 << 16)


class ReplyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the classes of the user's script back by name.

    They reached the worker by value. Sent back that way, they would be slow and would overwrite the originals' methods.
    """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<" not in obj.__qualname__:
            return pkgutil.resolve_name, (f"__main__:{obj.__qualname__}",)
        return super().reducer_override(obj)


class Channel:
    """One end of the link. The caller's end sends requests, and the worker's answers each before the next is sent.

    An end posts a signal by storing one byte in the shared file. It uses the link only if the other end sleeps.
    All the state is in that file, so Ctrl-C cannot make either end lose count.

    Args:
        file: The descriptor of the shared file, which grows as messages need.

    Attributes:
        is_ready: Says whether it is this end's turn.
        receive: Gives the other end's signal, once `wait` or `spin` has said that there is one.
    """

    def __init__(self, link: Link, file: int, *, is_caller: bool) -> None:
        self.link, self.wake, self._file, self._is_caller = link, link.wake, file, is_caller
        self._pickler = cloudpickle.Pickler if is_caller else ReplyPickler
        self._waits_without_spinning, self._penalty = 0, 0.0
        start = map_file(file, FIRST_FILE_BYTES)
        self.stack, lines = start[:STACK_BYTES], start[STACK_BYTES:_MESSAGE_START]
        self.ours, self._theirs = (lines[:CACHE_LINE], lines[CACHE_LINE:])[:: 1 if is_caller else -1]
        self._memory = start[_MESSAGE_START:]
        self._attach()

    def _attach(self) -> None:
        self.signals = kernel.Signals(self.ours, self._theirs, self._is_caller)
        self.is_ready, self.receive = self.signals.is_ready, self.signals.receive

    def unmap(self) -> None:
        """Lets go of the file, which on Windows lasts as long as any mapping of it."""
        self.ours, self._theirs = (memoryview(bytearray(line)) for line in (self.ours, self._theirs))
        self._memory = self.stack = memoryview(b"")
        self._attach()

    def send(self, signal: int) -> None:
        if self.signals.post(signal):
            self.wake()

    def note_closing(self) -> None:
        """The worker says that it has stopped its work, and is closing its envs."""
        self.ours[_CLOSING] = 1

    @property
    def is_closing(self) -> bool:
        return bool(self._theirs[_CLOSING])

    def wait(self, seconds: float | None) -> bool:
        """Sleeps for about that long at most, and says whether there is something for `receive`.

        It is quicker than `wait_for_any`. With more workers than cores, every step comes through here.
        """
        if self.is_ready():
            return True
        try:
            self.ours[SLEEPS] = 1
            self.signals.fence()
            while not (self.is_ready() or self.link.has_ended):
                if not self.link.sleep(seconds):
                    return False
        finally:
            self.ours[SLEEPS] = 0
        return True

    def spin(self) -> bool:
        """A brief `wait` that does not sleep, since waking a sleeper costs more than a fast env's step.

        If another process takes the core meanwhile, or the wait is long anyway, spinning is a loss.
        It is then skipped for a number of waits that grows with each such loss.
        """
        if self._waits_without_spinning:
            self._waits_without_spinning -= 1
            return False
        if self.signals.spin(_SPIN_SECONDS):
            self._penalty *= 0.98
            return True
        self._waits_without_spinning = int(self._penalty)
        self._penalty = min(4 * self._penalty + 2, _MAX_WAITS_WITHOUT_SPINNING)
        return False

    @property
    def is_spinning(self) -> bool:
        return not self._waits_without_spinning

    def _map(self, size: int) -> None:
        self._memory = map_file(self._file, _MESSAGE_START + size)[_MESSAGE_START:]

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


def wait_for_any(channels: Sequence[Channel], seconds: float | None) -> list[int]:
    """The places of those channels that have something to receive, after sleeping for at most that long."""
    links = [channel.link for channel in channels]
    deadline = None if seconds is None else perf_counter() + seconds
    for channel in channels:
        channel.ours[SLEEPS] = 1
    channels[0].signals.fence()
    try:
        while not (ready := [at for at, one in enumerate(channels) if one.is_ready() or one.link.has_ended]):
            if not sleep_on_any(links, deadline and max(deadline - perf_counter(), 0.0)):
                break
    finally:
        for channel in channels:
            channel.ours[SLEEPS] = 0
    return ready


def _starts(sizes: Any) -> list[int]:
    starts = [aligned(_HEADER.size + 8 * len(sizes))]
    for size in sizes:
        starts.append(aligned(starts[-1] + size))
    return starts
