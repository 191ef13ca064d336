"""How a network corrects the action of a base policy. Outputs of zero add nothing to that action."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.data.group import choice_counts
from canter.data.layout import Layout
from canter.nets.actions.distributions import ILLEGAL, for_each_number
from canter.nets.actions.head import Head, Kind
from canter.nets.ops import Tensor

# The bound on a residual, in units of its scale. A squashed policy explores its whole range, so it gets less.
_REACH, _SQUASHED_REACH = 8.0, 3.0
_ODDS = 5  # At first, of following the rule in every part of an action.


class Trim(NamedTuple):
    """What a continuous base action is multiplied by, and what is then added. Each is one number, or one for each."""

    gain: Any = (1.0,)
    offset: Any = (0.0,)

    def bind(self, space: Any) -> Callable[[Tensor, Tensor], Tensor]:
        """From base actions and residuals `[N, ...]` to actions in the space."""
        gain, offset = (
            for_each_number("base_gain", self.gain, space),
            for_each_number("base_offset", self.offset, space),
        )
        changes = (gain != 1).any() or offset.any()

        def corrected(base: Tensor, residual: Tensor) -> Tensor:
            change = residual + (base * (gain - 1) + offset) if changes else residual
            whole = change if space.dtype.kind == "f" else change.round()
            return np.minimum(np.maximum(base + whole, space.low), space.high).astype(space.dtype)

        return corrected


class Correction:
    """A head, and what happens before and after it. A subclass changes one of the two."""

    def __init__(self, action: Layout, kind: Kind, units: Mapping[str, Any]) -> None:
        self.head = Head(action, kind, units)

    def of_outputs(self, xp: Any, out: Tensor, base: Tensor) -> Tensor:
        """The network's masked outputs, as the head takes them."""
        return out

    def of_action(self, action: Tensor, base: Tensor) -> Tensor:
        """What the head has chosen, as the env takes it."""
        return action


class Residual(Correction):
    """For a `Box`, the head chooses a bounded amount to add. `scale` is its unit, for each number of the action."""

    def __init__(self, action: Layout, kind: Kind, scale: Sequence[float], trim: Trim) -> None:
        leaf = action.leaves[0]
        unit, self._corrected = for_each_number("correction_scale", scale, leaf.space), trim.bind(leaf.space)
        reach = np.asarray((_REACH if kind == "stochastic" else _SQUASHED_REACH) * unit)
        units = {leaf.name: (np.zeros(unit.size), unit.ravel())} if kind == "stochastic" else {}
        super().__init__(Layout(spaces.Box(-reach, reach, leaf.shape), leaf.name), kind, units)

    def of_action(self, action: Tensor, base: Tensor) -> Tensor:
        return self._corrected(base, action)


class Overrule(Correction):
    """For discrete actions, the rule's choice has a lead in the logits, which the network must learn to overcome."""

    def __init__(self, action: Layout, kind: Kind) -> None:
        super().__init__(action, kind, {})
        leaf, counts = action.leaves[0], choice_counts(action.leaves[0])
        assert counts is not None
        self._parts, self._are_bits = len(counts), isinstance(leaf.space, spaces.MultiBinary)
        self._part = np.repeat(np.arange(len(counts)), counts)
        starts = np.broadcast_to(getattr(leaf.space, "start", 0), leaf.shape).ravel()
        self._value = np.concatenate([start + np.arange(count) for start, count in zip(starts, counts, strict=True)])
        self._odds = np.float32(_ODDS * len(counts))
        self._leads = np.log(self._odds * np.maximum(counts[self._part] - 1, 1)).astype(np.float32)

    def of_outputs(self, xp: Any, out: Tensor, base: Tensor) -> Tensor:
        base, zero, one = base.reshape(*out.shape[:-1], self._parts), np.float32(0), np.float32(1)
        if self._are_bits:
            return out + xp.where(base > 0, np.log(self._odds), -np.log(self._odds))
        lead = self._leads
        if self._parts == 1:  # A mask or a pointer may leave few of many choices.
            legal = xp.where(out > ILLEGAL / 2, one, zero).sum(-1, keepdims=True)
            lead = xp.log(self._odds * xp.maximum(legal - one, one))
        return out + xp.where(base[..., self._part] == self._value, lead, zero)


def correction_for(action: Layout, kind: Kind, scale: Sequence[float], trim: Trim) -> Correction:
    return Residual(action, kind, scale, trim) if isinstance(action.space, spaces.Box) else Overrule(action, kind)
