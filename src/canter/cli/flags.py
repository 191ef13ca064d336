"""Flags from the fields of dataclasses. A field's type decides how it is read, and its docstring is its help."""

import argparse
import collections.abc
import dataclasses
import difflib
import itertools
import re
import shlex
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import docstring_parser

from canter.cli.pairs import parse_lineup, parse_pairs
from canter.errors import UsageError, whole

T = TypeVar("T")

POSITIONAL = {"positional": True}
"""The metadata of a field that is given without a flag."""

_WORDS = {"true": True, "false": False, "none": None}
_METAVARS = {bool: "[true|false]", dict: "KEY=VALUE"}
_SCALARS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


class Flag(NamedTuple):
    """One setting: a value of type `kind`, or several of them, and perhaps None. A `dict` takes KEY=VALUE words."""

    name: str
    kind: Any
    choices: tuple[Any, ...]
    several: bool
    optional: bool
    positional: bool
    default: Any
    owner: type

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def help(self) -> str:
        return _helps(self.owner).get(self.name, "")

    def read(self, word: str) -> Any:
        """One value from the command line."""
        try:
            if self.kind is bool or (self.optional and word == "None"):
                return _WORDS[word.lower()]
            if self.kind is float and ":" in word:  # A schedule, as in 0:1e-3,1:1e-5.
                return [list(map(float, pair.split(":"))) for pair in word.split(",")]
            return word if self.kind is str else _whole_number(word) if self.kind is int else float(word)
        except (KeyError, ValueError):
            raise UsageError(f"{self.spelling} takes {_SCALARS[self.kind]}, not {word!r}.") from None


@cache
def _helps(kind: type) -> dict[str, str]:
    """The docstring of each field."""
    parents = [parent for parent in reversed(kind.__mro__) if dataclasses.is_dataclass(parent)]
    fields = [field for parent in parents for field in docstring_parser.parse_from_object(parent).params]
    return {field.arg_name: field.description for field in fields if field.description}


def flags_of(settings: Any) -> dict[str, Flag]:
    """A flag for each field of a dataclass, or of an instance with other defaults, whose type words can express."""
    kind = settings if isinstance(settings, type) else type(settings)
    hints = typing.get_type_hints(kind)
    flags = {}
    for field in dataclasses.fields(kind):
        hint, is_optional = _first_option(hints[field.name])
        origin = typing.get_origin(hint)
        several = origin in (tuple, list, collections.abc.Sequence, collections.abc.Mapping)
        if several:
            hint = dict if origin is collections.abc.Mapping else _first_option(typing.get_args(hint)[0])[0]
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        if (scalar := type(choices[0]) if choices else hint) in (*_SCALARS, dict) and field.init:
            flags[field.name] = Flag(
                name=field.name,
                kind=scalar,
                choices=choices,
                several=several,
                optional=is_optional,
                positional=field.metadata == POSITIONAL,
                default={} if scalar is dict else getattr(settings, field.name, dataclasses.MISSING),
                owner=kind,
            )
    return flags


def _first_option(hint: Any) -> tuple[Any, bool]:
    """Of a union, its first type, and whether None is among the others."""
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    return next(option for option in options if option is not type(None)), type(None) in options


def parse(kind: type[T], argv: Sequence[str], command: str) -> T:
    """A dataclass from its flags."""
    return kind(**parse_flags({"options": flags_of(kind)}, argv, command, kind.__doc__))


def parse_flags(
    sections: Mapping[str, Mapping[str, Flag]],
    argv: Sequence[str],
    command: str,
    about: str | None,
    on_unknown: Callable[[str], object] = lambda name: None,
) -> dict[str, Any]:
    """The settings that `argv` gives, and no default. `on_unknown(name)` may raise a better error for a wrong flag."""
    parser = _Parser(f"canter {command}", sections, description=about)
    for word in parser.spelt_out(argv):
        spelling = word.partition("=")[0]
        if word.startswith("--") and spelling not in (*parser.spellings, "--", "--help"):
            on_unknown(spelling[2:].replace("-", "_").removeprefix("no_"))
            near = difflib.get_close_matches(spelling[2:], [known[2:] for known in parser.spellings], n=1)
            hint = f"Did you mean --{near[0]}?" if near else f"See canter {command} --help."
            raise UsageError(f"canter {command} has no flag {spelling}. {hint}")
    return parser.values(parser.parse_args(parser.spelt_out(argv)))


def peek(flags: Mapping[str, Flag], argv: Sequence[str]) -> dict[str, Any]:
    """The values of some flags that must be known before the others can be parsed."""
    parser = _Parser("canter", {"options": flags}, add_help=False)
    return parser.values(parser.parse_known_args(parser.spelt_out(argv))[0])


def typed(*words: str) -> str:
    """A command as it would be typed in this system's shell."""
    if sys.platform != "win32":
        return shlex.join(words)
    # In double quotes, which no path can hold, both of Windows' shells leave &, | and the like alone.
    return " ".join(
        word if re.fullmatch(r"[\w.:=/\\-]+", word) else '"' + word.replace('"', '""') + '"' for word in words
    )


class _Parser(argparse.ArgumentParser):
    """A mistake is a `UsageError` of one line."""

    def __init__(self, program: str, sections: Mapping[str, Mapping[str, Flag]], **options: Any) -> None:
        super().__init__(program, allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        self._flags = {name: flag for section in sections.values() for name, flag in section.items()}
        self.spellings = {flag.spelling: flag for flag in self._flags.values() if not flag.positional}
        self._actions_of: list[tuple[argparse.Action, Flag]] = []
        for title, section in sections.items():
            group = self if title == "options" else self.add_argument_group(title)
            self._actions_of += [(_declare(group, flag), flag) for flag in section.values()]

    def format_help(self) -> str:
        """Reading the docstrings takes long, so it waits until now."""
        for action, flag in self._actions_of:
            action.help = _explained(flag)
        return super().format_help()

    def spelt_out(self, argv: Sequence[str]) -> Iterator[str]:
        """With hyphens in each flag, and a value for each switch: `--x` is `--x=true`, and `--no-x` is `--x=false`."""
        switches = {spelling for spelling, flag in self.spellings.items() if flag.kind is bool and not flag.several}
        for word, following in itertools.pairwise([*argv, ""]):
            name, equals, value = word.partition("=")
            name = name.replace("_", "-")
            if not word.startswith("--"):
                yield word
            elif name in switches and not equals and following.lower() not in _WORDS:
                yield f"{name}=true"
            elif name.replace("--no-", "--", 1) in switches - {name} and not equals:
                yield name.replace("--no-", "--", 1) + "=false"
            elif equals and name in self.spellings and self.spellings[name].several:
                yield from (name, value)
            else:
                yield name + equals + value

    def values(self, parsed: argparse.Namespace) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, words in vars(parsed).items():
            flag = self._flags[name]
            if flag.kind is dict:
                values[name] = parse_lineup(words) if name.endswith("lineup") else parse_pairs(words, flag.spelling)
            elif flag.several:
                values[name] = None if flag.optional and words == ["None"] else list(map(flag.read, words))
            else:
                values[name] = flag.read(words)
        return values

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def _declare(group: Any, flag: Flag) -> Any:
    if flag.positional:
        count = "+" if flag.several else None if flag.default is dataclasses.MISSING else "?"
        return group.add_argument(flag.name, metavar=flag.name.upper(), nargs=count)
    metavar = "|".join(map(str, flag.choices)) or _METAVARS.get(flag.kind, flag.kind.__name__.upper())
    return group.add_argument(flag.spelling, metavar=metavar, nargs="*" if flag.several else None)


def _explained(flag: Flag) -> str:
    shown = " ".join(map(str, flag.default)) if isinstance(flag.default, tuple | dict) else flag.default
    default = "" if shown in (None, "", dataclasses.MISSING) else f" (default: {shown})"
    return (flag.help + default).replace("%", "%%")


def _whole_number(word: str) -> int:
    """People write large counts as 1e6."""
    number = int(word) if word.lstrip("+-").replace("_", "").isdigit() else whole(float(word))
    if not isinstance(number, int):
        raise ValueError(word)
    return number
