"""What lives in a worker, and the requests that any worker serves."""

import contextlib
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from canter.data.group import Group
from canter.data.ragged import Array
from canter.envs.batched_env import batch_size_of
from canter.envs.buffers import BatchConfig, StepBuffers
from canter.envs.build import Factory, batch_type, closing_on_error, make_envs
from canter.envs.env_batch import CALLS, COUNTERS, EnvBatch, EnvDescription
from canter.envs.global_random import seeded_globals
from canter.workers.shared_memory import Allocator


class SharedLayout(NamedTuple):
    """Everything that decides where each shared array lies."""

    groups: list[Group]
    config: BatchConfig
    num_envs: int
    workers: int

    def lay_out(self, envs: range, allocate: Allocator) -> tuple[Array, list[StepBuffers]]:
        """All workers' counters, and the buffers of `envs`."""
        counters = allocate((self.workers, COUNTERS), np.float64)
        return counters, [StepBuffers(group, self.config, self.num_envs, envs, allocate) for group in self.groups]

    @property
    def size(self) -> int:
        allocate = Allocator()
        self.lay_out(range(self.num_envs), allocate)
        return allocate.size


class _ImportCounter:
    """Counts each new import as an env call, so that loading PyTorch for a policy is not taken for a hang."""

    def __init__(self, counters: Array) -> None:
        self._counters = counters
        self._seen: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        self._counters[CALLS] += name not in self._seen
        self._seen.add(name)


class Worker:
    """A worker's state. A request is a function of the worker and some arguments.

    Args:
        unpickle: Turns what the backend sent for these envs into their factories.
        map_shared: Gives the pool's shared buffer, given its size.
        own_process: False if the worker runs inside the user's process.

    Attributes:
        kept: Whatever higher layers keep here between requests.
    """

    env_batch: EnvBatch

    def __init__(
        self,
        unpickle: Callable[[Any], Sequence[Factory]],
        map_shared: Callable[[int], Any],
        *,
        own_process: bool = True,
    ) -> None:
        self._unpickle_factories, self._map_shared, self.own_process = unpickle, map_shared, own_process
        self._envs: list[Any] = []
        self.kept: dict[str, Any] = {}

    def build(
        self, pickled: Any, envs: range, config: BatchConfig, seeds: Sequence[int] | None
    ) -> list[EnvDescription] | int:
        """Makes the envs and, given `seeds`, resets them.

        If the factory turns out to make a batched env, this keeps it and returns its size, and must be asked again.
        """
        if not self._envs:
            with seeded_globals(seeds[0] if seeds else None, borrowed=not self.own_process):
                self._envs = make_envs(self._unpickle_factories(pickled), envs.start)
        if not config.batch_size and (size := batch_size_of(self._envs[0])):
            return size
        with closing_on_error(self._envs):
            self.env_batch = batch_type(self._envs[0])(self._envs, envs, config, own_process=self.own_process)
            return self.env_batch.describe(seeds)

    def attach(self, layout: SharedLayout, worker: int) -> None:
        counters, group_buffers = layout.lay_out(self.env_batch.indices, Allocator(self._map_shared(layout.size)))
        self.env_batch.attach(group_buffers, counters[worker])
        if layout.config.heartbeat and self.own_process:
            sys.meta_path.insert(0, _ImportCounter(counters[worker]))

    def step(self) -> list[Any] | None:
        """Steps with the actions that the caller has put in the buffers."""
        actions: list[dict[str, Array]] = []
        for buffers in self.env_batch.group_buffers:  # Before Python 3.12, each comprehension costs a call.
            group_actions: dict[str, Array] = {}
            actions.append(group_actions)
            for name, cells in buffers.action.items():
                group_actions[name] = cells.copy()  # An env may keep its action, and the caller will overwrite these.
        self.env_batch.step(actions)
        return self.export()

    def advance(self) -> None:
        """Takes one step of a rollout that the worker's own actors have begun."""
        self.kept["loop"].advance(1)

    def step_each(self, actions: list[Any]) -> list[Any] | None:
        self.env_batch.step(actions, are_split=True)
        return self.export()

    def reset(self, requests: Mapping[int, tuple[int | None, Any]]) -> list[Any] | None:
        self.env_batch.reset(requests)
        return self.export()

    def visit(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]], doing: str) -> list[Any]:
        return self.env_batch.visit(function, arguments, doing)

    def keep_jax_on_cpu(self) -> None:
        """JAX's first call starts every backend, and takes memory on each GPU. An env that has made one keeps it."""
        if self.own_process:
            os.environ["JAX_PLATFORMS"] = "cpu"
            if jax := sys.modules.get("jax"):
                jax.config.update("jax_platforms", "cpu")

    def export(self) -> list[Any] | None:
        for buffers in self.env_batch.group_buffers:
            if buffers.has_unshared():
                return [buffers.export() for buffers in self.env_batch.group_buffers]
        return None

    def export_all(self) -> list[Any] | None:
        """As `export`, for a caller that may have missed earlier replies."""
        for buffers in self.env_batch.group_buffers:
            for table in buffers.tables:
                table.export_again()
        return self.export()

    def close(self) -> None:
        envs, self._envs = self._envs, []
        with contextlib.ExitStack() as stack:  # One that fails to close must not keep the others from saving.
            for env in reversed(envs):
                stack.callback(env.close)


class Failure:
    """An exception on its way from a worker to the caller. It arrives with its type, even if it does not pickle."""

    def __init__(self, error: Exception) -> None:
        notes = [*getattr(error, "__notes__", ())]
        error.__notes__ = []
        self.notes = [*notes, "In the worker:\n" + "".join(traceback.format_exception(error)).rstrip()]
        self.kind = type(error) if _pickles(type(error)) else RuntimeError
        self.error = error if _pickles(error) else None
        self.args = error.args if _pickles(error.args) else (str(error),)
        self.attributes = {name: value for name, value in vars(error).items() if _pickles(value)}

    def rebuilt(self) -> Exception:
        error = self.error
        if error is None:  # Most often a class whose `__init__` takes other arguments than it passes on.
            error = self.kind.__new__(self.kind)
            vars(error).update(self.attributes)
        error.args, error.__notes__ = self.args, self.notes
        return error


def _pickles(value: Any) -> bool:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True
