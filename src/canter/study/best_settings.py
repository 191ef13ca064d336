"""The file of settings that a study ends with, for `canter train --config`."""

import ast
import os
from collections.abc import Mapping
from typing import Any

from canter.errors import warn
from canter.learn.catalogue import describe_algorithm
from canter.learn.interface.algorithm import Algorithm
from canter.nets.network import Network
from canter.store.checkpoint import to_plain
from canter.store.env_record import describe_kwargs
from canter.store.policies import describe_network
from canter.store.run import STARTS
from canter.store.settings_file import LACKS, to_toml

BEST_SETTINGS = "best.toml"


def as_config(algorithm: Algorithm, network: Network, options: dict[str, Any]) -> dict[str, Any]:
    """Every setting, so that the file means the same after defaults have changed. It lists those that are code."""
    described = describe_algorithm(algorithm)
    options = options | {"algo": algorithm if described["name"].startswith(":") else described["name"]}
    config, lacks = dict[str, Any](), list(described.get("others", ()))
    for name, value in options.items():
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if value is None or name in ("workers", "device", "loggers"):
            continue
        if name in ("env_kwargs", "eval_env_kwargs", "eval_lineup", "columns"):
            literals = describe_kwargs({str(key): entry for key, entry in dict(value).items()})
            config[name] = {key: to_toml(ast.literal_eval(text)) for key, text in literals.items() if text}
            lacks += [f"{name}.{key}" for key, text in literals.items() if not text]
        elif name == "policy_for" and value is str:
            config["policy_per_agent"] = True
        elif _is_plain(value := to_plain(value), name):
            config[name] = value
        else:
            lacks.append(name)
    layers = to_plain(describe_network(network))
    if layers.pop("encoder"):
        lacks.append("encoder")
    if lacks:
        warn(f"{BEST_SETTINGS} cannot hold {', '.join(lacks)}. To train with it, give that again.")
    tables = {"algorithm": _table(described["settings"], algorithm), "network": _table(layers, network)}
    return ({LACKS: lacks} if lacks else {}) | config | tables


def _table(settings: Mapping[str, Any], owner: Any) -> dict[str, Any]:
    """TOML has no None. A setting whose default is None is left out, and any other is written as its flag takes it."""
    return {
        name: "None" if value is None else value
        for name, value in settings.items()
        if value is not None or owner.__dataclass_fields__[name].default is not None
    }


def _is_plain(value: Any, name: str) -> bool:
    """Whether a flag could give it. Of the lists, only those of keys or numbers can be."""
    if isinstance(value, list):
        is_flag = name.endswith(("_keys", "constraints", "_scale", *STARTS))
        return is_flag and all(isinstance(one, str | int | float) for one in value)
    return isinstance(value, str | int | float)
