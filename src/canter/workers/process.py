"""One worker process, as its parent sees it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import psutil

from canter.workers.host import Failure
from canter.workers.mailbox import Mailbox
from canter.workers.memory import anonymous_file
from canter.workers.serve import Descriptors
from canter.workers.signals import CLOSE, MESSAGE, Doorbell

# A fresh interpreter with the caller's import path. It never runs the user's script.
_PROGRAM = """import json, sys
sys.path[:], arguments = json.loads(sys.argv.pop())
from canter.workers.serve import main
main(*arguments)"""

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS"), "1"
)
_SECONDS_TO_CLOSE_ENVS, _SECONDS_TO_EXIT = 30.0, 1.0


def worker_environment() -> dict[str, str]:
    """One thread for each numerical library, unless the user has set a number for any."""
    return {} if ONE_THREAD.keys() & os.environ.keys() else ONE_THREAD


class Process:
    """Attributes:
    busy: Whether it owes a reply.
    replies: The pipe that becomes readable when it has replied or died.
    """

    def __init__(self, worker: int, workers: int, floor: int, tables: int) -> None:
        requests, self._requests = os.pipe()
        self.replies, replies = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self._mailbox, self._stacks = Mailbox(anonymous_file()), anonymous_file()
        self._open = [self._requests, self.replies, self._lifeline, self._mailbox.descriptor, self._stacks]
        self.doorbell = Doorbell([self.replies])
        self.busy = False
        self._children: list[psutil.Process] = []
        files = Descriptors(requests, replies, lifeline, self._mailbox.descriptor, self._stacks, floor, tables)
        try:
            self._popen = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-c",
                    _PROGRAM,
                    json.dumps([[str(entry) for entry in sys.path], [worker, workers, *files]]),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                env=os.environ | worker_environment(),
                process_group=0,  # Ctrl-C goes to the caller alone, and one signal reaches all that an env starts.
            )
        except OSError:
            self.close_files()
            raise
        finally:
            for descriptor in (requests, replies, lifeline):
                os.close(descriptor)
        self.pid = self._popen.pid
        _living.add(self)

    def send(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._mailbox.write((function, args))
        self.ring(MESSAGE)

    def ring(self, byte: bytes) -> None:
        self.busy = True
        try:  # noqa: SIM105 (this runs on every step, and `suppress` costs as much as the write)
            os.write(self._requests, byte)
        except BrokenPipeError:  # It is dead, which the wait for its reply will show.
            pass

    def read_message(self, copy: bool) -> Any:
        reply = self._mailbox.read(copy)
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
        if status >= 0:
            return f"exited with status {status}"
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        hint = " (often the system running out of memory)" if -status == signal.SIGKILL else ""
        return f"was killed by {name}{hint}{self._stack()}"

    def whereabouts(self) -> str:
        """The stack of a living worker. It is written by a C signal handler, so a stuck interpreter answers too."""
        self._popen.send_signal(signal.SIGUSR2)
        time.sleep(0.1)
        return self._stack()

    def _stack(self) -> str:
        lines = os.pread(self._stacks, 1 << 14, 0).decode(errors="replace").splitlines()
        frames = [line for line in lines if line.startswith("  File")]
        return "\n".join([". It was here (most recent call first):", *frames]) if frames else ""

    def begin_closing(self) -> None:
        with contextlib.suppress(psutil.Error):
            # Some may have left the process group, and after the worker's exit they cannot be traced.
            self._children = psutil.Process(self.pid).children(recursive=True) if self.is_alive() else []
        patience = _SECONDS_TO_EXIT if self.busy else _SECONDS_TO_CLOSE_ENVS
        self._deadline = time.monotonic() + patience
        if self.busy and not self.doorbell.wait(0):
            self._popen.send_signal(signal.SIGINT)
        else:
            self.ring(CLOSE)

    def finish_closing(self) -> None:
        while self.is_alive() and time.monotonic() < self._deadline:
            if self.doorbell.wait(0.05) and os.read(self.replies, 1) in (CLOSE, b""):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._popen.wait(_SECONDS_TO_EXIT)
                return

    def kill(self) -> None:
        if not self._open:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        for child in self._children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        self._popen.wait()
        self.close_files()

    def close_files(self) -> None:
        while self._open:
            os.close(self._open.pop())


_living: weakref.WeakSet[Process] = weakref.WeakSet()


def _disown_after_fork() -> None:
    """A forked copy of the caller, such as a data loader, must not hold the lifelines open."""
    for process in _living:
        process.close_files()


os.register_at_fork(after_in_child=_disown_after_fork)
