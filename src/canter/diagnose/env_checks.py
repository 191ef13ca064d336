"""Findings about the envs' speed and memory, from the workers' stats.

Each threshold is far from what healthy envs show, also on a busy machine. `docs/diagnosis.md` lists them.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from canter.diagnose.findings import Finding, duration
from canter.diagnose.patterns import most_gain
from canter.diagnose.profiler import Measure
from canter.diagnose.worker_stats import WorkerStats
from canter.machine import usable_cores

History = Sequence[Sequence[WorkerStats]]
"""Each worker's stats, oldest first."""

MOST_WORKERS_ADVISED = 64


class Suspicion(NamedTuple):
    """A finding that lacks its line, and what to profile in which worker to get it."""

    finding: Finding
    worker: int = 0
    call: str | None = None
    measure: Measure = "time"


def step_time_grows(history: History) -> Iterator[Suspicion]:
    for worker, (*_, now) in enumerate(history):
        clocks = [(now.by_age, "steps into an episode"), (now.by_life, "steps of the env's life")]
        # Few samples fall early in an episode, so those kept are old, and growth over the life shows by age too.
        if max(now.by_life, default=0) >= 8 * max(now.by_age, default=0):
            clocks.reverse()
        for medians, when in clocks:
            if growth := _growth(medians):
                (_, fast), (late, slow) = growth
                message = f"step took {duration(fast)} at first, and {duration(slow)} by {late:,} {when}."
                advice = "Make step independent of the past: keep running totals, or a deque(maxlen=n)."
                finding = Finding("step_time_grows", message + _what_grows(now), advice)
                yield Suspicion(finding, worker, "step", "usual_time")


def _what_grows(now: WorkerStats) -> str:
    return f" {now.growing[0]} has grown to {now.growing[1]:,} items." if now.growing else ""


def _growth(medians: Mapping[int, float]) -> tuple[tuple[int, float], tuple[int, float]] | None:
    """The fastest and the latest, if time has tripled and keeps rising. A step that jumps once and stays does not."""
    if len(medians) < 4:
        return None
    fastest, latest = min(medians.items(), key=lambda item: item[1]), list(medians.items())[-1]
    rises = [later / earlier for earlier, later in itertools.pairwise(list(medians.values())[-4:]) if earlier]
    keeps_rising = sum(rise > 1.3 for rise in rises) >= 2 and min(rises) > 0.95
    return (fastest, latest) if keeps_rising and latest[1] > max(3 * fastest[1], fastest[1] + 50e-6) else None


def memory_grows(history: History) -> Iterator[Suspicion]:
    for worker, (_, *later) in enumerate(history):  # The first look may come before buffers have been touched.
        if len(later) < 5:
            continue
        marks = [later[(len(later) - 1) * quarter // 4] for quarter in range(5)]
        first, now = marks[0], marks[-1]
        gained = now.memory - first.memory
        if gained > 20e6 and all(b.memory - a.memory > gained / 16 for a, b in itertools.pairwise(marks)):
            steps = (now.steps - first.steps) * len(now.envs)
            message = f"A worker gained {gained / 1e6:,.0f} MB in {steps:,} steps, {gained / steps:,.0f} bytes a step."
            advice = "Drop what is no longer needed, in reset or with a deque(maxlen=n)."
            yield Suspicion(Finding("memory_grows", message + _what_grows(now), advice), worker, "step", "memory")


def slow_reset(history: History) -> Iterator[Suspicion]:
    for worker, (*_, now) in enumerate(history):
        if now.resets < 3 or now.reset_seconds < 0.5:
            continue
        share, each = now.reset_seconds / (now.reset_seconds + now.step_seconds), now.reset_seconds / now.resets
        step = now.step_seconds / now.steps / len(now.envs)
        if share > 0.5 and each > max(2e-3, 20 * step):
            message = f"reset takes {duration(each)} and step {duration(step)}: {share:.0%} of the time is resetting."
            advice = "Move loading and building into __init__, and have reset only set the state."
            yield Suspicion(Finding("slow_reset", message, advice), worker, "reset")


def straggler(history: History) -> Iterator[Suspicion]:
    latest = [stats[-1] for stats in history]
    times = [
        (seconds, env, w) for w, now in enumerate(latest) for env, seconds in zip(now.envs, now.by_env, strict=False)
    ]
    advice = (
        "Every round waits for the slowest worker. Even the envs out, or use Collector.stream, which waits for none."
    )
    if len(times) > 1 and min(times)[0] and not any(_growth(now.by_age) or _growth(now.by_life) for now in latest):
        *others, (slowest, env, worker) = sorted(times)
        usual = statistics.median_low(seconds for seconds, _, _ in others)
        if slowest > max(5 * usual, usual + 200e-6):
            message = f"A step of env {env} takes {duration(slowest)}, and of the other envs {duration(usual)}."
            yield Suspicion(Finding("straggler", message, advice), worker, "step")
    for worker, now in enumerate(latest):
        untraced = now.step_seconds - now.traced_seconds
        if now.stalls >= 5 and now.stall_seconds > max(untraced / 2, 0.5):
            message = (
                f"{now.stalls:,} of {now.steps:,} steps stalled for {duration(now.stall_seconds / now.stalls)} each, "
                f"which is {now.stall_seconds / untraced:.0%} of all the time in step."
            )
            yield Suspicion(Finding("straggler", message, advice), worker, "step", "stall")


def heavy_info(history: History) -> Iterator[Suspicion]:
    for *_, now in history:
        size, seconds = (sum(cost[k] for cost in now.info.values()) for k in range(2))
        if size > 50_000 or (size > 10_000 and seconds > 1e-3):
            key = max(now.info, key=now.info.__getitem__)
            message = (
                f"A step's info is {size / 1e3:,.0f} kB, mostly in {key!r}, and takes {duration(seconds)} to pickle."
            )
            advice = "It slows step, and a vector env must copy it. Give it only at an episode's end, or by a method."
            yield Suspicion(Finding("heavy_info", message, advice))


def too_many_threads(history: History) -> Iterator[Suspicion]:
    for first, *_, now in (stats for stats in history if len(stats) > 1):
        used, by_others = now.cpu_seconds - first.cpu_seconds, sum(now.other_threads) - sum(first.other_threads)
        threads = 1 + sum(seconds > 0.02 for seconds in now.other_threads)
        if used > 1 and by_others > used / 4 and threads * len(history) > (cores := usable_cores()):
            message = f"Each of {len(history)} workers keeps {threads} threads busy, on {cores} cores."
            advice = (
                "Give each one thread: unset OMP_NUM_THREADS and its kin, and call torch.set_num_threads(1) in the env."
                f" {most_gain(by_others / used, 'the env')}"
            )
            yield Suspicion(Finding("too_many_threads", message, advice))


def workers_to_fill_cores(asleep: float) -> int:
    """How many workers keep the cores busy, if each sleeps for that part of its time."""
    return max(min(math.floor(usable_cores() / max(1 - asleep, 1e-3)), MOST_WORKERS_ADVISED), usable_cores())


def waits_on_io(history: History) -> Iterator[Suspicion]:
    latest = [stats[-1] for stats in history]
    asleep = statistics.median_low(now.asleep for now in latest)
    step = statistics.median_low(seconds for now in latest for seconds in now.by_env)
    workers = workers_to_fill_cores(asleep)
    if asleep > 0.6 and step > 200e-6 and workers >= 2 * len(history):
        message = f"step takes {duration(step)}, and is asleep for {asleep:.0%} of that."
        yield Suspicion(Finding("waits_on_io", message, more_workers(workers, workers)), 0, "step")


def more_workers(workers: int, num_envs: int) -> str:
    return f"Sleeping needs no core, so run more workers than cores: workers={workers}, num_envs={num_envs}."


Check = Callable[[History], Iterator[Suspicion]]
OF_ENVS: list[Check] = [step_time_grows, slow_reset, straggler, heavy_info, waits_on_io]
OF_PROCESSES: list[Check] = [memory_grows, too_many_threads]
"""These mean nothing where the envs share the learner's process."""
