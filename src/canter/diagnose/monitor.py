"""Checks a run between rounds, and reports each thing that is wrong once."""

import dataclasses
import linecache
import statistics
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic

from canter.data.batch import Batch
from canter.data.timings import Timings
from canter.diagnose import env_checks
from canter.diagnose.data_checks import check_batch
from canter.diagnose.env_checks import Suspicion
from canter.diagnose.findings import Finding
from canter.diagnose.patterns import pattern_findings
from canter.diagnose.profiler import Culprit
from canter.diagnose.task_checks import wrapper_findings
from canter.diagnose.worker_stats import WorkerStats, read_samples, read_stats, start_profile, thread_pools
from canter.profiling.profile import Profile
from canter.workers.backend import InProcessBackend
from canter.workers.pool import WorkerPool

_SECONDS_BETWEEN_LOOKS = 2.0
_MOST_HISTORY = 64
_MOST_COMPILES = 10
_LEAST_LEARNING_SECONDS = 10.0
_MEASURED = {"memory": "what step allocates and keeps comes from", "stall": "one stall was in"}


class Monitor:
    """Makes the findings of a run.

    A suspicion about the envs becomes a finding only if it still holds at the next look, after a profile.

    Attributes:
        history: Each worker's stats at each look.
        profile: Of the envs, as it was when it was last fetched.
        core_wait: The mean of `WorkerStats.core_wait`, at the last look.
        awaiting_line: A finding that holds, and is kept back until the profile has seen a stall.
    """

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._timings = Timings()
        self.profile, self.core_wait = Profile(), 0.0

    def attach(self, pool: WorkerPool, *, shares_process: bool = False) -> None:
        """Starts to watch these workers, in place of any before. `shares_process` says that the caller is one."""
        self._pool = pool
        self._next_look, self._look_seconds = monotonic() + _SECONDS_BETWEEN_LOOKS, 0.0
        shares_process |= isinstance(pool.backend, InProcessBackend)
        self._checks = env_checks.OF_ENVS + ([] if shares_process else env_checks.OF_PROCESSES)
        self.history: list[list[WorkerStats]] = [[] for _ in pool.spans]
        self.awaiting_line: list[Finding] = []
        self._suspected: dict[str, Suspicion] = {}
        self._has_seen_wrappers = False

    def after_round(self, batches: Sequence[Batch], timings: Timings, compiles: int) -> list[Finding]:
        """What is new, given a round of training and the compiles so far."""
        self._timings.add(timings.seconds)
        if monotonic() < self._next_look:
            return self.look_at_wrappers()
        return self.look_at_wrappers() + self.look(batches) + self.only_new(_check_training(self._timings, compiles))

    def seconds_until_look(self) -> float:
        return self._next_look - monotonic()

    def look_at_profile(self, env_share: float = 1.0, deadline: float | None = None) -> list[Finding]:
        """Fetches the profile, and returns what is new in it. `env_share` is the envs' part of the run's time."""
        self._pool.send_all(requests := dict.fromkeys(range(len(self.history)), (read_samples,)))
        samples, waits = zip(*self._pool.receive_all(requests, deadline).values(), strict=True)
        if any(one.traced for one in samples):  # Envs that have just been opened again have no samples yet.
            self.profile, self.core_wait = Profile(samples), statistics.fmean(waits)
        return self.only_new(pattern_findings(self.profile, env_share))

    def look_at_wrappers(self) -> list[Finding]:
        if self._has_seen_wrappers:
            return []
        self._has_seen_wrappers, requests = True, dict.fromkeys(range(len(self.history)), (wrapper_findings,))
        return self.only_new(finding for found in self._pool.ask(requests).values() for finding in found)

    def look(self, batches: Sequence[Batch]) -> list[Finding]:
        """What is new about the envs. The workers must be idle."""
        start = monotonic()
        replies = self._pool.ask(dict.fromkeys(range(len(self.history)), (read_stats,)))
        for stats, now in zip(self.history, replies.values(), strict=True):
            if stats and now.steps < stats[-1].steps:  # It has been restarted.
                stats.clear()
            if len(stats) == _MOST_HISTORY:  # Thinned, so that it spans the whole run and a slow leak shows.
                del stats[1::2]
            stats.append(now)
        self.core_wait = statistics.fmean(now.core_wait for now in replies.values())
        suspected, self._suspected = self._suspected, {}
        found, self.awaiting_line = [], []
        for suspicion in (one for check in self._checks for one in check(self.history)):
            kind = suspicion.finding.kind
            if kind in suspected and self._awaits_stall(suspected[kind]):
                self._suspected[kind], self.awaiting_line = suspected[kind], [suspicion.finding]
            elif kind in suspected and (line := self._culprit(suspected[kind])) and line.is_rendering:
                self._said.add(kind)  # A frame rate makes steps uneven. The profile has the finding for that.
            elif kind in suspected:
                found.append(self._completed(suspicion.finding, suspected[kind]))
            elif kind not in self._said and kind not in self._suspected:
                self._pursue(suspicion)
        # Looking takes at most a hundredth of the time. One slow look does not count: the first has imports to do.
        before, self._look_seconds = self._look_seconds, monotonic() - start
        pause = _SECONDS_BETWEEN_LOOKS / (4 if self._suspected else 1)
        self._next_look = start + max(pause, 100 * min(before, self._look_seconds))
        return self.look_at_data(batches) + self.only_new(found)

    def look_at_data(self, batches: Sequence[Batch]) -> list[Finding]:
        return self.only_new(finding for batch in batches for finding in check_batch(batch))

    @property
    def has_suspicions(self) -> bool:
        return bool(self._suspected)

    def _awaits_stall(self, pursued: Suspicion) -> bool:
        return pursued.measure == "stall" and self.history[pursued.worker][-1].awaits_stall

    def _pursue(self, suspicion: Suspicion) -> None:
        if suspicion.call:
            if any(other.call and other.worker == suspicion.worker for other in self._suspected.values()):
                return  # One profile at a time. This one comes up again.
            self._pool.ask({suspicion.worker: (start_profile, suspicion.call, suspicion.measure)})
        self._suspected[suspicion.finding.kind] = suspicion

    def _completed(self, finding: Finding, pursued: Suspicion) -> Finding:
        if finding.kind == "too_many_threads" and (pools := self._pool.ask({0: (thread_pools,)})[0]):
            return dataclasses.replace(finding, message=f"{finding.message} Thread pools: {', '.join(pools)}.")
        if not (line := self._culprit(pursued)):
            return finding
        what = _MEASURED.get(pursued.measure, f"{pursued.call}'s time is in")
        text = linecache.getline(line.file, line.line).strip()
        message = f"{finding.message} {line.share:.0%} of {what} {f'`{text}`' if text else 'that line'}."
        return dataclasses.replace(finding, message=message, where=f"{line.file}:{line.line}")

    def _culprit(self, pursued: Suspicion) -> Culprit | None:
        return self.history[pursued.worker][-1].line if pursued.call else None

    def only_new(self, findings: Iterable[Finding]) -> list[Finding]:
        """Those of a kind that has not been reported before."""
        new = []
        for finding in findings:
            # There are many ways to break the contract, and each has its own advice.
            key = finding.kind + finding.advice * (finding.kind == "contract")
            if key not in self._said:
                self._said.add(key)
                new.append(finding)
        return new


def _check_training(timings: Timings, compiles: int) -> Iterator[Finding]:
    seconds, shares = timings.seconds, timings.shares
    if seconds["callbacks"] > 2 and shares["callbacks"] > 0.25:
        message = f"Callbacks have taken {seconds['callbacks']:.1f} s, {shares['callbacks']:.0%} of the run."
        yield Finding(
            "slow_callback", message, "They run after every round. Do slow work only every so many progress.rounds."
        )
    if compiles > _MOST_COMPILES or (compiles > 3 and shares["compiling"] > 0.5):
        message = f"The update has been compiled {compiles} times, in {seconds['compiling']:.0f} s."
        advice = "The sizes of sets, or of policies' shares of the rows, keep changing. Longer rollouts even them out."
        yield Finding("repeated_compiles", message, advice)
    if seconds["learning"] > _LEAST_LEARNING_SECONDS and shares["learning"] > 0.7:
        message = f"Learning takes {shares['learning']:.0%} of the time, and the env {shares['env_step']:.0%}."
        advice = "To go faster, use fewer epochs or updates, larger minibatches, a smaller network or a GPU."
        yield Finding("slow_learner", message, advice)
