"""A run's policies as the header and tensors of a checkpoint, and back."""

import contextlib
import logging
from typing import Any

import numpy as np

from canter.data.group import Group
from canter.data.ragged import Array
from canter.errors import UsageError
from canter.learn.backend.deferred import jax
from canter.learn.population import Population
from canter.learn.sources.replay import Replay
from canter.nets.ops import Params
from canter.nets.packing import Packing
from canter.policy import Policy
from canter.store.checkpoint import Checkpoint, Snapshot
from canter.store.policies import (
    describe_model,
    describe_network,
    describe_packing,
    read_fixed_player,
    read_model,
    read_player,
    require_packing,
)
from canter.train.policies import PolicyMap

log = logging.getLogger("canter")


def describe(policies: PolicyMap, with_replay: bool) -> tuple[dict[str, Any], dict[str, Array]]:
    """The players' entries in a header, and their tensors."""
    groups = [
        {
            "agents": [str(agent) for agent in group.agents],
            "table": [policies.default_lineup[agent] for agent in group.agents],
            "masked": group.mask_source is not None,
            "model": describe_model(population.model),
            "trained": _trained(population),
        }
        for group, population in zip(policies.groups, policies.populations, strict=True)
    ]
    entries, tensors = [], dict[str, Array]()
    for number, name in enumerate(policies.group_of):
        state = policies.state(name)
        replay = state.source.tensors() if with_replay and state.source is not None else {}
        entries.append(
            {
                "name": name,
                "group": policies.group_of[name],
                "frozen_at": state.frozen_at,
                "transitions": state.transitions,
                "explored": state.explored,
                "rng": state.rng.bit_generator.state,
                "moments": list(state.moments),
                "has_replay": bool(replay),
                "reward_terms": state.source.term_widths if replay and isinstance(state.source, Replay) else {},
                "recent_returns": list(policies.recent_returns[name]),
            }
        )
        arrays = jax.device_get(state.arrays)
        parts = {"state": arrays, "statistics": state.statistics, "moments": state.moments, "replay": replay}
        tensors[f"policies/{number}/acting"] = policies.weights(name)
        tensors |= {
            f"policies/{number}/{part}/{key}": array for part, table in parts.items() for key, array in table.items()
        }
    fixed = []
    for number, (name, (group, player)) in enumerate(policies.fixed_players.items()):
        fixed.append({"name": name, "group": group, "recent_returns": list(policies.recent_returns[name])})
        if isinstance(player, Policy) and player.model.network.encoder is None:
            model = player.model
            fixed[-1] |= {"model": describe_model(model), "network": describe_network(model.network)}
            fixed[-1] |= {"masked": player.needs_mask, "deterministic": player.deterministic}
            tensors[f"fixed_players/{number}/acting"] = model.packing.pack(player.params)
    players = {"groups": groups, "policies": entries, "fixed_players": fixed, "deterministic": policies.deterministic}
    return players, tensors


def copy_without_replay(checkpoint: Checkpoint, policies: PolicyMap) -> Snapshot:
    """A checkpoint of the same run as `policies`, in memory and in today's format."""
    header, tensors = checkpoint.header, dict[str, Array]()
    names = [f"fixed_players/{number}/acting" for number in range(len(header["fixed_players"]))]
    for number, entry in enumerate(header["policies"]):
        arrays, statistics = policies.populations[entry["group"]].learner.init(np.random.default_rng(0))
        parts = {"state": arrays, "statistics": statistics, "moments": entry["moments"]}
        names += [f"policies/{number}/acting"]
        names += [f"policies/{number}/{part}/{key}" for part, keys in parts.items() for key in keys]
    for name in [*checkpoint.section_tensors, *names]:
        with contextlib.suppress(KeyError):  # A script has no weights.
            tensors[name] = checkpoint.tensor(name)
    return Snapshot({**header, "policies": [one | {"has_replay": False} for one in header["policies"]]}, tensors)


def _require_same_actor(population: Population, group: Group, checkpoint: Checkpoint, number: int) -> None:
    """Raises unless the actor of the checkpoint's group with that number could act for this population."""
    model = population.model
    theirs = read_model(checkpoint, number, model.network.encoder)
    theirs.for_actions(group.action.space).require_fit(group, str(checkpoint.path))
    if theirs.options["kind"] != model.options["kind"]:
        raise UsageError(
            f"{checkpoint.path} was trained with {checkpoint.header['algorithm']['name'].lstrip(':')}, whose actor has "
            "other outputs than this algorithm's. To start from its behaviour, pass it as demonstrations."
        )
    stored = checkpoint.header["groups"][number]["model"]["packing"]
    of_actor = Packing({name: np.empty(shape) for name, shape in model.packing.shapes.items() if _is_actors(name)})
    require_packing([entry for entry in stored if _is_actors(entry[0])], of_actor)


def _is_actors(parameter: str) -> bool:
    """An on-policy model also holds its critic's LSTM."""
    return not parameter.startswith("critic/")


def _trained(population: Population) -> dict[str, list[Any]]:
    return {one.name: describe_packing(one.packing) for one in population.learner.optimizers.values()}


def _require_same_networks(population: Population, checkpoint: Checkpoint, number: int) -> None:
    stored = checkpoint.header["groups"][number]
    if stored["trained"].keys() != _trained(population).keys():
        raise UsageError(f"{checkpoint.path} is of an algorithm with other networks than this one.")
    require_packing(stored["model"]["packing"], population.model.packing)
    for optimizer in population.learner.optimizers.values():
        require_packing(stored["trained"][optimizer.name], optimizer.packing)


def _take_actor(population: Population, name: str, checkpoint: Checkpoint, number: int) -> Params:
    """Gives a policy the parameters that the stored one with that number acts with, and returns all of those."""
    stored, encoder = checkpoint.header["policies"][number], population.model.network.encoder
    theirs = read_player(checkpoint, stored["name"], lambda group: read_model(checkpoint, group, encoder)).params
    own = population.actor_params(population.states[name])
    population.set_actor_params(name, {key: theirs.get(key, array) for key, array in own.items()})
    return theirs


def _read_actor(population: Population, name: str, checkpoint: Checkpoint, number: int) -> None:
    """Gives a policy the actor of the stored one with that number, and its statistics of observations."""
    state, stored = population.states[name], checkpoint.header["policies"][number]
    theirs = _take_actor(population, name, checkpoint, number)
    observed = [key for key in stored["moments"] if f"{key}/mean" in theirs]
    population.change(
        name,
        statistics={key: theirs.get(key, own) for key, own in state.statistics.items()},
        moments={key: np.asarray(checkpoint.tensor(f"policies/{number}/moments/{key}")) for key in observed},
    )


def _read_weights(population: Population, name: str, checkpoint: Checkpoint, number: int, arrays: Any) -> None:
    """Gives a policy the normaliser of the stored one with that number, and what that has in place of `arrays`."""
    state, stored, prefix = population.states[name], checkpoint.header["policies"][number], f"policies/{number}/"
    population.change(
        name,
        arrays=state.arrays | checkpoint.under(prefix + "state/").like(arrays),
        statistics=checkpoint.under(prefix + "statistics/").like(state.statistics),
        moments={key: np.asarray(checkpoint.tensor(f"{prefix}moments/{key}")) for key in stored["moments"]},
        explored=None if stored["explored"] is None else float(stored["explored"]),
    )


def start_from(policies: PolicyMap, source: Checkpoint) -> None:
    """Gives each policy the weights of the source's policy of the same name, or else of its only one that learns.

    From an algorithm with other networks, such as `BC`, it takes the actor alone.
    """
    if len(source.header["groups"]) != len(policies.groups):
        raise UsageError(f"{source.path} is for agents with other groups of spaces than this env has.")
    for number, (population, agents) in enumerate(zip(policies.populations, policies.groups, strict=True)):
        _require_same_actor(population, agents, source, number)
    policies.add_defaults()
    for name, group in policies.group_of.items():
        entries = {at: entry for at, entry in enumerate(source.header["policies"]) if entry["group"] == group}
        named = [at for at, entry in entries.items() if entry["name"] == name]
        found = named or [at for at, entry in entries.items() if entry["frozen_at"] is None]
        if len(found) != 1:
            raise UsageError(f"{source.path} has no policy {name!r} to start from, and several others.")
        population = policies.populations[group]
        if source.header["groups"][group]["trained"] == _trained(population):
            _read_weights(population, name, source, found[0], population.learner.weights(policies.state(name).arrays))
            if population.algorithm.average_weights or source.header["algorithm"]["settings"].get("average_weights"):
                _take_actor(population, name, source, found[0])
        else:
            _read_actor(population, name, source, found[0])
            log.info("%s has other networks than this algorithm, so only its actor is taken.", source.path)


def stored_lineup(groups: Any, checkpoint: Checkpoint) -> dict[Any, str]:
    """Each agent's own policy in a stored run."""
    stored = checkpoint.header["groups"]
    if [[str(agent) for agent in group.agents] for group in groups] != [one["agents"] for one in stored]:
        raise UsageError(f"{checkpoint.path} is for other agents, or other groups of spaces, than this env has.")
    pairs = (zip(group.agents, one["table"], strict=True) for group, one in zip(groups, stored, strict=True))
    return {agent: str(name) for pair in pairs for agent, name in pair}


def restore(policies: PolicyMap, checkpoint: Checkpoint) -> None:
    """Fills a map that has no policies yet."""
    header = checkpoint.header
    policies.set_deterministic(bool(header["deterministic"]))
    for number, (group, stored) in enumerate(zip(policies.groups, header["groups"], strict=True)):
        _require_same_actor(policies.populations[number], group, checkpoint, number)
        _require_same_networks(policies.populations[number], checkpoint, number)
        if stored["masked"] != (group.mask_source is not None):
            raise UsageError(f"{checkpoint.path} and this env differ in whether there is an action mask.")
    for number, stored in enumerate(header["policies"]):
        name, population = stored["name"], policies.populations[stored["group"]]
        policies.add(name, agent=policies.groups[stored["group"]].agents[0])
        policies.recent_returns[name].extend(map(float, stored["recent_returns"]))
        _read_weights(population, name, checkpoint, number, policies.state(name).arrays)
        bits = np.random.PCG64(0)
        bits.state = stored["rng"]
        frozen_at = None if stored["frozen_at"] is None else float(stored["frozen_at"])
        population.change(
            name, frozen_at=frozen_at, transitions=int(stored["transitions"]), rng=np.random.Generator(bits)
        )
        if stored["has_replay"]:
            population.require_room()
            source = population.new_source()
            source.restore(checkpoint.under(f"policies/{number}/replay/"), stored["reward_terms"])
            population.change(name, source=source)
    for stored in header["fixed_players"]:
        player = read_fixed_player(checkpoint, stored["name"]) if "model" in stored else None
        policies.add_fixed_player(stored["name"], player, policies.groups[stored["group"]].agents[0])
        policies.recent_returns[stored["name"]].extend(map(float, stored["recent_returns"]))
    policies.require_room()
