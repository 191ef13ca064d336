"""Takes env factories to other processes, with one copy of their large arrays, and the script's registrations."""

import contextlib
import dataclasses
import io
import marshal
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from types import CodeType
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from canter.data.ragged import Array
from canter.envs.build import Factory
from canter.errors import UsageError

_LARGE_TABLE = 1 << 20


class PickledFactories:
    """Pickled factories, less their large arrays, DataFrames' included.

    Attributes:
        pickles: One per env.
        tables: Every large array, once, however many factories hold it.
        registrations: Gymnasium ids that a fresh interpreter would not know.
    """

    def __init__(self, factories: Sequence[Factory]) -> None:
        self.tables: list[Array] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        pickles: dict[int, bytes] = {}
        for index, factory in enumerate(factories):
            if id(factory) not in pickles:
                pickles[id(factory)] = self._pickle(factory, index)
        self.pickles = [pickles[id(factory)] for factory in factories]
        self.registrations = _registrations()

    def _pickle(self, factory: Factory, index: int) -> bytes:
        try:
            return pickle_without_tables(factory, self._table_number, _LARGE_TABLE)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise UsageError(
                f"The factory of env {index} cannot be sent to a worker: {error}. "
                "Open files, locks and connections inside the factory, or set workers=0."
            ) from error

    def _table_number(self, array: Array) -> int:
        key = (array.ctypes.data, array.shape, array.strides, array.dtype)
        if key not in self._numbers:
            self._numbers[key] = len(self.tables)
            self.tables.append(array)
        return self._numbers[key]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        """cloudpickle would drop the name of a script's file, which profiles and tracebacks need."""
        return (marshal.loads, (marshal.dumps(obj),)) if type(obj) is CodeType else super().reducer_override(obj)


def pickle_without_tables(value: Any, number: Callable[[Array], int], least_bytes: int) -> bytes:
    """Each array of at least `least_bytes` is replaced by its `number`."""

    class Pickler(_Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            is_table = type(obj) in (np.ndarray, np.memmap) and obj.nbytes >= least_bytes and not obj.dtype.hasobject
            return number(obj) if is_table else None

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def unpickle_with_tables(pickled: bytes, table: Callable[[int], Array]) -> Any:
    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(cache(table))

    return Unpickler(io.BytesIO(pickled)).load()


def _registrations() -> list[bytes]:
    pickles = []
    for spec in list(gymnasium.registry.values()):
        entry: Any = spec.entry_point
        module, name = getattr(entry, "__module__", None), getattr(entry, "__name__", "")
        # Another package's class travels by name, so that a worker imports it only if it is used.
        if module not in (None, "__main__") and getattr(sys.modules.get(str(module)), name, None) is entry:
            entry = f"{module}:{name}"
        # An id that cannot travel may be one that this pool never uses. If it does, the worker will say it is unknown.
        with contextlib.suppress(Exception):
            if isinstance(entry, str) and entry.startswith("__main__:"):
                entry = getattr(sys.modules["__main__"], entry.removeprefix("__main__:"))
            _Pickler(file := io.BytesIO()).dump(dataclasses.replace(spec, entry_point=entry, vector_entry_point=None))
            pickles.append(file.getvalue())
    return pickles


def register(registrations: Sequence[bytes]) -> None:
    for pickled in registrations:
        with contextlib.suppress(Exception):
            spec = pickle.loads(pickled)
            known = gymnasium.registry.get(spec.id)
            spec.vector_entry_point = known and known.vector_entry_point
            gymnasium.registry[spec.id] = spec
    # A package registers its ids again when the worker imports it.
    warnings.filterwarnings("ignore", ".*Overriding environment")
