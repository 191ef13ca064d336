"""What a worker can tell of its own envs. These functions run in the worker."""

import contextlib
import pickle
import statistics
import threading
from collections.abc import Iterable, Mapping
from time import thread_time
from typing import Any, NamedTuple

import psutil

from canter.diagnose.attributes import Growth
from canter.diagnose.profiler import Culprit, Measure, Profiler, StallProfiler
from canter.envs.step_timer import StepTimer
from canter.machine import thread_seconds
from canter.profiling.sampler import Samples
from canter.workers.worker import Worker

_LEAST_SAMPLES, _LEAST_BUSY_SECONDS = 4, 0.2


class WorkerStats(NamedTuple):
    """Counts and seconds are totals since the worker started. Times of single steps are medians of recent samples."""

    envs: range
    steps: int
    """Of each env."""
    resets: int
    step_seconds: float
    reset_seconds: float
    by_age: dict[int, float]
    """A step's time, by the steps into the episode: up to each power of two."""
    by_life: dict[int, float]
    by_env: list[float]
    asleep: float
    """The part of a step's time that it, and any process that it started, used no CPU."""
    core_wait: float
    """The part of the time in which the worker could have run, and had no core."""
    stalls: int
    stall_seconds: float
    traced_seconds: float
    longest_episode: int
    """Among those still open."""
    memory: int
    cpu_seconds: float
    other_threads: list[float]
    """The CPU seconds of each thread but the one that steps."""
    info: dict[str, tuple[int, float]]
    """The bytes of each key of a recent info when pickled, and the seconds that took."""
    growing: tuple[str, int] | None
    line: Culprit | None
    """What the profile asked for last time has found."""
    awaits_stall: bool
    """Whether that profile goes on, since no stall has come yet."""


def read_stats(worker: Worker) -> WorkerStats:
    env_batch, me = worker.env_batch, psutil.Process()
    timer, growth = env_batch.timer, worker.kept.setdefault("growth", Growth())
    growth.look(env_batch.envs[0], timer.steps - timer.began[0], timer.steps)
    profiler = timer.tracer
    if not (awaits_stall := isinstance(profiler, StallProfiler) and not profiler.is_done()):
        timer.set_tracer(None)
    memory, times = me.memory_info(), me.cpu_times()
    step_seconds, reset_seconds = env_batch.env_seconds()
    return WorkerStats(
        envs=env_batch.indices,
        steps=timer.steps,
        resets=timer.resets,
        step_seconds=step_seconds,
        reset_seconds=reset_seconds,
        by_age=_medians(timer.by_age),
        by_life=_medians(timer.by_life),
        by_env=[statistics.median(samples) if len(samples) >= _LEAST_SAMPLES else 0.0 for samples in timer.by_env],
        asleep=_asleep(timer, me, step_seconds),
        core_wait=_core_wait(timer),
        stalls=timer.stalls,
        stall_seconds=timer.stall_seconds,
        traced_seconds=timer.traced_seconds,
        longest_episode=timer.steps - min(timer.began),
        memory=memory.rss - getattr(memory, "shared", 0),  # Pages of a shared table are not growth.
        cpu_seconds=times.user + times.system,
        other_threads=[t.user_time + t.system_time for t in me.threads() if t.id != threading.get_native_id()]
        if psutil.LINUX
        else [],
        info=_info_costs(timer.last_result),
        growing=growth.growing(),
        line=profiler.costliest_line() if isinstance(profiler, Profiler) else None,
        awaits_stall=awaits_stall,
    )


def start_profile(worker: Worker, call: str, measure: Measure) -> None:
    """Has the next few calls of the envs' `step` or `reset` profiled."""
    timer = worker.env_batch.timer
    if measure == "stall":  # Stalls are timed by the env batch, and all of its envs may have a part in each.
        timer.set_tracer(
            StallProfiler(timer.sampler, timer.stall_seconds / timer.stalls / len(worker.env_batch.envs) / 2)
        )
    else:
        timer.set_tracer(Profiler(timer.sampler, call, measure))
    timer.fall_due()


def read_samples(worker: Worker) -> tuple[Samples, float]:
    """The profile, and `WorkerStats.core_wait`."""
    return worker.env_batch.samples(), _core_wait(worker.env_batch.timer)


def trace_all(worker: Worker) -> None:
    worker.env_batch.timer.trace_all()


def _core_wait(timer: StepTimer) -> float:
    """Only stretches without a sleep show it, so it is 0 until those add up to something."""
    return max(timer.core_wait_seconds, 0.0) / timer.busy_seconds if timer.busy_seconds > _LEAST_BUSY_SECONDS else 0.0


def thread_pools(worker: Worker) -> list[str]:
    from threadpoolctl import threadpool_info

    return [
        f"{pool['internal_api']} with {pool['num_threads']}" for pool in threadpool_info() if pool["num_threads"] > 1
    ]


def _medians(bins: Mapping[int, Iterable[float]]) -> dict[int, float]:
    return {
        2**bits: statistics.median(times) for bits in sorted(bins) if len(times := list(bins[bits])) >= _LEAST_SAMPLES
    }


def _asleep(timer: StepTimer, me: psutil.Process, step_seconds: float) -> float:
    asleep = 1 - timer.sampled_cpu_seconds / timer.sampled_seconds if timer.sampled_seconds else 0.0
    if asleep < 0.1:
        return asleep
    # An env that waits for its own threads or simulator is not idle, and more workers would not help it.
    elsewhere = sum(me.cpu_times()[:2]) - thread_time()
    with contextlib.suppress(psutil.Error):
        elsewhere += sum(sum(child.cpu_times()[:2]) for child in me.children(recursive=True))
    return max(asleep - elsewhere / step_seconds, 0.0)


def _info_costs(result: Any) -> dict[str, tuple[int, float]]:
    info = result[-1] if isinstance(result, tuple) and isinstance(result[-1], dict) else {}
    costs = {}
    for key, value in list(info.items()):
        with contextlib.suppress(Exception):  # What does not pickle has no size to report.
            start = thread_seconds()
            size = len(pickle.dumps(value, protocol=5))
            costs[str(key)] = size, thread_seconds() - start
    return costs
