"""The state of a whole PettingZoo env, for a central critic.

A state is one `bytes` object, and the cells of all the env's agents refer to it. So it is stored and sent once for each
env step, and yet follows each agent's transitions as any other field does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.group import STATE, Agent, Group, choice_counts
from canter.data.layout import Dense, Graphs, Layout, Sets, Space
from canter.data.ragged import Array
from canter.envs.buffers import StepBuffers
from canter.errors import ContractError, UsageError


def own_state_space(env: Any) -> Space | None:
    """That of the `state()` of an env that has been reset, or None if it has none."""
    try:
        state = env.state() if callable(getattr(env.unwrapped, "state", None)) else None
    except NotImplementedError:
        return None
    if state is None:
        return None
    space = getattr(env, "state_space", None)
    if not isinstance(space, spaces.Space) and (array := np.asarray(state)).dtype.kind in "biuf":
        space = spaces.Box(-np.inf, np.inf, array.shape)
    if not isinstance(space, spaces.Space) or (layout := Layout(space, "state")).dense != layout.leaves:
        raise UsageError("central_critic needs a state() that is an array, or a state_space made of arrays.")
    return space


def joint_space(groups: Sequence[Group]) -> Space:
    """For each group, each field of all its agents' observations, and then a bit for each agent that is present."""
    parts: list[Space] = []
    for group in groups:
        if odd := [leaf for leaf in group.obs.leaves if isinstance(leaf, Sets | Graphs)]:
            raise UsageError(
                f"central_critic cannot join the agents' {odd[0].name}, whose size varies. Define state()."
            )
        parts += [
            *(_stacked(leaf, len(group.agents)) for leaf in group.obs.dense),
            spaces.MultiBinary(len(group.agents)),
        ]
    return spaces.Tuple(parts)


def _stacked(leaf: Dense, count: int) -> Space:
    size = count * int(np.prod(leaf.shape))
    if isinstance(leaf.space, spaces.MultiBinary):
        return spaces.MultiBinary(size)
    if (counts := choice_counts(leaf)) is not None:
        return spaces.MultiDiscrete(
            np.tile(counts, count), leaf.dtype, start=np.tile(np.ravel(leaf.space.start), count)
        )
    shape = (count, *leaf.shape) if len(leaf.shape) == 3 else (size,)  # Images stay images, as a stack.
    return spaces.Box(leaf.space.low.min(), leaf.space.high.max(), shape, leaf.space.dtype)


class StateWriter:
    """Writes an env's state into the cells of all its agents.

    Args:
        observations: Gives those of the agents that are present, from an env's place and what its last call returned.
    """

    def __init__(
        self,
        group_buffers: Sequence[StepBuffers],
        envs: Sequence[Any],
        observations: Callable[..., Mapping[Agent, Any]],
    ) -> None:
        groups, self._envs, self._observations = [buffers.group for buffers in group_buffers], envs, observations
        self._inputs, self._finals = (
            [
                [getattr(b, kind)[STATE][b.group.columns(range(at, at + 1))] for b in group_buffers]
                for at in range(len(envs))
            ]
            for kind in ("inputs", "finals")
        )
        assert groups[0].state_space is not None
        self._leaves = Layout(groups[0].state_space, "state").dense
        self._read = self._own_state if groups[0].has_own_state else self._joint_observations
        self._arrays: list[Array] = []
        self._places: dict[Agent, tuple[int, list[Any], Array]] = {}
        for group in () if groups[0].has_own_state else groups:
            cells = [np.zeros((len(group.agents), *leaf.shape), leaf.dtype) for leaf in group.obs.dense]
            writers = [(leaf.pick, leaf.writer(cell)) for leaf, cell in zip(group.obs.dense, cells, strict=True)]
            self._arrays += [*cells, is_present := np.zeros(len(group.agents), np.int8)]
            self._places |= {agent: (place, writers, is_present) for place, agent in enumerate(group.agents)}

    def after_reset(self, at: int, result: Any) -> None:
        state = self._read(at, result)
        for cells in self._inputs[at]:
            cells.fill(state)

    def step(self, at: int, step: Callable[[Any], Any], action: Any) -> Any:
        """Takes the env's step. The state after it is also the final one of any agent that ends there."""
        state = self._read(at, result := step(action))
        for cells in (*self._inputs[at], *self._finals[at]):
            cells.fill(state)
        return result

    def _own_state(self, at: int, result: Any) -> bytes:
        state = self._envs[at].state()
        return b"".join([leaf.convert(leaf.pick(state)).tobytes() for leaf in self._leaves])

    def _joint_observations(self, at: int, result: Any) -> bytes:
        for array in self._arrays:
            array.fill(0)
        for agent, obs in self._observations(at, result).items():
            if agent not in self._places:
                raise ContractError(f"agent {agent!r} is not one of possible_agents")
            place, writers, is_present = self._places[agent]
            is_present[place] = 1
            for pick, write in writers:
                write(place, pick(obs))
        return b"".join([array.tobytes() for array in self._arrays])


def unpack_states(layout: Layout, cells: Array) -> tuple[dict[str, Array], Array]:
    """The distinct states among the cells as fields `[S, ...]`, and each cell's row in those."""
    rows: dict[bytes, int] = {}
    index = np.array([rows.setdefault(cell, len(rows)) for cell in cells.tolist()], np.int32)
    records = np.frombuffer(b"".join(rows), [(leaf.name, leaf.dtype, leaf.shape) for leaf in layout.leaves])
    fields = {leaf.name: records[leaf.name].copy() for leaf in layout.leaves}
    if not all(np.isfinite(field).all() for field in fields.values()):
        raise ContractError("The env's state holds NaN or infinity. Training has stopped, before learning from it.")
    return fields, index
