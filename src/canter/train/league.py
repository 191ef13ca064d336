"""A run's policies: which there are, who plays them, and how each fares."""

import string
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from canter.collect.roster import DEFAULT_POLICY, RANDOM_POLICY, Roster
from canter.data.batch import Batch
from canter.data.group import Agent, Group
from canter.errors import UsageError
from canter.learn.algorithm import Member
from canter.learn.population import Population
from canter.nets.policy import Policy
from canter.store.policies import choose_policy

Matchmaker: TypeAlias = Callable[[list[Agent], np.random.Generator], Mapping[Agent, str | None]]


def policy_table(groups: Sequence[Group], policy_for: Callable[[Agent], str] | None) -> dict[Agent, str]:
    """By default the agents of a group share a policy, named as they are less their numbers."""
    if policy_for:
        return {agent: policy_for(agent) for group in groups for agent in group.agents}
    names = [str(group.agents[0]).rstrip(string.digits + "_-") for group in groups]
    if len(set(filter(None, names))) < len(names):
        names = [str(group.agents[0]) for group in groups]
    return {
        agent: name if len(groups) > 1 else DEFAULT_POLICY
        for group, name in zip(groups, names, strict=True)
        for agent in group.agents
    }


class League(Mapping[str, Policy]):
    """As a mapping, it gives a copy of each policy as it now is.

    Attributes:
        populations: For each group of agents, the policies as they learn.
        rosters: The same policies as they act.
        table: Each agent's policy, where no matchmaker says otherwise.
        progress: How far the schedules have run, from 0 to 1.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        populations: Sequence[Population],
        num_envs: int,
        table: dict[Agent, str],
        matchmaker: Matchmaker | None,
    ) -> None:
        self.groups, self.populations, self.table, self.matchmaker = groups, populations, table, matchmaker
        self.rosters = [Roster(p.model, num_envs * len(g.agents)) for p, g in zip(populations, groups, strict=True)]
        self.group_of: dict[str, int] = {}
        self.recent_returns: dict[str, deque[float]] = {}
        self.progress = 0.0
        self._num_envs = num_envs
        self._group_of_agent = {agent: number for number, group in enumerate(groups) for agent in group.agents}
        self._changed: dict[str, None] = {}
        self._seated = False

    def add_table(self) -> None:
        for agent, name in self.table.items():
            if not isinstance(name, str) or name not in self.group_of:
                self.add(name, agent=agent)
            self._require_seat(agent, name)
        self.require_memory()

    def add(self, name: str, copy_of: str | None = None, frozen: bool = False, agent: Agent | None = None) -> None:
        if not isinstance(name, str) or name in ("", RANDOM_POLICY):
            raise UsageError(f"A policy's name must be a string other than '' and 'random', not {name!r}.")
        if name in self.group_of:
            raise UsageError(f"There is already a policy {name!r}.")
        if copy_of is not None:
            group = self.group_of[self.known(copy_of)]
        elif agent is not None or len(self.groups) == 1:
            group = 0 if agent is None else self._group(agent)
        else:
            raise UsageError("This env's agents differ in their spaces, so say whose the policy is for with agent=.")
        self.populations[group].add(name, copy_of)
        self.group_of[name], self.recent_returns[name], self._changed[name] = group, deque(maxlen=100), None
        if frozen:
            source = None if copy_of is None else self.member(copy_of).frozen_at
            self.member(name).frozen_at = self.progress if source is None else source

    def freeze(self, name: str, frozen: bool) -> None:
        member = self.member(name)
        if frozen != member.frozen:
            member.frozen_at, self._changed[name] = self.progress if frozen else None, None
            member.note_gap()

    def remove(self, name: str) -> None:
        if self.known(name) in self.table.values() and not self.matchmaker:
            raise UsageError(f"Policy {name!r} cannot be removed: agents play it, and no matchmaker seats others.")
        group = self.group_of.pop(name)
        del self.populations[group].members[name], self.recent_returns[name]
        self._changed.pop(name, None)
        if name in self.rosters[group].numbers:
            self.rosters[group].remove(name)

    def member(self, name: str) -> Member:
        return self.populations[self.group_of[self.known(name)]].members[name]

    def known(self, name: str | None) -> str:
        """`name` if it is a policy's; given None, the only policy that learns."""
        if name is not None and name in self.group_of:
            return name
        return choose_policy(name, list(self), (name for name in self if not self.member(name).frozen))

    def require_memory(self) -> None:
        for population in self.populations:
            population.learner.require_memory(sum(not member.frozen for member in population.members.values()))

    def prepare_round(self, rng: np.random.Generator) -> None:
        """Brings the rosters up to date: the policies that have changed, and the seats."""
        for name in self._changed:
            self.rosters[self.group_of[name]].put(name, self.flat_params(name))
        self._changed.clear()
        if self.matchmaker:
            lineups = [self.lineup(self.matchmaker(list(self.table), rng)) for _ in range(self._num_envs)]
        elif not self._seated:
            lineups, self._seated = [self.lineup({})] * self._num_envs, True
        else:
            return
        for roster, group in zip(self.rosters, self.groups, strict=True):
            roster.seat([lineup[agent] for lineup in lineups for agent in group.agents])

    def lineup(self, chosen: Mapping[Agent, str | None]) -> dict[Agent, str | None]:
        """A policy for every agent: the one chosen, or else the table's."""
        if not isinstance(chosen, Mapping):
            raise UsageError(f"A lineup is a dict from agents to policy names, not {chosen!r}.")
        lineup = {**self.table, **chosen}
        for agent, name in lineup.items():
            self._require_seat(agent, name)
        return lineup

    def learn(self, batches: Sequence[Batch]) -> dict[str, dict[str, float]]:
        """The metrics of each policy that had something to learn from."""
        metrics: dict[str, dict[str, float]] = {}
        for population, roster, batch in zip(self.populations, self.rosters, batches, strict=True):
            metrics |= population.learn(batch, roster.numbers, self.progress)
            self._changed |= dict.fromkeys(metrics)
        return metrics

    def flat_params(self, name: str) -> Any:
        return self.populations[self.group_of[name]].flat_params(name, self.progress)

    def _group(self, agent: Agent) -> int:
        if agent not in self._group_of_agent:
            raise UsageError(f"The env has no agent {agent!r}. Its agents are {list(self.table)[:8]}.")
        return self._group_of_agent[agent]

    def _require_seat(self, agent: Agent, name: str | None) -> None:
        group = self._group(agent)
        if name is not None and self.group_of[self.known(name)] != group:
            raise UsageError(f"Agent {agent!r} cannot play policy {name!r}, which is for agents with other spaces.")

    def __getitem__(self, name: str) -> Policy:
        model = self.populations[self.group_of[name]].model
        return Policy.of(model, model.packing.unpack(self.flat_params(name)))

    def __contains__(self, name: object) -> bool:
        return name in self.group_of

    def __iter__(self) -> Iterator[str]:
        return iter(self.group_of)

    def __len__(self) -> int:
        return len(self.group_of)

    def __repr__(self) -> str:
        return f"Policies({list(self)})"
