"""One worker process, as its parent sees it."""

import contextlib
import json
import os
import subprocess
import sys
import time
from typing import Any

import psutil

from canter.machine import ONE_THREAD
from canter.workers.backend import SECONDS_TO_STOP, ClosingWatch
from canter.workers.channel import CLOSE, DEAD, FIRST_FILE_BYTES, Channel
from canter.workers.system import Launcher, anonymous_file, map_file
from canter.workers.worker import Failure

# A fresh interpreter with the caller's import path. It never runs the user's script.
_PROGRAM = """import json, sys
sys.path[:], spins, core = json.loads(sys.argv[1])
passed, sys.argv[1:] = list(map(int, sys.argv[2:])), []
from canter.workers.process_main import main
main(spins, core, passed)"""

_SECONDS_TO_EXIT = 1.0


def worker_environment() -> dict[str, str]:
    """The caller's, with one thread for each numerical library unless the user has set a number for any."""
    # With these, an env that imports MPI would take itself for a rank of the caller's job, and hang.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMPI_", "PMI_"))}
    return inherited if ONE_THREAD.keys() & inherited.keys() else inherited | ONE_THREAD


class Process:
    """A child process that serves requests.

    Args:
        spins: Whether it has a core to itself, on which it may spin between steps.
        core: Which of the allowed cores it should keep to, if any.
    """

    def __init__(self, launcher: Launcher, spins: bool, core: int | None, buffers: int, tables: int) -> None:
        self._open = [messages := anonymous_file()]
        self._children: list[psutil.Process] = []
        arguments = ["-u", "-c", _PROGRAM, json.dumps([list(map(str, sys.path)), spins, core])]
        try:
            map_file(messages, FIRST_FILE_BYTES)  # Grown now, so that the two ends do not both try to.
            self._child = launcher.start(arguments, worker_environment(), [messages, buffers, tables])
        except OSError:
            os.close(messages)
            raise
        self._popen, self.channel = self._child.popen, Channel(self._child.link, messages, is_caller=True)
        self.pid = self._popen.pid

    @property
    def busy(self) -> bool:
        """Whether it owes a reply."""
        return not self.channel.is_ready()

    def read_message(self, copy: bool) -> Any:
        reply = self.channel.read(copy)
        if type(reply) is Failure:
            raise reply.rebuilt()
        return reply

    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def cause_of_death(self) -> str:
        try:
            status = self._popen.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        ending = self._child.ending(status)
        return f"exited with status {status}" if ending is None else ending + self._stack()

    def current_stack(self) -> str:
        """That of a living worker."""
        self._child.ask_for_stack()
        time.sleep(0.1)
        return self._stack()

    def _stack(self) -> str:
        lines = bytes(self.channel.stack).decode(errors="replace").splitlines()
        frames = [line for line in lines if line.startswith("  File")]
        return "\n".join([". It was here (most recent call first):", *frames]) if frames else ""

    def begin_closing(self) -> None:
        with contextlib.suppress(psutil.Error):
            # Some may have left the process group, and after the worker's exit they cannot be traced.
            self._children = psutil.Process(self.pid).children(recursive=True) if self.is_alive() else []
        self._deadline = time.monotonic() + SECONDS_TO_STOP
        if self.busy:
            self._child.interrupt()
        else:
            self.channel.send(CLOSE)

    def finish_closing(self, watch: ClosingWatch) -> None:
        while self.is_alive():
            if not self.channel.is_closing and time.monotonic() > self._deadline:
                return watch.give_up_on_busy()
            if not watch.is_patient():
                return None
            if self.channel.wait(0.05):
                if self.channel.receive() not in (CLOSE, DEAD):  # It replied just before it was interrupted.
                    self.channel.send(CLOSE)
                    continue
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._popen.wait(_SECONDS_TO_EXIT)
                return None
        return None

    def kill(self) -> None:
        if not self._open:
            return
        self._child.kill_all()
        for child in self._children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        self._popen.wait()
        self.close_files()

    def close_files(self) -> None:
        self._child.close()
        self.channel.unmap()
        while self._open:
            os.close(self._open.pop())
