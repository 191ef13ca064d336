"""`canter.Ray`. Ray itself is imported only when a pool starts."""

import importlib.util
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from canter.envs.build import Factory
from canter.errors import UsageError, require_between, require_count
from canter.workers.backend import Backend


@dataclass(frozen=True)
class Ray:
    """A `workers` setting: that many Ray actors, each with a batch of envs.

    A Ray session that has already begun is joined and left running. Otherwise canter connects to
    `address`, or starts a local session, and ends that when the last of its pools closes.

    Attributes:
        cpus: What each actor reserves. Less than 1 suits envs that mostly sleep.
        wait: Seconds to wait for the cluster to give that many CPUs, by scaling up if it can.
    """

    workers: int
    address: str | None = None
    _: KW_ONLY
    cpus: float = 1.0
    wait: float = 10.0

    def __post_init__(self) -> None:
        require_count("Ray's workers", self.workers)
        require_between("cpus", self.cpus, 0)
        require_between("wait", self.wait, 0)

    def backend(self, factories: Sequence[Factory], workers: int, timeout: float | None) -> Backend:
        if importlib.util.find_spec("ray") is None:
            raise UsageError("Workers on Ray need a package that is not installed: pip install ray")
        from canter.workers.ray.backend import RayBackend

        return RayBackend(factories, workers, timeout, address=self.address, cpus=self.cpus, wait=self.wait)
