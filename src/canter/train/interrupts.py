"""Ctrl-C and SIGTERM: having both end a run in good order, and holding them back while its state changes."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def _exit(number: int, frame: Any) -> None:
    signal.signal(number, signal.SIG_IGN)  # Schedulers often send a second, which must not cut the saving short.
    raise SystemExit(128 + number)


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Has SIGTERM raise `SystemExit`, where it would otherwise end the process with nothing saved."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back SIGTERM and one Ctrl-C until the block is done. A second Ctrl-C goes through at once."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    held: list[tuple[Any, Any]] = []

    def hold(number: Any, frame: Any) -> None:
        held.append((number, frame))
        if number == signal.SIGINT:
            signal.signal(number, handlers[number])

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if held:
        handlers[held[0][0]](*held[0])
