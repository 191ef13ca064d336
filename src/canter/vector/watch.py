"""Where a vector env's time goes."""

from collections.abc import Callable
from time import perf_counter

from canter.diagnose.watch import Watch
from canter.vector.core import VectorCore


class VectorWatch(Watch):
    """The vector env tells it of each call that steps or resets."""

    def __init__(self, core: VectorCore, free_workers: Callable[[], bool], shares_process: bool) -> None:
        super().__init__(core.pool, free_workers, shares_process)
        self._env_seconds = core.lockstep.env_seconds
        self._inside = self._waited = 0.0

    def count_sending(self, start: float) -> None:
        """For a call that began then, and has left the workers busy."""
        self._inside += perf_counter() - start
        self.began = self.began or start

    def count(self, start: float, waiting_from: float, waiting_to: float) -> None:
        """For a call that began at `start`, and has waited for the workers between the other two times."""
        self._waited += waiting_to - waiting_from
        if waiting_to > self.due:
            self.look(start)
        self._inside += perf_counter() - start

    def seconds(self) -> dict[str, float]:
        """What the envs do while the caller is busy too takes none of its time, so it is not counted."""
        env = min(sum(self._env_seconds()), self._waited)
        return {"env": env, "waiting": self._waited - env, "canter": self._inside - self._waited}
