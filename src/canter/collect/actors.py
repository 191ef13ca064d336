"""What chooses actions in the rollout loop: the interface, random actions, and a function of the user's."""

import math
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.collect.callables import batch_caller
from canter.collect.weights import WeightUpdate
from canter.data.group import EXTRA, MASK, RESETTING, choice_counts, fitter
from canter.data.layout import Leaf
from canter.data.ragged import Array
from canter.envs.buffers import StepBuffers
from canter.errors import ContractError, UsageError
from canter.nets.actions.head import Head

_NUMBERS_PER_DRAW = 1024
_NOISE = "noise"

Extras = Callable[[slice], dict[str, Array]]
"""Gives further outputs for some steps of a rollout, also after the actor has gone on to another."""


def _no_extras(steps: slice) -> dict[str, Array]:
    return {}


class Actor(ABC):
    """Chooses the actions of one group's N columns, and records what it chose.

    Attributes:
        inputs: `[N, ...]`, state of its own to record beside the observation. It is zeroed when an episode ends.
        extra_bytes: Of the extras that a function has returned so far, for one column and step.
    """

    extra_bytes = 0

    def __init__(self, buffers: StepBuffers) -> None:
        self.buffers, self.columns = buffers, len(buffers.reward)
        self.inputs: dict[str, Array] = {}

    @abstractmethod
    def begin(self, steps: int) -> tuple[dict[str, Array], Extras]:
        """Prepares for a rollout of at most `steps`.

        Returns the arrays `[T, N, ...]` in which it will record its actions, and what works out any more from those.
        """

    @abstractmethod
    def act(self, t: int) -> dict[str, Array]:
        """Each action leaf `[N, ...]` for what the buffers now hold. The env may keep or change the arrays."""

    def set_weights(self, update: WeightUpdate) -> None:  # noqa: B027 (random actions have none)
        """Takes in what has changed, between rollouts."""

    def give_back(self, steps: int) -> None:  # noqa: B027 (not every actor draws numbers)
        """That many steps of the rollout were not taken. Their random numbers serve the next."""

    def restart(self, columns: slice) -> None:
        """These columns' envs have been reset from outside the loop."""
        for state in self.inputs.values():
            state[columns] = 0

    def require_legal(self, head: Head) -> None:
        buffers = self.buffers
        stuck = ~head.has_legal(buffers.inputs[MASK])
        if buffers.group.multi_agent:
            stuck &= buffers.ready()
        if np.count_nonzero(stuck):
            place, agent = divmod(int(stuck.argmax()), len(buffers.group.agents))
            who = f", agent {buffers.group.agents[agent]!r}" if buffers.group.multi_agent else ""
            raise ContractError(
                f"env {buffers.envs[place]}{who}: the action mask allows no action. "
                "End the episode there, or offer an action that does nothing."
            )


class RandomActor(Actor):
    """Takes uniformly random legal actions.

    Each env, or batched env, has a generator of its own, drawn on in pieces of a fixed size. So the actions depend
    neither on how envs are spread over workers nor on the length of rollouts.
    """

    def __init__(self, buffers: StepBuffers, entropy: Sequence[int]) -> None:
        super().__init__(buffers)
        self._leaves = buffers.group.action.leaves
        self._rngs = [np.random.default_rng([*entropy, env]) for env in buffers.envs[:: buffers.batch_size]]
        self._head = Head(buffers.group.action, "stochastic", {}) if MASK in buffers.inputs else None
        width = self._head.noises if self._head else sum(math.prod(leaf.shape) for leaf in self._leaves)
        self._piece = (
            max(1, _NUMBERS_PER_DRAW // max(width * min(buffers.batch_size, 16), 1)),
            self.columns // len(self._rngs),
        )
        self._drawn, self._used, self._held = self._draw(), 0, self._piece[0]

    def begin(self, steps: int) -> tuple[dict[str, Array], Extras]:
        if self._used + steps > self._held:
            pieces = [self._draw() for _ in range(-((self._held - self._used - steps) // self._piece[0]))]
            self._drawn = {
                name: np.concatenate([drawn[self._used :], *(piece[name] for piece in pieces)])
                for name, drawn in self._drawn.items()
            }
            self._used, self._held = 0, self._held - self._used + len(pieces) * self._piece[0]
        start, self._used = self._used, self._used + steps
        self._chosen = {name: drawn[start : self._used].copy() for name, drawn in self._drawn.items()}
        if self._head:
            self._noise = self._chosen[_NOISE]
            self._chosen = {
                leaf.name: np.zeros((steps, self.columns, *leaf.shape), leaf.dtype) for leaf in self._leaves
            }
        else:
            self._ready: list[dict[str, Array]] = [{} for _ in range(steps)]
            for name, chosen in self._chosen.items():
                for actions, row in zip(self._ready, chosen.copy(), strict=True):
                    actions[name] = row
        return self._chosen, _no_extras

    def act(self, t: int) -> dict[str, Array]:
        if not (head := self._head):
            return self._ready[t]
        self.require_legal(head)
        out = head.mask(np, np.zeros((self.columns, head.outputs)), self.buffers.inputs[MASK])
        for name, action in head.chooser()(out, out, self._noise[t]).items():
            self._chosen[name][t] = action
        return {name: chosen[t].copy() for name, chosen in self._chosen.items()}

    def give_back(self, steps: int) -> None:
        self._used -= steps

    def _draw(self) -> dict[str, Array]:
        if self._head:
            return {_NOISE: np.concatenate([self._head.noise(rng, self._piece) for rng in self._rngs], 1)}
        return {
            leaf.name: np.concatenate([_uniform(rng, leaf, self._piece) for rng in self._rngs], 1)
            for leaf in self._leaves
        }


def _uniform(rng: np.random.Generator, leaf: Leaf, leading: tuple[int, ...]) -> Array:
    """As `Space.sample` draws: where a `Box` lacks a bound, normal or exponential."""
    space, shape = leaf.space, (*leading, *leaf.shape)
    if (counts := choice_counts(leaf)) is not None:
        return (rng.integers(counts.reshape(leaf.shape), size=shape) + getattr(space, "start", 0)).astype(
            leaf.dtype, copy=False
        )
    if leaf.dtype.kind != "f":
        return rng.integers(space.low, space.high, shape, leaf.dtype, endpoint=True)
    below, above = np.isfinite(space.low), np.isfinite(space.high)
    low, high = np.where(below, space.low, 0.0), np.where(above, space.high, 0.0)
    fraction, tail = rng.random(shape), rng.exponential(size=shape)
    between = low * (1 - fraction) + high * fraction
    drawn = np.select([below & above, below, above], [between, low + tail, high - tail], rng.normal(size=shape))
    return np.clip(drawn, space.low, space.high).astype(leaf.dtype)  # type: ignore[no-any-return]


class CallableActor(Actor):
    """Calls a function on the observations of the columns that must act.

    Args:
        entropy: Seeds PyTorch's global generator, if a function that is sent uses that. None leaves it alone.
    """

    def __init__(self, buffers: StepBuffers, function: Callable[..., Any], entropy: Sequence[int] | None) -> None:
        super().__init__(buffers)
        self._call, self._group, self._entropy = batch_caller(function), buffers.group, entropy
        self._fitters = [(leaf, fitter(leaf)) for leaf in buffers.group.action.dense]
        self._forms = {leaf.name: (leaf.shape, leaf.dtype) for leaf in buffers.group.action.dense}
        self._stand_ins: dict[str, Array] = {}
        space = buffers.group.action.space
        self._looks_like_extras = (
            isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict)
        )

    def set_weights(self, update: WeightUpdate) -> None:
        for function in update.weights.values():
            self._call = batch_caller(pickle.loads(function.data))
        if self._entropy and "torch" in sys.modules:
            seeds, self._entropy = np.random.SeedSequence([*self._entropy, self.buffers.envs.start]), None
            sys.modules["torch"].manual_seed(int(seeds.generate_state(1)[0]))

    def begin(self, steps: int) -> tuple[dict[str, Array], Extras]:
        self._steps = steps
        self._chosen = {
            name: np.zeros((steps, self.columns, *shape), dtype) for name, (shape, dtype) in self._forms.items()
        }
        return self._chosen, _no_extras

    def act(self, t: int) -> dict[str, Array]:
        rows = self.buffers.ready().nonzero()[0] if self._group.multi_agent else slice(None)
        count = len(self.buffers.reward[rows])
        if count:
            cells = {name: cells[rows].copy() for name, cells in self.buffers.inputs.items()}
            inputs = self.buffers.pack(self._without_finals(cells) if RESETTING in cells else cells)
            result = self._call(self._group.obs.join(inputs), inputs.get(MASK))
            actions, extras = result if self._has_extras(result) else (result, {})
            try:
                for leaf, fit in self._fitters:
                    self._chosen[leaf.name][t, rows] = fit(leaf.convert(leaf.pick(actions), (count,)))
            except ContractError as error:
                raise UsageError(f"The policy, given {count} observations, returned a wrong {error}.") from None
            for key, value in extras.items():
                self._keep(EXTRA + key, np.asarray(value), count)[t, rows] = value
        return {leaf.name: self._chosen[leaf.name][t].copy() for leaf, _ in self._fitters}

    def _without_finals(self, cells: dict[str, Array]) -> dict[str, Array]:
        """A function may fail on an episode's last observation, so a column that only resets gets an earlier one."""
        resetting = cells[RESETTING].nonzero()[0]
        if not self._stand_ins and len(resetting) < self.columns:
            self._stand_ins = {name: array[[cells[RESETTING].argmin()]] for name, array in cells.items()}
        for name, stand_in in self._stand_ins.items() if len(resetting) else ():
            cells[name][resetting] = stand_in
        return cells

    def _has_extras(self, result: Any) -> bool:
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        return is_pair and (not self._looks_like_extras or isinstance(result[0], tuple))

    def _keep(self, name: str, value: Array, count: int) -> Array:
        """The array that records an extra, made on first sight and widened if its values need it."""
        if value.shape[:1] != (count,):
            raise UsageError(
                f"The policy's {name} must have a row for each of {count} observations, not shape {value.shape}."
            )
        if name not in self._chosen:
            self._chosen[name] = np.zeros((self._steps, self.columns, *value.shape[1:]), value.dtype)
        kept = self._chosen[name] = self._chosen[name].astype(np.result_type(self._chosen[name], value), copy=False)
        if name not in self._forms:
            self.extra_bytes += kept[0, :1].nbytes
        self._forms[name] = kept.shape[2:], kept.dtype
        return kept
