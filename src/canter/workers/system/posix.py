"""Linux and macOS: pipes, process groups and signals."""

import contextlib
import ctypes
import faulthandler
import fcntl
import mmap
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

from canter.errors import UsageError

assert sys.platform != "win32"

_FILES_PER_WORKER, _SPARE_FILES = 3, 32

# Before Python 3.13, each `mmap.mmap` holds a descriptor of its own, and there is a mapping for each env with a table.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def anonymous_file() -> int:
    """The descriptor of an empty file with no name. It does not count against `/dev/shm`."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("canter")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_file(descriptor: int, size: int, private: bool = False) -> memoryview:
    """Maps the whole file, after growing it to at least `size` bytes. The mapping lasts as long as any view of it.

    Writes to a `private` mapping copy the page, and no other mapping sees them.
    """
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)
    size, sharing = os.fstat(descriptor).st_size, mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    if (address := _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing, descriptor, 0)) == -1:
        raise OSError(ctypes.get_errno(), f"Could not map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False  # Other exit handlers may still read it.
    return memoryview(memory).cast("B")


class Link:
    """A pipe each way.

    Attributes:
        has_ended: Whether a sleep has found that the other process is gone.
    """

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming, self._outgoing, self.has_ended = incoming, outgoing, False
        os.set_blocking(outgoing, False)
        self._poller = select.poll()
        self._poller.register(incoming, select.POLLIN)

    def wake(self) -> None:
        try:  # noqa: SIM105 (`suppress` costs as much as the write)
            os.write(self._outgoing, b"!")
        except (BrokenPipeError, BlockingIOError):  # It is dead, or has been woken already.
            pass

    def sleep(self, seconds: float | None) -> bool:
        """Says whether it was woken, or the other process ended, within that time."""
        if seconds is not None and not self._poller.poll(1000 * seconds):
            return False
        self.has_ended = not os.read(self.incoming, 4096)
        return True


def sleep_on_any(links: Sequence[Link], seconds: float | None) -> bool:
    poller, by_pipe = select.poll(), {link.incoming: link for link in links}
    for pipe in by_pipe:
        poller.register(pipe, select.POLLIN)
    woken = poller.poll(seconds and 1000 * seconds)
    for pipe, _ in woken:
        by_pipe[pipe].sleep(None)
    return bool(woken)


class Child:
    """A process that leads its own group. Ctrl-C goes to its parent alone, and one signal reaches all it starts."""

    def __init__(self, popen: "subprocess.Popen[bytes]", incoming: int, outgoing: int) -> None:
        self.popen, self.link, self._open = popen, Link(incoming, outgoing), [incoming, outgoing]

    def interrupt(self) -> None:
        self.popen.send_signal(signal.SIGINT)

    def ask_for_stack(self) -> None:
        """It is written by a C signal handler, so a stuck interpreter answers too."""
        self.popen.send_signal(signal.SIGUSR2)

    def ending(self, status: int) -> str | None:
        """What an exit status says, if that is more than a number that it chose."""
        if status >= 0:
            return None
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        hint = " (often the system running out of memory)" if -status == signal.SIGKILL else ""
        return f"was killed by {name}{hint}"

    def kill_all(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())


class Launcher:
    """Holds a pipe open, whose closing kills the children.

    Args:
        disown: Closes all that belongs to the children. It is called in a forked copy of this process.
    """

    def __init__(self, children: int, disown: Callable[[], None]) -> None:
        _make_room_for_files(children)
        self._lifeline, self.disown = list(os.pipe()), weakref.WeakMethod(disown)
        _launchers.add(self)

    def start(self, arguments: Sequence[str], environment: Mapping[str, str], files: Sequence[int]) -> Child:
        """Runs Python with `arguments`, and then some for `join_parent`. Its stack is written to the first file."""
        (requests, outgoing), (incoming, replies) = os.pipe(), os.pipe()
        passed = [requests, replies, self._lifeline[0], *files]
        try:
            command = [sys.executable, *arguments, *map(str, passed)]
            popen = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=passed, env=environment, process_group=0
            )
        except OSError:
            os.close(incoming)
            os.close(outgoing)
            raise
        finally:
            os.close(requests)
            os.close(replies)
        return Child(popen, incoming, outgoing)

    def close(self) -> None:
        while self._lifeline:
            os.close(self._lifeline.pop())


_launchers: weakref.WeakSet[Launcher] = weakref.WeakSet()


def _disown_after_fork() -> None:
    """A forked copy of the caller, such as a data loader, must not hold a lifeline open."""
    for launcher in _launchers:
        if disown := launcher.disown():
            disown()


os.register_at_fork(after_in_child=_disown_after_fork)


def _make_room_for_files(workers: int) -> None:
    """Raises the soft limit on open files, if that many workers would pass it."""
    needed = psutil.Process().num_fds() + _FILES_PER_WORKER * workers + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise UsageError(f"{workers} workers need {needed} open files, and ulimit -n allows {hard}. Use fewer workers.")
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def join_parent(passed: Sequence[int], on_interrupt: Callable[[int, Any], None]) -> tuple[Link, list[int]]:
    """The link to the parent, and the descriptors of the files that it has passed."""
    requests, replies, lifeline, *files = passed
    for descriptor in passed:
        os.set_inheritable(descriptor, False)
    _end_with_parent(lifeline)
    faulthandler.enable(files[0], all_threads=False)
    faulthandler.register(signal.SIGUSR2, files[0], all_threads=False)
    signal.signal(signal.SIGINT, on_interrupt)
    return Link(requests, replies), files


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
