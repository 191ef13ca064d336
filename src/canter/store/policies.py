"""The part of a checkpoint that acting needs. Reading it does not import JAX."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

from canter.data import spaces
from canter.data.group import RANDOM_POLICY, mask_size
from canter.data.layout import Layout
from canter.data.outcomes import Outcome
from canter.envs.rules import named_rule, names_code, require_script
from canter.errors import UsageError, suggest
from canter.nets.model import Model
from canter.nets.network import Encoder, Network
from canter.nets.packing import Packing
from canter.policy import Policy, PolicyRule
from canter.store.checkpoint import Checkpoint, PathLike, handed_over

NO_BASE_POLICY = "This run was trained without a base_policy, so it cannot take one."


def load_policy(
    path: PathLike,
    name: str | None = None,
    encoder: Encoder | None = None,
    *,
    latest: bool = False,
    base_policy: Any = None,
) -> Policy:
    """Reads one policy from a run's folder or a checkpoint file, and nothing else of it.

    Args:
        path: A run's folder, which means its best policy, or a checkpoint file.
        name: Needed if the run has several policies that are not frozen.
        encoder: Needed if the run used one of the user's own, since checkpoints hold no code.
        latest: From a folder, take the last weights and not the best.
        base_policy: The rule that the run corrected, if it had one. Without it the policy can only be exported.
    """
    checkpoint = checkpoint_with(path, [name], latest)
    with checkpoint.reading():
        policy = read_player(checkpoint, name, lambda group: read_model(checkpoint, group, encoder))
    if base_policy is not None and not policy.model.correction:
        raise UsageError(NO_BASE_POLICY)
    return policy.with_options(base_policy=None if base_policy is None else as_rule("base_policy", base_policy))


def find_rule(setting: str, source: Any) -> Any:
    """The rule or the `Policy` that a user gives as itself, as `file.py:name` or as a run's folder."""
    if names_code(source):
        source = named_rule(source)
    elif isinstance(source, str | os.PathLike):
        if os.fspath(source).endswith(".py"):
            raise UsageError(f"Name the rule in that file too, as in {os.fspath(source)}:my_rule.")
        source = load_policy(source)
    if not isinstance(source, Policy):
        require_script(setting, source() if isinstance(source, type) else source)
    return source


def as_rule(setting: str, source: Any) -> Any:
    return PolicyRule(found) if isinstance(found := find_rule(setting, source), Policy) else found


def has_base_policy(checkpoint: Checkpoint) -> bool:
    return "correction" in checkpoint.header["groups"][0]["model"]["options"]


def checkpoint_with(path: PathLike, names: Iterable[str | None], latest: bool) -> Checkpoint:
    """The one that a path hands over, or else its latest, if some of those players were added after the best."""
    checkpoint = Checkpoint(handed_over(path, latest))
    with checkpoint.reading():
        known = {None, RANDOM_POLICY, *fixed_player_names(checkpoint)}
        known.update(entry["name"] for entry in checkpoint.header["policies"])
    return checkpoint if known.issuperset(names) else Checkpoint(path)


def read_player(checkpoint: Checkpoint, name: str | None, model_of: Callable[[int], Model]) -> Policy:
    """One of the run's policies, or one that it has from another run. `model_of` gives a group's model."""
    if name in fixed_player_names(checkpoint):
        return read_fixed_player(checkpoint, str(name))
    entries = checkpoint.header["policies"]
    names, learning = (
        [entry["name"] for entry in entries],
        (entry["name"] for entry in entries if entry["frozen_at"] is None),
    )
    number = names.index(choose_policy(name, names, learning))
    group, model = checkpoint.header["groups"][entries[number]["group"]], model_of(entries[number]["group"])
    policy = _policy(checkpoint, f"policies/{number}/acting", group["model"], model, group["masked"])
    outcomes = read_outcomes(checkpoint) if entries[number]["frozen_at"] is None else {}
    return policy.with_options(deterministic=bool(checkpoint.header["deterministic"]), constraints=outcomes)


def read_outcomes(checkpoint: Checkpoint) -> dict[str, Outcome]:
    """What has been measured of how its policies keep each constraint."""
    return {text: Outcome.from_stored(one) for text, one in checkpoint.header["outcomes"].items()}


def choose_policy(name: str | None, names: list[str], learning: Iterable[str]) -> str:
    """`name` if there is such a policy; given None, the only one, or the only one that learns."""
    if name is None:
        candidates = list(learning) or names
        if len(candidates) == 1:
            return candidates[0]
    elif name in names:
        return name
    known = ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
    problem = "There are several policies, so name one." if name is None else f"There is no policy {name!r}."
    raise UsageError(f"{problem} The run has {known}.{suggest(str(name), names) if name else ''}")


def describe_network(network: Network) -> dict[str, Any]:
    settings = {field.name: getattr(network, field.name) for field in dataclasses.fields(network)}
    return settings | {"encoder": None if network.encoder is None else type(network.encoder).__qualname__}


def read_network(checkpoint: Checkpoint, encoder: Encoder | None, settings: Any = None) -> Network:
    settings = settings or checkpoint.header["network"]
    if settings["encoder"] and encoder is None:
        advice = "Open it in Python, with canter.load or canter.load_policy, and pass that again as encoder=."
        raise UsageError(f"This run used its own encoder, a {settings['encoder']}. {advice}")
    if encoder is not None and not settings["encoder"]:
        raise UsageError("This run used the default encoder, so another cannot be passed.")
    network = Network(**settings | {"encoder": encoder})
    _require_room(checkpoint, network.count_weights(1, 1))
    return network


def _require_room(checkpoint: Checkpoint, parameters: int) -> None:
    """A damaged size must be found before a network that large is built."""
    if parameters > checkpoint.path.stat().st_size:
        raise ValueError(f"it is too small for a network of {parameters:,} parameters")


def describe_packing(packing: Packing) -> list[Any]:
    return [[name, list(shape)] for name, shape in packing.shapes.items()]


def require_packing(stored: list[Any], packing: Packing) -> None:
    if stored != (ours := describe_packing(packing)):
        odd = next((entry for entry in (*stored, *ours) if entry not in stored or entry not in ours), "their order")
        raise UsageError(f"The stored parameters do not fit the network, at {odd}. Is the encoder the same?")


def describe_model(model: Model) -> dict[str, Any]:
    return {
        "observation_space": spaces.to_json(model.observation_space, stored=True),
        "action_space": spaces.to_json(model.action.space, stored=True),
        "options": model.options,
        "packing": describe_packing(model.packing),
    }


def read_model(checkpoint: Checkpoint, group: int, encoder: Encoder | None) -> Model:
    return _model(checkpoint, checkpoint.header["groups"][group]["model"], read_network(checkpoint, encoder))


def _model(checkpoint: Checkpoint, stored: Any, network: Network) -> Model:
    observation_space, action_space = (spaces.from_json(stored[key]) for key in ("observation_space", "action_space"))
    _require_room(checkpoint, mask_size(Layout(action_space, "action")) or 0)
    return Model(observation_space, action_space, network, **stored["options"])


def fixed_player_names(checkpoint: Checkpoint) -> list[str]:
    """Of the run's scripts, and its policies from other runs."""
    return [entry["name"] for entry in checkpoint.header["fixed_players"]]


def read_fixed_player(checkpoint: Checkpoint, name: str) -> Policy:
    entry = checkpoint.header["fixed_players"][number := fixed_player_names(checkpoint).index(name)]
    if "model" not in entry:
        raise UsageError(f"Player {name!r} is code, which is not stored. Pass it to canter.load, in scripts.")
    model = _model(checkpoint, entry["model"], read_network(checkpoint, None, entry["network"]))
    policy = _policy(checkpoint, f"fixed_players/{number}/acting", entry["model"], model, entry["masked"])
    return policy.with_options(deterministic=bool(entry["deterministic"]))


def _policy(checkpoint: Checkpoint, tensor: str, stored: Any, model: Model, masked: bool) -> Policy:
    require_packing(stored["packing"], model.packing)
    if (flat := checkpoint.tensor(tensor)).shape != (model.packing.size,):
        raise ValueError(f"{tensor} should have {model.packing.size} parameters")
    return Policy.of(model, model.packing.unpack(flat), masked)
