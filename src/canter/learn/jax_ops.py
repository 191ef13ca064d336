"""The operations that networks are written in, done by JAX, and gathering rows inside a compiled update."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.data.ragged import Array, Field, Ragged, map_tree
from canter.nets.ops import Ops, Tensor

jax.tree_util.register_pytree_node(
    Ragged,
    lambda sets: ((sets.values, sets.offsets), sets.stacked),
    lambda stacked, parts: Ragged(*parts, shape=_rows(parts[1]), stacked=stacked),
)


def _rows(offsets: Tensor) -> tuple[int]:
    return (getattr(offsets, "shape", (1,))[-1] - 1,)  # JAX also rebuilds trees around things that are not arrays.


class JaxOps(Ops):
    xp = jnp

    def relu(self, x: Tensor) -> Tensor:
        return jax.nn.relu(x)

    def shift(self, x: Tensor, origin: Tensor) -> Tensor:
        """JAX has only 32 bits, so `Features.shifted` has done this on the host."""
        return x

    def multiplier(self, w: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        return _matmul

    def stored(self, x: Tensor) -> Tensor:
        return jax.lax.optimization_barrier(x)  # type: ignore[no-untyped-call]

    def split(self, x: Tensor, parts: int) -> Sequence[Tensor]:
        """The gradient of slices would be a sum of padded arrays. That of a split is one concatenation."""
        return jnp.split(x, parts, -1)

    def segment_sum(self, values: Tensor, sets: Ragged) -> Tensor:
        return jax.ops.segment_sum(values, _owners(sets.offsets, len(values)), len(sets), indices_are_sorted=True)

    def segment_max(self, values: Tensor, sets: Ragged) -> Tensor:
        owners = _owners(sets.offsets, len(values))
        largest = jax.ops.segment_max(values, owners, len(sets), indices_are_sorted=True)
        return jnp.where(sets.lengths.reshape(-1, *[1] * (values.ndim - 1)) > 0, largest, 0.0)

    def spread(self, rows: Tensor, sets: Ragged) -> Tensor:
        elements = len(jax.tree.leaves(sets.values)[0])
        return jnp.take(rows, _owners(sets.offsets, elements), 0, mode="clip")


JAX = JaxOps()


def weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    """`x.T @ gradient`. XLA's fast CPU kernels take no transposed left side, so the narrower of the two is copied."""
    if x.shape[1] <= gradient.shape[1]:
        return JAX.stored(x.T) @ gradient
    return JAX.stored(JAX.stored(gradient.T) @ x).T


@jax.custom_vjp
def _matmul(x: Tensor, w: Tensor) -> Tensor:
    return x @ w


_matmul.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda kept, gradient: (gradient @ kept[1].T, weight_gradient(kept[0], gradient))
)


def _owners(offsets: Tensor, elements: int) -> Tensor:
    """`[elements]`: the row of each. Those past the last row get B, which segment operations drop."""
    return jnp.zeros(elements, jnp.int32).at[offsets[1:]].add(1, mode="drop").cumsum()


class Lines(NamedTuple):
    """K sets of rows of a table, for a compiled loop to take one set at a time.

    Attributes:
        places: `[K, ...]`. A row that only fills out a line is the complement of a real one, and so is negative.
        number: K, since `places` may be padded.
        rooms: For each ragged field, an array as long as the most elements in any line. Shapes are fixed when an
            update is compiled, so this is how `take` learns how much room to make.
    """

    places: Tensor
    number: Tensor
    rooms: dict[str, Tensor]

    @classmethod
    def of(cls, table: Mapping[str, Field], index: Array) -> "Lines":
        rows = np.maximum(index, ~index).reshape(len(index), -1)
        totals = {name: field.lengths[rows].sum(1) for name, field in table.items() if isinstance(field, Ragged)}
        return cls(
            index, np.int32(len(index)), {name: np.zeros(max(own.max(), 1), bool) for name, own in totals.items()}
        )

    def rows(self, line: Tensor) -> Tensor:
        index = self.places[line].ravel()
        return jnp.maximum(index, ~index)

    def take(self, table: Mapping[str, Field], line: Tensor) -> dict[str, Field]:
        return _take_rows(table, self.rows(line), self.rooms) if self.places.size else {}


def _take_rows(table: Mapping[str, Field], rows: Tensor, rooms: Mapping[str, Tensor]) -> dict[str, Field]:
    taken: dict[str, Field] = {}
    for name, field in table.items():
        if not isinstance(field, Ragged):
            taken[name] = jnp.take(field, rows, 0, mode="clip")
            continue
        starts = field.offsets[rows]
        offsets = jnp.cumulative_sum(field.offsets[rows + 1] - starts, include_initial=True)
        room = len(rooms[name])
        sources = jnp.arange(room) + jnp.take(starts - offsets[:-1], _owners(offsets, room), mode="clip")
        values = map_tree(lambda values, at=sources: jnp.take(values, at, 0, mode="clip"), field.values)
        taken[name] = Ragged(values, offsets, stacked=field.stacked)
    return taken
