"""A run's record as it may leave the run's folder: in a saved file, a report or a tracker."""

import re
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import PureWindowsPath
from typing import Any

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(r"key|token|secret|pass|pw|auth|cred|account|(^|_)(pin|otp|code|id)($|_)", re.IGNORECASE)
_ABSOLUTE_PATH = re.compile(r"""(^|['"])(~?/\w|[A-Za-z]:[\\/])""")


def could_be_secret(key: str, text: str | None) -> bool:
    """Whether a described argument may be a credential: any that holds text, and a number with a telling name."""
    if text in (None, "None", "True", "False"):
        return False
    return "'" in str(text) or '"' in str(text) or bool(_SECRET_NAME.search(key))


def without_secrets(
    kwargs: Mapping[str, str | None], mark: str | None = HIDDEN, shown: Collection[str] = ()
) -> dict[str, str | None]:
    return {key: mark if could_be_secret(key, text) and key not in shown else text for key, text in kwargs.items()}


def for_sharing(record: Mapping[str, Any], mark: str | None = None, shown: Collection[str] = ()) -> Any:
    """The record with no local paths, and with `mark` in place of each of the envs' arguments that could be secret.

    With None for a mark, it is still a header that `load` can read, once those arguments are passed again.
    """
    hidden = partial(without_secrets, mark=mark, shown=shown)
    shared = {**record, "folder": None, "eval_env_kwargs": hidden(record["eval_env_kwargs"])}
    for name in ("env", "eval_env"):
        if env := record[name]:  # A short password could be found again from the fingerprint.
            source, colon, thing = (env["name"] or "").rpartition(":")
            named = env["name"] and (file_name(source) if source.endswith(".py") else source) + colon + thing
            shared[name] = env | {"name": named, "file": None, "fingerprint": None, "kwargs": hidden(env["kwargs"])}
    shared["start_from"] = record["start_from"] and file_name(record["start_from"])
    shared["algorithm"] = {
        part: _without_paths(value) if isinstance(value, dict) else value for part, value in record["algorithm"].items()
    }
    shared["changes"] = [change | {"settings": _without_paths(change["settings"])} for change in record["changes"]]
    if attributes := record.get("attributes"):
        shared["attributes"] = attributes | {"literals": hidden(attributes["literals"])}
    return shared


def shareable(record: Mapping[str, Any], shown: Collection[str] = ()) -> dict[str, Any]:
    """A run's record for a tracker or a report. `shown` names arguments that the user knows to be safe."""
    shared: dict[str, Any] = for_sharing(record, HIDDEN, shown)
    del shared["folder"]
    for name in ("env", "eval_env"):
        shared[name] = shared[name] and {key: shared[name][key] for key in ("name", "short_name", "module", "kwargs")}
    return shared


def file_name(path: str) -> str:
    return PureWindowsPath(path).name  # This class takes either separator.


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An algorithm of the user's may have a path among its settings."""
    return {name: value for name, value in settings.items() if not _ABSOLUTE_PATH.search(str(value))}
