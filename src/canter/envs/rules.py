"""A user's rule: finding it by its name, and playing it with a fresh copy in each episode."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from canter.data.group import bounds, choice_counts, fitter
from canter.data.layout import Layout
from canter.data.ragged import Array, Tree
from canter.envs.copier import Copier
from canter.envs.lookup import import_source
from canter.errors import ContractError, UsageError, suggest

Rule = Callable[[Tree, Array | None], Tree]
"""Takes one observation and its action mask, and returns one action."""


def names_code(source: object) -> bool:
    """Whether it is `file.py:name` or `module:name`, and not a path."""
    where, _, name = source.rpartition(":") if isinstance(source, str) else ("", "", "")
    return bool(where) and name.isidentifier() and not os.path.exists(str(source))


def named_rule(source: str) -> Any:
    where, _, name = source.rpartition(":")
    if not hasattr(module := import_source(where), name):
        raise UsageError(f"{where} has nothing called {name!r}.{suggest(name, vars(module))}")
    return getattr(module, name)


def absolute_name(source: str) -> str:
    """The name under which a process in any folder finds the same rule."""
    where, _, name = source.rpartition(":")
    return f"{Path(where).resolve()}:{name}" if where.endswith(".py") else source


def require_script(name: str, function: Any) -> None:
    try:
        inspect.signature(function).bind("obs", "mask")
    except TypeError:
        raise UsageError(f"Script {name!r} must be a function of (obs, mask), not {function!r}.") from None


def for_new_episode(copier: Copier) -> Rule:
    """A fresh copy of a function or an object, or a new instance of a class."""
    own = copier.copy()
    own = own() if isinstance(own, type) else own
    getattr(own, "reset", lambda: None)()
    return own  # type: ignore[no-any-return]


class ActionCheck:
    """Turns what a rule returns into an array for each leaf of the action. `who` names the rule in errors."""

    def __init__(self, action: Layout, who: str) -> None:
        self._who, self._fitters = who, [(leaf, fitter(leaf)) for leaf in action.dense]
        if choices := [(leaf, own) for leaf in action.dense if (own := choice_counts(leaf)) is not None]:
            counts = np.concatenate([own for _, own in choices])
            lows = np.concatenate([np.broadcast_to(bounds(leaf)[0], leaf.shape).ravel() for leaf, _ in choices])
            self._to_entry = counts.cumsum() - counts - lows  # What to add to each part to get its entry in a mask.

    def __call__(self, action: Tree, mask: Array | None) -> list[Array]:
        try:
            parts = [fit(leaf.convert(leaf.pick(action))[None])[0] for leaf, fit in self._fitters]
        except ContractError as error:
            raise UsageError(f"{self._who} returned a wrong {error}.") from None
        if mask is not None and not mask[np.concatenate(parts, None) + self._to_entry].all():
            raise UsageError(f"{self._who} chose {action}, which the action mask does not allow.")
        return parts
