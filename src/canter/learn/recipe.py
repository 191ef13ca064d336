"""All that decides what an update computes, so that runs can share one that is compiled."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from canter.data.group import Group
from canter.data.layout import Space
from canter.learn.catalogue import traced_settings
from canter.learn.interface.algorithm import Algorithm
from canter.nets.model import Model
from canter.nets.network import Network

_OF_THE_HOST = "warmup_steps", "buffer_size"  # The update never sees these.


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
    is_paired: bool

    @classmethod
    def of(
        cls,
        algorithm: Algorithm,
        model: Model,
        group: Group,
        critic_fields: Space | None,
        columns: int,
        devices: Any,
        is_paired: bool,
    ) -> Self:
        traced = traced_settings(algorithm)
        fixed = {name: value for name, value in vars(algorithm).items() if name not in (*traced, *_OF_THE_HOST)}
        spaces = model.observation_space, model.action.space, critic_fields, group.state_space
        options = model.options | {"mask_source": group.mask_source}
        return cls(type(algorithm), fixed, traced, model.network, options, spaces, columns, devices, is_paired)
