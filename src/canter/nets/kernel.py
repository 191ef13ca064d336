"""The optional native kernel, which acts for the commonest kind of network in one call.

It is built at installation if there is a C compiler. Without it NumPy does the same work, to within rounding.
"""

from collections.abc import Callable

import numpy as np

from canter.data.ragged import Array
from canter.nets.features import Inputs
from canter.nets.model import Model
from canter.nets.ops import Params
from canter.nets.readers import CLIP, Numbers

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
    reader, network = model.features.sole_reader, model.network
    reads_floats = type(reader) is Numbers and reader.leaf.dtype in (np.float32, np.float64) and reader.size > 0
    is_small = model.packing.size <= _MOST_PARAMETERS
    return IS_BUILT and reads_floats and is_small and not (network.memory or network.layer_norm)


class Kernel:
    """One policy of a model that it `serves`, with each layer's outputs padded to whole tiles."""

    def __init__(self, model: Model, params: Params) -> None:
        reader = model.features.sole_reader
        assert reader is not None
        statistics = reader.statistics(params)
        parts, widths = [*(statistics or (np.zeros(reader.size), np.ones(reader.size)))], [reader.size]
        for w, b in model.actor.layers(params):
            layer = np.zeros((1 + widths[-1], -(-len(b) // _kernel.COLUMNS) * _kernel.COLUMNS))
            layer[0, : len(b)], layer[1 : 1 + len(w), : len(b)] = b, w
            parts.append(layer.ravel())
            widths.append(layer.shape[1])
        relu, limit = model.network.activation == "relu", CLIP if statistics else _LARGEST
        self._network = np.concatenate(parts, dtype=np.float32), np.array(widths, np.int64), relu, limit

    def stepper(self, cells: Inputs, outs: Array, noise: Array, choices: Array | None) -> Callable[[int], None]:
        """A function of `t` that reads `cells` `[N, ...]` as they then are, and fills `outs[t]`.

        Args:
            outs: `[T, N, outputs]`.
            choices: `[T, N]`. If it is given, `choices[t]` is set to the argmax of `outs[t] + noise[t]`.
        """
        [obs] = cells.values()
        return _kernel.stepper(*self._network, obs, outs, noise, np.empty(0) if choices is None else choices)
