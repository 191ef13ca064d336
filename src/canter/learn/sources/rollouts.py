"""The source of an on-policy algorithm: the last rollout alone, shuffled into minibatches."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from canter.data.group import LOG_PROB, PAIR, REWARD, SAMPLE, SIGN, TERMINATED
from canter.data.ragged import Array
from canter.learn.interface.batches import Windows
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.learn.sources.experience import Experience
from canter.learn.sources.pairs import Pairs
from canter.learn.sources.source import RewardShaping, Source
from canter.machine import require_memory
from canter.nets.model import Model

_ROWS_PER_SWEEP = 128


class Rollouts(Source):
    """A minibatch is some windows of one step each or, with memory, of many.

    Args:
        columns: The most that one policy can fill.
        is_paired: Whether groups of envs play the same episodes.
    """

    def __init__(self, algorithm: OnPolicyAlgorithm, model: Model, columns: int, is_paired: bool = False) -> None:
        rows = min(algorithm.minibatch_size, algorithm.rollout_steps * columns)
        order_bytes = 32 * algorithm.epochs * algorithm.rollout_steps * columns
        require_memory(order_bytes, "The order of a round's minibatches", "Lower epochs or rollout_steps.")
        self._length = min(rows, algorithm.rollout_steps, algorithm.sequence_length or rows) if model.lstms else 1
        self._width, self._head = rows // self._length, model.head
        self._waiting: list[Experience] = []
        self._pairs = Pairs(columns) if is_paired else None

    def add(self, experience: Experience) -> None:
        self._waiting = [experience]

    def draw(
        self, rng: np.random.Generator, now: Any, shaping: RewardShaping, reads: Collection[str]
    ) -> Iterator[Windows]:
        """The columns are `[R, ...]`. `sweeps` has every observation in order, and `minibatches` is `[M, L, S]`."""
        experience = self._waiting.pop()
        outputs = experience.outputs
        columns = {name: outputs[name] for name in (TERMINATED, LOG_PROB, SIGN) if name in outputs}
        columns |= {SAMPLE: self._head.for_losses(outputs[SAMPLE]), REWARD: shaping.of(outputs)}
        columns |= {"next": experience.next, "linked": experience.linked}
        columns |= {PAIR: self._pairs.of(experience)} if self._pairs else {}
        sweeps = _in_order(int(experience.next.max()) + 1, _ROWS_PER_SWEEP)
        minibatches = shuffled(rng, experience.rows, self._length, self._width, now.epochs)
        lines = {"sweeps": sweeps, "minibatches": minibatches}
        yield Windows(np.int32(len(minibatches)), experience.inputs, lines, columns)


def _in_order(rows: int, size: int) -> Array:
    """`[ceil(rows / size), size]`: every row once, and -1 to fill the last line."""
    index = np.arange(-(-rows // size) * size, dtype=np.int32).reshape(-1, size)
    return np.where(index < rows, index, -1)


def shuffled(rng: np.random.Generator, rows: int, length: int, width: int, epochs: int) -> Array:
    """Minibatches `[M, length, width]` of row numbers. Each epoch holds every row once.

    Rows stay together in sequences of `length`. They are dealt round, so minibatches are about equally full. Empty
    places repeat the minibatch's own rows, as complements, so that a loss is sound on them too.
    """
    sequences = np.concatenate([_in_order(rows, length), np.full((1, length), -1, np.int32)])
    count = len(sequences) - 1
    per_epoch = -(-count // width)
    dealt = np.full((epochs, width * per_epoch), count)
    dealt[:, :count] = rng.permuted(np.broadcast_to(np.arange(count), (epochs, count)), axis=1)
    index: Array = sequences[dealt.reshape(epochs, width, per_epoch)].transpose(0, 2, 3, 1).reshape(-1, length * width)
    if (empty := index < 0).any():
        filled = (~empty).sum(1)
        line, _ = empty.nonzero()
        repeated = (filled.cumsum() - filled)[line] + empty.cumsum(1)[empty] % filled[line]
        index[empty] = ~index[~empty][repeated]
    return index.reshape(-1, length, width)
