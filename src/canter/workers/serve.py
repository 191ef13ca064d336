"""The program of a worker process."""

import contextlib
import faulthandler
import fcntl
import mmap
import os
import signal
import threading
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from canter.data.ragged import Array
from canter.envs.build import Factory
from canter.workers import shipping
from canter.workers.cores import move_to_own_core, usable_cores
from canter.workers.host import Failure, Host
from canter.workers.mailbox import Mailbox, ReplyPickler
from canter.workers.memory import map_file
from canter.workers.signals import CLOSE, MESSAGE, NOTHING, PING, STEP, Doorbell

_STEPS_BETWEEN_MOVES = 64

TablePlace = tuple[int, tuple[int, ...], np.dtype[Any], Any]
"""A table's offset in the file of tables, its shape, dtype and order."""


class Descriptors(NamedTuple):
    """The files that a worker inherits."""

    requests: int
    replies: int
    lifeline: int
    mailbox: int
    stacks: int
    floor: int
    tables: int


def main(worker: int, workers: int, *descriptors: int) -> None:
    files = Descriptors(*descriptors)
    for descriptor in files:
        os.set_inheritable(descriptor, False)
    _end_with_parent(files.lifeline)
    faulthandler.enable(files.stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR2, files.stacks, all_threads=False)
    host = Host(partial(_unship, files.tables), partial(map_file, files.floor))
    signal.signal(signal.SIGINT, _interrupt)
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):  # The caller has closed the pool, or died.
        _serve(host, files, worker, workers)
    host.close()
    with contextlib.suppress(BrokenPipeError):
        os.write(files.replies, CLOSE)


def _serve(host: Host, files: Descriptors, worker: int, workers: int) -> None:
    has_a_core, steps = workers <= usable_cores(), 0
    mailbox, doorbell = Mailbox(files.mailbox, ReplyPickler), Doorbell([files.requests])
    while (request := os.read(files.requests, 1)) not in (CLOSE, b""):
        if request == PING:
            os.write(files.replies, PING)
            continue
        reply: Any
        try:
            if request == STEP:
                reply = host.step()
            else:
                function, args = mailbox.read()
                reply = function(host, *args)
            if reply is not None:
                mailbox.write(reply)
        except Exception as error:
            mailbox.write(reply := Failure(error))
        os.write(files.replies, NOTHING if reply is None else MESSAGE)
        del reply
        if request == STEP and has_a_core:
            steps += 1
            if steps % _STEPS_BETWEEN_MOVES == 0 and doorbell.is_spinning:
                move_to_own_core(worker, workers)
            doorbell.spin()


def _interrupt(number: int, frame: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _end_with_parent(lifeline: int) -> None:
    """Kills this worker, and all that it has started, when the pipe that only the parent holds open closes."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel does it, even if an env is stuck in C and holds the interpreter's lock.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _unship(tables: int, shipped: tuple[list[bytes], list[TablePlace], list[bytes]]) -> list[Factory]:
    pickles, places, registrations = shipped
    shipping.register(registrations)

    def unpickle(pickled: bytes) -> Factory:
        # A private mapping for each env: all read the same pages, and a write copies one page for the writer.
        mapping = cache(partial(map_file, tables, 0, mmap.ACCESS_COPY))

        def table(number: int) -> Array:
            offset, shape, dtype, order = places[number]
            return np.ndarray(shape, dtype, mapping(), offset, order=order)

        return shipping.unpickle_with_tables(pickled, table)  # type: ignore[no-any-return]

    return [unpickle(pickled) for pickled in pickles]
