"""How many cores this process may really use."""

import math
import os
from pathlib import Path


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores in the affinity mask, or fewer if a container's quota pays for fewer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups v2, then v1.
        try:
            quota, period = (int(word) for file in files for word in (cgroup / file).read_text().split())
        except (OSError, ValueError):  # No such file, or "max".
            continue
        if quota > 0:
            return min(allowed, math.ceil(quota / period))
    return allowed


def move_to_own_core(worker: int, workers: int) -> None:
    """With a worker for every core, the scheduler may leave two on one and the caller alone on another.

    To it that looks even. This moves the worker, then lifts the pin so that no child of an env inherits it.
    """
    if hasattr(os, "sched_setaffinity") and len(allowed := sorted(os.sched_getaffinity(0))) == workers:
        os.sched_setaffinity(0, [allowed[worker]])
        os.sched_setaffinity(0, allowed)
