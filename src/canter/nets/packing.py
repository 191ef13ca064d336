"""Named parameters as one flat vector. Optimisers, messages and stacks all prefer one array to many."""

import itertools
import math
from typing import Any

import numpy as np

from canter.nets.ops import Params, Tensor


class Packing:
    """Where each parameter lies in the vector."""

    def __init__(self, example: Params) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {name: array.shape for name, array in example.items()}
        bounds = list(itertools.accumulate(map(math.prod, self.shapes.values()), initial=0))
        self._places = dict(zip(self.shapes, itertools.starmap(slice, itertools.pairwise(bounds)), strict=True))
        self.size = bounds[-1]

    def pack(self, params: Params, xp: Any = np) -> Tensor:
        return xp.concatenate([params[name].reshape(-1) for name in self.shapes] or [xp.zeros(0)], dtype=np.float32)

    def unpack(self, flat: Tensor) -> Params:
        """Views of `[size]`."""
        return {name: flat[place].reshape(self.shapes[name]) for name, place in self._places.items()}

    def unpack_stack(self, stack: Tensor) -> Params:
        """Views of `[P, size]`. Vectors become `[P, 1, n]`, to broadcast over each policy's rows."""
        return {
            name: stack[:, place].reshape(len(stack), -1, self.shapes[name][-1]) for name, place in self._places.items()
        }
