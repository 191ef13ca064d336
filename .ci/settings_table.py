"""Writes the table of settings in docs/reference.md, from the fields and docstrings of their classes."""

import dataclasses
import re
from pathlib import Path

import docstring_parser

import canter

REFERENCE = Path(__file__).parents[1] / "docs/reference.md"
HEAD = "| Setting | Of | Default | |\n|---|---|---|---|\n"


def settings(kind):
    """The name, default and description of each."""
    parents = [parent for parent in reversed(kind.__mro__) if dataclasses.is_dataclass(parent)]
    documented = [param for parent in parents for param in docstring_parser.parse_from_object(parent).params]
    about = {param.arg_name: " ".join(param.description.split()) for param in documented if param.description}
    for field in dataclasses.fields(kind):
        if field.init and not field.name.startswith("_"):
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            yield field.name, "required" if default is dataclasses.MISSING else f"`{default!r}`", about[field.name]


def table():
    """Classes that agree on a setting share its row."""
    owners = {}
    for kind in (canter.Run, canter.Network, canter.PPO, canter.DQN, canter.SAC, canter.TD3, canter.BC, canter.IQL):
        for name, default, about in settings(kind):
            owners.setdefault(name, {}).setdefault((default, about), []).append(kind.__name__)
    rows = [
        (f"`{name}`", ", ".join(kinds), default, about.replace("|", r"\|"))
        for name, versions in owners.items()
        for (default, about), kinds in versions.items()
    ]
    return HEAD + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def reference():
    """The page, with its table brought up to date."""
    before, after = re.split(re.escape(HEAD) + r"(?:\|.*\n)*", REFERENCE.read_text("utf-8"))
    return before + table() + after


if __name__ == "__main__":
    REFERENCE.write_text(reference(), "utf-8")
