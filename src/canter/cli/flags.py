"""Flags from the fields of dataclasses. A field's type decides how it is read, and its docstring is its help."""

import argparse
import collections.abc
import dataclasses
import difflib
import re
import shlex
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import docstring_parser

from canter.errors import UsageError, whole

T = TypeVar("T")

POSITIONAL = {"positional": True}
"""The metadata of a field that is given without a flag."""

_WORDS = {"true": True, "false": False, "none": None}
_SCALARS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


class Flag(NamedTuple):
    """One setting: a value of type `kind`, or several of them, and perhaps None."""

    name: str
    kind: Any
    choices: tuple[Any, ...]
    several: bool
    optional: bool
    positional: bool
    default: Any
    help: str

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")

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


def flags_of(settings: Any) -> dict[str, Flag]:
    """A flag for each field of a dataclass, or of an instance with other defaults, whose type words can express."""
    kind = settings if isinstance(settings, type) else type(settings)
    hints = typing.get_type_hints(kind)
    parents = [parent for parent in reversed(kind.__mro__) if dataclasses.is_dataclass(parent)]
    helps = {
        p.arg_name: p.description
        for c in parents
        for p in docstring_parser.parse_from_object(c).params
        if p.description
    }
    flags = {}
    for field in dataclasses.fields(kind):
        hint = hints[field.name]
        options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
        hint = next(option for option in options if option is not type(None))
        several = typing.get_origin(hint) in (tuple, list, collections.abc.Sequence)
        hint = typing.get_args(hint)[0] if several else hint
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        if (scalar := type(choices[0]) if choices else hint) in _SCALARS and field.init:
            flags[field.name] = Flag(
                name=field.name,
                kind=scalar,
                choices=choices,
                several=several,
                optional=type(None) in options,
                positional=field.metadata == POSITIONAL,
                default=getattr(settings, field.name, dataclasses.MISSING),
                help=helps.get(field.name, ""),
            )
    return flags


def parse(kind: type[T], argv: Sequence[str], command: str) -> T:
    """A dataclass from its flags."""
    return kind(**parse_flags({"options": flags_of(kind)}, argv, command, kind.__doc__))


def parse_flags(
    sections: Mapping[str, Mapping[str, Flag]], argv: Sequence[str], command: str, about: str | None
) -> dict[str, Any]:
    """The settings that `argv` gives, and no default. A mistake is a `UsageError` of one line."""
    flags = {name: flag for section in sections.values() for name, flag in section.items()}
    parser = _Parser(f"canter {command}", description=about, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for title, section in sections.items():
        group = parser if title == "options" else parser.add_argument_group(title)
        for flag in section.values():
            _declare(group, flag)
    words, switches = _take_switches(argv, flags, command)
    given = {}
    for name, value in vars(parser.parse_args(words)).items():
        if not flags[name].several:
            given[name] = flags[name].read(value)
        else:
            given[name] = None if flags[name].optional and value == ["None"] else list(map(flags[name].read, value))
    return given | switches


def typed(*words: str) -> str:
    """A command as it would be typed in this system's shell."""
    if sys.platform != "win32":
        return shlex.join(words)
    # In double quotes, which no path can hold, both of Windows' shells leave &, | and the like alone.
    return " ".join(
        word if re.fullmatch(r"[\w.:=/\\-]+", word) else '"' + word.replace('"', '""') + '"' for word in words
    )


def flag_names(argv: Sequence[str]) -> list[str]:
    """The names of the flags in `argv`, spelt as fields are."""
    return [word[2:].partition("=")[0].replace("-", "_").removeprefix("no_") for word in argv if word.startswith("--")]


def flag_value(argv: Sequence[str], flag: str) -> str | None:
    """The word after a flag that must be known before the others can be parsed."""
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    places = [at for at, word in enumerate(words[:-1]) if word == flag]
    return words[places[-1] + 1] if places else None


def is_on(argv: Sequence[str], name: str, otherwise: bool) -> bool:
    """As `flag_value`, for a flag that is true or false."""
    given = [word.partition("=")[0] for word in argv if word.partition("=")[0] in (f"--{name}", f"--no-{name}")]
    return given[-1] == f"--{name}" and str(flag_value(argv, given[-1])).lower() != "false" if given else otherwise


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def _declare(group: Any, flag: Flag) -> None:
    is_required = flag.default is dataclasses.MISSING
    shown = " ".join(map(str, flag.default)) if isinstance(flag.default, tuple) else flag.default
    default = "" if is_required or shown in (None, "") else f" (default: {shown})"
    about = (flag.help + default).replace("%", "%%")
    if flag.positional:
        count = "+" if flag.several else None if is_required else "?"
        group.add_argument(flag.name, help=about, metavar=flag.name.upper(), nargs=count)
    elif flag.kind is bool and not flag.several:
        group.add_argument(flag.spelling, help=about, action=argparse.BooleanOptionalAction)
    else:
        metavar = "|".join(map(str, flag.choices)) or flag.kind.__name__.upper()
        group.add_argument(flag.spelling, help=about, metavar=metavar, nargs="*" if flag.several else None)


def _take_switches(argv: Sequence[str], flags: Mapping[str, Flag], command: str) -> tuple[list[str], dict[str, Any]]:
    """Reads `--x`, `--no-x` and `--x false`, since argparse would take the env's name after `--x` for its value.

    Returns the other words too, with hyphens in their flags.
    """
    by_spelling = {flag.spelling: flag for flag in flags.values() if not flag.positional}
    negations = {f"--no-{flag.spelling[2:]}": flag for flag in by_spelling.values() if flag.kind is bool}
    words, switches, waiting = [], {}, list(reversed(argv))
    while waiting:
        word = waiting.pop()
        spelling, equals, value = word.replace("_", "-", word.partition("=")[0].count("_")).partition("=")
        if not word.startswith("--") or word in ("--", "--help"):
            words.append(word)
        elif spelling in negations and not equals:
            switches[negations[spelling].name] = False
        elif spelling not in by_spelling:
            near = difflib.get_close_matches(spelling[2:], [known[2:] for known in by_spelling | negations], n=1)
            hint = f"Did you mean --{near[0]}?" if near else f"See canter {command} --help."
            raise UsageError(f"canter {command} has no flag {spelling}. {hint}")
        elif (flag := by_spelling[spelling]).kind is bool and not flag.several:
            has_word = not equals and bool(waiting) and waiting[-1].lower() in _WORDS
            switches[flag.name] = flag.read(value if equals else waiting.pop() if has_word else "true")
        else:
            words += [spelling, value] if equals and flag.several else [spelling + equals + value]
    return words, switches


def _whole_number(word: str) -> int:
    """People write large counts as 1e6."""
    number = int(word) if word.lstrip("+-").replace("_", "").isdigit() else whole(float(word))
    if not isinstance(number, int):
        raise ValueError(word)
    return number
