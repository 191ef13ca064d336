"""All that decides what an update computes, so that runs can share one that is compiled."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from canter.data.group import Group
from canter.data.layout import Space
from canter.data.spaces import to_json
from canter.learn.catalogue import traced_settings
from canter.learn.interface.algorithm import Algorithm
from canter.nets.model import Model
from canter.nets.network import Network


class Recipe(NamedTuple):
    """Populations with equal ones have the same update.

    Attributes:
        fixed: The algorithm's settings, but for the `traced`, which are arguments of the update.
    """

    kind: type[Algorithm]
    fixed: dict[str, Any]
    traced: list[str]
    network: Network
    options: dict[str, Any]
    spaces: tuple[Space | None, ...]
    columns: int
    devices: Sequence[Any]

    @classmethod
    def of(
        cls, algorithm: Algorithm, model: Model, group: Group, critic_fields: Space | None, columns: int, devices: Any
    ) -> Self:
        traced = traced_settings(algorithm)
        fixed = {name: value for name, value in vars(algorithm).items() if name not in traced}
        spaces = model.observation_space, model.action.space, critic_fields, group.state_space
        options = model.options | {"mask_source": group.mask_source}
        return cls(type(algorithm), fixed, traced, model.network, options, spaces, columns, devices)

    def name(self) -> str | None:
        """The same as text. None if any code in the update is the user's, since that can change under the same name."""
        methods = inspect.getmembers(self.kind, inspect.isfunction)
        written = [method.__globals__["__name__"] for name, method in methods if not name.startswith("__")]
        if self.network.encoder is not None or not all(
            name.startswith("canter.") for name in (self.kind.__module__, *written)
        ):
            return None
        spaces = [None if space is None else to_json(space) for space in self.spaces]
        return repr(
            (self.kind, self.fixed, self.traced, self.network, self.options, spaces, self.columns, list(_loaded_code()))
        )


def _loaded_code() -> Iterator[object]:
    """The maths' constants, and where its functions were written. A patched process then shares with no other."""
    for name, module in sorted(sys.modules.copy().items()):
        if name.startswith(("canter.learn.", "canter.nets.")):
            classes = [one for one in vars(module).values() if isinstance(one, type) and one.__module__ == name]
            for key, value in (item for owner in (module, *classes) for item in vars(owner).items()):
                if isinstance(value, int | float):
                    yield key, value
                elif inspect.isfunction(value):
                    yield key, value.__code__.co_filename, value.__code__.co_firstlineno
