"""From the `workers` setting to a backend."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from canter.envs.build import Factory
from canter.errors import UsageError, require_choice, require_count
from canter.machine import usable_cores
from canter.workers.backend import Backend, InProcessBackend
from canter.workers.local_backend import CallerAndProcesses, LocalBackend


@runtime_checkable
class RemoteWorkers(Protocol):
    """A `workers` setting that puts them on other machines, which share no memory with the caller."""

    @property
    def workers(self) -> int: ...

    def backend(self, factories: Sequence[Factory], workers: int, timeout: float | None) -> Backend: ...


Workers: TypeAlias = int | RemoteWorkers | None


def make_backend(
    factories: Sequence[Factory], workers: Workers, timeout: float | None, restarts: int, step_in_caller: bool
) -> tuple[Backend, int]:
    require_choice("step_in_caller", step_in_caller, (False, True))
    if step_in_caller and (timeout is not None or restarts or isinstance(workers, RemoteWorkers)):
        raise UsageError("timeout, restarts and Ray need every env in a worker, so they cannot go with step_in_caller.")
    if isinstance(workers, RemoteWorkers):
        size = min(workers.workers, len(factories))
        return workers.backend(factories, size, timeout), size
    if workers is not None:
        require_count("workers", workers, 0)
    if workers == 0:
        if timeout is not None or restarts:
            raise UsageError("timeout and restarts need worker processes, so they cannot go with workers=0.")
        return InProcessBackend(factories), 1
    size = min(workers or usable_cores(), len(factories))
    if step_in_caller:
        return CallerAndProcesses(factories, size) if size > 1 else InProcessBackend(factories), size
    return LocalBackend(factories, size, timeout), size
