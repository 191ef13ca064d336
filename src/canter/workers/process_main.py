"""The program of a worker process."""

import contextlib
import faulthandler
import fcntl
import os
import signal
import threading
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from canter.data.ragged import Array
from canter.envs.build import Factory
from canter.machine import move_to_core
from canter.workers import pickling
from canter.workers.channel import ADVANCE, CLOSE, DEAD, MESSAGE, NOTHING, STEP, Channel
from canter.workers.shared_memory import map_file
from canter.workers.worker import Failure, Worker

_STEPS_BETWEEN_MOVES = 64
SHORTCUTS = {STEP: Worker.step, ADVANCE: Worker.advance}
"""The requests that come on every step. Each is a signal, with no message to pickle."""

TablePlace = tuple[int, tuple[int, ...], np.dtype[Any], Any]
"""A table's offset in the file of tables, its shape, dtype and order."""


class Descriptors(NamedTuple):
    """The files that a worker inherits."""

    requests: int
    replies: int
    lifeline: int
    messages: int
    buffers: int
    tables: int


def main(spins: bool, core: int | None, *descriptors: int) -> None:
    files = Descriptors(*descriptors)
    for descriptor in files:
        os.set_inheritable(descriptor, False)
    _end_with_parent(files.lifeline)
    faulthandler.enable(files.messages, all_threads=False)
    faulthandler.register(signal.SIGUSR2, files.messages, all_threads=False)
    worker = Worker(partial(_unpickle_factories, files.tables), partial(map_file, files.buffers))
    signal.signal(signal.SIGINT, _interrupt)
    channel = Channel(files.requests, files.replies, files.messages, is_caller=False)
    with contextlib.suppress(KeyboardInterrupt):  # The caller has closed the pool.
        _serve(worker, channel, spins, core)
    worker.close()
    channel.send(CLOSE)


def _serve(worker: Worker, channel: Channel, spins: bool, core: int | None) -> None:
    steps = 0
    while channel.wait(None) and (request := channel.receive()) not in (CLOSE, DEAD):
        reply: Any
        try:
            if request == MESSAGE:
                function, args = channel.read()
                reply = function(worker, *args)
            else:
                reply = SHORTCUTS[request](worker)
            if reply is not None:
                channel.write(reply)
        except Exception as error:
            channel.write(reply := Failure(error))
        channel.send(NOTHING if reply is None else MESSAGE)
        del reply
        if request != MESSAGE and spins:
            steps += 1
            if core is not None and steps % _STEPS_BETWEEN_MOVES == 0 and channel.is_spinning:
                move_to_core(core)
            channel.spin()


def _interrupt(number: int, frame: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _end_with_parent(lifeline: int) -> None:
    """Kills this worker, and all that it has started, when the pipe that only the parent holds open closes."""
    if hasattr(fcntl, "F_SETSIG") and os.path.exists(path := f"/proc/self/fd/{lifeline}"):
        # The kernel does it, even if an env is stuck in C and holds the interpreter's lock. It signals one owner for
        # each time that the pipe is opened, and all the pool's workers have inherited the same opening.
        lifeline = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return

    def monitor() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=monitor, daemon=True).start()


def _unpickle_factories(tables: int, pickled: tuple[list[bytes], list[TablePlace], list[bytes]]) -> list[Factory]:
    pickles, places, registrations = pickled
    pickling.register(registrations)

    def unpickle(pickled: bytes) -> Factory:
        # A private mapping for each env: all read the same pages, and a write copies one page for the writer.
        mapping = cache(partial(map_file, tables, 0, private=True))

        def table(number: int) -> Array:
            offset, shape, dtype, order = places[number]
            return np.ndarray(shape, dtype, mapping(), offset, order=order)

        return pickling.unpickle_with_tables(pickled, table)  # type: ignore[no-any-return]

    return [unpickle(pickled) for pickled in pickles]
