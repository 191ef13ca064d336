"""One worker process, as its parent sees it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from typing import Any

import psutil

from canter.workers.channel import CLOSE, DEAD, STACK_BYTES, Channel
from canter.workers.process_main import Descriptors
from canter.workers.shared_memory import anonymous_file
from canter.workers.worker import Failure

# A fresh interpreter with the caller's import path. It never runs the user's script.
_PROGRAM = """import json, sys
sys.path[:], arguments = json.loads(sys.argv.pop())
from canter.workers.process_main import main
main(*arguments)"""

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS"), "1"
)
_SECONDS_TO_CLOSE_ENVS, _SECONDS_TO_EXIT = 30.0, 1.0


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

    def __init__(self, spins: bool, core: int | None, buffers: int, tables: int, lifeline: int) -> None:
        (requests, outgoing), (incoming, replies), self._messages = os.pipe(), os.pipe(), anonymous_file()
        self._open = [outgoing, incoming, self._messages]
        self.channel = Channel(incoming, outgoing, self._messages, is_caller=True)
        self._children: list[psutil.Process] = []
        files = Descriptors(requests, replies, lifeline, self._messages, buffers, tables)
        try:
            self._popen = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-c",
                    _PROGRAM,
                    json.dumps([[str(entry) for entry in sys.path], [spins, core, *files]]),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                env=worker_environment(),
                process_group=0,  # Ctrl-C goes to the caller alone, and one signal reaches all that an env starts.
            )
        except OSError:
            self.close_files()
            raise
        finally:
            for descriptor in (requests, replies):
                os.close(descriptor)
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
        if status >= 0:
            return f"exited with status {status}"
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        hint = " (often the system running out of memory)" if -status == signal.SIGKILL else ""
        return f"was killed by {name}{hint}{self._stack()}"

    def current_stack(self) -> str:
        """The stack of a living worker. It is written by a C signal handler, so a stuck interpreter answers too."""
        self._popen.send_signal(signal.SIGUSR2)
        time.sleep(0.1)
        return self._stack()

    def _stack(self) -> str:
        lines = os.pread(self._messages, STACK_BYTES, 0).decode(errors="replace").splitlines()
        frames = [line for line in lines if line.startswith("  File")]
        return "\n".join([". It was here (most recent call first):", *frames]) if frames else ""

    def begin_closing(self) -> None:
        with contextlib.suppress(psutil.Error):
            # Some may have left the process group, and after the worker's exit they cannot be traced.
            self._children = psutil.Process(self.pid).children(recursive=True) if self.is_alive() else []
        patience = _SECONDS_TO_EXIT if self.busy else _SECONDS_TO_CLOSE_ENVS
        self._deadline = time.monotonic() + patience
        if self.busy:
            self._popen.send_signal(signal.SIGINT)
        else:
            self.channel.send(CLOSE)

    def finish_closing(self) -> None:
        while self.is_alive() and time.monotonic() < self._deadline:
            if self.channel.wait(0.05):
                if self.channel.receive() not in (CLOSE, DEAD):  # It replied just before it was interrupted.
                    self.channel.send(CLOSE)
                    continue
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
