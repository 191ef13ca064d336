"""Stepping a batch of Gymnasium envs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from canter.data.group import INFO, NUMBER, Group, MaskSource
from canter.envs.contract import STEP_RESULT, as_reward, call_reset, name_env_in, require_flag, unpack
from canter.envs.env_batch import Actions, EnvBatch
from canter.envs.observation_writer import MASK_METHOD, ObservationWriter, find_mask, number_writer
from canter.envs.pairing import PairedEnv, Pairing
from canter.envs.step_timer import Step
from canter.errors import UsageError
from canter.steps import kernel


class GymnasiumBatch(EnvBatch):
    """One group of one agent: a column is an env."""

    _resetting: int | None = None
    _spares_reset = False
    _write_numbers: ObservationWriter | None = None
    _paired: Sequence[PairedEnv] = ()

    def pair(self, pairing: Pairing) -> None:
        """From each env's next episode on."""
        self._paired = [PairedEnv(pairing, index, self._own_process) for index in self.indices]
        self._paired_at = self.timer.steps

    def _next_episode(self, at: int) -> Any:
        if not self._paired:
            return super()._next_episode(at)
        reset = partial(self._reset, self.envs[at], options=None)
        result = self._paired[at].reset(self.timer.steps - self._paired_at, reset)
        self.steps[at] = self._stepper(at)
        return result

    def _stepper(self, at: int) -> Step:
        step = super()._stepper(at)
        if self._write_numbers:
            step = partial(_with_numbers, step, self._write_numbers, at)
        return partial(self._paired[at].step, step) if self._paired and self._paired[at].seeds_steps else step

    def _step(self, steps: list[Step], actions: Any) -> None:
        if self._buffers.ended:
            self._clear()
        try:
            self._step_each(steps, actions)
        except Exception as error:
            at = int(self._stepping[0])
            name_env_in(error, self.indices[at], "reset" if self._resetting == at else "step")
            self._resetting = None
            raise

    def _take(self, at: int, result: Any) -> None:
        """Checks and stores what an env's `step` has returned."""
        try:
            obs, self._rewards[at], terminated, truncated, info = result
        except (TypeError, ValueError, Warning):
            obs, reward, terminated, truncated, info = unpack(result, *STEP_RESULT)
            self._rewards[at] = as_reward(reward)
        try:
            goes_on = not (terminated or truncated)
        except ValueError:
            require_flag("terminated", terminated)
            require_flag("truncated", truncated)
            raise
        if goes_on:
            self._observe[0](at, obs, info)
        else:
            self._end(at, obs, terminated, truncated, info)

    def cut(self, last_obs: Mapping[int, Any]) -> None:
        """Stands in for a step after a restart: ends as truncated the episodes that these lost envs had open."""
        self._clear()
        self._buffers.reward.fill(0.0)
        for at, obs in last_obs.items():
            with self.visiting(at, "reset"):
                self._end(at, obs, False, True, {"worker_restarted": True})

    def _end(self, at: int, obs: Any, terminated: Any, truncated: Any, info: Any) -> None:
        buffers = self._buffers
        buffers.terminated[at], buffers.truncated[at] = bool(terminated), bool(truncated)
        buffers.ended.append(at)
        if self.config.autoreset is AutoresetMode.SAME_STEP:
            self._observe_final[0](at, obs, info)
            self._reset_in_step(at)
        else:
            self._observe[0](at, obs, info)
            self._real_steps.setdefault(at, self.steps[at])
            self.steps[at] = partial(self._step_after_end, at)

    def _step_after_end(self, at: int, action: Any) -> tuple[Any, float, bool, bool, Any]:
        if self.config.autoreset is AutoresetMode.DISABLED:
            raise UsageError(
                "This env's episode has ended and autoreset is disabled: reset it with a reset_mask first."
            )
        self._reset_in_step(at)
        obs, info = self._opening
        return obs, 0.0, False, False, info

    def _resets_in_step(self, at: int) -> bool:
        return at in self._real_steps

    @contextmanager
    def last_episode(self) -> Iterator[None]:
        """An env that takes its next recorded episode at each reset would otherwise play only every second one."""
        self._spares_reset = len(self.envs) == 1
        try:
            yield
        finally:
            self._spares_reset = False

    def _reset_in_step(self, at: int) -> None:
        if self._spares_reset:
            self.timer.count_resets(1)
            return
        self._resetting = at
        self._autoreset(at)
        self._resetting = None

    def _open(self, at: int, result: Any) -> None:
        self._opening = result
        self._observe[0](at, *result)
        if at in self._real_steps:
            self.steps[at] = self._real_steps.pop(at)

    def _split(self, actions: Actions) -> Any:
        return actions[0][self._one_leaf] if self._one_leaf else self._buffers.group.action.rows(actions[0])

    def _prepare(self) -> None:
        self._observe, self._observe_final = (
            self._observation_writers(final=False),
            self._observation_writers(final=True),
        )
        self._buffers = buffers = self.group_buffers[0]
        self._stepping, layout = np.zeros(1, np.int64), buffers.group.obs
        at_every_step = buffers.inputs.keys() - ({INFO} if self.config.final_infos_only else set())
        at_every_step -= {NUMBER + key for key in self.config.number_keys}
        obs = buffers.inputs[layout.name] if layout.dense and at_every_step == {layout.name} else None
        if obs is not None and self.config.number_keys:  # The kernel stores an ordinary result, but not its numbers.
            self._write_numbers = number_writer(buffers.inputs, self.config.number_keys)
            self.steps = list(map(self._stepper, range(len(self.envs))))
        table = buffers.tables[0] if buffers.tables else None
        usual_info, infos = (table.usual, table.arrays) if table else ([], (None, None))
        self._step_each = kernel.stepper(self._take, usual_info, self._stepping, buffers.reward, obs, *infos)
        self._rewards: Any = self._buffers.reward.data  # A memoryview takes a float three times faster than an array.
        self._one_leaf = self._buffers.group.action.is_leaf and self._buffers.group.action.name
        self._real_steps: dict[int, Any] = {}

    def _groups(self, env: Any) -> list[Group]:
        return [Group(env.observation_space, env.action_space)]

    def _reset(self, env: Any, seed: int | None, options: Any) -> Any:
        result = env.reset() if seed is None and options is None else call_reset(env, seed, options)
        return result if type(result) is tuple and len(result) == 2 else unpack(result, "obs", "info")

    def _find_mask(self, group: Group, env: Any, result: Any) -> MaskSource | None:
        return find_mask(group, [result[1]], env.has_wrapper_attr(MASK_METHOD))


def _with_numbers(step: Step, write_numbers: ObservationWriter, at: int, action: Any) -> Any:
    result = step(action)
    if type(result) is tuple and len(result) == len(STEP_RESULT):  # The kernel passes any other result to `_take`.
        write_numbers(at, None, result[-1])
    return result
