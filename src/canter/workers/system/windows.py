"""Windows: named pipes, inherited handles and job objects."""

import contextlib
import ctypes
import faulthandler
import mmap
import msvcrt
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from ctypes import wintypes
from multiprocessing import connection
from typing import Any

assert sys.platform == "win32"

_MOST_HANDLES_IN_A_WAIT = 60  # WaitForMultipleObjects takes 64, and Python adds one for Ctrl-C.
_EXTENDED_LIMIT_INFORMATION, _KILL_ON_JOB_CLOSE = 9, 0x2000
_PROCESS_SET_QUOTA_AND_TERMINATE = 0x0101
_INTERRUPT, _WRITE_STACK = b"interrupt", b"stack"
_FIRST_ERROR_STATUS = 0xC0000000
_STATUS_NAMES = {0xC0000005: "an access violation", 0xC00000FD: "a stack overflow", 0xC0000409: "an abort"}

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = _kernel32.OpenProcess.restype = wintypes.HANDLE


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set_sizes", ctypes.c_size_t * 2),
        ("active_processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory_limits", ctypes.c_size_t * 4),
    )


def anonymous_file() -> int:
    """The descriptor of an empty file that stays in the cache, and is deleted when its last handle closes."""
    path = os.path.join(tempfile.gettempdir(), f"canter-{os.urandom(12).hex()}")
    lifetime = os.O_CREAT | os.O_EXCL | os.O_TEMPORARY | os.O_SHORT_LIVED
    return os.open(path, os.O_RDWR | os.O_BINARY | lifetime, 0o600)


def map_file(descriptor: int, size: int, private: bool = False) -> memoryview:
    """As in `posix`. A mapped file cannot be resized, but a mapping that is longer than the file grows it."""
    size = max(size, os.fstat(descriptor).st_size)
    return memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE))


class Link:
    """As in `posix`, over one pipe that goes both ways."""

    def __init__(self, pipe: Any) -> None:
        self.pipe, self.has_ended = pipe, False

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # It is dead.
            self.pipe.send_bytes(b"!")

    def sleep(self, seconds: float | None) -> bool:
        try:
            is_woken: bool = self.pipe.poll(seconds)
            while self.pipe.poll():
                self.pipe.recv_bytes()
        except InterruptedError:  # The user's handler of Ctrl-C has returned. The other end lives.
            is_woken = True
        except (EOFError, OSError):
            is_woken = self.has_ended = True
        return is_woken


def sleep_on_any(links: Sequence[Link], seconds: float | None) -> bool:
    """It may return early, as if it had been woken."""
    if len(links) > _MOST_HANDLES_IN_A_WAIT:  # Those that it cannot wait on are looked at every millisecond.
        is_woken = sleep_on_any(links[:_MOST_HANDLES_IN_A_WAIT], 0.001)
        return sum(link.sleep(0) for link in links[_MOST_HANDLES_IN_A_WAIT:]) > 0 or is_woken or seconds != 0
    try:
        woken = connection.wait([link.pipe for link in links], seconds)
    except InterruptedError:
        return True
    return sum(link.sleep(0) for link in links if link.pipe in woken) > 0


class Child:
    """A process in a job of its own. Only this process has the job's handle, so the job ends when this does."""

    def __init__(self, popen: "subprocess.Popen[bytes]", pipe: Any, signals: Any) -> None:
        self.popen, self.link, self._signals = popen, Link(pipe), signals
        self._job: Any = wintypes.HANDLE(_kernel32.CreateJobObjectW(None, None))
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
        process = wintypes.HANDLE(_kernel32.OpenProcess(_PROCESS_SET_QUOTA_AND_TERMINATE, False, popen.pid))
        information = _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
        # It is in the job before it is sent a request, and so before any env can start a process.
        is_in_job = _kernel32.SetInformationJobObject(self._job, *information) and _kernel32.AssignProcessToJobObject(
            self._job, process
        )
        error = ctypes.get_last_error()
        _kernel32.CloseHandle(process)
        if not is_in_job and popen.poll() is None:
            popen.kill()
            self.close()
            raise ctypes.WinError(error)

    def interrupt(self) -> None:
        self._signal(_INTERRUPT)

    def ask_for_stack(self) -> None:
        self._signal(_WRITE_STACK)

    def _signal(self, request: bytes) -> None:
        """Through a pipe, since Windows' own Ctrl-Break needs a console."""
        with contextlib.suppress(OSError):  # It is dead.
            self._signals.send_bytes(request)

    def ending(self, status: int) -> str | None:
        if status < _FIRST_ERROR_STATUS:
            return None
        return f"was killed by {_STATUS_NAMES.get(status, 'an error')} (status {status:#x})"

    def kill_all(self) -> None:
        _kernel32.TerminateJobObject(self._job, 1)

    def close(self) -> None:
        self.link.pipe.close()
        self._signals.close()
        job, self._job = self._job, None
        if job:
            _kernel32.CloseHandle(job)


class Launcher:
    """As in `posix`. Windows has neither forks nor a low limit on open files."""

    def __init__(self, children: int, disown: Callable[[], None]) -> None:
        # A virtual environment's python.exe only starts the real one, whose pid and job would then be unknown.
        self._python = getattr(sys, "_base_executable", sys.executable)
        self._environment = {} if self._python == sys.executable else {"__PYVENV_LAUNCHER__": sys.executable}

    def start(self, arguments: Sequence[str], environment: Mapping[str, str], files: Sequence[int]) -> Child:
        (ours, theirs), (signals, their_signals) = connection.Pipe(), connection.Pipe()
        passed = [theirs.fileno(), their_signals.fileno(), *map(msvcrt.get_osfhandle, files)]
        try:
            for handle in passed:
                os.set_handle_inheritable(handle, True)
            popen = subprocess.Popen(
                [self._python, *arguments, *map(str, passed)],
                stdin=subprocess.DEVNULL,
                env={**environment, **self._environment},
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": passed}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # Ctrl-C goes to the caller alone.
            )
        finally:
            for handle in passed:
                os.set_handle_inheritable(handle, False)
            theirs.close()
            their_signals.close()
        return Child(popen, ours, signals)

    def close(self) -> None:
        """Each child's job ends it."""


def join_parent(passed: Sequence[int], on_interrupt: Callable[[int, Any], None]) -> tuple[Link, list[int]]:
    for handle in passed:
        os.set_handle_inheritable(handle, False)
    pipe, signals = map(connection.PipeConnection, passed[:2])
    files = [msvcrt.open_osfhandle(handle, os.O_RDWR | os.O_NOINHERIT) for handle in passed[2:]]
    faulthandler.enable(files[0], all_threads=False)
    threading.Thread(target=_serve_signals, args=(signals, files[0]), daemon=True).start()
    signal.signal(signal.SIGINT, on_interrupt)
    return Link(pipe), files


def _serve_signals(signals: Any, stack_file: int) -> None:
    """Stands in for POSIX's signals. It needs the interpreter's lock, which an env stuck in C may hold."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            if signals.recv_bytes() == _INTERRUPT:
                signal.raise_signal(signal.SIGINT)
                continue
            frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])  # noqa: SLF001
            # As `faulthandler` writes them.
            lines = (
                f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
                for frame, line in frames
            )
            os.write(stack_file, "".join(lines).encode(errors="replace")[:16_384])
