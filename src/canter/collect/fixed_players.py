"""Players that a run does not train: scripts, and policies from other runs. Each acts for some columns."""

import inspect
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from canter.collect.actors import fitter
from canter.collect.callables import pickled
from canter.data.group import MASK, bounds, choice_counts
from canter.data.ragged import Array, Tree
from canter.envs.buffers import StepBuffers
from canter.errors import ContractError, UsageError
from canter.policy import Policy


class Script(NamedTuple):
    """A function from one observation and its mask to one action."""

    name: str
    function: Callable[[Tree, Array | None], Tree]

    def act(self, obs: Tree, state: None = None, deterministic: bool = True, mask: Any = None) -> tuple[Tree, None]:
        """As `Policy.act`."""
        return self.function(obs, mask), None


FixedPlayer = Script | Policy


def require_script(name: str, function: Any) -> None:
    try:
        inspect.signature(function).bind("obs", "mask")
    except TypeError:
        raise UsageError(f"Script {name!r} must be a function of (obs, mask), not {function!r}.") from None


def as_weights(name: str, player: FixedPlayer) -> Array:
    """It travels as weights do, in an array of bytes."""
    return pickled(player, f"Player {name!r}", "Open files, locks and connections on its first call.")


def player_of(weights: Array, buffers: StepBuffers, entropy: list[int], deterministic: bool) -> "Player":
    player = pickle.loads(weights.data)
    if isinstance(player, Script):
        return _ScriptPlayer(player, buffers)
    return _PolicyPlayer(player, buffers, np.random.default_rng(entropy), deterministic)


class Player:
    """Acts for a fixed player."""

    def act(self, columns: Array, actions: dict[str, Array]) -> None:
        """Sets those columns of each action leaf. It is called on every step, even with no columns."""
        raise NotImplementedError

    def restart(self, columns: slice) -> None:
        """These columns' envs have been reset from outside the loop."""


class _ScriptPlayer(Player):
    def __init__(self, script: Script, buffers: StepBuffers) -> None:
        self._script, self._buffers, leaves = script, buffers, buffers.group.action.dense
        self._fitters = [(leaf, fitter(leaf)) for leaf in leaves]
        if MASK in buffers.inputs:  # What to add to each part of an action to get its entry in a mask.
            counts = np.concatenate([own for leaf in leaves if (own := choice_counts(leaf)) is not None])
            lows = np.concatenate([np.broadcast_to(bounds(leaf)[0], leaf.shape).ravel() for leaf in leaves])
            self._to_entry = counts.cumsum() - counts - lows

    def act(self, columns: Array, actions: dict[str, Array]) -> None:
        (name, function), buffers = self._script, self._buffers
        for column in columns.tolist():
            mask = buffers.inputs[MASK][column] if MASK in buffers.inputs else None
            try:
                action = function(
                    buffers.group.obs.value(buffers.inputs, column), None if mask is None else mask.copy()
                )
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


class _PolicyPlayer(Player):
    def __init__(self, policy: Policy, buffers: StepBuffers, rng: np.random.Generator, deterministic: bool) -> None:
        self._policy, self._buffers, self._deterministic, policy._rng = policy, buffers, deterministic, rng
        self._memory = np.zeros((len(buffers.reward), policy.model.memory_size), np.float32)

    def act(self, columns: Array, actions: dict[str, Array]) -> None:
        buffers = self._buffers
        self._memory[buffers.ended] = self._memory[buffers.just_reset] = 0
        if not len(columns):
            return
        cells = {leaf.name: leaf.pack(buffers.inputs[leaf.name][columns]) for leaf in self._policy.model.obs.leaves}
        mask = buffers.inputs[MASK][columns] if MASK in buffers.inputs else None
        chosen, memory = self._policy._act(cells, self._memory[columns], self._deterministic, mask)
        self._memory[columns] = 0 if memory is None else memory
        for name, values in chosen.items():
            actions[name][columns] = values

    def restart(self, columns: slice) -> None:
        self._memory[columns] = 0
