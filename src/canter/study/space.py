"""Which settings a study searches, and over what values."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from canter.errors import UsageError, suggest
from canter.learn.catalogue import ALGORITHMS
from canter.learn.interface.algorithm import OTHER_NAMES, Algorithm, replaced
from canter.nets.network import Network
from canter.store.checkpoint import PathLike, to_plain
from canter.store.run import SETTINGS, Run
from canter.store.settings_file import read_config

Space = dict[str, Any]
"""For each setting, a list of choices, or a dict of `low`, `high` and perhaps `log`."""

_COMMON = {
    "learning_rate": {"low": 1e-4, "high": 3e-3, "log": True},
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "minibatch_size": [64, 128, 256, 512],
}
_ACTOR_CRITIC = _COMMON | {"tau": {"low": 0.002, "high": 0.05, "log": True}, "n_steps": [1, 3, 5]}
_DEFAULT_SPACES: dict[str, Space] = {
    "ppo": _COMMON
    | {
        "gae_lambda": [0.8, 0.9, 0.95, 0.98],
        "entropy_coef": {"low": 1e-5, "high": 0.05, "log": True},
        "clip_range": {"low": 0.1, "high": 0.4},
        "anneal": [False, True],
    },
    "dqn": _COMMON
    | {
        "n_steps": [1, 3, 5],
        "target_interval": [256, 512, 2048, 8192],
        "exploration_fraction": {"low": 0.05, "high": 0.5},
        "final_epsilon": {"low": 0.005, "high": 0.2, "log": True},
    },
    "sac": _ACTOR_CRITIC,
    "td3": _ACTOR_CRITIC | {"exploration_noise": {"low": 0.05, "high": 0.5, "log": True}},
}
_OF_THE_RUN = ("num_envs", "normalize")


def default_space(algorithm: Algorithm, fixed: Any = ()) -> Space:
    """Of the nearest of canter's algorithms, without what is `fixed` or has been set to other than its default."""
    space = next((space for name, space in _DEFAULT_SPACES.items() if isinstance(algorithm, ALGORITHMS[name])), _COMMON)
    defaults = {field.name: field.default for field in dataclasses.fields(algorithm)}
    return {
        name: values
        for name, values in space.items()
        if getattr(algorithm, name) == defaults[name] and name not in fixed
    }


def read_space(space: Mapping[str, Any] | PathLike, algorithm: Algorithm, network: Network) -> Space:
    """The user's space, with the ends of each range and every choice checked."""
    if isinstance(space, str | os.PathLike):
        in_file = read_config(space, (*ALGORITHMS, "algorithm", "network", "trainer"))
        space = {name: values for name, values in in_file.items() if not name.startswith("[")}
    known = {field.name for one in (algorithm, network) for field in dataclasses.fields(one)} - {"encoder"}
    for name, values in space.items():
        if name not in known and name not in _OF_THE_RUN:
            hint = suggest(OTHER_NAMES.get(name, name), [*known, *_OF_THE_RUN])
            raise UsageError(f"The search space has {name!r}, which is not a setting that can be tuned.{hint}")
        is_range = isinstance(values, Mapping) and {"low", "high"} <= values.keys() <= {"low", "high", "log"}
        if not (is_range or (isinstance(values, list) and values)):
            raise UsageError(
                f"In the search space, {name} must be a list of choices, or a range as in "
                f"{{low = 1e-4, high = 1e-2, log = true}}, not {values!r}."
            )
        for value in (values["low"], values["high"]) if is_range else values:
            applied({name: value}, algorithm, network)
        if is_range and not (isinstance(values["low"], int | float) and isinstance(values["high"], int | float)):
            raise UsageError(f"In the search space, the range of {name} must be between two numbers.")
        if is_range and (values["low"] > values["high"] or (values.get("log") and values["low"] <= 0)):
            raise UsageError(f"In the search space, {name} must have low no more than high, and above 0 with log.")
    if not space:
        raise UsageError("The search space is empty.")
    return to_plain(dict(space))  # type: ignore[no-any-return]


def applied(settings: Mapping[str, Any], algorithm: Algorithm, network: Network) -> tuple[Any, Network, dict[str, Any]]:
    """The algorithm and the network with a trial's settings, and those settings that are `Trainer`'s."""
    plain: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()
    }
    of_run = {name: plain.pop(name) for name in _OF_THE_RUN if name in plain}
    of_network = {name: plain.pop(name) for name in Network.__dataclass_fields__ if name in plain}
    Run(env="", **of_run)
    return replaced(algorithm, plain), dataclasses.replace(network, **of_network), of_run


def present_values(space: Space, algorithm: Algorithm, network: Network) -> dict[str, Any]:
    """As Optuna's parameters, the values that the study starts from, where the space has them."""
    params = {}
    for name, values in space.items():
        value = to_plain(getattr(algorithm, name, getattr(network, name, None)))
        if isinstance(values, list) and value in values:
            params[name] = _choice(values[values.index(value)])
        elif isinstance(values, dict) and isinstance(value, int | float) and values["low"] <= value <= values["high"]:
            params[name] = value
    return params


def finite_choices(space: Space) -> dict[str, list[Any]] | None:
    """Each setting's choices as Optuna's parameters, unless the space has a range."""
    if not all(isinstance(values, list) for values in space.values()):
        return None
    return {name: list(map(_choice, values)) for name, values in space.items()}


def suggested(trial: Any, space: Space, algorithm: Algorithm) -> dict[str, Any]:
    settings, fields = {}, SETTINGS | Network.__dataclass_fields__ | algorithm.__dataclass_fields__
    for name, values in space.items():
        if isinstance(values, list):
            choices = list(map(_choice, values))
            settings[name] = values[choices.index(trial.suggest_categorical(name, choices))]
        elif fields[name].type in (int, int | None, "int", "int | None"):
            settings[name] = trial.suggest_int(
                name, int(values["low"]), int(values["high"]), log=values.get("log", False)
            )
        else:
            settings[name] = trial.suggest_float(name, **values)
    return settings


def _choice(value: Any) -> Any:
    """Optuna stores only numbers and text."""
    return json.dumps(value) if isinstance(value, list) else value
