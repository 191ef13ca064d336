"""Settings files and `KEY=VALUE` pairs."""

import ast
import contextlib
import json
import re
import tomllib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from canter.cli.flags import Flag
from canter.errors import UsageError, require_choice, suggest, whole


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
            if is_table and name in tables and isinstance(own, dict):
                raise UsageError(f"{file}: [{key}.{name}] must be a table of its own, [{name}].")
            settings[name] = own
        if is_table:
            settings[f"[{key.lower()}]"] = True
    return settings


def from_file(path: str, flag: Flag, value: Any) -> Any:
    """A value from a settings file, as its flag would give it. Numbers are checked by the classes that take them."""
    if flag.name == "env_kwargs":
        if not isinstance(value, dict):
            raise UsageError(f"{path}: env_kwargs must be a table, as in [env_kwargs], not {value!r}.")
        return value
    if flag.optional and value == "None":
        return None
    if flag.several:
        if isinstance(value, str) and flag.kind is not str:
            raise UsageError(f"{path}: {flag.name} must be a list without quotes, as in [64, 64], not {value!r}.")
        each = flag._replace(several=False, optional=False)
        return [from_file(path, each, one) for one in (value if isinstance(value, list) else [value])]
    if flag.kind is str and not isinstance(value, str):
        raise UsageError(f"{path}: {flag.name} must be text in quotes, not {value!r}.")
    if flag.kind is bool:
        require_choice(f"{path}: {flag.name}", value, (False, True))
    return whole(value) if flag.kind is int else value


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
