"""Beginning a new run from the weights and normaliser of another."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.errors import UsageError
from canter.learn.algorithm import Algorithm
from canter.learn.catalogue import recall_algorithm
from canter.nets.network import Network
from canter.store.checkpoint import Checkpoint, to_plain
from canter.store.policies import describe_network, read_network
from canter.train.checkpoint import require_same_networks
from canter.train.policies import PolicyMap

_INHERITED = ("obs_keys", "critic_keys")


def inherited(
    source: Checkpoint, algorithm: Algorithm | None, network: Network | None, settings: Mapping[str, Any]
) -> tuple[Algorithm, Network, dict[str, Any]]:
    """The source's algorithm, network and fields to read, where the new run names none."""
    with source.reading():
        header = source.header
        if header["network"]["encoder"] and getattr(network, "encoder", None) is None:
            raise UsageError(f"{source.path} used its own encoder. Pass it again, in network=Network(encoder=...).")
        theirs = read_network(source, getattr(network, "encoder", None))
        if isinstance(network, Network):
            for name, value in describe_network(theirs).items():
                if to_plain(value) != to_plain(ours := describe_network(network)[name]) and name != "encoder":
                    raise UsageError(f"{source.path} has {name}={value!r}, so its weights do not fit {name}={ours!r}.")
        normalize = header["groups"][0]["model"]["options"]["normalize"]
        if settings["normalize"] not in (None, normalize):
            raise UsageError(f"{source.path} has normalize={normalize}, and its weights count on that.")
        keys = {name: settings.get(name) or header["settings"].get(name) or settings.get(name) for name in _INHERITED}
        return algorithm or recall_algorithm(header["algorithm"], None), network or theirs, {**settings, **keys}


def copy_weights(policies: PolicyMap, source: Checkpoint) -> None:
    """Gives each policy those of the source's policy of the same name or, failing that, of its only one that learns."""
    with source.reading():
        header = source.header
        if len(header["groups"]) != len(policies.groups):
            raise UsageError(f"{source.path} is for agents with other groups of spaces than this env has.")
        for number, (group, population) in enumerate(zip(policies.groups, policies.populations, strict=True)):
            require_same_networks(source, number, group, population)
        for name, group_number in policies.group_of.items():
            entries = {at: own for at, own in enumerate(header["policies"]) if own["group"] == group_number}
            named = [at for at, own in entries.items() if own["name"] == name]
            found = named or [at for at, own in entries.items() if own["frozen_at"] is None]
            if len(found) != 1:
                raise UsageError(f"{source.path} has no policy {name!r} to start from, and several others.")
            state, prefix = policies.state(name), f"policies/{found[0]}/"
            # Adam's averages are under their network's name and a slash. They start afresh.
            weights = {key: array for key, array in state.arrays.items() if key.rpartition("/")[0] not in state.arrays}
            state.arrays = state.arrays | source.under(prefix + "state/").like(weights)
            state.statistics = source.under(prefix + "statistics/").like(state.statistics)
            state.moments = {
                key: np.asarray(source.tensor(f"{prefix}moments/{key}")) for key in entries[found[0]]["moments"]
            }
