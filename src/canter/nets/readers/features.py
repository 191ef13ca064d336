"""From the fields of an observation to one vector of features."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from canter.data.layout import Dense, Graphs, Layout, Leaf, Sets, Space
from canter.data.ragged import Array, Field
from canter.data.spaces import plain_key
from canter.errors import UsageError, suggest
from canter.nets.network import Encoder, Network
from canter.nets.ops import NUMPY, Ops, Params, Tensor
from canter.nets.readers.boards import Board, board_axis
from canter.nets.readers.dense import STATISTICS, Choices, Image, Numbers, Scaling, flat_reader, split_statistics
from canter.nets.readers.entities import Entities, GraphReader, SetReader
from canter.nets.readers.images import image_axes
from canter.nets.readers.module_encoder import ModuleEncoder, example_fields

Inputs = Mapping[str, Field]
"""Fields `[B, ...]` by name."""

_FROZEN = STATISTICS + "encoder/"
"""The prefix of a module's weights that are stored and not trained. The actor's encoder and the critics' share them."""


def select(space: Space, keys: Sequence[str] | None, setting: str = "obs_keys") -> Space:
    """The part of a `Dict` space that a setting names."""
    if keys is None:
        return space
    if not isinstance(space, spaces.Dict):
        raise UsageError(f"{setting} picks fields of a Dict observation, and this env's is {space}.")
    if isinstance(keys, str) or not keys:
        raise UsageError(f"{setting} must list some of {list(space.spaces)}, not be {keys!r}.")
    known, wanted = list(map(plain_key, space.spaces)), list(map(plain_key, keys))
    for key in wanted:
        if key not in known:
            hint = suggest(str(key), map(str, known))
            raise UsageError(f"The observation has {list(space.spaces)} but no {key!r}.{hint}")
    return spaces.Dict([(key, part) for key, part in space.spaces.items() if plain_key(key) in wanted])


def reader(leaf: Leaf, scaling: Scaling, name: str, network: Network) -> Numbers:
    if isinstance(leaf, Sets | Graphs):
        return (SetReader if isinstance(leaf, Sets) else GraphReader)(leaf, scaling, name, network)
    if network.board_filter and network.encoder is None and (axis := board_axis(leaf)) is not None:
        return Board(leaf, axis, network.board_filter, name)
    # An encoder of the user's gets any image as it is.
    axes = image_axes(leaf) if network.encoder or math.prod(leaf.shape) > network.flatten_up_to else None
    return Image(leaf, axes, scaling, name) if axes else flat_reader(leaf, scaling, name, network)


def is_flat(reader: Numbers) -> bool:
    """Whether the reader only scales numbers or makes them one-hot, and so has no layers of its own."""
    return type(reader) in (Numbers, Choices)


class Features:
    """The default encoder or the user's, with the statistics that standardise its input.

    Attributes:
        size: The number of features.
        sole_reader: The default encoder's reader, if there is just one field.
        multiplications: Per observation, beyond one for each parameter.
        is_work_known: False for an encoder written against `ops`, which may do any amount with few parameters.
    """

    def __init__(self, name: str, layout: Layout, network: Network, standardize: bool) -> None:
        _require_readable(layout)
        self._prefix, self.layout, self._encoder = f"{name}/", layout, (encoder := network.encoder)
        scaling: Scaling = "off" if not standardize else "all" if encoder is None else "floats"
        self._readers = [reader(leaf, scaling, name, network) for leaf in layout.leaves]
        self._pointed_at = self._find_entities(network)
        self._frozen: Collection[str] = ()
        self.multiplications = sum(reader.multiplications for reader in self._readers if encoder is None)
        self.is_work_known = encoder is None or isinstance(encoder, ModuleEncoder)
        if isinstance(encoder, ModuleEncoder):
            self._encoder = traced = encoder.traced(layout)
            self._frozen, self.multiplications = traced.frozen, traced.multiplications
        self.size = sum(reader.size for reader in self._readers) if encoder is None else self._encoder_size()
        self.sole_reader = self._readers[0] if encoder is None and len(self._readers) == 1 else None
        self.is_flat = encoder is None and all(map(is_flat, self._readers))
        self.stackable = encoder is None and all(reader.stackable for reader in self._readers)

    def _find_entities(self, network: Network) -> SetReader | None:
        """The reader of the field that `pointer` names."""
        by_name = {one.leaf.field_name: one for one in self._readers if isinstance(one, SetReader)}
        if (network.attention or network.pointer is not None) and not by_name:
            setting = "attention" if network.attention else "pointer"
            raise UsageError(f"{setting} needs a Sequence or Graph field, and the observation is {self.layout.space}.")
        if network.pointer is not None and network.pointer not in by_name:
            raise UsageError(
                f"pointer must name a Sequence or Graph field, of {list(by_name)}, not {network.pointer!r}."
            )
        return by_name.get(network.pointer or "")

    def init(self, rng: np.random.Generator) -> Params:
        params = {name: array for reader in self._readers for name, array in reader.init(rng).items()}
        if self._encoder is None:
            return params
        weights = self._encoder.init(rng, self.layout.space)
        if not isinstance(weights, Mapping) or any(isinstance(array, Mapping) for array in weights.values()):
            raise UsageError("An encoder's init must return one flat dict of arrays.")
        _, statistics = split_statistics(params)
        return statistics | {
            (_FROZEN if name in self._frozen else self._prefix) + name: np.asarray(array, np.float32)
            for name, array in weights.items()
        }

    def encoder_params(self, params: Params) -> Params:
        """Those of the user's encoder, under the names that it gave them."""
        return {
            name.removeprefix(prefix): array
            for prefix in (self._prefix, _FROZEN)
            for name, array in params.items()
            if name.startswith(prefix)
        }

    def samples(self, inputs: Inputs) -> Iterator[tuple[str, Array]]:
        """Each statistic's name, and the rows `[n, size]` that it should follow."""
        for one in self._readers:
            yield from one.samples(inputs[one.leaf.name])

    def shifted(self, statistics: Params, inputs: Inputs) -> dict[str, Field]:
        """The inputs as JAX must be given them: less their origins (see `Ops.shift`), and with graphs as sets."""
        return {**inputs, **{one.leaf.name: one.shifted(statistics, inputs[one.leaf.name]) for one in self._readers}}

    def bind(self, ops: Ops, params: Params) -> Callable[[Inputs], Tensor]:
        encode = self.bind_with_entities(ops, params)
        return lambda inputs: encode(inputs)[0]

    def bind_with_entities(self, ops: Ops, params: Params) -> Callable[[Inputs], tuple[Tensor, Entities | None]]:
        """Gives the features, and the entities that a pointer picks from."""
        if self._encoder is not None:
            return self._bind_encoder(self._encoder, ops, params)
        readers = [(one.leaf.name, one.bind(ops, params)) for one in self._readers if one is not self._pointed_at]
        if self._pointed_at is not None:
            field, embed = self._pointed_at.leaf.name, self._pointed_at.bind_entities(ops, params)

            def encode(inputs: Inputs) -> tuple[Tensor, Entities]:
                entities, others = embed(inputs[field]), [read(inputs[name]) for name, read in readers]
                return ops.xp.concatenate([entities.pooled(ops), *others], -1), entities

            return encode
        if len(readers) > 1:
            return lambda inputs: (ops.xp.concatenate([read(inputs[name]) for name, read in readers], -1), None)
        [(only, read_only)] = readers
        return lambda inputs: (read_only(inputs[only]), None)

    def _bind_encoder(self, encoder: Encoder, ops: Ops, params: Params) -> Callable[[Inputs], tuple[Tensor, None]]:
        weights = self.encoder_params(params)

        def encode(inputs: Inputs) -> tuple[Tensor, None]:
            fields = {one.leaf.name: one.prepare(ops, params, inputs[one.leaf.name]) for one in self._readers}
            return ops.xp.asarray(encoder.apply(ops, weights, self.layout.join(fields)), np.float32), None

        return encode

    def made_up_inputs(self, rows: int = 2, length: int = 1) -> dict[str, Field]:
        """Observations of zeros, with `length` elements in each set."""
        inputs = {}
        for one in self._readers:
            cells = np.zeros((rows, *one.leaf.shape), one.leaf.dtype)
            for row in range(rows):
                cells[row] = one.made_up(length)
            inputs[one.leaf.name] = one.leaf.pack(cells)
        return inputs

    def require_independent_rows(self) -> None:
        """Refuses an encoder whose features for one observation depend on the others in the batch, or on its place."""
        if self._encoder is None or len(self.layout.dense) < len(self.layout.leaves):
            return
        rng, fields, some = np.random.default_rng(0), example_fields(self.layout, 8), [6, 1, 4]
        params = self.init(rng)
        for name, array in split_statistics(params)[0].items():
            if not array.any():  # A layer that starts at zero would hide what comes before it.
                params[name] = rng.normal(0, 0.1, array.shape).astype(np.float32)
        encode = self.bind(NUMPY, params)
        with np.errstate(all="ignore"):
            among_all, among_few = encode(fields)[some], encode({name: field[some] for name, field in fields.items()})
        tolerance = 1e-4 * np.abs(among_all[np.isfinite(among_all)]).max(initial=0)
        if among_all.shape != among_few.shape or not np.allclose(among_all, among_few, 0, tolerance, equal_nan=True):
            raise UsageError(
                "The encoder mixes rows: its features for one observation change with the others in the batch, so "
                "acting and learning would differ. Look for a mean, a norm or attention over the first axis. "
                "PyTorch's attention and transformer layers need batch_first=True."
            )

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
    unreadable = [leaf for leaf in layout.leaves if not isinstance(leaf, Dense | Sets | Graphs)]
    if not unreadable:
        return
    leaf = unreadable[0]
    message = f"A network cannot read {leaf.name}, which is a {type(leaf.space).__name__}. "
    others = [key for key in getattr(layout.space, "keys", tuple)() if all(key != one.path[0] for one in unreadable)]
    if others:
        message += f"Leave it out with obs_keys={others} (--obs-keys {' '.join(map(str, others))}), or encode"
    raise UsageError(f"{message}{'' if others else 'Encode'} it as a Box or a Sequence in an ObservationWrapper.")
