"""What DQN and SAC share: filling a replay, and drawing a round's minibatches from it."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from gymnasium import spaces

from canter.data.group import MASK
from canter.data.layout import Dense
from canter.data.ragged import Field
from canter.errors import UsageError, require_between, require_count
from canter.learn.algorithm import Member
from canter.learn.compiled import State
from canter.learn.experience import Experience
from canter.learn.jax_ops import rooms_for, take_rows
from canter.learn.replay import Replay
from canter.nets.model import Model
from canter.nets.network import Network
from canter.nets.ops import Params, Tensor
from canter.nets.packing import Packing

_CHUNK_BYTES = 1 << 25
_MOST_UPDATES_PER_CHUNK = 256
_BYTES_PER_SET = 1024  # A guess, used only to size chunks.


class Settings(Protocol):
    @property
    def learning_rate(self) -> float: ...
    @property
    def minibatch_size(self) -> int: ...
    @property
    def buffer_size(self) -> int: ...
    @property
    def warmup_steps(self) -> int: ...
    @property
    def rollout_steps(self) -> int: ...
    @property
    def updates(self) -> int | None: ...
    @property
    def gamma(self) -> float: ...
    @property
    def n_steps(self) -> int: ...


def check_settings(settings: Settings) -> None:
    for name in (
        "minibatch_size",
        "buffer_size",
        "rollout_steps",
        "n_steps",
        *["updates"] * (settings.updates is not None),
    ):
        require_count(name, getattr(settings, name))
    require_count("warmup_steps", settings.warmup_steps, 0)
    require_between("learning_rate", settings.learning_rate, 0)
    require_between("gamma", settings.gamma, 0, 1)


def refuse_memory(algorithm: str, network: Network) -> None:
    if network.memory:
        raise UsageError(f"{algorithm} cannot train a network with memory. Use PPO, or stack frames in the env.")


def n_step_return(rewards: Tensor, steps: Tensor, terminated: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The discounted sum `[K]` of `rewards` `[K, n]`, and the discount `[K]` on the value of where they end.

    That is gamma to the power of the `steps` really taken. A time limit keeps it; termination makes it 0.
    """
    return rewards @ gamma ** np.arange(rewards.shape[1]), np.where(terminated, 0.0, gamma**steps)


class Minibatch(NamedTuple):
    """B transitions. The target of each is `reward + discount * value(following)`."""

    inputs: dict[str, Field]
    following: dict[str, Field]
    sample: Tensor
    reward: Tensor
    discount: Tensor
    noise: Tensor


class Job(NamedTuple):
    """U minibatches of B."""

    inputs: dict[str, Field]  # [2 * U * B, ...]: where the transitions start, then where they end
    rooms: dict[str, Tensor]
    statistics: Tensor  # [1, n]
    sample: Tensor  # [U, B, width]
    reward: Tensor  # [U, B]
    discount: Tensor  # [U, B]
    noise: Tensor  # [U, ...]
    count: Tensor


class OffPolicy:
    """The host's side of a `Learner` with a replay, and the loop of its update."""

    def __init__(self, settings: Settings, model: Model, masked: bool, statistics: Params) -> None:
        self._settings, self._width, self._statistics = settings, model.head.width, Packing(statistics)
        self._leaves = [*model.obs.leaves]
        if masked:
            self._leaves.append(Dense(MASK, (), spaces.Box(0, 1, (model.head.choices,), bool)))
        dense = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self._leaves)
        self.transition_bytes = dense + 4 * self._width + 13
        drawn = 2 * (dense + _BYTES_PER_SET * sum(leaf.dtype == object for leaf in self._leaves))
        self._chunk = max(1, min(_CHUNK_BYTES // (drawn * settings.minibatch_size), _MOST_UPDATES_PER_CHUNK))

    def new_replay(self) -> Replay:
        return Replay(self._leaves, self._width, self._settings.buffer_size)

    def require_memory(self, learners: int) -> None:
        """Refuses replays that could not all fit once full."""
        size = self._settings.buffer_size
        needed, free = learners * size * self.transition_bytes, psutil.virtual_memory().available
        if needed > free:
            policies = f" for each of {learners} policies" * (learners > 1)
            raise UsageError(
                f"Replay would need {needed / 1e9:,.1f} GB ({size:,} transitions of {self.transition_bytes:,} bytes"
                f"{policies}), and {free / 1e9:,.1f} GB of memory are free. Lower buffer_size."
            )

    def warming_up(self, member: Member) -> bool:
        return member.transitions < self._settings.warmup_steps

    def draw(self, member: Member, experience: Experience, noise: tuple[int, ...] = (0,)) -> Iterator[Job]:
        """Stores the experience, then gives the round's updates in chunks, each with normal `noise` of that shape."""
        settings, size = self._settings, self._settings.minibatch_size
        if member.replay is None:
            member.replay = self.new_replay()
        member.replay.add(experience)
        updates = 0 if self.warming_up(member) else settings.updates or math.ceil(experience.rows / 2)
        for first in range(0, updates, self._chunk):
            count = min(self._chunk, updates - first)
            drawn = member.replay.draw(member.rng, count * size, settings.n_steps)
            reward, discount = n_step_return(
                member.scaled(drawn.rewards), drawn.steps, drawn.terminated, settings.gamma
            )
            yield Job(
                drawn.inputs,
                rooms_for(drawn.inputs, np.arange(2 * count * size).reshape(-1, size)),
                self._statistics.pack(member.statistics)[None],
                drawn.sample.reshape(count, size, -1),
                reward.reshape(count, size),
                discount.reshape(count, size),
                member.rng.standard_normal((count, *noise), np.float32),
                np.int32(count),
            )

    def run(
        self, step: Callable[[State, Params, Minibatch], tuple[State, Tensor]], state: State, job: Job, metrics: int
    ) -> tuple[State, Tensor]:
        """`step(state, statistics, minibatch)` on each minibatch. Gives the mean of its metrics, then the count."""
        statistics, size = self._statistics.unpack(job.statistics[0]), self._settings.minibatch_size

        def one(number: Tensor, carry: tuple[State, Tensor]) -> tuple[State, Tensor]:
            inputs, following = (
                take_rows(job.inputs, first * size + jnp.arange(size), job.rooms)
                for first in (number, job.count + number)
            )
            rest = (array[number] for array in (job.sample, job.reward, job.discount, job.noise))
            state, figures = step(carry[0], statistics, Minibatch(inputs, following, *rest))
            return state, carry[1] + figures

        state, totals = jax.lax.fori_loop(0, job.count, one, (state, jnp.zeros(metrics)))
        return state, jnp.append(totals / job.count, job.count)
