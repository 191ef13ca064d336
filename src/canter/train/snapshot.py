"""A league as the header and tensors of a checkpoint, and back."""

from typing import Any

import numpy as np

from canter.data.ragged import Array
from canter.errors import UsageError
from canter.store.checkpoint import Checkpoint
from canter.store.policies import describe_model, describe_packing, read_model, require_packing
from canter.train.league import League


def capture(league: League) -> tuple[dict[str, Any], dict[str, Array]]:
    groups = [
        {
            "agents": [str(agent) for agent in group.agents],
            "table": [league.table[agent] for agent in group.agents],
            "masked": group.mask_source is not None,
            "model": describe_model(population.model),
            "trained": {trained.name: describe_packing(trained.packing) for trained in population.learner.trained},
        }
        for group, population in zip(league.groups, league.populations, strict=True)
    ]
    policies, tensors = [], {}
    for number, name in enumerate(league):
        member = league.member(name)
        policies.append(
            {
                "name": name,
                "group": league.group_of[name],
                "frozen_at": member.frozen_at,
                "transitions": member.transitions,
                "rng": member.rng.bit_generator.state,
                "moments": list(member.moments),
                "has_replay": member.replay is not None,
                "recent_returns": list(league.recent_returns[name]),
            }
        )
        replay = {} if member.replay is None else member.replay.tensors()
        parts = {"state": member.state, "statistics": member.statistics, "moments": member.moments, "replay": replay}
        tensors[f"policies/{number}/acting"] = league.flat_params(name)
        tensors |= {
            f"policies/{number}/{part}/{key}": array for part, own in parts.items() for key, array in own.items()
        }
    return {"groups": groups, "policies": policies, "has_matchmaker": league.matchmaker is not None}, tensors


def restore(league: League, checkpoint: Checkpoint) -> None:
    """Fills a league that has no policies yet."""
    header = checkpoint.header
    ours = [[str(agent) for agent in group.agents] for group in league.groups]
    if ours != [stored["agents"] for stored in header["groups"]]:
        raise UsageError(f"{checkpoint.path} is for other agents, or other groups of spaces, than this env has.")
    for number, (group, population, stored) in enumerate(
        zip(league.groups, league.populations, header["groups"], strict=True)
    ):
        read_model(checkpoint, number, population.model.network.encoder).require_fit(group, str(checkpoint.path))
        if stored["masked"] != (group.mask_source is not None):
            raise UsageError(f"{checkpoint.path} and this env differ in whether there is an action mask.")
        for trained in population.learner.trained:
            require_packing(stored["trained"][trained.name], trained.packing)
        league.table |= dict(zip(group.agents, map(str, stored["table"]), strict=True))
    for number, stored in enumerate(header["policies"]):
        name, prefix = stored["name"], f"policies/{number}/"
        league.add(name, agent=league.groups[stored["group"]].agents[0])
        league.recent_returns[name].extend(map(float, stored["recent_returns"]))
        member = league.member(name)
        member.frozen_at = None if stored["frozen_at"] is None else float(stored["frozen_at"])
        member.state = checkpoint.under(prefix + "state/").like(member.state)
        member.statistics = checkpoint.under(prefix + "statistics/").like(member.statistics)
        member.moments = {key: np.asarray(checkpoint.tensor(f"{prefix}moments/{key}")) for key in stored["moments"]}
        member.transitions, member.rng.bit_generator.state = int(stored["transitions"]), stored["rng"]
        if stored["has_replay"]:
            learner = league.populations[stored["group"]].learner
            learner.require_memory(0 if member.frozen else 1)
            member.replay = learner.new_replay()
            assert member.replay is not None
            member.replay.restore(checkpoint.under(prefix + "replay/"))
    league.require_memory()
