"""The single bytes that a caller and a worker exchange over pipes, and how each waits for them."""

import os
import select
from collections.abc import Iterable
from time import perf_counter

STEP, MESSAGE, NOTHING, PING, CLOSE = b"s", b"m", b"n", b"p", b"c"

_SPIN_SECONDS = 0.002
_LONGEST_ABSTINENCE = 4096


class Doorbell:
    """Waits for pipes to become readable, which includes the other side having died."""

    def __init__(self, descriptors: Iterable[int]) -> None:
        poller = select.poll()
        for descriptor in descriptors:
            poller.register(descriptor, select.POLLIN)
        self._poll = poller.poll
        self._abstain, self._penalty = 0, 0.0

    def wait(self, seconds: float) -> list[tuple[int, int]]:
        return self._poll(1000 * max(seconds, 0.0))

    def spin(self) -> bool:
        """Waits briefly without sleeping, since waking a sleeper costs more than a fast env's step.

        It yields, as the other side may need this core. If a stranger takes the core instead, or
        the wait is long anyway, spinning is a loss, and it is given up for longer each time.
        """
        if self._abstain:
            self._abstain -= 1
            return False
        poll, deadline = self._poll, perf_counter() + _SPIN_SECONDS
        while not (rang := poll(0)) and perf_counter() < deadline:
            os.sched_yield()
        if perf_counter() < deadline:
            self._penalty *= 0.98
        else:
            self._abstain, self._penalty = int(self._penalty), min(4 * self._penalty + 2, _LONGEST_ABSTINENCE)
        return bool(rang)

    @property
    def is_spinning(self) -> bool:
        return not self._abstain
