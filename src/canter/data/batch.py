"""Experience, as users and learners receive it."""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from canter.data.group import EXTRA, INFO, MASK, NUMBER, POLICY, REWARD, TERMINATED, TRUNCATED, Agent, Group
from canter.data.infos import batch_infos
from canter.data.ragged import Array, Field, Ragged, Tree, map_tree
from canter.data.trajectory import Trajectory


class Episode(NamedTuple):
    """An episode that has ended.

    Attributes:
        env: The index of its env.
        length: Its env steps, over all the batches that it spans.
        returns: Each agent's undiscounted return.
        policies: The name of each agent's policy.
        truncated: Whether it was cut short, by a time limit or a lost worker, and did not terminate.
    """

    env: int
    length: int
    returns: dict[Agent, float]
    policies: dict[Agent, str]
    truncated: bool


class Batch:
    """Transitions of one group of agents, time-major: every array is `[T, N, ...]`.

    A column holds one agent's consecutive transitions. Observations and actions are nested as
    their spaces are.

    Attributes:
        continues: `[N]`, whether a column's first row directly follows its last row in the batch before.
    """

    def __init__(
        self,
        trajectory: Trajectory,
        group: Group,
        envs: range,
        episodes: Iterable[Episode],
        continues: Array,
        policy_names: Sequence[str],
        lengths: Array | None = None,
    ) -> None:
        self.trajectory, self.group = trajectory, group
        self._episodes, self.continues = episodes, continues
        self._envs, self._policy_names, self._lengths = envs, policy_names, lengths

    @cached_property
    def episodes(self) -> list[Episode]:
        """Those that ended within these steps."""
        return list(self._episodes)

    @cached_property
    def obs(self) -> Tree:
        """What the agent observed before each step."""
        return self.group.obs.join(
            {leaf.name: self.trajectory.inputs[leaf.name][:-1] for leaf in self.group.obs.leaves}
        )

    @cached_property
    def next_obs(self) -> Tree:
        """The true next observation, also at an episode's end. It is built on first use."""
        return self.group.obs.join({leaf.name: self._following(leaf.name) for leaf in self.group.obs.leaves})

    @cached_property
    def action(self) -> Tree:
        """What the env was given."""
        return self.group.action.join(self.trajectory.outputs)

    @cached_property
    def reward(self) -> Array:
        """As float64."""
        return self.trajectory.outputs[REWARD]

    @cached_property
    def terminated(self) -> Array:
        """Whether the episode ended there, with no future to estimate."""
        return self.trajectory.outputs[TERMINATED]

    @cached_property
    def truncated(self) -> Array:
        """Whether it was cut short there, by a time limit or a lost worker."""
        return self.trajectory.outputs[TRUNCATED]

    @cached_property
    def active(self) -> Array:
        """Marks the filled prefix of each column. That is all of it, unless agents take turns or resets take a step."""
        if self._lengths is None:
            return np.ones(self.reward.shape, bool)
        return np.arange(self.trajectory.steps)[:, None] < self._lengths

    @property
    def action_mask(self) -> Array | None:
        """`[T, N, choices]`, the legal actions, if the env says which they are."""
        return self.trajectory.inputs[MASK][:-1] if MASK in self.trajectory.inputs else None

    @property
    def env(self) -> Array:
        """`[N]`, the index of each column's env."""
        return np.repeat(self._envs, len(self.group.agents))

    @property
    def agent(self) -> list[Agent]:
        """The agent of each column."""
        return list(self.group.agents) * len(self._envs)

    @property
    def policy(self) -> Array:
        """The name of the policy that acted in each row."""
        numbers = self.trajectory.outputs.get(POLICY, np.zeros(self.reward.shape, int))
        return np.array(self._policy_names, object)[numbers]

    @property
    def extras(self) -> dict[str, Array]:
        """What the policy gave beside its actions. A `Policy` gives `log_prob`, and the `sample` before clipping."""
        return {
            name.removeprefix(EXTRA): array for name, array in self.trajectory.outputs.items() if name.startswith(EXTRA)
        }

    @cached_property
    def info(self) -> dict[str, Any]:
        """Each of the collector's `info_keys` that some step reported, with a mask under `_key` of those that did."""
        if INFO not in self.trajectory.inputs:
            return {}
        infos = self.step_infos
        flat = batch_infos(((row, info) for row, info in enumerate(infos.flat) if info), infos.size)
        return map_tree(lambda array: array.reshape(*infos.shape, *array.shape[1:]), flat)  # type: ignore[no-any-return]

    @property
    def step_infos(self) -> Array:
        """`[T, N]`: the dict that came with each reward, or None."""
        return np.where(self.active, self._following(INFO), np.array(None))

    def step_numbers(self, key: str) -> Array:
        """`[T, N]`: the number for an info key that came with each reward, or 0 where no step was taken."""
        return np.where(self.active, self._following(NUMBER + key), 0.0)

    @property
    def nbytes(self) -> int:
        """The size of its arrays."""
        return sum(field.nbytes for fields in self.trajectory for field in fields.values())

    def to_torch(self, device: Any = None) -> "TorchBatch":
        """The same fields as PyTorch tensors, in the same dtypes. On the CPU they share this batch's memory."""
        import torch

        def convert(field: Field) -> Any:
            if isinstance(field, Ragged):
                return Ragged(map_tree(convert, field.values), convert(field.offsets), field.shape, field.stacked)
            if field is None or field.dtype.kind not in "biufc":
                return field
            return torch.as_tensor(field, device=device)

        names = [field.name for field in dataclasses.fields(TorchBatch) if field.name != "episodes"]
        return TorchBatch(episodes=self.episodes, **{name: map_tree(convert, getattr(self, name)) for name in names})

    def _following(self, name: str) -> Field:
        return self.trajectory.table(name)[self.trajectory.next_index()]

    def __repr__(self) -> str:
        steps, columns = self.reward.shape
        return f"Batch(steps={steps}, columns={columns}, episodes={len(self.episodes)})"


def episodes_of(batches: Sequence[Batch]) -> list[Episode]:
    """Those that ended in a round. Each group's batch has them all, and a round on logs has no batch."""
    return batches[0].episodes if batches else []


@dataclasses.dataclass(frozen=True)
class TorchBatch:
    """A `Batch` as tensors. Fields that hold Python objects stay NumPy arrays."""

    obs: Tree
    action: Tree
    reward: Any
    terminated: Any
    truncated: Any
    next_obs: Tree
    active: Any
    action_mask: Any
    extras: dict[str, Any]
    info: dict[str, Any]
    episodes: list[Episode]
