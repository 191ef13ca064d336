"""The plumbing of one step, in Python. Property tests hold `_kernel.c` equal to it."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

POSTED, SLEEPS = 0, 1
"""The places, in each end's bytes, of its latest signal and of whether it sleeps."""
NONE_YET = -1
_SIGNAL, _TURN = 0x07, 0xF8
"""The bits of the byte that each end posts. The rest count the requests, and a reply repeats its request's count."""

_yield_core = getattr(os, "sched_yield", partial(time.sleep, 0))


class Signals:
    """One end's signals to and from another process. Each writes only its own bytes of the memory that they share."""

    def __init__(self, ours: memoryview, theirs: memoryview, is_caller: bool, /) -> None:
        self._ours, self._theirs, self._is_caller, self._lock = ours, theirs, is_caller, threading.Lock()

    def fence(self) -> None:
        """Keeps every load and store before this ahead of every one after it, as other cores see them.

        ARM may reorder any two, and x86 a store and a later load. Python has no fence, but this releases a lock and
        then acquires it. On x86 each is a locked instruction. On AArch64 they are a store-release and then a
        load-acquire, which may pass neither each other nor what is on their far sides.
        """
        with self._lock:
            pass
        with self._lock:
            pass

    def post(self, signal: int, /) -> bool:
        """Sends a number below 8, and says whether the other end sleeps."""
        self.fence()  # What has been written for the other end must be there before it sees the signal.
        turn = self._ours[POSTED] + _SIGNAL + 1 if self._is_caller else self._theirs[POSTED]
        self._ours[POSTED] = turn & _TURN | signal & _SIGNAL
        self.fence()  # With that of an end that goes to sleep: either it sees the signal, or we see that it sleeps.
        return bool(self._theirs[SLEEPS])

    def is_ready(self) -> bool:
        """Whether it is this end's turn: the caller has been answered, or the worker has been asked."""
        return ((self._ours[POSTED] ^ self._theirs[POSTED]) & _TURN == 0) is self._is_caller

    def receive(self) -> int:
        """The other end's signal, or `NONE_YET`."""
        signal = self._theirs[POSTED] & _SIGNAL if self.is_ready() else NONE_YET
        self.fence()  # What it wrote must not be read before its signal.
        return signal

    def spin(self, seconds: float, /) -> bool:
        """Whether it becomes this end's turn within that time. It yields, as the other end may need this core."""
        deadline = time.perf_counter() + seconds
        while not self.is_ready() and time.perf_counter() < deadline:
            _yield_core()
        return time.perf_counter() < deadline


def stepper(
    take: Callable[[int, Any], None],
    usual_info: list[Any],
    place: Array,
    rewards: Array,
    obs: Array | None,
    info_forms: Array | None,
    infos: Array | None,
    /,
) -> Callable[[Sequence[Callable[[Any], Any]], Iterable[Any]], None]:
    """A function of each env's `step` and of their actions, which calls `take(env, result)` for each in turn.

    The kernel stores an ordinary result itself: one with a number for a reward, an observation just like a row of
    `obs`, no end of an episode and, if `infos` are kept, an empty info or one of the usual form.

    Args:
        usual_info: That form's number, keys, types and `struct` codes, or nothing. `take` may change it.
        place: `[1]`, int64. It is set to the env that is stepping, so that an error can name it.
        rewards: `[N]`, float64.
        obs: `[N, ...]`. None, if `take` does more with an observation than to store it there.
        info_forms: `[N]`, int64: the number of the form of each env's info, or 0 if it is empty.
        infos: `[N, bytes]`: the values of each, as `struct` packs them.
    """
    stepping = place.data

    def step_each(steps: Sequence[Callable[[Any], Any]], actions: Iterable[Any], /) -> None:
        for env, (step, action) in enumerate(zip(steps, actions)):  # noqa: B905 (strict costs an exception)
            stepping[0] = env
            take(env, step(action))

    return step_each


def recorder(pairs: Sequence[tuple[Array, Array]], /) -> Callable[[int], None]:
    """A function of `t` that sets `stored[t] = now` for each pair. The kernel takes only arrays without objects."""

    def record(t: int, /) -> None:
        for stored, now in pairs:
            stored[t] = now

    return record
