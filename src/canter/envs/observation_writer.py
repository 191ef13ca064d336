"""Builds the one function that stores what an env shows: its observation, mask and info."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.data.group import INFO, MASK, MASK_KEY, NUMBER, Agent, Group, MaskSource, flat_mask, mask_size
from canter.data.infos import as_info, as_number
from canter.data.ragged import Array
from canter.envs import attributes
from canter.envs.buffers import BatchConfig, StepBuffers
from canter.errors import ContractError, UsageError

ObservationWriter = Callable[[int, Any, Any], None]
"""Takes a column, an observation and an info."""

MASK_METHOD = "action_masks"
_IMMUTABLE, _FLOATS = (float, int, str, np.number, np.bool_), {float, np.float64}


def find_mask(group: Group, first_infos: Iterable[Any], has_method: bool) -> MaskSource | None:
    """Where an env that has just been reset keeps its action mask."""
    if not group.has_choices:
        return None
    source: MaskSource | None = "method" if has_method else None
    if isinstance(group.obs.space, spaces.Dict) and MASK_KEY in group.obs.space.spaces:
        source = "observation"
    elif has_mask(first_infos):
        source = "info"
    if source and mask_size(group.action) is None:
        raise UsageError(
            f"The env has an action mask, but its actions are partly continuous: {group.action.space}. "
            "Make them all discrete, or pass masks=False to ignore the mask."
        )
    return source


def has_mask(infos: Iterable[Any]) -> bool:
    return any(hasattr(info, "keys") and MASK_KEY in info for info in infos)


def observation_writer(
    buffers: StepBuffers, config: BatchConfig, envs: Sequence[Any], *, final: bool
) -> ObservationWriter:
    """Writes into the buffers' inputs or, for the last observation of an episode, into their finals."""
    cells = buffers.finals if final else buffers.inputs
    write_obs = buffers.group.obs.writer(cells)
    if config.infos:
        write_info, is_filled = buffers.tables[final].write, buffers.tables[final].form_numbers

        def observe_with_info(column: int, obs: Any, info: Any) -> None:
            write_obs(column, obs)
            if type(info) is not dict:
                info = as_info(info)
            if info or is_filled[column]:
                write_info(column, info)

        return observe_with_info

    extras = []
    if MASK in cells:
        extras.append(_mask_writer(buffers, envs, final))
    if INFO in cells and (final or not config.final_infos_only):
        extras.append(info_writer(cells[INFO], config.info_keys, final))
    if config.number_keys:
        extras.append(number_writer(cells, config.number_keys))

    def observe(column: int, obs: Any, info: Any) -> None:
        write_obs(column, obs)
        for extra in extras:
            extra(column, obs, info)

    return observe if extras else write_obs


class _IncompleteInfo(dict[str, Any]):
    def __init__(self, kept: Mapping[str, Any], all_keys: list[str]) -> None:
        super().__init__(kept)
        self.all_keys = all_keys


def with_all_keys(kept: dict[str, Any], keys: Sequence[str], all_keys: Iterable[Any]) -> dict[str, Any]:
    """An episode's last info. If it lacks one of `keys`, it also has the attribute `all_keys`, for a warning."""
    if len(kept) == len(keys):
        return kept
    return _IncompleteInfo(kept, [key for key in all_keys if isinstance(key, str)])


def _own(value: Any) -> Any:
    return value if isinstance(value, _IMMUTABLE) else copy.deepcopy(value)


def info_writer(cells: Any, keys: tuple[str, ...], final: bool) -> ObservationWriter:
    def observe(column: int, obs: Any, info: Any) -> None:
        info = info if type(info) is dict else as_info(info)
        cells[column] = kept = {}
        for key in keys:
            if key in info:
                value = info[key]
                # A NumPy scalar is slower to pickle than the equal Python float.
                kept[key] = float(value) if type(value) in _FLOATS else _own(value)

    def observe_final(column: int, obs: Any, info: Any) -> None:
        observe(column, obs, info)
        cells[column] = with_all_keys(cells[column], keys, as_info(info))

    return observe_final if final else observe


def number_writer(cells: Mapping[str, Array], keys: Sequence[str]) -> ObservationWriter:
    columns = [(key, cells[NUMBER + key].data) for key in keys]

    def observe(column: int, obs: Any, info: Any) -> None:
        info = info if type(info) is dict else as_info(info)
        for key, numbers in columns:
            value = info.get(key)
            numbers[column] = value if isinstance(value, float) else as_number(value)  # type: ignore[call-overload]

    return observe


def _mask_method(env: Any, agent: Agent) -> Callable[[], Any]:
    """An array or a property is read afresh each time, since the env may replace it."""
    found = attributes.get(env, MASK_METHOD)
    method = found if callable(found) else partial(attributes.get, env, MASK_METHOD)
    if isinstance(env, gymnasium.Env):
        return method
    if inspect.signature(method).parameters:  # In a PettingZoo env it may take the agent, or give a mask for each.
        return partial(method, agent)
    return lambda: masks[agent] if isinstance(masks := method(), Mapping) and agent in masks else masks


def mask_of(env: Any, agent: Agent, obs: Any, info: Any) -> Array | None:
    """For code that steps a PettingZoo env itself: the agent's mask, from wherever the env keeps it."""
    for holder in (obs, info):
        if isinstance(holder, Mapping) and MASK_KEY in holder:
            return flat_mask(holder[MASK_KEY])
    return None if attributes.holder(env, MASK_METHOD) is None else flat_mask(_mask_method(env, agent)())


def _mask_writer(buffers: StepBuffers, envs: Sequence[Any], final: bool) -> ObservationWriter:
    masks = (buffers.finals if final else buffers.inputs)[MASK]
    source, shape, keys = buffers.group.mask_source, masks.shape[1:], buffers.group.action.space
    methods = [_mask_method(env, agent) for env in envs for agent in buffers.group.agents if source == "method"]
    # In a PettingZoo env, agents that have never been given a mask are free to take any action.
    needs_mask = [not buffers.group.multi_agent] * len(masks)

    def observe(column: int, obs: Any, info: Any) -> None:
        if final and buffers.terminated[column]:
            mask = None  # Nothing follows, and many envs cannot give a mask here.
        elif methods:
            mask = methods[column]()
        else:
            mask = (obs if source == "observation" else as_info(info)).get(MASK_KEY)
        if mask is None and (final or not needs_mask[column]):
            masks[column] = True
            return
        needs_mask[column] = True
        if type(mask) is not np.ndarray or mask.shape != shape:
            if mask is None:
                raise ContractError(f"{MASK_KEY} is missing from the {source}, though it was there before")
            mask = flat_mask(mask, keys)
            if mask.shape != shape:
                raise ContractError(
                    f"{MASK_KEY}: expected {shape[0]} entries, one per choice, got {len(mask)}. "
                    "If it is not an action mask, pass masks=False"
                )
        masks[column] = mask

    return observe
