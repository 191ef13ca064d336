"""Which settings a stored run may go on with new values of."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from canter.errors import UsageError, suggest
from canter.learn.algorithm import OTHER_NAMES, Algorithm, with_settings
from canter.nets.network import Network
from canter.store.checkpoint import to_plain
from canter.train.settings import Settings

FIXED = {"buffer_size", "central_critic", "her", "normalize", "masks", "obs_keys", "critic_keys", "atari"}
FIXED |= Network.__dataclass_fields__.keys()
"""Settings that decide the shapes of what is stored, or what it means."""


def changed(
    algorithm: Algorithm, settings: Settings, changes: Mapping[str, Any]
) -> tuple[Algorithm, Settings, dict[str, Any]]:
    """Both with the changes, and the old and new value of each setting that differs."""
    own = {field.name for field in dataclasses.fields(algorithm) if field.init}
    known = (own | Settings.__dataclass_fields__.keys()) - FIXED
    for name in sorted(changes.keys() - known):
        if name in FIXED:
            raise UsageError(f"load cannot change {name}, since the stored weights or replay depend on it.")
        hint = suggest(OTHER_NAMES.get(name, name), known)
        raise UsageError(
            f"load cannot change {name}: {type(algorithm).__name__} and Trainer have no such setting.{hint}"
        )
    new_algorithm = with_settings(algorithm, {name: changes[name] for name in changes.keys() & own})
    new_algorithm.__post_init__()  # Not through the constructor, which a subclass may have replaced.
    new_settings = dataclasses.replace(settings, **{name: changes[name] for name in changes.keys() - own})
    record: dict[str, Any] = {}
    for name in changes:
        pair = (algorithm, new_algorithm) if name in own else (settings, new_settings)
        old, new = (_storable(getattr(one, name)) for one in pair)
        record |= {name: {"from": old, "to": new}} if old != new else {}
    return new_algorithm, new_settings, record


def _storable(value: Any) -> Any:
    plain = to_plain(value)
    return plain if isinstance(plain, int | float | str | list | None) else repr(value)
