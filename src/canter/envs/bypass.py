"""Steps past the wrappers that only check, once they have seen a whole episode. Nothing that they do is lost."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from canter.data.group import MASK_KEY
from canter.profiling.ownership import inner_name, layers

_ILLEGAL, _BOUNDS = "TerminateIllegalWrapper", {"AssertOutOfBoundsWrapper", "ClipOutOfBoundsWrapper"}
_OF_PETTINGZOO = {"OrderEnforcingWrapper", _ILLEGAL, *_BOUNDS}
_STATE = "agents", "agent_selection", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos"


def bypassed(env: Any) -> Any:
    """The env to step from now on. Its wrappers all stay in place, so its attributes are found as before."""
    if not isinstance(env, gymnasium.Env):
        return _with_shortcuts(env)
    for wrapper in reversed(list(layers(env))):
        # An env that has put a `step` on itself may put another there later.
        if type(wrapper) in (OrderEnforcing, PassiveEnvChecker) and "step" not in vars(wrapper):
            is_settled = "step" not in vars(wrapper.env) or type(wrapper.env) in (OrderEnforcing, PassiveEnvChecker)
            vars(wrapper).update({"step": wrapper.env.step} if is_settled else {})
    return env


def for_moves(env: Any) -> Any:
    """The quickest way to a turn-based env's `agents`, `agent_selection`, `last` and `step`."""
    return env.bypass_route if isinstance(env, Shortcut) else env


def _only_checks(env: Any) -> bool:
    """The class is known by name, so that PettingZoo is imported only by those who use it."""
    kind = type(env)
    if not (kind.__name__ in _OF_PETTINGZOO and kind.__module__.startswith("pettingzoo.utils.wrappers.")):
        return False
    is_as_known = kind.__name__ != _ILLEGAL or {"_prev_obs", "_prev_info"} <= vars(env).keys()
    return is_as_known and not any(name in vars(env) for name in ("step", "observe", "last", *_STATE))


def _with_shortcuts(env: Any) -> Any:
    checks, inner = [], env
    while _only_checks(inner):
        checks.append(inner)
        inner = inner.env
    if not isinstance(inner, Shortcut) and (name := inner_name(inner)):
        setattr(inner, name, _with_shortcuts(getattr(inner, name)))
    return Shortcut(checks, inner) if checks and not isinstance(inner, Shortcut) else env


def _of_inner(name: str) -> Any:
    def put(shortcut: "Shortcut", value: Any) -> None:
        setattr(shortcut.env, name, value)
        shortcut.bypass_route.give_up()

    return property(attrgetter(f"bypass_route.inner.{name}"), put)


class Shortcut:
    """Stands before some of PettingZoo's checking wrappers, and hands what would pass them to the env behind them.

    Most of their cost is `__getattr__`, through each of them, for every attribute. That method also slows every
    other lookup on its class, so the work of each move is done by a `_Route`.
    """

    agents, agent_selection, rewards, _cumulative_rewards, terminations, truncations, infos = map(_of_inner, _STATE)

    def __init__(self, checks: Sequence[Any], inner: Any) -> None:
        self.env, self.bypass_route = checks[0], (route := _Route(checks, inner))
        self.reset, self.step, self.last, self.observe = route.reset, route.step, route.last, route.observe
        self.agent_iter = route.agent_iter

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):  # It is being copied or unpickled.
            raise AttributeError(name)
        return getattr(self.env, name)

    def __str__(self) -> str:
        return str(self.env)


class _Route:
    """Any action that might not pass the checks goes to the wrappers themselves, as does the rest of that episode.

    So an illegal move still loses the game.

    Attributes:
        inner: What is stepped at present: the env behind the wrappers, or the outermost of them.
    """

    agents, agent_selection = property(attrgetter("inner.agents")), property(attrgetter("inner.agent_selection"))

    def __init__(self, checks: Sequence[Any], inner: Any) -> None:
        self._checked = self.inner = checks[0]
        self._behind, self._obs = inner, None
        self._referees = [check for check in checks if type(check).__name__ == _ILLEGAL]
        has_bounds = any(type(check).__name__ in _BOUNDS for check in checks)
        self._bounds = {agent: _bounds(inner.action_space(agent)) for agent in inner.possible_agents if has_bounds}

    def give_up(self) -> None:
        """Sends everything through the wrappers from now on."""
        self._behind = self.inner = self._checked

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        """The wrappers need a reset only if they have played some of the episode."""
        last, self.inner, self._obs = self.inner, self._behind, None
        last.reset(seed=seed, options=options)

    def agent_iter(self, *args: Any, **kwargs: Any) -> Any:
        return self._behind.agent_iter(*args, **kwargs)

    def observe(self, agent: Any) -> Any:
        obs = self.inner.observe(agent)
        if agent == self.inner.agent_selection:
            self._obs = obs
        return obs

    def last(self, observe: bool = True) -> tuple[Any, ...]:
        env, obs = self.inner, None
        agent = env.agent_selection
        if observe:
            self._obs = obs = env.observe(agent)
        return obs, env._cumulative_rewards[agent], env.terminations[agent], env.truncations[agent], env.infos[agent]  # noqa: SLF001

    def step(self, action: Any) -> None:
        env, obs, self._obs = self.inner, self._obs, None
        if env is self._checked or not env.agents:
            passes = False
        elif action is None:
            passes = env.terminations[agent := env.agent_selection] or env.truncations[agent]
        else:
            index, passes = action, True
            if self._bounds:
                integers, numbers, space = self._bounds[env.agent_selection]
                passes = (index := int(action)) in numbers if type(action) in integers else space.contains(action)
            if passes and self._referees:
                mask = (obs if isinstance(obs, dict) else env.infos[env.agent_selection]).get(MASK_KEY)
                passes = obs is not None and mask is not None and mask[index]
        if passes:
            env.step(action)
            return
        if env is not self._checked and obs is not None:
            for referee in self._referees:  # It judges by what the player last saw, and would otherwise observe again.
                vars(referee).update(_prev_obs=obs, _prev_info=env.infos.get(env.agent_selection, {}))
        self.inner = self._checked
        self._checked.step(action)


def _bounds(space: Any) -> tuple[tuple[type, ...], range, Any]:
    """The types of action that need only be in a range to be in the space, that range, and the space."""
    if type(space) is not gymnasium.spaces.Discrete:
        return (), range(0), space
    return (int, space.dtype.type), range(int(space.start), int(space.start + space.n)), space
