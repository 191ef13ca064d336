"""Minibatches for an off-policy network with memory: a few stretches of episodes, with some transitions from each.

An LSTM starts empty at the start of a stretch and runs to its end, so the transitions of one stretch share that work.
The first steps of a stretch only fill the memory, as R2D2's burn-in does (Kapturowski et al., 2019).
"""

from typing import NamedTuple

import numpy as np

from canter.data.ragged import Array
from canter.learn.sources.buffer import ReplayBuffer

_TRANSITIONS_PER_STRETCH = 8


class Stretches(NamedTuple):
    """Those of M minibatches of B transitions. Each minibatch has S stretches of L steps.

    Attributes:
        places: `[M, L, S]`, where each observation is in the buffer. At the ends of an episode they repeat.
        starts: `[M, L, S]`, where the memory is empty.
        slots: `[M * B]`, of the transitions.
        rows: `[M, B]`, where each transition's observation is among its minibatch's `L * S`. The next is S further on.
    """

    places: Array
    starts: Array
    slots: Array
    rows: Array


def stretch_shape(size: int, length: int, n_steps: int) -> tuple[int, int]:
    """L and S, for a minibatch of `size`."""
    return length + 2 * (length // 2) + n_steps + 1, -(-size // _TRANSITIONS_PER_STRETCH)


def draw_stretches(
    buffer: ReplayBuffer, rng: np.random.Generator, count: int, size: int, length: int, n_steps: int
) -> Stretches:
    """For `count` minibatches. Each transition comes after at least `length` steps, or all of its episode's.

    A stretch is laid round a slot that is drawn uniformly, and its transitions are a random step away from that slot,
    or are that slot if the step leaves the episode. Such steps are symmetric, so transitions are uniform too.
    """
    (steps, width), reach = stretch_shape(size, length, n_steps), length // 2
    middle, places = length + reach, np.empty((count, steps, width), np.int64)
    places[:, middle] = rng.integers(len(buffer), size=(count, width))
    for step in reversed(range(middle)):
        places[:, step] = buffer.before(places[:, step + 1])
    for step in range(middle + 1, steps):
        places[:, step] = buffer.after(places[:, step - 1])
    is_repeated = np.zeros(places.shape, bool)
    is_repeated[:, :middle] = places[:, :middle] == places[:, 1 : middle + 1]

    minibatch, stretch = np.arange(count)[:, None], np.arange(size) % width
    chosen = middle + rng.integers(-reach, reach + 1, size=(count, size))
    chosen[(is_repeated | (places < 0))[minibatch, chosen, stretch]] = middle
    starts = np.concatenate([np.ones((count, 1, width), bool), is_repeated[:, :-1]], 1)
    return Stretches(places, starts, places[minibatch, chosen, stretch].ravel(), chosen * width + stretch)
