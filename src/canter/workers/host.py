"""What lives in a worker, and the requests that any worker serves."""

import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from canter.data.group import Group
from canter.data.ragged import Array
from canter.envs.block import GAUGES, Block, Description
from canter.envs.build import Factory, build_block
from canter.envs.frame import Frame, Plan
from canter.workers.memory import Carver


class Floor(NamedTuple):
    """Everything that decides where each shared array lies."""

    groups: list[Group]
    plan: Plan
    num_envs: int
    workers: int

    def lay_out(self, envs: range, carve: Carver) -> tuple[Array, list[Frame]]:
        """All workers' gauges, and the frames of `envs`."""
        gauges = carve((self.workers, GAUGES), np.float64)
        return gauges, [Frame(group, self.plan, self.num_envs, envs, carve) for group in self.groups]

    @property
    def size(self) -> int:
        carve = Carver()
        self.lay_out(range(self.num_envs), carve)
        return carve.size


class Host:
    """A worker's state. A request is a function of the host and some arguments.

    Args:
        unship: Turns what the crew sent for these envs into their factories.
        map_floor: Gives the pool's shared buffer, given its size.
        own_process: False if the worker runs inside the user's process.

    Attributes:
        resident: Whatever higher layers keep here between requests.
    """

    block: Block

    def __init__(
        self, unship: Callable[[Any], Sequence[Factory]], map_floor: Callable[[int], Any], *, own_process: bool = True
    ) -> None:
        self._unship, self._map_floor, self._own_process = unship, map_floor, own_process
        self.resident: dict[str, Any] = {}

    def build(self, shipped: Any, envs: range, plan: Plan, seeds: Sequence[int] | None) -> list[Description]:
        self.block, descriptions = build_block(self._unship(shipped), envs, plan, seeds, own_process=self._own_process)
        return descriptions

    def attach(self, floor: Floor, worker: int) -> None:
        gauges, frames = floor.lay_out(self.block.indices, Carver(self._map_floor(floor.size)))
        self.block.attach(frames, gauges[worker])

    def step(self) -> list[Any] | None:
        """Steps with the actions that the caller has put in the frames."""
        block = self.block
        # Copies, since an env may keep its action and the caller will overwrite these.
        block.step([{name: cells.copy() for name, cells in frame.action.items()} for frame in block.frames])
        return self.export()

    def step_each(self, actions: list[Any]) -> list[Any] | None:
        self.block.step(actions, are_split=True)
        return self.export()

    def reset(self, requests: Mapping[int, tuple[int | None, Any]]) -> list[Any] | None:
        self.block.reset(requests)
        return self.export()

    def visit(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]], doing: str) -> list[Any]:
        return self.block.visit(function, arguments, doing)

    def export(self) -> list[Any] | None:
        exported = [frame.export() for frame in self.block.frames]
        return exported if any(exported) else None

    def export_all(self) -> list[Any] | None:
        """As `export`, for a caller that may have missed earlier replies."""
        for frame in self.block.frames:
            for table in frame.tables:
                table.export_again()
        return self.export()

    def close(self) -> None:
        if hasattr(self, "block"):
            self.block.close()


class Failure:
    """An exception on its way from a worker to the caller. It arrives with its type, even if it does not pickle."""

    def __init__(self, error: Exception) -> None:
        notes = [*getattr(error, "__notes__", ())]
        error.__notes__ = []
        self.notes = [*notes, "In the worker:\n" + "".join(traceback.format_exception(error)).rstrip()]
        self.kind = type(error) if _travels(type(error)) else RuntimeError
        self.error = error if _travels(error) else None
        self.args = error.args if _travels(error.args) else (str(error),)
        self.attributes = {name: value for name, value in vars(error).items() if _travels(value)}

    def rebuilt(self) -> Exception:
        error = self.error
        if error is None:  # Most often a class whose `__init__` takes other arguments than it passes on.
            error = self.kind.__new__(self.kind)
            vars(error).update(self.attributes)
        error.args, error.__notes__ = self.args, self.notes
        return error


def _travels(value: Any) -> bool:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True
