"""Algorithms by the names that the command and stored runs use."""

import dataclasses
import math
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from canter.envs.lookup import import_source
from canter.errors import UsageError, suggest, warn
from canter.learn.bc import BC
from canter.learn.dqn import DQN
from canter.learn.interface.algorithm import Algorithm, replaced, settings_at
from canter.learn.interface.off_policy import OffPolicyAlgorithm
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.learn.interface.schedules import OpenSchedule, Points, Schedule
from canter.learn.iql import IQL
from canter.learn.ppo import PPO
from canter.learn.sac import SAC
from canter.learn.td3 import TD3
from canter.store.checkpoint import to_plain

ALGORITHMS: dict[str, type[Algorithm]] = {"ppo": PPO, "dqn": DQN, "sac": SAC, "td3": TD3, "bc": BC, "iql": IQL}

_KINDS = (OnPolicyAlgorithm, OffPolicyAlgorithm)


def find_algorithm(name: str) -> type[Algorithm]:
    """One of canter's own, or the class that `file.py:Name` or `module:Name` names."""
    source, _, attribute = name.rpartition(":")
    if not source or name.endswith(".py"):
        if name.lower() not in ALGORITHMS:
            raise UsageError(f"algo must be one of {', '.join(ALGORITHMS)}, or file.py:MyAlgorithm, not {name!r}.")
        return ALGORITHMS[name.lower()]
    found = getattr(module := import_source(source), attribute, None)
    if found is None:
        raise UsageError(f"{source} has no algorithm called {attribute!r}.{suggest(attribute, vars(module))}")
    if not (isinstance(found, type) and issubclass(found, _KINDS)):
        raise UsageError(f"{name} must be a subclass of canter.OnPolicyAlgorithm or canter.OffPolicyAlgorithm.")
    return found


def algorithm_name(kind: type[Algorithm]) -> str:
    """What a stored run calls it. That of a user's class starts with a colon, so that it is never taken for ours."""
    return next((name for name, ours in ALGORITHMS.items() if kind is ours), f":{kind.__name__}")


def traced_settings(algorithm: Algorithm) -> list[str]:
    """The settings that are arguments of the compiled update, so that new values for them compile nothing.

    In canter's own algorithms that is every float. Code of the user's may branch on a float in Python.
    """
    ours = {base for kind in ALGORITHMS.values() for base in kind.__mro__}
    users = [(name, one) for kind in type(algorithm).__mro__ if kind not in ours for name, one in vars(kind).items()]
    has_own_code = any(hasattr(one, "__get__") and name[:2] != "__" and name != "defaults" for name, one in users)
    fields = () if has_own_code else dataclasses.fields(algorithm)
    floats = {field.name for field in fields if field.type in (float, float | None, Schedule, OpenSchedule)}
    floats.discard("initial_temperature")  # It sets first weights, which the learner makes outside the update.
    return sorted(
        {name for name in floats if getattr(algorithm, name) is not None} | settings_at(algorithm, 0.0).keys()
    )


def require_algorithm(algorithm: Any) -> None:
    if not isinstance(algorithm, _KINDS):
        raise UsageError(
            "algorithm must be canter.PPO(), DQN(), SAC(), TD3(), BC() or IQL(), or an instance of your own "
            f"subclass of canter.OnPolicyAlgorithm or canter.OffPolicyAlgorithm, not {algorithm!r}."
        )


def describe_algorithm(algorithm: Algorithm) -> dict[str, Any]:
    """Its name, the settings that JSON gives back as they were, and a description of the others."""
    values = {field.name: getattr(algorithm, field.name) for field in dataclasses.fields(algorithm)}
    settings = {key: to_plain(value) for key, value in values.items() if _is_plain(value)}
    others = {key: re.sub(r" at 0x\w+", "", repr(value))[:200] for key, value in values.items() if key not in settings}
    return {"name": algorithm_name(type(algorithm)), "settings": settings} | ({"others": others} if others else {})


def _is_plain(value: Any) -> bool:
    return isinstance(value, Points) or all(
        math.isfinite(part)
        if isinstance(part, float | np.floating)
        else isinstance(part, int | str | np.integer | np.bool_ | None) and not isinstance(part, Enum)
        for part in (value if type(value) is tuple else [value])
    )


def recall_algorithm(stored: Mapping[str, Any], given: Algorithm | None) -> Algorithm:
    """A run's algorithm with its stored settings. One of the user's own must be `given`."""
    name, settings = stored["name"], dict(stored["settings"])
    if given is None:
        if name.startswith(":"):
            raise UsageError(
                f"This run used its own algorithm, {name[1:]}. "
                "Opening a run never runs code that it names: pass it again as algorithm= (--algo)."
            )
        fields = ALGORITHMS[name].__dataclass_fields__
        return ALGORITHMS[name](**{key: value for key, value in settings.items() if fields[key].init})
    require_algorithm(given)
    kind, fields = type(given), {field.name: field for field in dataclasses.fields(given) if field.init}
    if name in ALGORITHMS and not isinstance(given, ALGORITHMS[name]):
        raise UsageError(f"This run used {name}, and cannot go on with {kind.__name__}.")
    if name != algorithm_name(kind):
        warn(f"This run used {name.lstrip(':')}, and goes on with {kind.__name__}.")
    if dropped := sorted(settings.keys() - fields.keys() - kind.__dataclass_fields__.keys()):
        warn(f"{kind.__name__} does not have this run's settings {', '.join(dropped)}, so they are dropped.")
    described = describe_algorithm(given)
    passed, kept = described["settings"] | described.get("others", {}), {}
    for key, text in stored.get("others", {}).items():
        if key in fields and passed[key] != text:
            warn(f"This run had {key}={text}, which cannot be stored. It goes on with {key}={passed[key]}.")
    for key in settings.keys() & fields.keys():
        if passed[key] != settings[key]:
            if repr(getattr(given, key)) != repr(fields[key].default):
                raise UsageError(f"This run has {key}={settings[key]!r}. To change that, pass {key}= to load itself.")
            kept[key] = settings[key]
    return replaced(given, kept)  # type: ignore[no-any-return]
