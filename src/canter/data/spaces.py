"""Spaces as plain data, to store them and to compare them."""

from enum import Enum
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.layout import Layout, Space
from canter.errors import UsageError


def to_json(space: Space, *, bounds: bool = True, stored: bool = False) -> dict[str, Any]:
    """Of a space that no network reads, only the name of its class is kept.

    Args:
        stored: Whether `from_json` will read it. Otherwise it only serves for comparing.
    """
    inner = partial(to_json, bounds=bounds, stored=stored)
    if isinstance(space, spaces.Dict):
        items = [[plain_key(key, stored), inner(part)] for key, part in space.spaces.items()]
        for item, key in zip(items, space.spaces, strict=True):
            if stored and repr(key) != repr(item[0]):
                item.append(repr(key))
        return {"type": "Dict", "spaces": items}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": list(map(inner, space.spaces))}
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "space": inner(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else inner(space.edge_space)
        return {"type": "Graph", "nodes": inner(space.node_space), "edges": edges}
    if isinstance(space, spaces.Box):
        box = {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype)}
        return box | {"low": _bound(space.low), "high": _bound(space.high)} if bounds else box
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiDiscrete):
        counts = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **counts, "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    return {"type": "Other", "name": space.name if isinstance(space, _Other) else type(space).__name__}


def from_json(data: dict[str, Any]) -> Space:
    match data["type"]:
        case "Dict":
            return spaces.Dict([(read_key(key, *text), from_json(part)) for key, part, *text in data["spaces"]])
        case "Tuple":
            return spaces.Tuple([from_json(part) for part in data["spaces"]])
        case "Sequence":
            return spaces.Sequence(from_json(data["space"]), stack=data["stack"])
        case "Graph":
            nodes, edges = (data[part] and from_json(data[part]) for part in ("nodes", "edges"))
            return spaces.Graph(nodes, edges)
        case "Box":
            low, high = (np.array(data[end], data["dtype"]) for end in ("low", "high"))
            shape = tuple(data["shape"])
            return spaces.Box(np.broadcast_to(low, shape), np.broadcast_to(high, shape), shape, data["dtype"])
        case "Discrete":
            dtype = {} if data["dtype"] == "int64" else {"dtype": data["dtype"]}  # Gymnasium 1.1 takes none.
            return spaces.Discrete(data["n"], start=data["start"], **dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
    return _Other(data["name"])


def same_form(one: Space, other: Space) -> bool:
    """Whether values of the two spaces fill the same arrays and mean the same, whatever a `Box`'s bounds."""
    return to_json(one, bounds=False) == to_json(other, bounds=False)


def first_difference(one: Space, other: Space, name: str) -> str:
    """A sentence on the first field in which two nested spaces differ in form, or nothing if they are not nested."""
    ours, theirs = ({leaf.name: leaf.space for leaf in Layout(space, name).leaves} for space in (one, other))
    for field in ours | theirs:
        if field not in ours or field not in theirs:
            return f" Only the {'first' if field in ours else 'second'} has {field}."
        if field != name and not same_form(ours[field], theirs[field]):
            return f" They differ in {field}."
    return ""


def plain_key(key: Any, stored: bool = False) -> Any:
    """A key of a `Dict` as what JSON can hold, with the same hash."""
    if isinstance(key, _Key):
        return key.plain
    if isinstance(key, tuple | list):
        return tuple(plain_key(part, stored) for part in key)
    if isinstance(key, Enum):
        return key.value if isinstance(key, int | str) else key.name
    if isinstance(key, np.generic):
        return key.item()
    if stored and not isinstance(key, str | int | float | None):
        raise UsageError(f"The Dict key {key!r} cannot be stored. Use strings, numbers, enums or tuples of them.")
    return key


def read_key(plain: Any, text: str | None = None) -> Any:
    plain = tuple(map(read_key, plain)) if isinstance(plain, list) else plain
    return plain if text is None else _Key(plain, text)


class _Key:
    """Stands in for a stored key that is code, such as an enum's member. It finds the same entry in a dict."""

    def __init__(self, plain: Any, text: str) -> None:
        self.plain, self._text = plain, text

    def __eq__(self, other: object) -> bool:
        return bool(self.plain == plain_key(other))

    def __hash__(self) -> int:
        return hash(self.plain)

    def __repr__(self) -> str:
        return self._text


def _bound(values: Any) -> Any:
    """One number if all are alike. Infinities are strings, since JSON has none."""
    plain = values.astype(object)
    plain[np.isposinf(values)], plain[np.isneginf(values)] = "inf", "-inf"
    return plain.flat[0] if values.size and (values == values.flat[0]).all() else plain.tolist()


class _Other(spaces.Space[Any]):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def __repr__(self) -> str:
        return self.name
