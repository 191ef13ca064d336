"""How many cores and how much memory this process may really use, and how it has used its time."""

import contextlib
import gc
import math
import os
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

from canter.errors import UsageError

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS"), "1"
)
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_ALWAYS_FITS = 1 << 26  # Reading the limits takes longer than allocating less than this.
_MEMORY_FILES = [  # The limit, the use, and the entry of memory.stat for file cache that can be dropped: v2, then v1.
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


if sys.platform == "win32":
    # Windows counts a thread's CPU time in ticks of 16 ms, and not its sleeps. So there, all time counts as work.
    thread_seconds = time.perf_counter

    def thread_sleeps() -> int:
        return 0

else:
    import resource

    thread_seconds, _THIS_THREAD = time.thread_time, getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)

    def thread_sleeps() -> int:
        """How often this thread has given up its core to wait."""
        return resource.getrusage(_THIS_THREAD).ru_nvcsw


class Idleness(NamedTuple):
    """Two running totals for this thread: its seconds off the CPU, and the times that it has gone to sleep."""

    off_cpu: float
    sleeps: int

    @classmethod
    def so_far(cls) -> Self:
        return cls(time.perf_counter() - thread_seconds(), thread_sleeps())

    def slept_or_worked(self, seconds: float) -> bool:
        """Whether `seconds` spent since then were the thread's own, and not just lost to another process."""
        now = self.so_far()
        return now.sleeps > self.sleeps or now.off_cpu - self.off_cpu < 0.2 * seconds


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The cores in the affinity mask, or fewer if a container's quota pays for fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu", cgroups, membership):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroups v2, then v1.
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """Gives NumPy one thread, as it has in a worker, unless the user has set a number.

    On the small products of acting, its threads would mostly wait for one another, and for any core that is busy.
    """
    is_set = any(name in os.environ for name in ONE_THREAD)
    return contextlib.nullcontext() if is_set else _blas().limit(limits=1)


@cache
def _blas() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For imports and tracing. They make many objects that live on, and searching those would take a fifth as long."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def free_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The bytes that the machine has free, or fewer if a container's limit is nearer."""
    free: int = psutil.virtual_memory().available
    for group in _groups("memory", cgroups, membership):
        for limit, use, droppable in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                room = int((group / limit).read_text()) - int((group / use).read_text())
                stat = (group / "memory.stat").read_text().splitlines() if (group / "memory.stat").exists() else []
                free = min(free, room + sum(int(line.split()[1]) for line in stat if line.startswith(f"{droppable} ")))
    return free


def require_memory(size: int, what: str, advice: str, detail: str = "") -> None:
    """Refuses to go on if `what` needs `size` more bytes than are free."""
    if size > _ALWAYS_FITS and size > (free := free_memory()):
        raise UsageError(
            f"{what} would need {size / 1e9:,.1f} GB{detail}, and {free / 1e9:,.1f} GB of memory are free. {advice}"
        )


def _groups(controller: str, cgroups: Path, membership: Path) -> Iterator[Path]:
    """The folders of this process's control groups and of all those above them, since each may set a limit."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (cgroups / (controllers and controller) / part for part in (group, *group.parents))


def move_to_core(place: int) -> None:
    """Moves this process to one of its allowed cores, then lifts the pin so that no child of an env inherits it.

    With a worker for every core, the scheduler may otherwise leave two on one core and the caller alone on another.
    """
    if hasattr(os, "sched_setaffinity") and place < len(allowed := sorted(os.sched_getaffinity(0))):
        os.sched_setaffinity(0, [allowed[place]])
        os.sched_setaffinity(0, allowed)
