"""Players that a run does not train: scripts, and policies from other runs. Each acts for some columns."""

import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from canter.collect.callables import pickled
from canter.data.group import MASK, STATUS
from canter.data.ragged import Array, Tree
from canter.envs.base_action import base_action, without_base
from canter.envs.buffers import OPENING, StepBuffers
from canter.envs.copier import Copier
from canter.envs.rule_globals import RuleGlobals
from canter.envs.rules import ActionCheck, for_new_episode, names_code
from canter.policy import Policy, PolicyRule
from canter.store.checkpoint import SUFFIX, checkpoint_file
from canter.store.policies import as_rule, find_rule


class Script(NamedTuple):
    """A function from one observation and its mask to one action.

    Each env has its own copy of the function. With `is_per_episode`, each episode has a new one.
    `view` turns an observation into what the function is shown.
    """

    name: str
    function: Callable[[Tree, Array | None], Tree]
    is_per_episode: bool = False
    view: Callable[[Tree], Tree] | None = None

    def act(self, obs: Tree, state: None = None, deterministic: bool = True, mask: Any = None) -> tuple[Tree, None]:
        """As `Policy.act`."""
        return self.function(obs, mask), None


FixedPlayer = Script | Policy


def names_player(source: Any) -> bool:
    """Whether it is a rule or a policy, or names one, and is not a log."""
    if isinstance(source, str | os.PathLike):
        file = checkpoint_file(source)
        return names_code(source) or str(source).endswith(".py") or (file.suffix == SUFFIX and file.is_file())
    return isinstance(source, Policy) or callable(source)


def as_player(setting: str, source: Any) -> FixedPlayer:
    """What a user gives as a baseline or a teacher: a rule or its name, or a policy or its run."""
    found = find_rule(setting, source)
    if isinstance(found, Policy) and found.model.correction:
        found = PolicyRule(found)
    player = found if isinstance(found, Policy) else Script(setting, found, is_per_episode=True)
    as_weights(setting, player)  # One that cannot be sent is refused now.
    return player


def as_baseline(source: Any, has_base_policy: bool) -> FixedPlayer | None:
    """A run's base policy is its default baseline. Any other is shown observations without the base action."""
    if not has_base_policy:
        return None if source is None else as_player("baseline", source)
    if source is None:
        return Script("baseline", base_action)
    player = Script("baseline", as_rule("baseline", source), is_per_episode=True, view=without_base)
    as_weights("baseline", player)  # One that cannot be sent is refused now.
    return player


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
        self._script, self._buffers = script, buffers
        self._check = ActionCheck(buffers.group.action, f"Script {script.name!r}")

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
            for leaf, part in zip(buffers.group.action.dense, self._check(action, mask), strict=True):
                actions[leaf.name][column] = part

    def _call(self, column: int, obs: Tree, mask: Array | None) -> Tree:
        script = self._script
        if column not in self._copies:
            self._copies[column] = for_new_episode(self._copier) if script.is_per_episode else self._copier.copy()
        return self._copies[column](script.view(obs) if script.view else obs, mask)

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
