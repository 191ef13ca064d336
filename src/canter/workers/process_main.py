"""The program of a worker process."""

import contextlib
import signal
from functools import cache, partial
from typing import Any

import numpy as np

from canter.data.ragged import Array
from canter.envs.build import Factory
from canter.machine import move_to_core
from canter.workers import pickling
from canter.workers.channel import ADVANCE, CLOSE, DEAD, MESSAGE, NOTHING, STEP, Channel
from canter.workers.system import join_parent, map_file
from canter.workers.worker import Failure, Worker

_STEPS_BETWEEN_MOVES = 64
SHORTCUTS = {STEP: Worker.step, ADVANCE: Worker.advance}
"""The requests that come on every step. Each is a signal, with no message to pickle."""

TablePlace = tuple[int, tuple[int, ...], np.dtype[Any], Any]
"""A table's offset in the file of tables, its shape, dtype and order."""


def main(spins: bool, core: int | None, passed: list[int]) -> None:
    link, (messages, buffers, tables) = join_parent(passed, _interrupt)
    worker = Worker(partial(_unpickle_factories, tables), partial(map_file, buffers))
    channel = Channel(link, messages, is_caller=False)
    with contextlib.suppress(KeyboardInterrupt):  # The caller has closed the pool.
        _serve(worker, channel, spins, core)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # An interrupt that comes late must not cut `close` short.
    channel.note_closing()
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
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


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
