"""The single bytes that a caller and a worker exchange over pipes, and how each waits for them."""

import os
import select
from collections.abc import Iterable
from time import perf_counter

STEP, MESSAGE, NOTHING, PING, CLOSE = b"s", b"m", b"n", b"p", b"c"

_SPIN_SECONDS = 0.002


class Doorbell:
    """Waits for pipes to become readable, which includes the other side having died."""

    def __init__(self, descriptors: Iterable[int]) -> None:
        poller = select.poll()
        for descriptor in descriptors:
            poller.register(descriptor, select.POLLIN)
        self._poll = poller.poll

    def wait(self, seconds: float | None) -> list[tuple[int, int]]:
        return self._poll(None if seconds is None else 1000 * max(seconds, 0.0))

    def spin(self) -> bool:
        """Waits briefly without sleeping, since waking a sleeper costs more than a fast env's step."""
        poll, deadline = self._poll, perf_counter() + _SPIN_SECONDS
        while not poll(0):
            if perf_counter() > deadline:
                return False
            os.sched_yield()
        return True
