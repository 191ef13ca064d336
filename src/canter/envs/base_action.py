"""Adds the action of the user's `base_policy` to an env's observations, for a policy that corrects it."""

import re
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.data.group import BASE_KEY, SOLE_AGENT, mask_size
from canter.data.layout import Layout, Space
from canter.data.ragged import Array, Tree
from canter.envs.build import Factory
from canter.envs.contract import STEP_RESULT, call_reset, unpack
from canter.envs.copier import Copier
from canter.envs.observation_writer import mask_of
from canter.envs.rule_globals import RuleGlobals
from canter.envs.rules import ActionCheck, Rule, for_new_episode, named_rule
from canter.errors import UsageError

_OBS_KEY = "obs"


def with_base(obs: Any, action: Any, is_nested: bool) -> dict[Any, Any]:
    return {_OBS_KEY: obs, BASE_KEY: action} if is_nested else {**obs, BASE_KEY: action}


def is_nested(extended: Any) -> bool:
    """Whether an extended observation, or its space, holds the env's own under one key and not beside the action."""
    return set(extended.keys()) == {_OBS_KEY, BASE_KEY}


def without_base(obs: Tree) -> Tree:
    """The observation as the env gave it."""
    return obs[_OBS_KEY] if is_nested(obs) else {key: value for key, value in obs.items() if key != BASE_KEY}


def plain_column(space: Any, name: str) -> str:
    """Gives a trace's column the env's own name for it, so that the trace reads back as a log of that env."""
    own = f"{BASE_KEY}|{_OBS_KEY}" if is_nested(space) else BASE_KEY
    return re.sub(rf"^obs\.(?=({own})\b)", "", name)


def base_action(obs: Tree, mask: Array | None = None) -> Tree:
    """A rule that takes the base policy's own action, for one extended observation or a batch of them."""
    return obs[BASE_KEY]


def asked(rule: Rule, check: ActionCheck, obs: Tree, mask: Array | None) -> Array:
    try:
        action = rule(obs, None if mask is None else mask.copy())
    except Exception as error:
        error.add_note("Raised by base_policy.")
        raise
    return check(action, mask)[0]


@dataclass(frozen=True)
class BaseActionFactory:
    """A rule that is a name is looked up in the worker, as an env's name is."""

    factory: Factory
    rule: Any
    masks: bool

    def __call__(self) -> "WithBaseAction":
        env = self.factory()
        try:
            return WithBaseAction(env, named_rule(self.rule) if isinstance(self.rule, str) else self.rule, self.masks)
        except Exception:
            env.close()
            raise


class WithBaseAction(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The rule sees each observation once, in order, whatever action was taken. Actions reach the env unchanged."""

    def __init__(self, env: Any, rule: Any, masks: bool) -> None:
        if not isinstance(env, gymnasium.Env):
            raise UsageError(f"base_policy needs a single Gymnasium env, and this is a {type(env).__name__}.")
        super().__init__(env)
        self.observation_space, action = (
            _extended(env.observation_space, env.action_space),
            Layout(env.action_space, "action"),
        )
        self._rule, self._check = rule, ActionCheck(action, "base_policy")
        self._is_nested, self._reads_mask = is_nested(self.observation_space), masks and bool(mask_size(action))
        self._copier, self._globals = Copier(rule, [0]), RuleGlobals(rule, [0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = unpack(call_reset(self.env, seed, options), "obs", "info")
        if seed is not None:  # Any generator in the rule then repeats with the episode.
            self._copier = Copier(self._rule, [seed])
        self._playing = self._globals.call(0, for_new_episode, self._copier)
        self._ask(obs, info)
        return with_base(obs, self._action, self._is_nested), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = unpack(self.env.step(action), *STEP_RESULT)
        if not (terminated or truncated):  # A rule may fail on an episode's last observation, so its action stays.
            self._ask(obs, info)
        return with_base(obs, self._action, self._is_nested), reward, terminated, truncated, info

    def _ask(self, obs: Any, info: Any) -> None:
        mask = mask_of(self.env, SOLE_AGENT, obs, info) if self._reads_mask else None
        self._action = self._globals.call(0, asked, self._playing, self._check, obs, mask)


def _extended(observations: Space, actions: Space) -> spaces.Dict:
    if isinstance(actions, spaces.MultiBinary):  # As choices, the network's input is not shifted or scaled.
        actions = spaces.MultiDiscrete(np.full(actions.shape, 2))
    if not isinstance(actions, spaces.Box | spaces.Discrete | spaces.MultiDiscrete):
        raise UsageError(
            f"base_policy needs an action that is one Box, Discrete, MultiDiscrete or MultiBinary, not {actions}."
        )
    fields = dict(observations.spaces) if isinstance(observations, spaces.Dict) else {}
    if BASE_KEY in fields:
        raise UsageError(f"base_policy adds the field {BASE_KEY!r} to the observation, which already has one.")
    nests = not fields or fields.keys() == {_OBS_KEY}
    return spaces.Dict(list(with_base(observations if nests else fields, actions, nests).items()))
