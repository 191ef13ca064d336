"""`KEY=VALUE` words."""

import ast
import contextlib
import json
from collections.abc import Sequence
from typing import Any

from canter.errors import UsageError


def parse_lineup(words: Sequence[str]) -> dict[str, Any]:
    if odd := [word for word in words if "=" not in word]:
        raise UsageError(f"A lineup takes AGENT=POLICY pairs, as in player_1=random, not {odd[0]!r}.")
    return {agent: name for agent, _, name in (word.partition("=") for word in words)}


def parse_pairs(words: Sequence[str], flag: str) -> dict[str, Any]:
    """`KEY=VALUE` words, or one JSON object. A value is a Python or JSON literal, or else plain text."""
    if len(words) == 1 and words[0].lstrip().startswith("{"):
        if not isinstance(whole := _value(words[0]), dict):
            raise UsageError(f"{flag} {words[0]} is not a valid JSON object.")
        return whole
    pairs = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (equals and (key.isidentifier() or flag == "--columns")):
            raise UsageError(f"{flag} takes KEY=VALUE pairs, as in gravity=-9.8, not {word!r}.")
        pairs[key] = _value(text)
    return pairs


def _value(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return text
