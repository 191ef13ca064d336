"""Keeps the state that a rule has in its module apart for each env that the rule plays in."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from canter.envs.copier import Copier

_Variables = dict[tuple[Any, str], Any]
"""Values by their owner, which is a module or a class, and their name."""


class RuleGlobals:
    """Gives each column its own copy of the variables in a rule's module, and in the classes of that module.

    A copy of a rule does not include them, since pickle refers to an importable module by its name. Without this class,
    a rule that remembers its last observation in a global would read that of another env.
    """

    def __init__(self, rule: Any, entropy: list[int]) -> None:
        while isinstance(rule, functools.partial):
            rule = rule.func
        name = getattr(rule, "__module__", None)
        module = None if name in (None, "__main__") else sys.modules.get(str(name))  # A script is copied by value.
        classes = [one for one in vars(module).values() if isinstance(one, type)] if module else []
        self._owners: list[Any] = [module, *(one for one in classes if one.__module__ == name)] if module else []
        # Most names are code, and a difference of sets passes over those far faster than a test of each would.
        self._code = [
            {name for name, value in vars(one).items() if not _is_variable(name, value)} for one in self._owners
        ]
        self._copiers: dict[tuple[Any, str], Copier] = {}
        self._shared: set[tuple[Any, str]] = set()
        for at, (key, value) in enumerate(self._read().items()):
            self._shared.add(key)
            with contextlib.suppress(Exception):  # What cannot be copied, such as a connection, is meant to be shared.
                self._copiers[key] = copier = Copier(value, [*entropy, at])
                if copier.copy() is value and not isinstance(value, int | str | tuple | bytes | None):
                    del self._copiers[key]  # A singleton, such as a member of an enum.
                else:
                    self._shared.remove(key)
        self._of_column: dict[int, _Variables] = {}

    def call(self, column: int, function: Callable[..., Any], *args: Any) -> Any:
        """Calls the rule with that column's variables in place, and then puts the module's own back."""
        if column not in self._of_column:
            self._of_column[column] = {key: one.copy() for key, one in self._copiers.items() if key not in self._shared}
        own = self._read()
        self._write(self._of_column[column], own)
        try:
            return function(*args)
        finally:
            self._of_column[column] = self._read()
            self._write(own, self._of_column[column])

    def _read(self) -> _Variables:
        return {
            (owner, name): value
            for owner, code in zip(self._owners, self._code, strict=True)
            for name in sorted(vars(owner).keys() - code)
            if _is_variable(name, value := vars(owner)[name]) and (owner, name) not in self._shared
        }

    @staticmethod
    def _write(variables: _Variables, present: _Variables) -> None:
        for owner, name in present.keys() - variables.keys():
            delattr(owner, name)
        for key, value in variables.items():
            if key not in present or present[key] is not value:
                setattr(*key, value)


def _is_variable(name: str, value: Any) -> bool:
    """Modules, classes, functions and properties are code, and not state."""
    is_code = isinstance(value, type | ModuleType | BuiltinFunctionType) or hasattr(type(value), "__get__")
    return not (is_code or name.startswith("__"))
