"""The source of an off-policy algorithm: windows from a replay buffer, each reduced to an n-step transition."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from canter.data.group import MASK, REWARD, SAMPLE, TERM
from canter.data.layout import Leaf
from canter.data.ragged import Array
from canter.learn.backend.device import free_device_memory
from canter.learn.interface.batches import HISTORY, Windows
from canter.learn.interface.off_policy import OffPolicyAlgorithm
from canter.learn.sources.buffer import Drawn, ReplayBuffer
from canter.learn.sources.experience import Experience
from canter.learn.sources.hindsight import DESIRED, Hindsight
from canter.learn.sources.histories import Stretches, draw_stretches, stretch_shape
from canter.learn.sources.source import RewardShaping, Source
from canter.machine import require_memory
from canter.nets.model import Model

_CHUNK_BYTES = 1 << 25
_MOST_UPDATES_PER_CHUNK = 256
_BYTES_PER_SET = 1024  # A guess, used only to size chunks.


def n_step_return(rewards: Array, steps: Array, terminated: Array, gamma: float) -> tuple[Array, Array]:
    """The discounted sum `[K]` of `rewards` `[K, n]`, and the discount `[K]` on the value of where they end.

    That is gamma to the power of the `steps` really taken. A time limit keeps it; termination makes it 0.
    """
    return rewards @ gamma ** np.arange(rewards.shape[1]), np.where(terminated, 0.0, gamma**steps)


def transition_bytes(leaves: Sequence[Leaf], model: Model) -> int:
    """What one takes in a replay, without the elements of any sets."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves) + 4 * model.head.width + 17


class Replay(Source):
    """Keeps the `leaves` of each observation. If they fit on an accelerator, they are drawn there."""

    def __init__(
        self,
        algorithm: OffPolicyAlgorithm,
        model: Model,
        leaves: Sequence[Leaf],
        device: Any,
        hindsight: Hindsight | None = None,
    ) -> None:
        require_memory(
            32 * algorithm.minibatch_size * algorithm.n_steps, "The rewards of a minibatch", "Lower n_steps."
        )
        self._head, self._hindsight, self._new_rows = model.head, hindsight, 0
        self._remembers = bool(model.lstms)
        self._row_bytes = transition_bytes(leaves, model) + _BYTES_PER_SET * sum(
            leaf.dtype == object for leaf in leaves
        )
        columns = {SAMPLE: np.dtype((np.float32, (model.head.width,))), REWARD: np.dtype(np.float32)}
        self.term_widths: dict[str, int] = {}
        self.buffer = ReplayBuffer(leaves, columns, algorithm.buffer_size)
        if algorithm.buffer_size * transition_bytes(leaves, model) < free_device_memory(device) / 2:
            # The host must shift a field that is wider than JAX's floats, and pack sets.
            plain = [leaf.name for leaf in model.obs.leaves if np.can_cast(leaf.dtype, np.float32)]
            self.buffer.keep_on(device, [name for name in plain if not (hindsight and name == DESIRED)])

    def add(self, experience: Experience) -> None:
        """A reward term counts as 0 in the steps that lack it."""
        outputs = experience.outputs
        self._add_terms({name: array.shape[1] for name, array in outputs.items() if name.startswith(TERM)})
        zeros = {name: np.zeros((experience.rows, width)) for name, width in self.term_widths.items()}
        self.buffer.add(experience._replace(outputs=zeros | outputs))
        self._new_rows = experience.rows

    def _add_terms(self, widths: Mapping[str, int]) -> None:
        for name, width in widths.items():
            if self.term_widths.get(name) != width:
                self.term_widths[name] = width
                self.buffer.add_column(name, np.dtype((np.float32, (width,))))

    def draw(
        self, rng: np.random.Generator, now: Any, shaping: RewardShaping, reads: Collection[str]
    ) -> Iterator[Windows]:
        """The columns are `[M, B, ...]`. The lines are `obs`, `next_obs` and, on the way between them, `between`.

        With memory there is the line `HISTORY` too, and for each of the others a column of its rows' places in that.
        """
        size, passed = now.minibatch_size, now.n_steps - 1 if "between" in reads else 0
        rows = {"obs": size, "next_obs": size, "between": passed * size}
        if self._remembers:
            rows[HISTORY] = math.prod(stretch_shape(size, now.sequence_length, now.n_steps))
        most = _CHUNK_BYTES // (sum(rows.values()) * self._row_bytes + 4 * now.n_steps * size)
        updates, chunk = now.updates or math.ceil(self._new_rows / 2), max(1, min(most, _MOST_UPDATES_PER_CHUNK))
        for first in range(0, updates, chunk):
            count = min(chunk, updates - first)
            drawn, of_memory = self._drawn(rng, now, count, passed)
            if self._hindsight:
                drawn = self._hindsight.relabelled(drawn, self.buffer, rng)
            if MASK in drawn.inputs:  # At a time limit an env may offer no action, though the episode has a future.
                drawn.inputs[MASK][~self._head.has_legal(drawn.inputs[MASK])] = True
            reduced = self._reduced(drawn, now.gamma, shaping, passed)
            columns = {name: column.reshape(count, size, *column.shape[1:]) for name, column in reduced.items()}
            *edges, end = count * np.cumsum(list(rows.values()))
            parts = zip(rows, np.split(np.arange(end, dtype=np.int32), edges), strict=True)
            lines = {name: places.reshape(count, -1) for name, places in parts}
            yield Windows(np.int32(count), drawn.inputs, lines, columns | of_memory)

    def _drawn(self, rng: np.random.Generator, now: Any, count: int, passed: int) -> tuple[Drawn, dict[str, Array]]:
        """The windows of `count` minibatches, and any columns that memory needs."""
        if not self._remembers:
            return self.buffer.draw(rng, count * now.minibatch_size, now.n_steps, passed > 0, now.recency or 0), {}
        stretches = draw_stretches(self.buffer, rng, count, now.minibatch_size, now.sequence_length, now.n_steps)
        drawn = self.buffer.windows(stretches.slots, now.n_steps, passed > 0, stretches.places.ravel())
        return drawn, _history_columns(stretches, drawn.steps, passed)

    def _reduced(self, drawn: Drawn, gamma: float, shaping: RewardShaping, passed: int) -> dict[str, Array]:
        """Each window as one transition."""
        rewards = shaping.of(drawn.columns) * drawn.valid
        reward, discount = n_step_return(rewards, drawn.steps, drawn.terminated, gamma)
        between = gamma ** np.arange(1, 1 + passed) * drawn.valid[:, 1 : 1 + passed]
        action = self._head.for_losses(drawn.columns[SAMPLE][:, 0])
        return {"action": action, "reward": reward, "discount": discount, "between": between}

    def note_gap(self) -> None:
        self.buffer.note_gap()

    def tensors(self) -> dict[str, Array]:
        return self.buffer.tensors()

    def restore(self, tensors: Any, term_widths: Mapping[str, int]) -> None:
        self._add_terms(term_widths)
        self.buffer.restore(tensors)


def _history_columns(stretches: Stretches, steps: Array, passed: int) -> dict[str, Array]:
    """For windows that are `steps` long."""
    rows, width = stretches.rows, stretches.places.shape[-1]
    between = rows[..., None] + width * np.arange(1, 1 + passed)
    places = {"obs": rows, "next_obs": rows + width * steps.reshape(rows.shape), "between": between}
    columns = {f"{HISTORY}/{name}": at.reshape(len(rows), -1).astype(np.int32) for name, at in places.items()}
    return columns | {f"{HISTORY}/starts": stretches.starts}
