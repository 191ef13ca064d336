"""An extension's state as JSON and tensors, and back. Nothing is pickled."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from canter.data.ragged import Array
from canter.errors import UsageError

PREFIX = "extensions/"
_COLLECTIONS = {"$tuple": tuple, "$set": set}


def packed(value: Any, tensors: dict[str, Array], where: str) -> Any:
    """The value as JSON. Its arrays are added to `tensors`, and what JSON lacks is marked by a key with a `$`.

    Raises:
        UsageError: If it holds anything but numbers, text, bytes, arrays, None, and lists, tuples, sets and dicts.
    """
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, Mapping):
        pairs = [(key, packed(one, tensors, f"{where}[{key!r}]")) for key, one in value.items()]
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return dict(pairs)
        return {"$dict": [[packed(key, tensors, where), one] for key, one in pairs]}
    if isinstance(value, list | deque | tuple | set):
        items = [packed(one, tensors, where) for one in value]
        return next(({mark: items} for mark, kind in _COLLECTIONS.items() if isinstance(value, kind)), items)
    if hasattr(value, "__array__") and (array := np.array(value)).dtype.kind in "biuf":
        tensors[name := f"{PREFIX}{len(tensors)}"] = array
        return {"$array": name}
    raise UsageError(f"{where} is a {type(value).__name__}. State may hold only numbers, text and arrays of numbers.")


def unpacked(value: Any, tensor: Callable[[str], Array]) -> Any:
    if isinstance(value, list):
        return [unpacked(one, tensor) for one in value]
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("$float", text)]:
            return float(text)
        case [("$bytes", text)]:
            return bytes.fromhex(text)
        case [("$array", name)]:
            return np.array(tensor(name))
        case [("$dict", pairs)]:
            return dict(unpacked(pairs, tensor))
        case [(mark, items)] if mark in _COLLECTIONS:
            return _COLLECTIONS[mark](unpacked(items, tensor))
    return {key: unpacked(one, tensor) for key, one in value.items()}
