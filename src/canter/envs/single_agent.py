"""A block of Gymnasium envs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode

from canter.data.group import Group
from canter.envs.block import Actions, Block, as_reward, blame, unpack
from canter.envs.sampler import Step
from canter.errors import UsageError


class GymnasiumBlock(Block):
    """One group of one agent: a column is an env."""

    _resetting: int | None = None

    def _step(self, steps: list[Step], actions: Any) -> bool:
        frame, observe, rewards = self._frame, self._observe[0], self._rewards
        if frame.ended:
            self._clear()
        try:
            for at, step, action in zip(self._places, steps, actions):  # noqa: B905 (strict costs an exception)
                result = step(action)
                try:
                    obs, rewards[at], terminated, truncated, info = result
                except (TypeError, ValueError, Warning):
                    obs, reward, terminated, truncated, info = unpack(result, *_STEP_RESULT)
                    rewards[at] = as_reward(reward)
                if terminated or truncated:
                    self._end(at, obs, terminated, truncated, info)
                else:
                    observe(at, obs, info)
        except Exception as error:
            blame(error, self.indices[at], "reset" if self._resetting == at else "step")
            self._resetting = None
            raise
        return bool(frame.ended)

    def cut(self, last_obs: Mapping[int, Any]) -> None:
        """Stands in for a step after a restart: ends as truncated the episodes that these lost envs had open."""
        self._clear()
        self._frame.reward.fill(0.0)
        for at, obs in last_obs.items():
            with self.visiting(at, "reset"):
                self._end(at, obs, False, True, {"worker_restarted": True})

    def _end(self, at: int, obs: Any, terminated: Any, truncated: Any, info: Any) -> None:
        frame = self._frame
        frame.terminated[at], frame.truncated[at] = bool(terminated), bool(truncated)
        frame.ended.append(at)
        if self.plan.autoreset is AutoresetMode.SAME_STEP:
            self._observe_final[0](at, obs, info)
            self._reset_in_step(at)
        else:
            self._observe[0](at, obs, info)
            self._displaced.setdefault(at, self.steps[at])
            self.steps[at] = partial(self._step_after_end, at)

    def _step_after_end(self, at: int, action: Any) -> tuple[Any, float, bool, bool, Any]:
        if self.plan.autoreset is AutoresetMode.DISABLED:
            raise UsageError(
                "This env's episode has ended and autoreset is disabled: reset it with a reset_mask first."
            )
        self._reset_in_step(at)
        obs, info = self._opening
        return obs, 0.0, False, False, info

    def _reset_in_step(self, at: int) -> None:
        self._resetting = at
        self._autoreset(at)
        self._resetting = None

    def _open(self, at: int, result: Any) -> None:
        self._opening = result
        self._observe[0](at, *result)
        if at in self._displaced:
            self.steps[at] = self._displaced.pop(at)

    def _split(self, actions: Actions) -> Any:
        return actions[0][self._one_leaf] if self._one_leaf else self._frame.group.action.rows(actions[0])

    def _prepare(self) -> None:
        self._frame = self.frames[0]
        self._places = range(len(self.envs))
        self._rewards: Any = self._frame.reward.data  # A memoryview takes a float three times faster than an array.
        self._one_leaf = self._frame.group.action.is_leaf and self._frame.group.action.name
        self._displaced: dict[int, Any] = {}

    def _groups(self, env: Any) -> list[Group]:
        return [Group(env.observation_space, env.action_space)]

    def _reset(self, env: Any, seed: int | None, options: Any) -> Any:
        if seed is None and options is None:
            result = env.reset()
        else:
            result = env.reset(
                **{name: value for name, value in (("seed", seed), ("options", options)) if value is not None}
            )
        return result if type(result) is tuple and len(result) == 2 else unpack(result, "obs", "info")

    def _infos(self, env: Any, result: Any) -> list[Any]:
        return [result[1]]


_STEP_RESULT = ("obs", "reward", "terminated", "truncated", "info")
