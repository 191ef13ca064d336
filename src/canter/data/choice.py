"""A setting that canter has chosen."""

from typing import Any, NamedTuple


class Choice(NamedTuple):
    """The `value` that canter has chosen for a setting, and the `reason` that it shows to people."""

    value: Any
    reason: str

    def __str__(self) -> str:
        return f"{_as_flag(self.value)}: {self.reason}"


def _as_flag(value: Any) -> str:
    if isinstance(value, list | tuple) and isinstance(value[0], list | tuple):
        return ",".join(f"{share:g}:{number:g}" for share, number in value)
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
