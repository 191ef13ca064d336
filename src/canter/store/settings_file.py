"""TOML files of settings."""

import ast
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from canter.errors import UsageError, suggest
from canter.store.checkpoint import PathLike

LACKS = "lacks"
"""The key under which a file that canter has written lists the settings that were code, and so are not in it."""
_LITERAL = "python_literal"


def to_toml(value: Any) -> Any:
    """A Python literal as it is if TOML gives it back the same, and otherwise as `{python_literal = "(1, None)"}`."""
    return value if _is_toml(value) else {_LITERAL: repr(value)}


def _is_toml(value: Any) -> bool:
    if type(value) is dict:
        return _LITERAL not in value and all(type(key) is str and _is_toml(entry) for key, entry in value.items())
    return all(map(_is_toml, value)) if type(value) is list else type(value) in (str, int, float, bool)


def from_toml(value: Any) -> Any:
    if not (isinstance(value, dict) and value.keys() == {_LITERAL}):
        return value
    try:
        return ast.literal_eval(value[_LITERAL])
    except (ValueError, SyntaxError, TypeError):
        raise UsageError(f"{_LITERAL} must be text such as 'None' or '(3, 4)', not {value[_LITERAL]!r}.") from None


def read_config(path: PathLike, tables: Collection[str]) -> dict[str, Any]:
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
        for name, entry in value.items() if is_table else [(key, value)]:
            if (name := name.replace("-", "_")) in settings:
                raise UsageError(f"{file} sets {name} twice.")
            if is_table and name in tables and isinstance(entry, dict):
                raise UsageError(f"{file}: [{key}.{name}] must be a table of its own, [{name}].")
            settings[name] = entry
        if is_table:
            settings[f"[{key.lower()}]"] = True
    return settings
