"""A function of the user's as the actor."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.collect.actor import Actor
from canter.data.group import EXTRA, MASK, bounds
from canter.data.layout import Dense
from canter.data.ragged import Array
from canter.envs.frame import Frame
from canter.errors import ContractError, UsageError


class CallableActor(Actor):
    """Calls `function(obs)` on the columns that must act, adding `mask=` if the function names such a parameter."""

    def __init__(self, frame: Frame, function: Callable[..., Any]) -> None:
        super().__init__(frame)
        self._function, self._group = function, frame.group
        self._wants_mask = False
        with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
            self._wants_mask = "mask" in inspect.signature(function).parameters
        self._fitters = [(leaf, _fitter(leaf)) for leaf in frame.group.action.dense]
        self._forms = {leaf.name: (leaf.shape, leaf.dtype) for leaf in frame.group.action.dense}
        space = frame.group.action.space
        self._looks_like_extras = (
            isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict)
        )

    def begin(self, steps: int) -> None:
        self._steps = steps
        self._chosen = {
            name: np.zeros((steps, self.columns, *shape), dtype) for name, (shape, dtype) in self._forms.items()
        }

    def act(self, t: int) -> dict[str, Array]:
        rows = self.frame.ready().nonzero()[0] if self._group.take_turns else slice(None)
        count = len(self.frame.reward[rows])
        if count:
            inputs = self.frame.pack({name: cells[rows].copy() for name, cells in self.frame.inputs.items()})
            obs = self._group.obs.join(inputs)
            result = self._function(obs, mask=inputs.get(MASK)) if self._wants_mask else self._function(obs)
            actions, extras = result if self._has_extras(result) else (result, {})
            try:
                for leaf, fit in self._fitters:
                    self._chosen[leaf.name][t, rows] = fit(leaf.convert(leaf.pick(actions), (count,)))
            except ContractError as error:
                raise UsageError(f"The policy, given {count} observations, returned a wrong {error}.") from None
            for key, value in extras.items():
                self._keep(EXTRA + key, np.asarray(value), count)[t, rows] = value
        return {leaf.name: self._chosen[leaf.name][t].copy() for leaf, _ in self._fitters}

    def finish(self) -> dict[str, Array]:
        return self._chosen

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
        self._forms[name] = kept.shape[2:], kept.dtype
        return kept


def _fitter(leaf: Dense) -> Callable[[Array], Array]:
    """Keeps actions inside their space: a `Box` is clipped, and a choice that does not exist is refused."""
    (low, high), is_box = bounds(leaf), isinstance(leaf.space, spaces.Box)

    def fit(actions: Array) -> Array:
        fitted: Array = np.minimum(np.maximum(actions, low), high)
        wrong = np.isnan(actions) if is_box else fitted != actions
        if np.count_nonzero(wrong):
            raise ContractError(f"{leaf.name}: {actions[wrong][0]} is not in {leaf.space}")
        return fitted

    return fit
