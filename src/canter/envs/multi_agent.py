"""Blocks of PettingZoo envs, parallel and turn-based."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from canter.data.group import STATUS, Agent, Group
from canter.envs.block import Actions, Block, as_reward, blame, unpack
from canter.envs.frame import OPENING, READY
from canter.envs.sampler import Step
from canter.errors import ContractError, UsageError


class _AgentsBlock(Block):
    """A column for every possible agent of every env.

    After a step, `STATUS` says who must act next, and a column's reward is what its agent was
    given in that step, whoever moved. The inputs of the other columns are stale.
    """

    def _step(self, steps: list[Step], actions: Any) -> bool:
        self._clear()
        for frame in self.frames:
            frame.reward.fill(0.0)
            frame.inputs[STATUS].fill(0)
        any_over = False
        for at, action in enumerate(actions):
            doing = "step"
            try:
                self._acting[at] = self._play(at, steps[at], action)
                if not self._acting[at]:
                    doing, any_over = "reset", True
                    self._autoreset(at)
            except Exception as error:
                blame(error, self.indices[at], doing)
                raise
        return any_over

    def _split(self, actions: Actions) -> Iterator[dict[Agent, Any]]:
        rows = [
            fields[layout.name] if layout.is_leaf else list(layout.rows(fields))
            for fields, layout in zip(actions, (frame.group.action for frame in self.frames), strict=True)
        ]
        for acting in self._acting:
            yield {agent: rows[group][column] for agent, (group, column) in acting.items()}

    def _open(self, at: int, result: Any) -> None:
        for frame in self.frames:
            frame.inputs[STATUS][frame.group.columns(range(at, at + 1))] = OPENING
        self._acting[at] = self._first_to_act(at, result)
        if not self._acting[at]:
            raise ContractError("no agent is alive")

    def _seat(self, at: int, agent: Agent) -> tuple[int, int]:
        """An agent's group and column."""
        try:
            return self._seats[at][agent]
        except KeyError:
            raise ContractError(f"agent {agent!r} is not one of possible_agents") from None

    def _pay(self, seat: tuple[int, int], reward: Any) -> None:
        group, column = seat
        self._rewards[group][column] += reward if type(reward) is float else as_reward(reward)

    def _show(self, agent: Agent, seat: tuple[int, int], obs: Any, info: Any) -> None:
        group, column = seat
        self._status[group][column] |= READY
        try:
            self._observe[group](column, obs, info)
        except ContractError as error:
            raise ContractError(f"agent {agent!r}: {error}") from None

    def _finish(
        self, agent: Agent, seat: tuple[int, int], obs: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        group, column = seat
        frame = self.frames[group]
        frame.terminated[column], frame.truncated[column] = bool(terminated), bool(truncated)
        frame.ended.append(column)
        if obs is None:  # Envs may show a dead agent nothing.
            for name, finals in frame.finals.items():
                finals[column] = frame.inputs[name][column]
            return
        try:
            self._observe_final[group](column, obs, info)
        except ContractError as error:
            raise ContractError(f"agent {agent!r}: {error}") from None

    def _prepare(self) -> None:
        groups = [frame.group for frame in self.frames]
        self._seats = [
            {
                agent: (number, at * len(group.agents) + place)
                for number, group in enumerate(groups)
                for place, agent in enumerate(group.agents)
            }
            for at in range(len(self.envs))
        ]
        self._acting: list[dict[Agent, tuple[int, int]]] = [{} for _ in self.envs]
        self._rewards: list[Any] = [frame.reward.data for frame in self.frames]
        self._status: list[Any] = [frame.inputs[STATUS].data for frame in self.frames]

    def _groups(self, env: Any) -> list[Group]:
        if not getattr(env, "possible_agents", None):
            raise UsageError("A PettingZoo env must list every agent that can appear in possible_agents.")
        kinds: list[tuple[Any, Any]] = []
        members: list[list[Agent]] = []
        for agent in env.possible_agents:
            kind = (env.observation_space(agent), env.action_space(agent))
            if kind not in kinds:
                kinds.append(kind)
                members.append([agent])
            else:
                members[kinds.index(kind)].append(agent)
        return [Group(*kind, agents, take_turns=True) for kind, agents in zip(kinds, members, strict=True)]

    @abstractmethod
    def _play(self, at: int, step: Step, actions: dict[Agent, Any]) -> dict[Agent, tuple[int, int]]:
        """Steps one env, and returns the seats of the agents who act next: none if its episode is over."""

    @abstractmethod
    def _first_to_act(self, at: int, result: Any) -> dict[Agent, tuple[int, int]]:
        """As `_play`, after a reset."""


class ParallelBlock(_AgentsBlock):
    """Envs in which all living agents act at once."""

    def _play(self, at: int, step: Step, actions: dict[Agent, Any]) -> dict[Agent, tuple[int, int]]:
        result = unpack(step(actions), "observations", "rewards", "terminations", "truncations", "infos")
        observations, rewards, terminations, truncations, infos = result
        for agent, reward in rewards.items():
            self._pay(self._seat(at, agent), reward)
        living = [agent for agent in self.envs[at].agents if not (terminations.get(agent) or truncations.get(agent))]
        acting = self._show_all(at, living, observations, infos)
        for agent, seat in self._acting[at].items():
            if agent not in acting:
                # An agent that leaves without either flag has no future to estimate: it has terminated.
                truncated = truncations.get(agent, False)
                terminated = terminations.get(agent) or not truncated
                self._finish(agent, seat, observations.get(agent), terminated, truncated, infos.get(agent, {}))
        return acting

    def _shares_acting(self) -> list[float]:
        return [len(acting) / len(seats) or 1.0 for acting, seats in zip(self._acting, self._seats, strict=True)]

    def _first_to_act(self, at: int, result: Any) -> dict[Agent, tuple[int, int]]:
        return self._show_all(at, self.envs[at].agents, *result)

    def _show_all(self, at: int, agents: list[Agent], observations: Any, infos: Any) -> dict[Agent, tuple[int, int]]:
        acting = {agent: self._seat(at, agent) for agent in agents}
        for agent, seat in acting.items():
            if agent not in observations:
                raise ContractError(f"agent {agent!r} is alive but has no observation")
            self._show(agent, seat, observations[agent], infos.get(agent, {}))
        return acting

    def _reset(self, env: Any, seed: int | None, options: Any) -> Any:
        return unpack(env.reset(seed=seed, options=options), "observations", "infos")

    def _infos(self, env: Any, result: Any) -> list[Any]:
        return list(result[1].values())


class TurnBlock(_AgentsBlock):
    """Envs in which one agent acts at a time. A step is one move."""

    def _play(self, at: int, step: Step, actions: dict[Agent, Any]) -> dict[Agent, tuple[int, int]]:
        step(*actions.values())
        return self._first_to_act(at, None)

    def _first_to_act(self, at: int, result: Any) -> dict[Agent, tuple[int, int]]:
        env = self.envs[at]
        while env.agents:
            agent = env.agent_selection
            seat = self._seat(at, agent)
            # `last` gives all that the agent has earned since its own last move.
            obs, reward, terminated, truncated, info = env.last()
            self._pay(seat, reward)
            if not (terminated or truncated):
                self._show(agent, seat, obs, info)
                return {agent: seat}
            self._finish(agent, seat, obs, terminated, truncated, info)
            env.step(None)
        return {}

    def _reset(self, env: Any, seed: int | None, options: Any) -> Any:
        env.reset(seed=seed, options=options)

    def _infos(self, env: Any, result: Any) -> list[Any]:
        return list(env.infos.values())
