"""Who plays in an evaluation, and in which seats."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium import spaces

from canter.collect.fixed_players import FixedPlayer, as_weights, sampling
from canter.collect.weights import Lineup, PolicySet
from canter.data.group import RANDOM_POLICY, Agent, Group
from canter.errors import UsageError
from canter.nets.model import Model
from canter.nets.network import Network
from canter.policy import Policy
from canter.store.checkpoint import Checkpoint
from canter.store.policies import read_model, read_player
from canter.workers.pool import WorkerPool


class Players(NamedTuple):
    """Those who can play in a run.

    Attributes:
        named: Gives a policy or a script by its name.
        default_lineup: The name of each agent's own policy, by the agent as text.
        learners: The names of those that learn.
        models: Of each group of agents.
        deterministic: Whether they take their likeliest actions, unless told otherwise.
        baselines: The names of those that act as their own `deterministic` says, however the others do.
    """

    named: Callable[[str], FixedPlayer]
    default_lineup: Mapping[str, str]
    learners: Collection[str]
    models: Sequence[Model]
    deterministic: bool
    baselines: Collection[str] = ()

    @classmethod
    def stored(cls, checkpoint: Checkpoint, lineup: Lineup) -> "Players":
        """The default ones and those of `lineup`, read now. On Windows, a file that stays open cannot be replaced."""
        with checkpoint.reading():
            groups = checkpoint.header["groups"]
            default_lineup = {
                agent: name for one in groups for agent, name in zip(one["agents"], one["table"], strict=True)
            }
            models = [read_model(checkpoint, number, None) for number in range(len(groups))]
            names = {name for name in {**default_lineup, **lineup}.values() if name not in (None, RANDOM_POLICY)}
            policies = {name: read_player(checkpoint, name, models.__getitem__) for name in names}
            learners = [entry["name"] for entry in checkpoint.header["policies"] if entry["frozen_at"] is None]
        return cls(policies.__getitem__, default_lineup, learners, models, checkpoint.header["deterministic"])

    def replaced_by(self, baseline: FixedPlayer) -> "Players":
        """The same, with the baseline in the seats of those that learn. Its opponents act as they did before."""
        seats = self.learners or set(self.default_lineup.values())
        return self._replace(named=lambda name: baseline if name in seats else self.named(name), baselines=seats)


def stand_in(group: Group) -> Model:
    """Players act beside a model's policies, so there must be one. It never runs, and reads as little as it can."""
    keys = [
        leaf.path[0] for leaf in group.obs.dense if isinstance(group.obs.space, spaces.Dict) and len(leaf.path) == 1
    ]
    return Model(group.obs.space, group.action.space, Network(hidden=()), obs_keys=keys[:1] or None)


def seated(groups: Sequence[Group], players: Players, chosen: Lineup) -> dict[Agent, str | None]:
    """The name of each agent's player, or None for random play."""
    agents = {str(agent): agent for group in groups for agent in group.agents}
    if odd := agents.keys() ^ players.default_lineup.keys():
        raise UsageError(f"The policies and the env to evaluate on differ in their agents: {sorted(odd)}.")
    names = {**players.default_lineup, **{str(agent): name for agent, name in chosen.items()}}
    for agent in names.keys() - agents.keys():
        raise UsageError(f"The env has no agent {agent!r}. Its agents are {list(agents)[:8]}.")
    return {agents[agent]: None if name == RANDOM_POLICY else name for agent, name in names.items()}


def fitted(pool: WorkerPool, players: Players, lineup: Lineup) -> tuple[list[Model | None], PolicySet]:
    """What acts for each group of the pool's agents, and the lineup's weights. Raises unless they fit the envs."""
    acting: list[Model | None] = []
    weights: list[dict[str, Any]] = []
    for at, group in enumerate(pool.layout.groups):
        names = dict.fromkeys(name for agent in group.agents if (name := lineup[agent]) is not None)
        named = {name: players.named(name) for name in names}
        models = [one.model for one in named.values() if isinstance(one, Policy) and one.model in players.models]
        model = models[0] if models else players.models[min(at, len(players.models) - 1)]
        weights.append({})
        for name, player in named.items():
            if isinstance(player, Policy):
                player.require_fit(group, f"Policy {name!r}", "the env to evaluate on")
            if name in players.baselines:
                weights[at][name] = as_weights(name, player)
            elif isinstance(player, Policy) and player.model is model:
                weights[at][name] = model.packing.pack(player.params)
            else:
                weights[at][name] = as_weights(name, player if players.deterministic else sampling(player))
        acting.append(model.for_actions(group.action.space) if named else None)
    chosen = PolicySet(pool.layout.groups)
    chosen.set_weights(weights)
    chosen.set_lineups([lineup] * pool.num_envs)
    return acting, chosen
