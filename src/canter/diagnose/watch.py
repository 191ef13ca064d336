"""Timings, a profile and findings for those who step canter's envs from a learner of their own."""

import contextlib
import logging
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from canter.diagnose.findings import Finding
from canter.diagnose.monitor import Monitor
from canter.profiling.profile import Line
from canter.workers.pool import WorkerPool

log = logging.getLogger("canter")

_SECONDS_FOR_LAST_LOOK = 1.0


class Watch:
    """Looks at a pool's envs now and then, between the caller's calls.

    Args:
        free_workers: Makes the workers ready for a request, if it can, and returns whether they are.
        shares_process: Whether some of the envs are in the caller's process.

    Attributes:
        due: The time, by `perf_counter`, from which `look` has something to do.
        began: When the first step was asked for.
    """

    def __init__(self, pool: WorkerPool, free_workers: Callable[[], bool], shares_process: bool) -> None:
        self._pool, self._free_workers, self.monitor = pool, free_workers, Monitor()
        self.monitor.attach(pool, shares_process=shares_process)
        self.findings: list[Finding] = []
        self.due = 0.0
        self.began: float | None = None
        self._ended: float | None = None

    def look(self, start: float) -> None:
        """`start` is when the caller's present call began."""
        self.began = self.began or start
        if self.monitor.seconds_until_look() <= 0 and self._free_workers():
            for finding in (found := self.monitor.look([])):
                if finding.kind == "step_time_grows":
                    log.warning("%s", finding)
            self.findings += found
        self.due = time.perf_counter() + self.monitor.seconds_until_look()

    def refresh(self, deadline: float | None = None) -> None:
        """Fetches the profile. If the workers are busy or closed, the last one stands."""
        if self.began and not self._pool.closed and self._free_workers():
            self.findings += self.monitor.look_at_profile(deadline=deadline)

    def close(self, are_workers_idle: bool) -> None:
        """Keeps a last profile, unless fetching it could delay or disturb the closing."""
        self._ended = self._ended or time.perf_counter()
        if are_workers_idle and not self._pool.may_restart:
            with contextlib.suppress(Exception):
                self.refresh(time.monotonic() + _SECONDS_FOR_LAST_LOOK)

    def shares(self, seconds: Mapping[str, float]) -> dict[str, float]:
        """From the seconds of `env`, `waiting` and `canter`. All other time since the first step is the caller's."""
        total = (self._ended or time.perf_counter()) - self.began if self.began else 0.0
        total, lost = max(total, sum(seconds.values())), seconds["env"] * self.monitor.core_wait
        spent = {**seconds, "env": seconds["env"] - lost, "waiting": seconds["waiting"] + lost}
        return {name: part / (total or 1.0) for name, part in (spent | {"caller": total - sum(spent.values())}).items()}


def weakly(method: Callable[[], bool]) -> Callable[[], bool]:
    """Envs that nobody holds must end their workers at once, so their watch does not hold them either."""
    reference = weakref.WeakMethod(method)
    return lambda: bool((alive := reference()) and alive())


class Watched(ABC):
    """What `VectorEnv`, `sb3.VecEnv` and `Collector` tell of where their time goes."""

    _watch: Watch

    @property
    def time_shares(self) -> dict[str, float]:
        """The parts of the time since the first step that went to the `env`, `waiting`, `canter` and the `caller`.

        `waiting` is for messages, for the slowest worker and for a busy core. `caller` is your own code.
        """
        return self._watch.shares(self._seconds())

    @property
    def profile(self) -> list[Line]:
        """The env's costliest lines so far, each with its `share` of the env's time."""
        self._watch.refresh()
        return self._watch.monitor.profile.lines

    @property
    def findings(self) -> list[Finding]:
        """What has been found to slow the envs so far."""
        self._watch.refresh()
        return list(self._watch.findings)

    @abstractmethod
    def _seconds(self) -> dict[str, float]:
        """Those of `env`, `waiting` and `canter`."""
