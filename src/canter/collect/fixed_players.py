"""Players that a run does not train: scripts, and policies from other runs. Each acts for some columns."""

import inspect
import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from canter.collect.actors import fitter
from canter.collect.callables import Copier, pickled
from canter.collect.rule_globals import RuleGlobals
from canter.data.group import MASK, STATUS, bounds, choice_counts
from canter.data.ragged import Array, Tree
from canter.envs.buffers import OPENING, StepBuffers
from canter.envs.lookup import import_source
from canter.errors import ContractError, UsageError, suggest
from canter.policy import Policy
from canter.store.checkpoint import SUFFIX, checkpoint_file
from canter.store.policies import load_policy


class Script(NamedTuple):
    """A function from one observation and its mask to one action.

    Each env has its own copy of the function. With `is_per_episode`, each episode has a new one.
    """

    name: str
    function: Callable[[Tree, Array | None], Tree]
    is_per_episode: bool = False

    def act(self, obs: Tree, state: None = None, deterministic: bool = True, mask: Any = None) -> tuple[Tree, None]:
        """As `Policy.act`."""
        return self.function(obs, mask), None


FixedPlayer = Script | Policy


def require_script(name: str, function: Any) -> None:
    try:
        inspect.signature(function).bind("obs", "mask")
    except TypeError:
        raise UsageError(f"Script {name!r} must be a function of (obs, mask), not {function!r}.") from None


def names_code(source: object) -> bool:
    """Whether it is `file.py:name` or `module:name`, and not a path."""
    where, _, name = source.rpartition(":") if isinstance(source, str) else ("", "", "")
    return bool(where) and name.isidentifier() and not os.path.exists(str(source))


def names_player(source: Any) -> bool:
    """Whether it is a rule or a policy, or names one, and is not a log."""
    if isinstance(source, str | os.PathLike):
        file = checkpoint_file(source)
        return names_code(source) or str(source).endswith(".py") or (file.suffix == SUFFIX and file.is_file())
    return isinstance(source, Policy) or callable(source)


def as_player(setting: str, source: Any) -> FixedPlayer:
    """What a user gives as a baseline or a teacher: a rule or its name, or a policy or its run."""
    if names_code(source):
        where, _, name = source.rpartition(":")
        if not hasattr(module := import_source(where), name):
            raise UsageError(f"{where} has nothing called {name!r}.{suggest(name, vars(module))}")
        source = getattr(module, name)
    elif isinstance(source, str | os.PathLike):
        if os.fspath(source).endswith(".py"):
            raise UsageError(f"Name the rule in that file too, as in {os.fspath(source)}:my_rule.")
        source = load_policy(source)
    if not isinstance(source, Policy):
        require_script(setting, source() if isinstance(source, type) else source)
        source = Script(setting, source, is_per_episode=True)
    as_weights(setting, source)  # One that cannot be sent is refused now.
    return source  # type: ignore[no-any-return]


def as_weights(name: str, player: FixedPlayer) -> Array:
    """It travels as weights do, in an array of bytes."""
    return pickled(player, f"Player {name!r}", "Open files, locks and connections on its first call.")


def sampling(player: FixedPlayer) -> FixedPlayer:
    """The same player, but a policy samples its actions."""
    return player.with_options(deterministic=False) if isinstance(player, Policy) else player


def player_of(weights: Array, buffers: StepBuffers, entropy: list[int]) -> "Player":
    player = pickle.loads(weights.data)
    if isinstance(player, Script):
        return _ScriptPlayer(player, buffers, entropy)
    return _PolicyPlayer(player, buffers, np.random.default_rng(entropy))


class Player:
    """Acts for a fixed player."""

    def act(self, columns: Array, actions: dict[str, Array]) -> None:
        """Sets those columns of each action leaf. It is called on every step, even with no columns."""
        raise NotImplementedError

    def restart(self, columns: slice) -> None:
        """These columns' envs have been reset from outside the loop."""


class _ScriptPlayer(Player):
    def __init__(self, script: Script, buffers: StepBuffers, entropy: list[int]) -> None:
        self._copier = Copier(script.function, entropy)
        self._globals = RuleGlobals(script.function, entropy) if len(buffers.reward) > 1 else None
        self._copies: dict[int, Any] = {}
        self._script, self._buffers, leaves = script, buffers, buffers.group.action.dense
        self._fitters = [(leaf, fitter(leaf)) for leaf in leaves]
        if MASK in buffers.inputs:  # What to add to each part of an action to get its entry in a mask.
            counts = np.concatenate([own for leaf in leaves if (own := choice_counts(leaf)) is not None])
            lows = np.concatenate([np.broadcast_to(bounds(leaf)[0], leaf.shape).ravel() for leaf in leaves])
            self._to_entry = counts.cumsum() - counts - lows

    def act(self, columns: Array, actions: dict[str, Array]) -> None:
        name, buffers = self._script.name, self._buffers
        is_team = buffers.group.multi_agent
        for column in (
            ((buffers.inputs[STATUS] & OPENING).nonzero()[0] if is_team else (*buffers.ended, *buffers.just_reset))
            if self._copies and self._script.is_per_episode
            else ()
        ):
            self._copies.pop(int(column), None)
        for column in columns.tolist():
            mask = buffers.inputs[MASK][column] if MASK in buffers.inputs else None
            try:
                args = column, buffers.group.obs.value(buffers.inputs, column), None if mask is None else mask.copy()
                action = self._globals.call(column, self._call, *args) if self._globals else self._call(*args)
            except Exception as error:
                error.add_note(f"Raised by script {name!r}.")
                raise
            try:
                parts = [fit(leaf.convert(leaf.pick(action))[None])[0] for leaf, fit in self._fitters]
            except ContractError as error:
                raise UsageError(f"Script {name!r} returned a wrong {error}.") from None
            if mask is not None and not mask[np.concatenate(parts, None) + self._to_entry].all():
                raise UsageError(f"Script {name!r} chose {action}, which the action mask does not allow.")
            for (leaf, _), part in zip(self._fitters, parts, strict=True):
                actions[leaf.name][column] = part

    def _call(self, column: int, obs: Tree, mask: Array | None) -> Tree:
        if column not in self._copies:
            self._copies[column] = own = self._copier.copy()
            if self._script.is_per_episode:
                self._copies[column] = own = own() if isinstance(own, type) else own
                getattr(own, "reset", lambda: None)()
        return self._copies[column](obs, mask)

    def restart(self, columns: slice) -> None:
        for column in range(len(self._buffers.reward))[columns] if self._script.is_per_episode else ():
            self._copies.pop(column, None)


class _PolicyPlayer(Player):
    def __init__(self, policy: Policy, buffers: StepBuffers, rng: np.random.Generator) -> None:
        self._policy, self._buffers = policy.with_options(rng=rng), buffers
        self._memory = np.zeros((len(buffers.reward), policy.model.memory_size), np.float32)

    def act(self, columns: Array, actions: dict[str, Array]) -> None:
        buffers = self._buffers
        self._memory[buffers.ended] = self._memory[buffers.just_reset] = 0
        if not len(columns):
            return
        cells = {leaf.name: leaf.pack(buffers.inputs[leaf.name][columns]) for leaf in self._policy.model.obs.leaves}
        mask = buffers.inputs[MASK][columns] if MASK in buffers.inputs else None
        chosen, memory = self._policy.act_on_fields(cells, self._memory[columns], None, mask)
        self._memory[columns] = 0 if memory is None else memory
        for name, values in chosen.items():
            actions[name][columns] = values

    def restart(self, columns: slice) -> None:
        self._memory[columns] = 0
