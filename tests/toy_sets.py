"""Tasks that only a network with the right structure can learn."""

import numpy as np
from gymnasium import spaces
from toys import Quiz

NUMBERS = spaces.Sequence(spaces.Box(0, 1, (1,)), stack=True)
RINGS = spaces.Graph(spaces.Discrete(2), None)


def largest(most=50, least=1):
    """Pick the largest of some numbers."""

    def ask(rng):
        numbers = rng.random((rng.integers(least, most + 1), 1), np.float32)
        return {"targets": numbers}, numbers.argmax()

    return Quiz(spaces.Dict({"targets": NUMBERS}), spaces.Discrete(most), ask)


def odd_one_out(colours=12):
    """All entities but one have a twin of their colour. Pick that one."""

    def ask(rng):
        odd, *twins = rng.permutation(colours)[: rng.integers(2, 5)]
        entities = rng.permutation([odd, *twins, *twins])
        return entities, (entities == odd).argmax()

    return Quiz(spaces.Sequence(spaces.Discrete(colours), stack=True), spaces.Discrete(7), ask)


def neighbours():
    """Two nodes of a ring are marked. Say whether they are neighbours. The set of nodes does not tell."""

    def ask(rng):
        size, answer = rng.integers(6, 12), rng.integers(2)
        ring, nodes = rng.permutation(size), np.zeros(size, np.int64)
        nodes[ring[[0, 1 if answer else rng.integers(2, size - 1)]]] = 1
        return spaces.GraphInstance(nodes, None, np.stack([ring, np.roll(ring, 1)], 1)), answer

    return Quiz(RINGS, spaces.Discrete(2), ask)
