"""Values from settings files, and `KEY=VALUE` pairs."""

import ast
import contextlib
import json
from collections.abc import Sequence
from typing import Any

from canter.cli.flags import Flag
from canter.errors import UsageError, require_choice, whole

TABLE_FLAGS = ("env_kwargs", "eval_env_kwargs", "eval_lineup")
"""Flags that take KEY=VALUE pairs, and are tables in a settings file."""


def from_file(path: str, flag: Flag, value: Any) -> Any:
    """A value from a settings file, as its flag would give it. Numbers are checked by the classes that take them."""
    if flag.name in TABLE_FLAGS:
        if not isinstance(value, dict):
            raise UsageError(f"{path}: {flag.name} must be a table, as in [{flag.name}], not {value!r}.")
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


def parse_lineup(words: Sequence[str]) -> dict[str, Any]:
    if odd := [word for word in words if "=" not in word]:
        raise UsageError(f"A lineup takes AGENT=POLICY pairs, as in player_1=random, not {odd[0]!r}.")
    return {agent: name for agent, _, name in (word.partition("=") for word in words)}


def parse_pairs(words: Sequence[str], flag: str = "--env-kwargs") -> dict[str, Any]:
    """`KEY=VALUE` words, or one JSON object. A value is a Python or JSON literal, or else plain text."""
    if len(words) == 1 and words[0].lstrip().startswith("{"):
        if not isinstance(whole := _value(words[0]), dict):
            raise UsageError(f"{flag} {words[0]} is not a valid JSON object.")
        return whole
    pairs = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (equals and key.isidentifier()):
            raise UsageError(f"{flag} takes KEY=VALUE pairs, as in gravity=-9.8, not {word!r}.")
        pairs[key] = _value(text)
    return pairs


def _value(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return text
