"""The arrays that envs step into, and the options that shape them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from canter.data.group import INFO, MASK, NUMBER, RESETTING, STATE, STATUS, Group, mask_size
from canter.data.layout import Leaf, Sets
from canter.data.ragged import Array, Field
from canter.envs.info_table import Allocate, InfoTable

READY, OPENING = 1, 2
"""Bits of the `STATUS` input: the agent must act now; its env has just been reset."""


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    """What an env batch does beside stepping, decided before its first step.

    Attributes:
        infos: Keep every info whole, as a vector env must.
        info_keys: Keep only these keys of each info, as the `INFO` input.
        final_infos_only: Keep them only at the end of an episode, which costs other steps nothing.
        number_keys: Those of them that are kept at every step as floats too, each as a `NUMBER` input.
        masks: Look for an action mask, and keep it as the `MASK` input.
        state: Keep the state of a PettingZoo env, as the `STATE` input.
        heartbeat: Count every call of an env, so that another process can tell a hang from slow work.
        bypass_checks: Step past the wrappers that only check, after each env's first episode.
        batch_size: If the factory makes a batched env, its size.
    """

    autoreset: AutoresetMode = AutoresetMode.SAME_STEP
    infos: bool = False
    info_keys: tuple[str, ...] = ()
    final_infos_only: bool = False
    number_keys: tuple[str, ...] = ()
    masks: bool = False
    state: bool = False
    heartbeat: bool = False
    bypass_checks: bool = True
    batch_size: int | None = None


class StepBuffers:
    """The present state of one group's columns, for envs `envs` out of `num_envs`.

    Every process allocates the arrays of all envs in the same order, so over one shared buffer
    they all agree on where each is. Arrays of objects cannot be shared; `export` carries them.

    Attributes:
        inputs: `[N, ...]` cells: each observation leaf, and the mask, info and status if kept.
        finals: The same, as they were at the end of an episode. Valid for the columns in `ended`.
        action: `[N, ...]`, each dense action leaf, for a caller in another process to fill.
        ended: The columns whose episode ended on the last step.
        just_reset: Those of a batched env that spent the last step on a reset.
    """

    def __init__(
        self, group: Group, config: BatchConfig, num_envs: int, envs: range, allocate: Allocate = np.zeros
    ) -> None:
        self.group, self.envs, self.batch_size = group, envs, config.batch_size or 1
        size, columns = num_envs * len(group.agents), group.columns(envs)

        def cells(shape: tuple[int, ...], dtype: Any) -> Array:
            array = np.empty((size, *shape), object) if dtype == np.dtype(object) else allocate((size, *shape), dtype)
            return array[columns]

        forms: dict[str, tuple[tuple[int, ...], Any]] = {
            leaf.name: (leaf.shape, leaf.dtype) for leaf in group.obs.leaves
        }
        if group.mask_source:
            forms[MASK] = ((mask_size(group.action) or 0,), bool)
        if config.info_keys:
            forms[INFO] = ((), object)
        forms |= {NUMBER + key: ((), np.float64) for key in config.number_keys}
        if group.multi_agent:
            forms[STATUS] = ((), np.uint8)
        if group.state_space is not None:
            forms[STATE] = ((), object)
        if group.flag:
            forms[group.flag] = ((), bool)
        self.inputs = {name: cells(*form) for name, form in forms.items()}
        self.finals = {name: cells(*form) for name, form in forms.items()}
        self.action = {leaf.name: cells(leaf.shape, leaf.dtype) for leaf in group.action.dense}
        self.reward, self.terminated, self.truncated = cells((), np.float64), cells((), bool), cells((), bool)
        self.ended: list[int] = []
        self.just_reset: Array = np.zeros(0, np.intp)
        self._resetting = self.just_reset
        self.tables = [InfoTable(size, columns, allocate) for _ in ("infos", "final infos") if config.infos]
        self._sets = [leaf for leaf in group.obs.leaves if isinstance(leaf, Sets)]
        leaves = {leaf.name: leaf for leaf in group.obs.leaves} | {name: Leaf(name, (), None) for name in (INFO, STATE)}
        self._objects = [leaves[name] for name, array in self.inputs.items() if array.dtype == object]
        self._has_objects_at_every_step = len(self._objects) > (config.final_infos_only and INFO in forms)

    def pack(self, cells: dict[str, Array]) -> dict[str, Field]:
        """Cells of any leading shape as fields."""
        return cells | {leaf.name: leaf.pack(cells[leaf.name]) for leaf in self._sets} if self._sets else cells

    def ready(self) -> Array:
        """`[N]`: whether each column must act now. A step that only resets ignores its action."""
        if self.group.flag == RESETTING:
            return ~self.inputs[RESETTING]
        return self.inputs[STATUS] & READY > 0 if self.group.multi_agent else np.ones(len(self.reward), bool)

    def clear(self) -> None:
        """No episode has ended."""
        self.ended = []
        self.terminated.fill(False)
        self.truncated.fill(False)

    def note_ends(self, ended: list[int], just_reset: Array) -> None:
        self.ended, self.just_reset = ended, just_reset

    def count_episodes_ended(self) -> int:
        """On the last step. An episode of a PettingZoo env ends with its last agent."""
        if not self.group.multi_agent:
            return len(self.ended)
        return int(np.count_nonzero(self.inputs[STATUS][:: len(self.group.agents)] & OPENING))

    def find_ended(self) -> None:
        """Sets `ended` from the flags, which another process has written."""
        if self.group.flag == RESETTING:
            self.just_reset, self._resetting = self._resetting, self.inputs[RESETTING].nonzero()[0]
        if 1 in self.terminated.tobytes() or 1 in self.truncated.tobytes():
            self.ended = (self.terminated | self.truncated).nonzero()[0].tolist()
        else:
            self.ended = []

    def has_unshared(self) -> bool:
        """Whether another process needs more than the shared arrays to read these buffers."""
        for table in self.tables:
            if table.unshared.forms or table.unshared.rest:
                return True
        return self._has_objects_at_every_step or bool(self._objects and self.ended)

    def export(self) -> tuple[Any, ...]:
        """All that is not in the shared arrays."""
        infos = [table.export() for table in self.tables]
        inputs = [leaf.pack(self.inputs[leaf.name]) for leaf in self._objects]
        finals = [leaf.pack(self.finals[leaf.name][self.ended]) for leaf in self._objects]
        return inputs, finals, self.ended, infos

    def absorb(self, exported: tuple[Any, ...], envs: range) -> None:
        inputs, finals, ended, infos = exported
        columns = self.group.columns(envs)
        for leaf, current, final in zip(self._objects, inputs, finals, strict=True):
            self.inputs[leaf.name][columns] = leaf.unpack(current)
            self.finals[leaf.name][columns][ended] = leaf.unpack(final)
        for table, unshared in zip(self.tables, infos, strict=True):
            table.absorb(unshared, columns.start)
