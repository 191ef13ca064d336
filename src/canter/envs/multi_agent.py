"""Stepping a batch of PettingZoo envs, parallel and turn-based."""

import reprlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from canter.data.group import INFO, STATUS, Agent, Group, MaskSource
from canter.envs import attributes
from canter.envs.buffers import OPENING, READY
from canter.envs.bypass import for_moves
from canter.envs.contract import as_reward, call_reset, name_env_in, unpack
from canter.envs.env_batch import Actions, EnvBatch, EnvDescription
from canter.envs.observation_writer import MASK_METHOD, find_mask, info_writer, number_writer
from canter.envs.state import StateWriter, joint_space, own_state_space
from canter.envs.step_timer import Step
from canter.errors import ContractError, UsageError

_ALL = "__all__"
_STEP_RESULT = ("observations", "rewards", "terminations", "truncations", "infos")


class _MultiAgentBatch(EnvBatch):
    """A column for every possible agent of every env.

    After a step, `STATUS` says who must act next, and a column's reward is what its agent was
    given in that step, whoever moved. The inputs of the other columns are stale.
    """

    _states: StateWriter | None = None

    def describe(self, seeds: Sequence[int] | None) -> list[EnvDescription]:
        descriptions = super().describe(seeds)
        if self.config.state:
            with self.visiting(0, "state"):
                state_space, groups = own_state_space(self.envs[0]), descriptions[0].groups
            space, is_own = joint_space(groups) if state_space is None else state_space, state_space is not None
            groups = [group.replace(state_space=space, has_own_state=is_own) for group in groups]
            descriptions[0] = descriptions[0]._replace(groups=groups)
        return descriptions

    def _step(self, steps: list[Step], actions: Any) -> None:
        self._clear()
        for buffers in self.group_buffers:
            buffers.reward.fill(0.0)
            buffers.inputs[STATUS].fill(0)
        for at, action in enumerate(actions):
            doing = "step"
            try:
                self._acting[at] = self._step_env(at, steps[at], action)
                if not self._acting[at]:
                    doing = "reset"
                    self._autoreset(at)
            except Exception as error:
                name_env_in(error, self.indices[at], doing)
                raise

    def _split(self, actions: Actions) -> Iterator[dict[Agent, Any]]:
        rows = [
            fields[layout.name] if layout.is_leaf else list(layout.rows(fields))
            for fields, layout in zip(actions, (buffers.group.action for buffers in self.group_buffers), strict=True)
        ]
        for acting in self._acting:
            yield {agent: rows[group][column] for agent, (group, column) in acting.items()}

    def _open(self, at: int, result: Any) -> None:
        for buffers in self.group_buffers:
            buffers.inputs[STATUS][buffers.group.columns(range(at, at + 1))] = OPENING
        if self._states:
            self._acting[at] = {}
            self._states.after_reset(at, result)
        self._acting[at] = self._next_agents(at, result)
        if not self._acting[at]:
            raise ContractError("no agent is alive")

    def _locate(self, at: int, agent: Agent) -> tuple[int, int]:
        """An agent's group and column."""
        try:
            return self._columns_of[at][agent]
        except KeyError:
            raise ContractError(f"agent {agent!r} is not one of possible_agents") from None

    def _add_reward(self, slot: tuple[int, int], reward: Any) -> None:
        group, column = slot
        self._rewards[group][column] += reward if type(reward) is float else as_reward(reward)

    def _write_obs(self, agent: Agent, slot: tuple[int, int], obs: Any, info: Any) -> None:
        group, column = slot
        self._status[group][column] |= READY
        try:
            self._observe[group](column, obs, info)
        except ContractError as error:
            raise ContractError(f"agent {agent!r}: {error}") from None

    def _finish(
        self, agent: Agent, slot: tuple[int, int], obs: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        group, column = slot
        buffers = self.group_buffers[group]
        buffers.terminated[column], buffers.truncated[column] = bool(terminated), bool(truncated)
        buffers.ended.append(column)
        if obs is None:  # Envs may show a dead agent nothing.
            for name, finals in buffers.finals.items():
                finals[column] = buffers.inputs[name][column]
            if INFO in buffers.finals:
                info_writer(buffers.finals[INFO], self.config.info_keys, final=True)(column, obs, info)
                number_writer(buffers.finals, self.config.number_keys)(column, obs, info)
            return
        try:
            self._observe_final[group](column, obs, info)
        except ContractError as error:
            raise ContractError(f"agent {agent!r}: {error}") from None

    def _prepare(self) -> None:
        self._observe, self._observe_final = (
            self._observation_writers(final=False),
            self._observation_writers(final=True),
        )
        groups = [buffers.group for buffers in self.group_buffers]
        self._columns_of = [
            {
                agent: (number, at * len(group.agents) + place)
                for number, group in enumerate(groups)
                for place, agent in enumerate(group.agents)
            }
            for at in range(len(self.envs))
        ]
        self._acting: list[dict[Agent, tuple[int, int]]] = [{} for _ in self.envs]
        self._rewards: list[Any] = [buffers.reward.data for buffers in self.group_buffers]
        self._status: list[Any] = [buffers.inputs[STATUS].data for buffers in self.group_buffers]
        if groups[0].state_space is not None:
            self._states = StateWriter(self.group_buffers, self.envs, self._present)
            self.steps = list(map(self._stepper, range(len(self.envs))))

    def _stepper(self, at: int) -> Step:
        return partial(self._states.step, at, super()._stepper(at)) if self._states else super()._stepper(at)

    def _groups(self, env: Any) -> list[Group]:
        if not getattr(env, "possible_agents", None):
            raise UsageError("A PettingZoo env must list every agent that can appear in possible_agents.")
        for name in ("observation_space", "action_space"):
            if not callable(getattr(env.unwrapped, name)):
                raise UsageError(f"In a PettingZoo env, {name} must be a method that takes an agent, not a space.")
        kinds: list[tuple[Any, Any]] = []
        members: list[list[Agent]] = []
        for agent in env.possible_agents:
            kind = (env.observation_space(agent), env.action_space(agent))
            if kind not in kinds:
                kinds.append(kind)
                members.append([agent])
            else:
                members[kinds.index(kind)].append(agent)
        return [Group(*kind, agents, multi_agent=True) for kind, agents in zip(kinds, members, strict=True)]

    @abstractmethod
    def _present(self, at: int, result: Any) -> Mapping[Agent, Any]:
        """After a reset or a step, the observations of the agents that live or have just been truncated."""

    @abstractmethod
    def _step_env(self, at: int, step: Step, actions: dict[Agent, Any]) -> dict[Agent, tuple[int, int]]:
        """Steps one env, and returns the slots of the agents who act next: none if its episode is over."""

    @abstractmethod
    def _next_agents(self, at: int, result: Any) -> dict[Agent, tuple[int, int]]:
        """As `_step_env`, after a reset."""


class ParallelBatch(_MultiAgentBatch):
    """Envs in which all living agents act at once."""

    def _step_env(self, at: int, step: Step, actions: dict[Agent, Any]) -> dict[Agent, tuple[int, int]]:
        observations, rewards, terminations, truncations, infos = _by_agent(step(actions), *_STEP_RESULT)
        if _ALL in terminations or _ALL in truncations:
            self._require_own_flags(at, "terminations", terminations)
            self._require_own_flags(at, "truncations", truncations)
        for agent, reward in rewards.items():
            self._add_reward(self._locate(at, agent), reward)
        living = [agent for agent in self.envs[at].agents if not (terminations.get(agent) or truncations.get(agent))]
        acting = self._write_all_obs(at, living, observations, infos)
        for agent, slot in self._acting[at].items():
            if agent not in acting:
                # An agent that leaves without either flag has no future to estimate: it has terminated.
                truncated = truncations.get(agent, False)
                terminated = terminations.get(agent) or not truncated
                self._finish(agent, slot, observations.get(agent), terminated, truncated, infos.get(agent, {}))
        return acting

    def _present(self, at: int, result: Any) -> Mapping[Agent, Any]:
        is_reset, living = not self._acting[at], set(self.envs[at].agents)
        observations, _, terminations, truncations, _ = (
            (result[0], *[{}] * 4) if is_reset else _by_agent(result, *_STEP_RESULT)
        )
        return {
            agent: obs
            for agent, obs in observations.items()
            if obs is not None
            and not terminations.get(agent)
            and (agent in living or (truncations.get(agent) and agent in self._acting[at]))
        }

    def _require_own_flags(self, at: int, name: str, flags: Mapping[Agent, Any]) -> None:
        if flags.get(_ALL) and self.envs[at].agents and not any(flags.get(agent) for agent in self._acting[at]):
            raise ContractError(f"{name}: {_ALL!r} is RLlib's, and ends nothing in PettingZoo: set each agent's flag")

    def _fractions_acting(self) -> list[float]:
        return [len(acting) / len(slots) or 1.0 for acting, slots in zip(self._acting, self._columns_of, strict=True)]

    def _next_agents(self, at: int, result: Any) -> dict[Agent, tuple[int, int]]:
        return self._write_all_obs(at, self.envs[at].agents, *result)

    def _write_all_obs(
        self, at: int, agents: list[Agent], observations: Any, infos: Any
    ) -> dict[Agent, tuple[int, int]]:
        acting = {agent: self._locate(at, agent) for agent in agents}
        for agent, slot in acting.items():
            if agent not in observations:
                raise ContractError(f"agent {agent!r} is alive but has no observation")
            self._write_obs(agent, slot, observations[agent], infos.get(agent, {}))
        return acting

    def _reset(self, env: Any, seed: int | None, options: Any) -> Any:
        return _by_agent(call_reset(env, seed, options), "observations", "infos")

    def _find_mask(self, group: Group, env: Any, result: Any) -> MaskSource | None:
        return find_mask(group, result[1].values(), attributes.holder(env, MASK_METHOD) is not None)

    def _step_infos(self, result: Any) -> Iterable[Any]:
        return result[4].values() if result else ()


def _by_agent(result: Any, *names: str) -> Any:
    """`result`, if it has a dict for each name."""
    for name, part in zip(names, unpack(result, *names), strict=True):
        if type(part) is not dict and not isinstance(part, Mapping):
            raise ContractError(f"{name}: expected a dict with an entry for each agent, got {reprlib.repr(part)}")
    return result


class AECBatch(_MultiAgentBatch):
    """Envs in which one agent acts at a time. A step is one move."""

    def _stepper(self, at: int) -> Step:
        """A whole move, so that the next player's `observe` is timed and profiled with it."""
        return partial(self._move, at, for_moves(self.envs[at]), super()._stepper(at))

    def _step_env(self, at: int, step: Step, actions: dict[Agent, Any]) -> dict[Agent, tuple[int, int]]:
        return step(*actions.values())  # type: ignore[no-any-return]

    def _move(self, at: int, env: Any, step: Step, action: Any) -> dict[Agent, tuple[int, int]]:
        step(action)
        return self._next_turn(at, env)

    def _present(self, at: int, result: Any) -> Mapping[Agent, Any]:
        env = self.envs[at]
        observations = {agent: env.observe(agent) for agent in env.agents if not env.terminations[agent]}
        return {agent: obs for agent, obs in observations.items() if obs is not None}

    def _next_agents(self, at: int, result: Any) -> dict[Agent, tuple[int, int]]:
        return self._next_turn(at, for_moves(self.envs[at]))

    def _next_turn(self, at: int, env: Any) -> dict[Agent, tuple[int, int]]:
        while env.agents:
            agent = env.agent_selection
            slot = self._locate(at, agent)
            # `last` gives all that the agent has earned since its own last move.
            obs, reward, terminated, truncated, info = env.last()
            self._add_reward(slot, reward)
            if not (terminated or truncated):
                self._write_obs(agent, slot, obs, info)
                return {agent: slot}
            self._finish(agent, slot, obs, terminated, truncated, info)
            env.step(None)
        return {}

    def _reset(self, env: Any, seed: int | None, options: Any) -> Any:
        call_reset(env, seed, options)

    def _find_mask(self, group: Group, env: Any, result: Any) -> MaskSource | None:
        return find_mask(group, env.infos.values(), attributes.holder(env, MASK_METHOD) is not None)

    def _step_infos(self, result: Any) -> Iterable[Any]:
        return [info for env in self.envs for info in env.infos.values()]
