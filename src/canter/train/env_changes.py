"""What `set_attr` and `call` have done to the training envs, so that new copies of them can be brought into line."""

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from canter.envs import attributes
from canter.store.checkpoint import Checkpoint
from canter.store.env_record import describe_env, describe_kwargs, same_source
from canter.store.header import Attributes
from canter.store.run import Run
from canter.workers.pool import WorkerPool

_MOST_NUMBERS_STORED = 100_000


class _Change(NamedTuple):
    """`function(env, key, value)` makes it, and making it twice is as making it once."""

    function: Callable[..., None]
    name: str
    value: Any


class EnvChanges:
    """Attributes can be set again, and so can what a setter such as `set_level` was given.

    No other call is repeated, since it may write a file or add to a count.

    Attributes:
        version: Rises with each change that can be made again.
        unrepeatable: The other methods that were called with arguments, each with whether it returned nothing, as one
            that changes its env mostly does.
        forgotten: The attributes and methods of a stored run that its checkpoint could not hold.
    """

    def __init__(self) -> None:
        self._changes: dict[str, _Change] = {}
        self.version = 0
        self.unrepeatable: dict[str, bool] = {}
        self.forgotten: list[str] = []

    @classmethod
    def recall(cls, checkpoint: Checkpoint, run: Run) -> Self:
        """Those of a stored run, unless it goes on in another env, or with a new keyword of the same name."""
        changes, header = cls(), checkpoint.header
        with checkpoint.reading():
            stored, env = header["attributes"], describe_env(run.env, run.env_kwargs)
            values = {name: ast.literal_eval(text) for name, text in stored["literals"].items() if text is not None}
            values |= {name: np.array(cells, dtype) for name, (dtype, cells) in stored["arrays"].items()}
            for name, value in values.items() if same_source(header["env"], env) else ():
                if env["kwargs"].get(name) == header["env"]["kwargs"].get(name):
                    changes.note_attribute(name, value)
            lost = [*stored["literals"], *stored["arrays"], *map(str, stored["calls"])]
            changes.forget([name for name in lost if name not in changes.attributes])
        return changes

    def forget(self, names: Sequence[str]) -> None:
        self.forgotten = list(names)

    @property
    def attributes(self) -> dict[str, Any]:
        return {key: change.value for key, change in self._changes.items() if change.function is attributes.put}

    @property
    def may_have_changed_task(self) -> list[str]:
        """The methods whose calls a new env would lack, and which may well have changed the task."""
        return [name for name, returned_nothing in self.unrepeatable.items() if returned_nothing]

    def note_attribute(self, name: str, value: Any) -> None:
        self._note(name, _Change(attributes.put, name, value))

    def note_call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], results: Sequence[Any]) -> None:
        if not (args or kwargs) or name.startswith(("get_", "has_")):
            return
        if not name.startswith("set_"):
            self.unrepeatable[name] = all(result is None for result in results)
            return
        # A later call replaces one that set the same thing, as `set_wrapper_attr("level", 3)` does.
        target = [*(args[:1] if len(args) > 1 and isinstance(args[0], str | int) else ()), *sorted(kwargs)]
        self._note(f"{name}({target})", _Change(attributes.call_again, name, (name, args, dict(kwargs))))

    def _note(self, key: str, change: _Change) -> None:
        before = self._changes.pop(key, None)
        texts = describe_kwargs({"before": before and before.value, "now": change.value})
        self.version += before is None or texts["now"] is None or texts["before"] != texts["now"]
        self._changes[key] = change
        self.forgotten = [name for name in self.forgotten if name != change.name]

    def apply(self, pool: WorkerPool) -> None:
        """Makes the changes in all of a pool's envs."""
        for key, change in self._changes.items():
            pool.configure(change.function, key, dict.fromkeys(range(pool.num_envs), change.value))

    def remember_in(self, pool: WorkerPool) -> None:
        """For a pool whose envs have had the changes: it makes them again in any worker that it rebuilds."""
        for key, change in self._changes.items():
            pool.remember(change.function, key, dict.fromkeys(range(pool.num_envs), change.value))

    def stored(self) -> Attributes:
        """Only the names of calls are stored, since opening a run must not run code that it names."""
        values = self.attributes
        arrays = {
            name: (value.dtype.name, value.tolist())
            for name, value in values.items()
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= _MOST_NUMBERS_STORED
            if np.isfinite(value).all()
        }
        literals = describe_kwargs({name: value for name, value in values.items() if name not in arrays})
        calls = [change.name for key, change in self._changes.items() if key not in values]
        return {"literals": literals, "arrays": arrays, "calls": sorted({*calls, *self.may_have_changed_task})}
