"""What an algorithm must provide, and what is kept for each policy that it trains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from canter.data.layout import Space
from canter.data.ragged import Array
from canter.learn import moments
from canter.learn.compiled import State
from canter.learn.experience import Experience
from canter.learn.optimiser import Trained
from canter.learn.replay import Replay
from canter.nets.head import Kind
from canter.nets.model import Model
from canter.nets.network import Network
from canter.nets.ops import Params

RETURNS = "returns"
"""The moments that scale rewards."""


@dataclass
class Member:
    """One policy of a population.

    Attributes:
        state: What the compiled update reads and replaces: parameters, optimiser and so on. Its arrays never change.
        statistics: The parameters that normalise observations, which follow `moments`.
        transitions: How many it has been given to learn from.
        frozen_at: If it is frozen, how far the schedules had run then.
    """

    state: State
    statistics: Params
    rng: np.random.Generator
    moments: dict[str, Array] = field(default_factory=dict)
    transitions: int = 0
    frozen_at: float | None = None
    replay: Replay | None = None

    @property
    def frozen(self) -> bool:
        return self.frozen_at is not None

    def note_gap(self) -> None:
        if self.replay is not None:
            self.replay.note_gap()

    def scaled(self, reward: Array) -> Array:
        """Rewards as the policy learns from them."""
        if RETURNS not in self.moments:
            return reward
        return np.clip(reward * moments.inverse_deviation(self.moments[RETURNS]), -10, 10)  # type: ignore[no-any-return]


class Learner(Protocol):
    """An algorithm, set up for one model."""

    @property
    def metrics(self) -> Sequence[str]:
        """The names of the numbers that `update` reports. The last is the number of gradient steps."""

    @property
    def trained(self) -> Sequence[Trained]:
        """Its sets of parameters."""

    def init(self, rng: np.random.Generator) -> tuple[State, Params]:
        """A new policy's state and statistics."""

    def acting_params(self, member: Member, progress: float) -> Params:
        """At least all of the model's parameters, but for the statistics. `progress` runs from 0 to 1."""

    def jobs(self, member: Member, experience: Experience, progress: float) -> Iterator[Any]:
        """Takes in new experience on the host, and gives the data for each call of `update`."""

    def update(self, state: State, job: Any) -> tuple[State, Array]:
        """A pure JAX function. It must ignore zeros added along the first axis of any array in `job`."""

    def new_replay(self) -> Replay | None:
        """An empty replay, if the algorithm keeps one."""

    def require_memory(self, learners: int) -> None:
        """Raises if that many learning policies would outgrow the machine's memory."""


class Algorithm(Protocol):
    """A frozen dataclass of settings."""

    @property
    def kind(self) -> Kind:
        """How its policies turn outputs into actions."""

    @property
    def default_network(self) -> Network: ...

    @property
    def default_num_envs(self) -> int: ...

    @property
    def rollout_steps(self) -> int: ...

    @property
    def minibatch_size(self) -> int: ...

    @property
    def gamma(self) -> float: ...

    def check(self, action_space: Space, network: Network) -> None:
        """Raises if the algorithm cannot serve these."""

    def learner(self, model: Model, columns: int, masked: bool) -> Learner:
        """`columns` is the most that any one policy can fill."""
