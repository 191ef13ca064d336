"""Builds the one function that stores what an env shows: its observation, mask and info."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.group import INFO, MASK, MASK_KEY, Group, MaskSource, flat_mask, mask_size
from canter.envs.frame import Frame, Plan
from canter.errors import ContractError

Observer = Callable[[int, Any, Any], None]
"""Takes a column, an observation and an info."""

_MASK_METHOD = "action_masks"
_IMMUTABLE = (float, int, str, np.number, np.bool_)


def find_mask(group: Group, env: Any, first_infos: Iterable[Any]) -> MaskSource | None:
    """Where an env that has just been reset keeps its action mask."""
    if mask_size(group.action) is None:
        return None
    if isinstance(group.obs.space, spaces.Dict) and MASK_KEY in group.obs.space.spaces:
        return "observation"
    if any(isinstance(info, dict) and MASK_KEY in info for info in first_infos):
        return "info"
    return "method" if not group.take_turns and env.has_wrapper_attr(_MASK_METHOD) else None


def observer(frame: Frame, plan: Plan, envs: Sequence[Any], *, final: bool) -> Observer:
    """Writes into the frame's inputs or, for the last observation of an episode, into its finals."""
    cells = frame.finals if final else frame.inputs
    write_obs = frame.group.obs.writer(cells)
    if plan.infos:
        write_info, is_filled = frame.tables[final].write, frame.tables[final].form_numbers

        def observe_with_info(column: int, obs: Any, info: Any) -> None:
            write_obs(column, obs)
            if info or is_filled[column]:
                write_info(column, info)

        return observe_with_info

    extras = []
    if MASK in cells:
        extras.append(_mask_observer(frame, envs, final))
    if INFO in cells:
        extras.append(_info_observer(cells[INFO], plan.info_keys))

    def observe(column: int, obs: Any, info: Any) -> None:
        write_obs(column, obs)
        for extra in extras:
            extra(column, obs, info)

    return observe if extras else write_obs


def _info_observer(cells: Any, keys: tuple[str, ...]) -> Observer:
    def observe(column: int, obs: Any, info: Any) -> None:
        kept = [(key, info[key]) for key in keys if key in info]
        cells[column] = {key: value if isinstance(value, _IMMUTABLE) else copy.deepcopy(value) for key, value in kept}

    return observe


def _mask_observer(frame: Frame, envs: Sequence[Any], final: bool) -> Observer:
    masks = (frame.finals if final else frame.inputs)[MASK]
    source, shape, keys = frame.group.mask_source, masks.shape[1:], frame.group.action.space
    methods = [env.get_wrapper_attr(_MASK_METHOD) for env in envs if source == "method"]

    def observe(column: int, obs: Any, info: Any) -> None:
        if final and frame.terminated[column]:
            mask = None  # Nothing follows, and many envs cannot give a mask here.
        elif methods:
            mask = methods[column]()
        else:
            mask = (obs if source == "observation" else info).get(MASK_KEY)
        if mask is None and final:
            masks[column] = True
            return
        if type(mask) is not np.ndarray or mask.shape != shape:
            if mask is None:
                raise ContractError(f"{MASK_KEY} is missing from the {source}, though the first reset had one")
            mask = flat_mask(mask, keys)
            if mask.shape != shape:
                raise ContractError(
                    f"{MASK_KEY}: expected {shape[0]} entries, one per choice, got {len(mask)}. "
                    "If it is not an action mask, pass masks=False"
                )
        masks[column] = mask

    return observe
