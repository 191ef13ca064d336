"""From the fields of an observation to one vector of features."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.layout import Dense, Layout, Sets, Space
from canter.data.ragged import Array, Field
from canter.data.spaces import plain_key
from canter.errors import UsageError, suggest
from canter.nets.network import Encoder
from canter.nets.ops import NUMPY, Ops, Params, Tensor
from canter.nets.readers import Scaling, reader, split_statistics

Inputs = Mapping[str, Field]
"""Fields `[B, ...]` by name."""


def select(space: Space, keys: Sequence[str] | None) -> Space:
    """The part of a `Dict` space that `obs_keys` names."""
    if keys is None:
        return space
    if not isinstance(space, spaces.Dict):
        raise UsageError(f"obs_keys picks fields of a Dict observation, and this env's is {space}.")
    if isinstance(keys, str) or not keys:
        raise UsageError(f"obs_keys must list some of {list(space.spaces)}, not be {keys!r}.")
    known, wanted = list(map(plain_key, space.spaces)), list(map(plain_key, keys))
    for key in wanted:
        if key not in known:
            hint = suggest(str(key), map(str, known))
            raise UsageError(f"The observation has {list(space.spaces)} but no {key!r}.{hint}")
    return spaces.Dict([(key, part) for key, part in space.spaces.items() if plain_key(key) in wanted])


class Features:
    """The default encoder or the user's, with the statistics that standardise its input.

    Attributes:
        size: The number of features.
        sole_reader: The default encoder's reader, if there is just one field.
    """

    def __init__(self, name: str, layout: Layout, encoder: Encoder | None, scaling: Scaling) -> None:
        _require_readable(layout)
        self._prefix, self._layout, self._encoder = f"{name}/", layout, encoder
        assert encoder is None or scaling != "scale_free"  # It gets images and whole numbers as they are.
        self._readers = [reader(leaf, scaling, name) for leaf in layout.leaves]
        self.size = sum(reader.size for reader in self._readers) if encoder is None else self._encoder_size()
        self.sole_reader = self._readers[0] if encoder is None and len(self._readers) == 1 else None
        self.stackable = encoder is None and all(reader.stackable for reader in self._readers)
        self.multiplications = sum(reader.multiplications for reader in self._readers if encoder is None)

    def init(self, rng: np.random.Generator) -> Params:
        params = {name: array for reader in self._readers for name, array in reader.init(rng).items()}
        if self._encoder is None:
            return params
        own = self._encoder.init(rng, self._layout.space)
        if not isinstance(own, Mapping) or any(isinstance(array, Mapping) for array in own.values()):
            raise UsageError("An encoder's init must return one flat dict of arrays.")
        _, statistics = split_statistics(params)
        return statistics | {self._prefix + name: np.asarray(array, np.float32) for name, array in own.items()}

    def samples(self, inputs: Inputs) -> Iterator[tuple[str, Array]]:
        """Each statistic's name, and the rows `[n, size]` that it should follow."""
        for one in self._readers:
            yield from one.samples(inputs[one.leaf.name])

    def shifted(self, statistics: Params, inputs: Inputs) -> dict[str, Field]:
        """The inputs as JAX must be given them. See `Ops.shift`."""
        return {**inputs, **{one.leaf.name: one.shifted(statistics, inputs[one.leaf.name]) for one in self._readers}}

    def bind(self, ops: Ops, params: Params) -> Callable[[Inputs], Tensor]:
        if self._encoder is not None:
            return self._bind_encoder(self._encoder, ops, params)
        readers = [(reader.leaf.name, reader.bind(ops, params)) for reader in self._readers]
        if len(readers) > 1:
            return lambda inputs: ops.xp.concatenate([read(inputs[name]) for name, read in readers], -1)
        [(only, read_only)] = readers
        return lambda inputs: read_only(inputs[only])

    def _bind_encoder(self, encoder: Encoder, ops: Ops, params: Params) -> Callable[[Inputs], Tensor]:
        own = {
            name.removeprefix(self._prefix): array for name, array in params.items() if name.startswith(self._prefix)
        }

        def encode(inputs: Inputs) -> Tensor:
            fields = {one.leaf.name: one.prepare(ops, params, inputs[one.leaf.name]) for one in self._readers}
            return ops.xp.asarray(encoder.apply(ops, own, self._layout.join(fields)), np.float32)

        return encode

    def made_up_inputs(self) -> dict[str, Field]:
        """Two observations of zeros, with one element in each set."""
        inputs: dict[str, Any] = {}
        for leaf in self._layout.leaves:
            inputs[leaf.name] = cells = np.zeros((2, *leaf.shape), leaf.dtype)
            if isinstance(leaf, Sets):
                element = {part.name: np.zeros((1, *part.shape), part.dtype) for part in leaf.element.leaves}
                cells[0] = cells[1] = leaf.element.join(element)
                inputs[leaf.name] = leaf.pack(cells)
        return inputs

    def _encoder_size(self) -> int:
        inputs = self.made_up_inputs()
        try:
            with np.errstate(all="ignore"):
                shape = self.bind(NUMPY, self.init(np.random.default_rng(0)))(inputs).shape
        except Exception as error:
            error.add_note("Raised by the encoder, on two made-up observations.")
            raise
        if len(shape) != 2 or shape[0] != 2:
            raise UsageError(f"An encoder's apply must return [rows, features]. For 2 rows it returned shape {shape}.")
        return int(shape[1])


def _require_readable(layout: Layout) -> None:
    unreadable = [leaf for leaf in layout.leaves if not isinstance(leaf, Dense | Sets)]
    if not unreadable:
        return
    leaf = unreadable[0]
    message = f"A network cannot read {leaf.name}, which is a {type(leaf.space).__name__}. "
    others = [key for key in getattr(layout.space, "keys", tuple)() if all(key != one.path[0] for one in unreadable)]
    if others:
        message += f"Leave it out with obs_keys={others} (--obs-keys {' '.join(map(str, others))}), or encode"
    raise UsageError(f"{message}{'' if others else 'Encode'} it as a Box or a Sequence in an ObservationWrapper.")
