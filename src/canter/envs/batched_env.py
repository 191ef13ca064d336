"""Stepping an env that is a batch already: a Gymnasium `VectorEnv`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from canter.data.group import INFO, IS_STAND_IN, MASK, MASK_KEY, RESETTING, Group, flat_mask
from canter.data.layout import Dense
from canter.data.ragged import Array
from canter.envs import attributes
from canter.envs.contract import STEP_RESULT, call_reset, name_env_in, unpack
from canter.envs.env_batch import Actions, EnvBatch, EnvDescription
from canter.envs.observation_writer import MASK_METHOD, find_mask, number_writer, with_all_keys
from canter.envs.step_timer import Step
from canter.errors import ContractError

_NOBODY = np.zeros(0, np.intp)
_ALL = slice(None)
_FINAL_OBS_KEYS = "final_obs", "final_observation", "terminal_observation"  # Gymnasium's, its earlier one, and SB3's.


def batch_size_of(env: Any) -> int | None:
    """How many envs it steps at once, or None if it is a single env."""
    return int(env.num_envs) if isinstance(env, gymnasium.vector.VectorEnv) else None


class BatchedEnv(EnvBatch):
    """One group of one agent, whose columns all take their step in one call. `envs` holds just that one env.

    Under next-step autoreset, the step after an episode's end only resets. `RESETTING` marks the columns that are about
    to spend a step so, and their rows are left out when a batch is built.
    """

    _resetting: Array = _NOBODY

    def describe(self, seeds: Sequence[int] | None) -> list[EnvDescription]:
        env = self.envs[0]
        # Some envs keep their mode in metadata that all instances of their class share.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode, self._is_mode_named = AutoresetMode(mode or AutoresetMode.NEXT_STEP), mode is not None
        return super().describe(seeds) * len(self.indices)

    def reset(self, requests: Mapping[int, tuple[int | None, Any]], *, seed_globals: bool = True) -> None:
        """Resets them all, as the first is asked."""
        super().reset({0: requests[min(requests)]}, seed_globals=seed_globals)

    def visit(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]], doing: str) -> list[Any]:
        return super().visit(function, {0: arguments[0]} if 0 in arguments else {}, doing)

    def _step(self, steps: list[Step], actions: Any) -> None:
        buffers = self._buffers
        try:
            obs, reward, terminated, truncated, info = unpack(steps[0](actions), *STEP_RESULT)
            for name, cells, values in zip(STEP_RESULT[1:], self._outputs, (reward, terminated, truncated)):  # noqa: B905
                if getattr(values, "shape", None) != cells.shape:
                    values = _column(name, values, len(cells))
                cells[:] = values
            if len(just_reset := self._resetting):
                if not self._is_mode_named:
                    self._require_bare_reset(just_reset)
                buffers.reward[just_reset] = buffers.terminated[just_reset] = buffers.truncated[just_reset] = 0
            ended = (buffers.terminated | buffers.truncated).nonzero()[0]
            buffers.note_ends(ended.tolist(), just_reset)
            self.timer.count_resets(len(ended))
            self._take_in(obs, info, ended)
        except Exception as error:
            name_env_in(error, self.indices[0], "step")
            raise

    def _require_bare_reset(self, columns: Array) -> None:
        """A step that only resets pays nothing and ends nothing. An env whose step does has some other mode."""
        if any(cells[columns].any() for cells in self._outputs):
            raise ContractError(
                "this batched env names no autoreset mode, and the step after an episode's end gave a reward or an end "
                "flag, which a step that only resets does not. Set its metadata['autoreset_mode'] to "
                "AutoresetMode.SAME_STEP if it resets in the step that ends an episode, and otherwise to NEXT_STEP"
            )

    def _take_in_first_end(self, obs: Any, info: Any, ended: Array) -> None:
        """For an env that names no mode. A final observation or info shows that it has already reset."""
        if len(ended):
            has_reset = any(key in info for key in (*_FINAL_OBS_KEYS, "final_info"))
            self._take_in = self._take_in_after_reset if has_reset else self._take_in_before_reset
        (self._take_in if len(ended) else self._take_in_before_reset)(obs, info, ended)

    def _take_in_before_reset(self, obs: Any, info: Any, ended: Array) -> None:
        inputs = self._buffers.inputs
        self._write(inputs, obs, info, _ALL)
        self._copy_to_finals(ended)
        if MASK in inputs:  # The next action is ignored, and the env may allow none.
            inputs[MASK][ended] = True
        inputs[RESETTING][self._resetting] = False
        inputs[RESETTING][ended], self._resetting = True, ended

    def _take_in_and_reset(self, obs: Any, info: Any, ended: Array) -> None:
        buffers = self._buffers
        self._write(buffers.inputs, obs, info, _ALL)
        if len(ended):
            self._copy_to_finals(ended)
            obs, info = self._reset(self.envs[0], None, {"reset_mask": buffers.terminated | buffers.truncated})
            self._write(buffers.inputs, obs, info, ended)

    def _take_in_after_reset(self, obs: Any, info: Any, ended: Array) -> None:
        buffers = self._buffers
        if len(ended):
            self._take_in_finals(info, ended)
        self._write(buffers.inputs, obs, info, _ALL)

    def _take_in_finals(self, info: Any, ended: Array) -> None:
        buffers = self._buffers
        final = next((info[key] for key in _FINAL_OBS_KEYS if info.get(key) is not None), None)
        if final is None:
            self._copy_to_finals(ended)
            if INFO in buffers.finals:
                self._write_infos(buffers.finals, info.get("final_info", info), ended)
        else:
            if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):  # Each is an object.
                for column in ended.tolist():
                    self._write_final(column, final[column])
            else:
                self._write_obs(buffers.finals, final, ended)
            self._write_extras(buffers.finals, None, info.get("final_info", info), ended)
        if IS_STAND_IN in buffers.finals:
            buffers.finals[IS_STAND_IN][ended] = final is None

    def _copy_to_finals(self, ended: Array) -> None:
        for name, finals in self._buffers.finals.items():
            finals[ended] = self._buffers.inputs[name].take(ended, 0)

    def _write(self, cells: dict[str, Array], obs: Any, info: Any, columns: Array | slice) -> None:
        self._write_obs(cells, obs, columns)
        if self._has_extras:
            self._write_extras(cells, obs, info, columns)

    def _write_obs(self, cells: dict[str, Array], obs: Any, columns: Array | slice) -> None:
        size = len(self.indices)
        for leaf in self._buffers.group.obs.leaves:
            values, cell = leaf.pick(obs) if leaf.path else obs, cells[leaf.name]
            if isinstance(leaf, Dense):
                fits = type(values) is np.ndarray and values.shape == cell.shape and values.dtype == cell.dtype
                cell[columns] = (values if fits else leaf.convert(values, (size,)))[columns]
            else:  # Gymnasium batches any other space as a tuple.
                for column in np.arange(size)[columns].tolist():
                    cell[column] = leaf.convert(values[column])

    def _write_extras(self, cells: dict[str, Array], obs: Any, info: Any, columns: Array | slice) -> None:
        """The mask and the kept infos. `obs` is None for a final observation, which is in `cells` already."""
        if MASK in cells:
            cells[MASK][columns] = True if (masks := self._masks(cells, obs, info)) is None else masks[columns]
        if INFO in cells:
            is_for_ends = self.config.final_infos_only and not self.config.number_keys
            self._write_infos(cells, info, self._buffers.ended if is_for_ends else columns)

    def _write_infos(self, cells: dict[str, Array], info: Any, columns: Any) -> None:
        """`info` is a dict of arrays or, as Gymnasium's final infos were before version 1, a dict for each env."""
        keys, is_batched = self.config.info_keys, isinstance(info, Mapping)
        write_numbers = number_writer(cells, self.config.number_keys)
        for column in np.arange(len(self.indices))[columns].tolist():
            whole = info if is_batched else info[column] or {}
            own = _own_info(info, keys, column) if is_batched else {key: whole[key] for key in keys if key in whole}
            cells[INFO][column] = with_all_keys(own, keys, (key for key in whole if not str(key).startswith("_")))
            write_numbers(column, None, own)

    def _masks(self, cells: dict[str, Array], obs: Any, info: Any) -> Array | None:
        source = self._buffers.group.mask_source
        if source == "observation":
            masks = cells[f"obs[{MASK_KEY!r}]"] if obs is None else obs[MASK_KEY]
        elif obs is None and (source == "method" or not isinstance(info, Mapping) or MASK_KEY not in info):
            return None
        elif source == "method":
            masks = self._call_mask_method()
        else:
            masks = info.get(MASK_KEY)
        if np.shape(masks) != cells[MASK].shape:
            raise ContractError(
                f"{MASK_KEY}: expected shape {cells[MASK].shape}, got {np.shape(masks)}. "
                "If it is not an action mask, pass masks=False"
            )
        return np.asarray(masks)

    def _prepare(self) -> None:
        self._buffers = buffers = self.group_buffers[0]
        self._outputs = buffers.reward, buffers.terminated, buffers.truncated
        self._has_extras = MASK in buffers.inputs or INFO in buffers.inputs
        self._write_final = buffers.group.obs.writer(buffers.finals)
        self._take_in = {
            AutoresetMode.NEXT_STEP: self._take_in_before_reset,
            AutoresetMode.SAME_STEP: self._take_in_after_reset,
            AutoresetMode.DISABLED: self._take_in_and_reset,
        }[self._mode]
        if not self._is_mode_named:
            self._take_in = self._take_in_first_end

    def _open(self, at: int, result: Any) -> None:
        self._resetting = _NOBODY
        self._buffers.note_ends([], _NOBODY)
        self._write(self._buffers.inputs, result[0], result[1], _ALL)
        if RESETTING in self._buffers.inputs:
            self._buffers.inputs[RESETTING].fill(False)

    def _split(self, actions: Actions) -> Any:
        return self._buffers.group.action.join(actions[0])

    def _groups(self, env: Any) -> list[Group]:
        flag = {AutoresetMode.NEXT_STEP: RESETTING, AutoresetMode.SAME_STEP: IS_STAND_IN}.get(self._mode)
        return [Group(env.single_observation_space, env.single_action_space, flag=flag)]

    def _find_mask(self, group: Group, env: Any, result: Any) -> Any:
        # Gymnasium's own vector envs pass on their envs' methods only through `call`.
        has_method = attributes.holder(env, MASK_METHOD) is not None or (
            isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
            and all(env.unwrapped.call("has_wrapper_attr", MASK_METHOD))
        )
        return find_mask(group, [result[1]], has_method)

    def _call_mask_method(self) -> Any:
        if attributes.holder(env := self.envs[0], MASK_METHOD) is not None:
            return attributes.call(env, MASK_METHOD, (), {})
        return np.stack([flat_mask(mask, env.single_action_space) for mask in env.unwrapped.call(MASK_METHOD)])

    def _reset(self, env: Any, seed: int | None, options: Any) -> Any:
        """Gymnasium seeds sub-env `i` with `seed + i`."""
        return unpack(call_reset(env, seed, options), "obs", "info")


def _column(name: str, values: Any, size: int) -> Array:
    if (array := np.asarray(values)).size != size or array.dtype.kind not in "biuf":
        raise ContractError(
            f"{name}: expected a number for each of {size} envs, got {array.dtype} of shape {array.shape}"
        )
    return array.ravel()


def _own_info(info: Mapping[str, Any], keys: Sequence[str], column: int) -> dict[str, Any]:
    """One env's part of a vector env's info."""
    picked = {}
    for key in keys:
        if key in info and (f"_{key}" not in info or info[f"_{key}"][column]):
            values = info[key]
            inner = [name for name in values if not str(name).startswith("_")] if isinstance(values, dict) else None
            picked[key] = copy.deepcopy(values[column]) if inner is None else _own_info(values, inner, column)
    return picked
