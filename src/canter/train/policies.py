"""A run's policies: which there are, which agents play them, and how each fares."""

import contextlib
import copy
import dataclasses
import string
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from canter.collect.fixed_players import FixedPlayer, Script, as_weights, sampling
from canter.collect.weights import Lineup
from canter.data.batch import Batch, Episode
from canter.data.group import DEFAULT_POLICY, INFO, POLICY, RANDOM_POLICY, Agent, Group
from canter.data.ragged import Array
from canter.datasets.steps import Steps
from canter.envs.rules import require_script
from canter.errors import UsageError
from canter.learn.population import Population
from canter.learn.terms import Terms
from canter.learn.train_state import TrainState
from canter.learn.update.job import Metrics
from canter.policy import Policy
from canter.score.evaluation import returns_by_policy
from canter.score.infos import FinalInfo
from canter.score.players import Players
from canter.store.policies import choose_policy
from canter.train.clock import Clock
from canter.train.history import mean


def default_lineup(groups: Sequence[Group], policy_for: Callable[[Agent], str] | None) -> dict[Agent, str]:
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


class PolicyMap(Mapping[str, Policy]):
    """The policies of a run by name. A look-up gives a copy of one as it now is.

    Attributes:
        populations: For each group of agents, the policies that they can play.
        fixed_players: Each script and each policy from another run, after its group. None for one that is code, and
            that `load` has not been given.
        default_lineup: Each agent's policy, where no matchmaker or lineup says otherwise.
        deterministic: Whether the policies do best with their likeliest actions, by their last evaluation.
        must_sample: Whether they must sample whatever that showed, as in a game of imperfect information.
    """

    def __init__(
        self, groups: Sequence[Group], populations: Sequence[Population], default_lineup: dict[Agent, str], clock: Clock
    ) -> None:
        self.groups, self.populations, self.default_lineup, self._clock = groups, populations, default_lineup, clock
        self.models = [population.model for population in populations]
        self.group_of: dict[str, int] = {}
        self.fixed_players: dict[str, tuple[int, FixedPlayer | None]] = {}
        self.recent_returns: dict[str, deque[float]] = {}
        self.deterministic, self.must_sample = True, False
        self._group_of_agent = {agent: number for number, group in enumerate(groups) for agent in group.agents}
        self._changed: dict[str, None] = {}
        self._removed: list[tuple[int, str]] = []

    def set_deterministic(self, deterministic: bool) -> None:
        self.deterministic = deterministic

    def always_sample(self) -> None:
        self.deterministic, self.must_sample = False, True

    @property
    def are_default(self) -> bool:
        """Whether the user has not added, frozen or removed a policy."""
        return self.learners == set(self.group_of) == set(self.default_lineup.values())

    def add_defaults(self) -> None:
        for agent, name in self.default_lineup.items():
            if not isinstance(name, str) or name not in self.group_of:
                self.add(name, agent=agent)
            self._require_fit(agent, name)
        self.require_room()

    def take_over(self, earlier: "PolicyMap", *, with_weights: bool) -> None:
        """Fills a new map with another's players. Their weights can be kept only if the networks are the same."""
        for name, group in earlier.group_of.items() if with_weights else ():
            population, state = self.populations[group], earlier.state(name)
            population.put(name, dataclasses.replace(state, arrays=population.learner.adopted(state.arrays)))
            self.group_of[name], self.recent_returns[name] = group, earlier.recent_returns[name]
        if with_weights:
            self.deterministic = earlier.deterministic
        else:
            self.add_defaults()
        for name, player in earlier.fixed_players.items():
            self.fixed_players[name], self.recent_returns[name] = player, earlier.recent_returns[name]

    def warm_up_on(self, steps: Steps) -> None:
        """Gives steps of random play to each learning policy that has had none."""
        for name in self.learners:
            if not self.state(name).transitions:
                self.populations[self.group_of[name]].warm_up_on(name, steps)

    @contextlib.contextmanager
    def all_or_nothing(self, names: Sequence[str]) -> Iterator[None]:
        """For a block that changes those policies. If it is interrupted, they are as they were before it."""
        before = {name: self.state(name) for name in names}
        self._changed |= dict.fromkeys(names)
        try:
            yield
        except BaseException:
            for name, state in before.items():
                self.populations[self.group_of[name]].put(name, state)
            raise

    def add_player(
        self, name: str, copy_of: Any = None, script: Any = None, frozen: bool = False, agent: Agent | None = None
    ) -> None:
        """As `Trainer.add_policy`."""
        if script is not None or isinstance(copy_of, Policy):
            if copy_of is not None and (script is not None or not frozen):
                raise UsageError(
                    "Give a script, or copy_of with frozen=True. A policy from another run comes without its critic, "
                    "so it can only play. To train on from it, use start_from."
                )
            self.add_fixed_player(name, copy_of or script, agent)
            return
        self.add(name, copy_of, frozen, agent)
        try:
            self.require_room()
        except UsageError:
            self.remove(name)
            raise

    def add(self, name: str, copy_of: str | None = None, frozen: bool = False, agent: Agent | None = None) -> None:
        self._require_new(name)
        group = self._group_for(agent) if copy_of is None else self.group_of[self.known(copy_of)]
        self.populations[group].add(name, copy_of)
        self.group_of[name], self.recent_returns[name], self._changed[name] = group, deque(maxlen=100), None
        if frozen:
            source = None if copy_of is None else self.state(copy_of).frozen_at
            self.populations[group].change(name, frozen_at=self._clock.progress if source is None else source)

    def add_fixed_player(self, name: str, player: Any, agent: Agent | None = None) -> None:
        """Adds a function or a `Policy`, or passes a stored one again. None stands for one that is still to come."""
        if is_awaited := name in self.fixed_players and self.fixed_players[name][1] is None:
            group = self.fixed_players[name][0]
        else:
            self._require_new(name)
            group = self._group_for(agent)
        if isinstance(player, Policy):
            player.require_fit(self.groups[group], f"The policy for {name!r}", "this env")
            # With a model of its own, it is never taken for one of the run's policies, which all act in the same way.
            model = copy.copy(player.model.for_actions(self.groups[group].action.space))
            player = Policy.of(
                model, copy.deepcopy(player.params), player.needs_mask, deterministic=player.deterministic
            )
        elif player is not None:
            require_script(name, player)
            player = Script(name, player)
        if player is not None:
            as_weights(name, player)  # One that cannot be sent is refused now.
        self.fixed_players[name], self._changed[name] = (group, player), None
        self.recent_returns[name] = self.recent_returns[name] if is_awaited else deque(maxlen=100)

    def _require_new(self, name: str) -> None:
        if not isinstance(name, str) or name in ("", RANDOM_POLICY):
            raise UsageError(f"A policy's name must be a string other than '' and 'random', not {name!r}.")
        if name in self:
            raise UsageError(f"There is already a policy {name!r}.")

    def _group_for(self, agent: Agent | None) -> int:
        if agent is None and len(self.groups) > 1:
            raise UsageError("This env's agents differ in their spaces, so say whose the policy is for with agent=.")
        return 0 if agent is None else self._group(agent)

    @property
    def learners(self) -> set[str]:
        return {name for group in self.populations for name, state in group.states.items() if not state.frozen}

    def players(self) -> Players:
        """As they now are, for an evaluation."""
        default_lineup = {str(agent): name for agent, name in self.default_lineup.items()}
        return Players(self.__getitem__, default_lineup, self.learners, self.models, self.deterministic)

    def freeze(self, name: str, frozen: bool) -> None:
        state = self.state(name)
        if frozen != state.frozen:
            self.populations[self.group_of[name]].change(name, frozen_at=self._clock.progress if frozen else None)
            self._changed[name] = None
            state.note_gap()

    def remove(self, name: str) -> None:
        if name in self.fixed_players:
            group = self.fixed_players.pop(name)[0]
        else:
            group = self.group_of.pop(self.known(name))
            self.populations[group].remove(name)
        del self.recent_returns[name]
        self._changed.pop(name, None)
        self._removed.append((group, name))

    def state(self, name: str) -> TrainState:
        return self.populations[self.group_of[self.known(name)]].states[name]

    def known(self, name: str | None) -> str:
        """`name` if it is a policy's; given None, the only policy that learns."""
        if name is not None and name in self.group_of:
            return name
        if name in self.fixed_players:
            raise UsageError(f"{name!r} is a script or a policy from another run, so all it can do is play.")
        return choose_policy(name, list(self.group_of if name is None else self), self.learners)

    def require_room(self) -> None:
        for population in self.populations:
            population.require_room()

    def weights(self, name: str, *, in_training: bool = False) -> Array:
        return self.populations[self.group_of[name]].weights(name, self._clock.progress, in_training=in_training)

    def take_changes(self, everything: bool) -> tuple[list[dict[str, Array]], list[tuple[int, str]]]:
        """Each group's weights that have changed since the last call, or all of them, and the policies removed."""
        weights: list[dict[str, Array]] = [{} for _ in self.groups]
        for name in self if everything else self._changed:
            if name in self.group_of:
                weights[self.group_of[name]][name] = self.weights(name, in_training=True)
            elif (player := self.fixed_players[name])[1] is not None:
                weights[player[0]][name] = as_weights(name, sampling(player[1]))
        removed, self._changed, self._removed = self._removed, {}, []
        return weights, removed

    def named(self, lineup: Mapping[str, str | None]) -> dict[Agent, str | None]:
        """A lineup whose agents are given as text, as a `Run` has them."""
        agents = {str(agent): agent for agent in self.default_lineup}
        for text in lineup.keys() - agents.keys():
            self._group(text)
        return {agents[text]: name for text, name in lineup.items()}

    def lineup(self, chosen: Lineup) -> Lineup:
        """A policy for every agent: the one chosen, or else its default one."""
        if not isinstance(chosen, Mapping):
            raise UsageError(f"A lineup is a dict from agents to policy names, not {chosen!r}.")
        lineup = {
            **self.default_lineup,
            **{agent: None if name == RANDOM_POLICY else name for agent, name in chosen.items()},
        }
        for agent, name in lineup.items():
            self._require_fit(agent, name)
        return lineup

    def lineup_to_evaluate(self, given: Lineup | None, of_run: Mapping[str, str | None]) -> Lineup:
        """The lineup that is given, or else the run's, for every agent. It is empty if it changes nothing."""
        whole = self.lineup(chosen := self.named(of_run) if given is None else given)
        return whole if chosen else {}

    def learn(self, batches: Sequence[Batch], ids: Sequence[Mapping[str, int]], terms: Terms) -> dict[str, Metrics]:
        """The metrics of each policy that had something to learn from. With no batches, each uses its source."""
        metrics: dict[str, Metrics] = {}
        try:
            for at, population in enumerate(self.populations):
                metrics |= (
                    population.learn(batches[at], ids[at], self._clock.progress, terms)
                    if batches
                    else population.rehearse(self._clock.progress)
                )
        except BaseException:
            self._changed |= dict.fromkeys(self.group_of)  # Some may have learnt before the error.
            raise
        self._changed |= dict.fromkeys(metrics)
        return metrics

    def has_learnt(self, name: str) -> bool:
        return self.populations[self.group_of[name]].has_learnt(name)

    def with_returns(self, metrics: Mapping[str, Metrics], episodes: Sequence[Episode]) -> dict[str, Metrics]:
        """Takes in a round's episodes. Gives the metrics of each policy that played, with its mean return."""
        recent, ended = self.recent_returns, returns_by_policy(episodes)
        for name in ended.keys() & recent.keys():
            recent[name].extend(ended[name])
        played = [name for name in recent if name in metrics or name in ended]
        return {name: {"mean_return": mean(recent[name]), **metrics.get(name, {})} for name in played}

    def final_infos(self, batches: Sequence[Batch], ids: Sequence[Mapping[str, int]]) -> Iterator[FinalInfo]:
        """The last info of each agent whose episode has ended in the batches. Only players that learn count."""
        counted = self.learners or set(self)
        for batch, numbers in zip(batches, ids, strict=True):
            if INFO in (trajectory := batch.trajectory).finals:
                wanted = {number for name, number in numbers.items() if name in counted}
                agents, columns = batch.agent, trajectory.done.nonzero()[1].tolist()
                ended = zip(
                    columns, trajectory.outputs[POLICY][trajectory.done].tolist(), trajectory.finals[INFO], strict=True
                )
                yield from ((agents[at], info) for at, number, info in ended if number in wanted and info is not None)

    def note_gap(self) -> None:
        """Some steps have been taken and not learnt from."""
        for name in self.group_of:
            self.state(name).note_gap()

    def _group(self, agent: Agent) -> int:
        if agent not in self._group_of_agent:
            raise UsageError(f"The env has no agent {agent!r}. Its agents are {list(self.default_lineup)[:8]}.")
        return self._group_of_agent[agent]

    def _require_fit(self, agent: Agent, name: str | None) -> None:
        group = self._group(agent)
        if name is None:
            return
        if name in self.fixed_players:
            self._fixed_player(name)
        if (self.fixed_players[name][0] if name in self.fixed_players else self.group_of[self.known(name)]) != group:
            raise UsageError(f"Agent {agent!r} cannot play policy {name!r}, which is for agents with other spaces.")

    def _fixed_player(self, name: str) -> Any:
        if (player := self.fixed_players[name][1]) is None:
            raise UsageError(
                f"Player {name!r} is code, which is not stored. Pass it to load in scripts={{{name!r}: ...}}."
            )
        return player

    def __getitem__(self, name: str) -> Any:
        if name in self.fixed_players:
            return self._fixed_player(name)
        model, group = self.populations[self.group_of[name]].model, self.groups[self.group_of[name]]
        params = model.packing.unpack(self.weights(name))
        return Policy.of(model, params, group.mask_source is not None, deterministic=self.deterministic)

    def __contains__(self, name: object) -> bool:
        return name in self.group_of or name in self.fixed_players

    def __iter__(self) -> Iterator[str]:
        return iter([*self.group_of, *self.fixed_players])

    def __len__(self) -> int:
        return len(self.group_of) + len(self.fixed_players)

    def __repr__(self) -> str:
        return f"Policies({list(self)})"
