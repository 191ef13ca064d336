"""Turns what any release has stored into today's format. Nothing else knows that there were other formats.

Each step takes a run from one format to the next. The tensors are converted only as they are read.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from canter.data import spaces
from canter.data.constraints import Constraint
from canter.data.layout import Layout
from canter.data.outcomes import Outcome
from canter.data.ragged import Array

FORMAT_VERSION = 6

Header = dict[str, Any]
Reader = Callable[[str], Array]
"""Gives a tensor by its name."""

_EVERY_ALGORITHMS_SETTINGS = {"rollout_steps", "minibatch_size", "learning_rate", "gamma"}
_OFF_POLICY_SETTINGS = {"buffer_size", "warmup_steps", "updates", "n_steps"}
_FORMAT_1_SETTINGS = {
    "ppo": {"epochs", "gae_lambda", "clip_range", "entropy_coef", "value_coef", "max_grad_norm", "target_kl", "anneal"},
    "dqn": {
        "double",
        "target_interval",
        "final_epsilon",
        "exploration_fraction",
        "max_grad_norm",
        *_OFF_POLICY_SETTINGS,
    },
    "sac": {"tau", *_OFF_POLICY_SETTINGS},
}
_ONE_HOT_UP_TO, _ALWAYS_ONE_HOT = 128, 1_000_000
_SEQUENCE_LENGTH, _COSTS = 8, "terms/constraints/costs"
_NETWORK_BEFORE_5 = {"frames": 1, "flatten_up_to": 0, "board_filter": 0}


def migrate_record(record: Header) -> Header:
    """The part of a header that is also in `run.json`. It is changed in place."""
    if record["format_version"] < 2:
        _record_from_1(record)
    if record["format_version"] < 3:
        _record_from_2(record)
    if record["format_version"] < 4:
        _record_from_3(record)
    if record["format_version"] < 5:
        _record_from_4(record)
    if record["format_version"] < 6:
        _record_from_5(record)
    return record | {"format_version": FORMAT_VERSION}


def migrate_checkpoint(header: Header, read: Reader) -> tuple[Header, Reader]:
    version, header = header["format_version"], migrate_record(header)
    if version < 3:
        header["outsiders"] = []
        header["counters"] |= {"evaluations_since_best": 0, "recent_info": {}}
    if version < 4:
        read = _checkpoint_from_3(header, read)
    if version < 5:
        _checkpoint_from_4(header)
    if version < 6:
        _checkpoint_from_5(header)
        read = partial(_read_from_5, read)
    return header, read


def migrate_study(identity: Header) -> Header:
    """What a study's trials have in common. The first studies knew an env only by the last word of its name."""
    settings = {"one_hot_up_to": _ONE_HOT_UP_TO, **_NETWORK_BEFORE_5, "precondition": False} | identity["settings"]
    if "buffer_size" in settings:
        settings = {"sequence_length": _SEQUENCE_LENGTH} | settings
    if isinstance(identity["env"], dict):
        return identity | {"settings": settings}
    env = _unknown_env() | {"short_name": identity["env"], "kwargs": identity["env_kwargs"]}
    return identity | {"env": env, "settings": settings}


def _unknown_env() -> Header:
    return dict.fromkeys(("name", "short_name", "module", "file", "fingerprint"))


def _record_from_1(record: Header) -> None:
    env, algorithm = record["env"], record["algorithm"]
    record["eval_env"] = None
    record["env"] = _unknown_env() | env | {"short_name": env["name"] and env["name"].rpartition(":")[2]}
    # A subclass was stored under the name of its base.
    if algorithm["settings"].keys() - _EVERY_ALGORITHMS_SETTINGS - _FORMAT_1_SETTINGS[algorithm["name"]]:
        algorithm["name"] = f":a subclass of {algorithm['name']}"


def _record_from_2(record: Header) -> None:
    record |= {"start_from": None, "changes": [], "eval_env_kwargs": {}, "eval_lineup": None}
    record["network"] = {"critic_hidden": None, "attention": 0, "graph_layers": 3, "pointer": None} | record["network"]
    later: Header = {"info_keys": [], "best_by": None, "stop_at": None, "patience": None, "critic_keys": []}
    record["settings"] = later | record["settings"]


def _record_from_3(record: Header) -> None:
    record["folder"] = None
    record["network"] = {"one_hot_up_to": _ONE_HOT_UP_TO} | record["network"]
    for name in ("env", "eval_env"):
        record[name] = record[name] and _unknown_env() | record[name]


def _record_from_4(record: Header) -> None:
    record |= {"total_time": None, "choices": {}, "open": []}
    record["network"] |= _NETWORK_BEFORE_5
    record["settings"] |= {"minimize": False, "constraints": [], "self_play": False}


def _record_from_5(record: Header) -> None:
    choices, settings = record["choices"], record["settings"]
    if "game" in choices:
        choices["game"]["value"] = {"open": "perfect", "hidden": "imperfect"}[choices["game"]["value"]]
    settings["game"] = choices["game"]["value"] if "game" in choices else None
    settings |= {"bypass_checks": True, "correction_scale": None, "pair_episodes": False}
    settings |= {"start_action": [], "base_gain": [], "base_offset": [], "common_mode": False}
    settings |= {"noise_beta": 0.0, "novelty_bonus": 0.0}
    settings["negamax"] = "negamax" in choices if settings["game"] else None
    unset = {"network" if name == "layers" else name for name in record.pop("open") if name != "game"}
    record["unset"] = sorted(unset | choices.keys())


def _checkpoint_from_5(header: Header) -> None:
    """Format 5 kept the state of every feature among the counters."""
    counters, settings = header["counters"], header["settings"]
    texts, span = settings["constraints"], {"is_implied": False, "first_steps": 0, "first_seconds": 0, "first_share": 0}
    kept = "steps", "agent_steps", "rounds", "episodes", "seconds", "recent", "recent_info"
    header["counters"] = {name: counters[name] for name in kept} | {"span": span}
    header["unset"] = [] if counters["steps"] or counters["weaned"] else header["unset"]
    header["attributes"] = {"literals": {}, "arrays": {}, "calls": []}
    header["is_best"] = counters["best_return"] is not None
    header["extensions"] = _sections_from_5(counters, settings)
    for player in header["fixed_players"]:
        player["deterministic"] = True
    for policy in header["policies"]:
        policy["reward_terms"] = {_COSTS: len(texts)} if texts and policy["has_replay"] else {}
    # Format 5 does not say whether a checkpoint is the best, so training's last episodes stand for its weights.
    recent = {text: counters["recent_info"].get(Constraint.parse(text).measure, []) for text in texts}
    header["outcomes"] = {
        text: Outcome.of(Constraint.parse(text), values).unconfirmed().stored() for text, values in recent.items()
    }


def _sections_from_5(counters: Header, settings: Header) -> Header:
    sections: Header = {
        "evaluation": {
            "evaluated_at": counters["evaluated_at"],
            "steps_spent": counters["eval_steps"],
            "since_best": counters["evaluations_since_best"],
            "stopped_by": counters["stopped_by"],
            "stop_rule": [settings["stop_at"], settings["patience"]],
        }
    }
    if counters["multipliers"]:
        sections["constraints"] = {
            "multipliers": [
                one | {"shift_at": None, "first_climb": None, "is_engaged": one["unit"] > 0}
                for one in map(counters["multipliers"].get, settings["constraints"])
            ]
        }
    if counters["weaned"] is not None:
        sections["imitation"] = {"decay": counters["weaned"]}
    if settings["game"]:
        highest = None if settings["best_by"] or counters["rating"] is None else counters["best_return"]
        ratings = {"rating": counters["rating"], "highest": highest}
        known = {name: value for name, value in ratings.items() if value is not None}
        sections["league"] = {"pool": counters["past_selves"], **known}
    return sections


def _read_from_5(read: Reader, name: str) -> Array:
    return read(name.replace(f"/replay/{_COSTS}", "/replay/costs"))


def _checkpoint_from_4(header: Header) -> None:
    counters, header["deterministic"] = header["counters"], True
    counters |= {"eval_steps": 0, "best_is_evaluated": bool(header["settings"]["eval_every"])}
    counters |= {"best_outcomes": {}, "multipliers": {}, "weaned": None, "past_selves": {}, "rating": None}
    is_off_policy = "buffer_size" in header["algorithm"]["settings"]
    for group in header["groups"]:
        group["model"]["options"]["on_policy"] = not is_off_policy
    for player in header["fixed_players"]:
        if "model" in player:
            player["network"] |= _NETWORK_BEFORE_5
            player["model"]["options"]["on_policy"] = player["model"]["options"]["kind"] == "stochastic"


def _checkpoint_from_3(header: Header, read: Reader) -> Reader:
    counters, converted = header["counters"], dict[str, Callable[[], Array]]()
    header["lineage"] = {header["run_id"]: counters["steps"]} if counters["steps"] else {}
    total = counters.pop("total_steps")
    counters |= {"stopped_by": None, "evaluated_at": counters["steps"]}
    has_unknown_state = header["algorithm"]["settings"].get("central_critic")
    if has_unknown_state or any(_has_many_values(group["model"]["observation_space"]) for group in header["groups"]):
        header["network"]["one_hot_up_to"] = _ALWAYS_ONE_HOT
    was_scale_free = [group["model"]["options"].get("scale_free") for group in header["groups"]]
    layouts = [_model_from_3(group["model"], header["network"]) for group in header["groups"]]

    for number, policy in enumerate(header["policies"]):
        prefix, group = f"policies/{number}/", header["groups"][policy["group"]]
        converted[prefix + "acting"] = partial(_repacked, read, prefix + "acting", *layouts[policy["group"]])
        count = f"{prefix}state/{next(iter(group['trained']))}/count"
        has_learnt = policy["has_replay"] and read(count) > 0
        converted[prefix + "state/gradient steps"] = partial(read, count)
        policy["explored"] = min(counters["steps"] / total, 1.0) if has_learnt and total else None
        is_off_policy = group["model"]["options"]["kind"] != "stochastic"
        if is_off_policy and not was_scale_free[policy["group"]]:
            converted[prefix + "moments/returns"] = partial(_centred, read, prefix + "moments/returns")
    header["fixed_players"] = header.pop("outsiders")
    for number, player in enumerate(header["fixed_players"]):
        player["masked"] = header["groups"][player["group"]]["masked"]
        if "model" in player:
            is_large = _has_many_values(player["model"]["observation_space"])
            player["network"]["one_hot_up_to"] = _ALWAYS_ONE_HOT if is_large else _ONE_HOT_UP_TO
            packings, name = _model_from_3(player["model"], player["network"]), f"outsiders/{number}/acting"
            converted[f"fixed_players/{number}/acting"] = partial(_repacked, read, name, *packings)
    return partial(_read_from_3, read, converted)


def _read_from_3(read: Reader, converted: dict[str, Callable[[], Array]], name: str) -> Array:
    if name in converted:
        return converted[name]()
    key, _, part = name.rpartition("/")
    if "/state/" in key and key.endswith("/0") and part in ("count", "mu", "nu"):  # Adam was not in a tree.
        return read(f"{key.removesuffix('/0')}/{part}")
    if "/statistics/statistics/" in key and part in ("origin", "tail") and not _exists(read, name):
        # With these at 0, a policy clips what it reads, as it did. Its next round of training sets them.
        return np.zeros_like(read(f"{key}/mean")[: 1 if part == "tail" else None])
    return read(name)


def _exists(read: Reader, name: str) -> bool:
    try:
        read(name)
    except KeyError:
        return False
    return True


def _model_from_3(model: Header, network: Header) -> tuple[list[Any], list[Any]]:
    """Brings a model's options and packing up to date. Returns its old packing and its new."""
    options, old = model["options"], model["packing"]
    was_scale_free = options.pop("scale_free", False)
    options["standardize"] = options["normalize"] and not (was_scale_free and network["encoder"])
    options["action_units"] = None if was_scale_free else _action_units(model["action_space"])
    model["packing"] = list(_with_all_statistics(old))
    return old, model["packing"]


def _with_all_statistics(packing: list[Any]) -> Iterator[list[Any]]:
    scaled = {name.removesuffix("/scale") for name, _ in packing if name.startswith("statistics/obs")}
    for name, shape in packing:
        key, _, part = name.rpartition("/")
        if key in scaled and part == "scale":
            yield from ([name, shape], [f"{key}/origin", shape], [f"{key}/tail", [1]])
        elif not (key in scaled and part == "origin"):
            yield [name, shape]


def _repacked(read: Reader, name: str, old: list[Any], new: list[Any]) -> Array:
    flat, sizes = read(name), [math.prod(shape) for _, shape in old]
    if flat.shape != (sum(sizes),):
        raise ValueError(f"{name} should have {sum(sizes)} parameters")
    parts = dict(zip((key for key, _ in old), np.split(flat, np.cumsum(sizes[:-1])), strict=True))
    return np.concatenate([parts[key] if key in parts else np.zeros(shape, np.float32) for key, shape in new])


def _action_units(stored_space: Header) -> dict[str, Any] | None:
    """Bounds used to count only within a million of 0, and otherwise actions started from 0 in steps of 1."""
    units = {}
    for leaf in Layout(spaces.from_json(stored_space), "action").leaves:
        if hasattr(leaf.space, "low"):
            low, high = (bound.astype(np.float64).ravel() for bound in (leaf.space.low, leaf.space.high))
            if not (bounded := np.maximum(abs(low), abs(high)) <= 1e6).all():
                low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
                units[leaf.name] = [((high + low) / 2).tolist(), ((high - low) / 2).tolist()]
    return units or None


def _centred(read: Reader, name: str) -> Array:
    """Rewards were divided by a deviation, and are now by a root mean square. With a mean of 0, the two are equal."""
    count, mean, variance = read(name)
    return np.stack([count, np.zeros_like(mean), variance])


def _has_many_values(space: Any) -> bool:
    """Whether a stored space has a discrete field that would no longer be read as one-hot by default."""
    if isinstance(space, dict) and space.get("type") in ("Discrete", "MultiDiscrete"):
        return bool(np.max(space["nvec" if "nvec" in space else "n"]) > _ONE_HOT_UP_TO)
    if isinstance(space, dict):
        return any(_has_many_values(part) for key, part in space.items() if key not in ("low", "high"))
    return isinstance(space, list) and any(map(_has_many_values, space))
