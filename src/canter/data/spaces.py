"""Spaces as plain data, to store them and to compare them."""

from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.layout import Space


def to_json(space: Space, *, bounds: bool = True) -> dict[str, Any]:
    """Of a space that no network reads, only the name of its class is kept."""
    if isinstance(space, spaces.Dict):
        items = [[key, to_json(part, bounds=bounds)] for key, part in space.spaces.items()]
        return {"type": "Dict", "spaces": items}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [to_json(part, bounds=bounds) for part in space.spaces]}
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "space": to_json(space.feature_space, bounds=bounds), "stack": space.stack}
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
            return spaces.Dict([(key, from_json(part)) for key, part in data["spaces"]])
        case "Tuple":
            return spaces.Tuple([from_json(part) for part in data["spaces"]])
        case "Sequence":
            return spaces.Sequence(from_json(data["space"]), stack=data["stack"])
        case "Box":
            low, high = (np.array(data[end], data["dtype"]) for end in ("low", "high"))
            shape = tuple(data["shape"])
            return spaces.Box(np.broadcast_to(low, shape), np.broadcast_to(high, shape), shape, data["dtype"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
    return _Other(data["name"])


def same_form(one: Space, other: Space) -> bool:
    """Whether values of the two spaces fill the same arrays and mean the same, whatever a `Box`'s bounds."""
    return to_json(one, bounds=False) == to_json(other, bounds=False)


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
