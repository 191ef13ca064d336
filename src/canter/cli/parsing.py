"""Flags, settings files and `KEY=VALUE` pairs."""

import ast
import contextlib
import dataclasses
import difflib
import io
import json
import re
import tomllib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from canter.errors import UsageError, suggest

T = TypeVar("T")


def parse(kind: type[T], argv: Sequence[str], command: str) -> T:
    """A dataclass from its flags. A mistake is a `UsageError` of one line."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    flags = [f"--{prefix}{field.name.replace('_', '-')}" for field in fields for prefix in ("", "no-")]
    for word in argv:
        flag = word.partition("=")[0].replace("_", "-")
        if flag.startswith("--") and flag not in (*flags, "--help"):
            near = difflib.get_close_matches(flag, flags, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"See canter {command} --help."
            raise UsageError(f"canter {command} has no flag {flag}. {hint}")
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(kind, args=argv, prog=f"canter {command}")
    except SystemExit as exit:
        if not exit.code:
            raise
    # tyro draws a box: a title, its message, a rule, and a pointer to the help.
    _, *lines = re.sub(r"\x1b\[[0-9;]*m|[│|]|[─╰╯]|-{3,}", "", complaint.getvalue()).strip().splitlines()
    message = " ".join(re.split("Argument helptext|For full help", " ".join(lines))[0].split())
    raise UsageError(f"{message.rstrip('.')}. See canter {command} --help.")


def flag_names(argv: Sequence[str]) -> set[str]:
    """The fields that flags set."""
    return {word[2:].partition("=")[0].replace("-", "_").removeprefix("no_") for word in argv if word.startswith("--")}


def flag_value(argv: Sequence[str], flag: str) -> str | None:
    """The value of a flag that decides which other flags there are."""
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    places = [at for at, word in enumerate(words[:-1]) if word == flag]
    return words[places[-1] + 1] if places else None


def read_config(path: str, tables: Collection[str]) -> dict[str, Any]:
    """A TOML file's settings, named as fields are. Those inside `tables` are lifted out, with the table's name kept."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise UsageError(f"There is no file {file}.{suggest(str(file), map(str, file.parent.glob('*.toml')))}")
    try:
        data = tomllib.loads(text := file.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text, as TOML must be. Save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        # In ASCII, so that a curly quote or a no-break space shows.
        place, lines = re.search(r"at line (\d+), column \d+\)$", str(error)), text.split("\n")
        shown = f", in {lines[int(place[1]) - 1][:80]!a}" if place else ""
        hint = "Each line is name = value, with text in plain quotes, and true and false in lower case."
        raise UsageError(f"{file} is not valid TOML: {error}{shown}. {hint}") from None
    settings: dict[str, Any] = {}
    for key, value in data.items():
        is_table = key.lower() in tables and isinstance(value, dict)
        for name, own in value.items() if is_table else [(key, value)]:
            if (name := name.replace("-", "_")) in settings:
                raise UsageError(f"{file} sets {name} twice.")
            settings[name] = own
        if is_table:
            settings[f"[{key.lower()}]"] = True
    return settings


def parse_pairs(words: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` words, or one JSON object. A value is a Python or JSON literal, or else plain text."""
    if len(words) == 1 and words[0].lstrip().startswith("{"):
        if not isinstance(whole := _value(words[0]), dict):
            raise UsageError(f"--env-kwargs {words[0]} is not a valid JSON object.")
        return whole
    pairs = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (equals and key.isidentifier()):
            raise UsageError(f"--env-kwargs takes KEY=VALUE pairs, as in gravity=-9.8, not {word!r}.")
        pairs[key] = _value(text)
    return pairs


def _value(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return text
