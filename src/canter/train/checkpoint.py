"""A run's policies as the header and tensors of a checkpoint, and back."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from canter.data.group import Group
from canter.data.ragged import Array
from canter.errors import UsageError
from canter.learn.population import Population
from canter.nets.policy import Policy
from canter.store.checkpoint import Checkpoint, PathLike, checkpoint_file, write_checkpoint
from canter.store.folder import require_unclaimed
from canter.store.policies import (
    describe_model,
    describe_network,
    describe_packing,
    read_model,
    read_outsider,
    require_packing,
)
from canter.train.policies import PolicyMap


def save(path: PathLike, header: dict[str, Any], policies: PolicyMap) -> Path:
    """Replaces an earlier checkpoint, but no other file, and writes into no other run's folder."""
    file = checkpoint_file(path)
    require_unclaimed(file.parent, header["run_id"])
    if file.exists():
        try:
            Checkpoint(file)
        except UsageError as error:
            raise UsageError(f"{error} It has not been overwritten: save somewhere else, or remove it.") from None
    more, tensors = _capture(policies)
    write_checkpoint(file, header | more, tensors)
    return file


def _capture(policies: PolicyMap) -> tuple[dict[str, Any], dict[str, Array]]:
    groups = [
        {
            "agents": [str(agent) for agent in group.agents],
            "table": [policies.usual[agent] for agent in group.agents],
            "masked": group.mask_source is not None,
            "model": describe_model(population.model),
            "trained": {own.name: describe_packing(own.packing) for own in population.learner.optimizers.values()},
        }
        for group, population in zip(policies.groups, policies.populations, strict=True)
    ]
    entries, tensors = [], {}
    for number, name in enumerate(policies.group_of):
        state = policies.state(name)
        entries.append(
            {
                "name": name,
                "group": policies.group_of[name],
                "frozen_at": state.frozen_at,
                "transitions": state.transitions,
                "explored": state.explored,
                "rng": state.rng.bit_generator.state,
                "moments": list(state.moments),
                "has_replay": state.replay is not None,
                "recent_returns": list(policies.recent_returns[name]),
            }
        )
        replay = {} if state.replay is None else state.replay.tensors()
        arrays = jax.device_get(state.arrays)
        parts = {"state": arrays, "statistics": state.statistics, "moments": state.moments, "replay": replay}
        tensors[f"policies/{number}/acting"] = policies.weights(name)
        tensors |= {
            f"policies/{number}/{part}/{key}": array for part, own in parts.items() for key, array in own.items()
        }
    outsiders = []
    for number, (name, (group, player)) in enumerate(policies.outsiders.items()):
        outsiders.append({"name": name, "group": group, "recent_returns": list(policies.recent_returns[name])})
        if isinstance(player, Policy) and player.model.network.encoder is None:
            model = player.model
            outsiders[-1] |= {"model": describe_model(model), "network": describe_network(model.network)}
            tensors[f"outsiders/{number}/acting"] = model.packing.pack(player.params)
    return {"groups": groups, "policies": entries, "outsiders": outsiders}, tensors


def identity(checkpoint: Checkpoint) -> tuple[str, list[dict[str, Any]]]:
    """The run's id, and the options of each group's model."""
    with checkpoint.reading():
        options = [group["model"]["options"] for group in checkpoint.header["groups"]]
        return checkpoint.header["run_id"], [
            {key: own[key] for key in ("normalize", "standardize", "action_units")} for own in options
        ]


def restore(policies: PolicyMap, checkpoint: Checkpoint) -> None:
    """Fills a map that has no policies yet."""
    with checkpoint.reading():
        _restore(policies, checkpoint)


def require_same_networks(checkpoint: Checkpoint, number: int, group: Group, population: Population) -> None:
    """Raises unless the weights of that group of the checkpoint fit the population."""
    stored, model = checkpoint.header["groups"][number], population.model
    optimizers = {own.name: own for own in population.learner.optimizers.values()}
    theirs = read_model(checkpoint, number, model.network.encoder)
    theirs.for_actions(group.action.space).require_fit(group, str(checkpoint.path))
    if theirs.options["kind"] != model.options["kind"] or stored["trained"].keys() != optimizers.keys():
        raise UsageError(f"{checkpoint.path} is of an algorithm with other networks than this one.")
    require_packing(stored["model"]["packing"], model.packing)
    for name, optimizer in optimizers.items():
        require_packing(stored["trained"][name], optimizer.packing)


def _restore(policies: PolicyMap, checkpoint: Checkpoint) -> None:
    header = checkpoint.header
    ours = [[str(agent) for agent in group.agents] for group in policies.groups]
    if ours != [stored["agents"] for stored in header["groups"]]:
        raise UsageError(f"{checkpoint.path} is for other agents, or other groups of spaces, than this env has.")
    for number, (group, population, stored) in enumerate(
        zip(policies.groups, policies.populations, header["groups"], strict=True)
    ):
        require_same_networks(checkpoint, number, group, population)
        if stored["masked"] != (group.mask_source is not None):
            raise UsageError(f"{checkpoint.path} and this env differ in whether there is an action mask.")
        policies.usual |= dict(zip(group.agents, map(str, stored["table"]), strict=True))
    for number, stored in enumerate(header["policies"]):
        name, prefix = stored["name"], f"policies/{number}/"
        policies.add(name, agent=policies.groups[stored["group"]].agents[0])
        policies.recent_returns[name].extend(map(float, stored["recent_returns"]))
        state = policies.state(name)
        state.frozen_at = None if stored["frozen_at"] is None else float(stored["frozen_at"])
        state.explored = stored["explored"]
        state.arrays = checkpoint.under(prefix + "state/").like(state.arrays)
        state.statistics = checkpoint.under(prefix + "statistics/").like(state.statistics)
        state.moments = {key: np.asarray(checkpoint.tensor(f"{prefix}moments/{key}")) for key in stored["moments"]}
        state.transitions, state.rng.bit_generator.state = int(stored["transitions"]), stored["rng"]
        if stored["has_replay"]:
            learner = policies.populations[stored["group"]].learner
            learner.require_room([] if state.frozen else [state])
            state.replay = learner.new_replay(checkpoint.under(prefix + "replay/"))
    for stored in header.get("outsiders", ()):
        player = read_outsider(checkpoint, stored["name"]) if "model" in stored else None
        policies.add_outsider(stored["name"], player, policies.groups[stored["group"]].agents[0])
        policies.recent_returns[stored["name"]].extend(map(float, stored["recent_returns"]))
    policies.require_room()
