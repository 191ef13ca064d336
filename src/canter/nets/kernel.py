"""The optional native kernel, which acts for the commonest kind of network in one call.

It is built at installation if there is a C compiler. Without it NumPy does the same work, to within rounding.
"""

import itertools
from collections.abc import Callable

import numpy as np

from canter.data.ragged import Array
from canter.nets.model import Model
from canter.nets.readers.dense import CLIP, Numbers
from canter.nets.readers.features import Inputs

try:
    from canter.nets import _kernel
except ImportError:
    IS_BUILT = False
else:
    IS_BUILT = True

_LARGEST = float(np.finfo(np.float32).max)  # Infinity times a padding weight of 0 would be NaN.
_MOST_PARAMETERS = 1 << 17  # Past this the arithmetic outweighs NumPy's calls, and BLAS does it better.


def serves(model: Model) -> bool:
    """Whether the model is just dense layers over one field of floats."""
    reader = model.features.sole_reader
    reads_floats = type(reader) is Numbers and reader.leaf.dtype in (np.float32, np.float64) and reader.size > 0
    is_small = model.packing.size <= _MOST_PARAMETERS
    return IS_BUILT and reads_floats and is_small and model.is_plain and not model.memory_size


class Kernel:
    """Policies of a model that it `serves`, from flat parameters `[P, size]`. Layers are padded to whole tiles."""

    def __init__(self, model: Model, stack: Array) -> None:
        reader, params = model.features.sole_reader, model.packing.unpack_stack(stack)
        assert reader is not None
        statistics, layers = reader.statistics(params), model.actor.layers(params)
        widths = [reader.size, *(-(-b.shape[-1] // _kernel.COLUMNS) * _kernel.COLUMNS for _, b in layers)]
        # Each network is its origin, mean, scale and tail, then each layer's bias and weights.
        sizes = [reader.size] * 4 + [(1 + inputs) * outputs for inputs, outputs in itertools.pairwise(widths)]
        weights = np.zeros((len(stack), sum(sizes)), np.float32)
        origin, mean, scale, tail, *padded = np.split(weights[:, None], np.cumsum(sizes[:-1]), -1)
        mean[:], scale[:], tail[:] = statistics or (0, 1, 0)
        origin[:] = 0 if (own := reader.origin(params)) is None else own
        for (w, b), flat, width in zip(layers, padded, widths[1:], strict=True):
            layer = flat.reshape(len(stack), -1, width)[..., : b.shape[-1]]
            layer[:, :1], layer[:, 1 : 1 + w.shape[1]] = b, w
        relu, limit = model.network.activation == "relu", CLIP if statistics else _LARGEST
        self._networks = weights, np.array(widths, np.int64), relu, limit

    def stepper(
        self, players: Array, cells: Inputs, outs: Array, noise: Array, choices: Array | None
    ) -> Callable[[int], None]:
        """A function of `t` that reads `players` and `cells` `[N, ...]` as they then are, and fills `outs[t]`.

        Args:
            players: `[N]`, int64: each column's policy, by its place in the stack. -1 skips the column.
            outs: `[T, N, outputs]`.
            choices: `[T, N]`. If it is given, `choices[t]` is set to the argmax of `outs[t] + noise[t]`.
        """
        [obs] = cells.values()
        return _kernel.stepper(*self._networks, players, obs, outs, noise, np.empty(0) if choices is None else choices)
