"""The operations that networks are written in, done by JAX, and gathering rows inside a compiled update."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from canter.data.ragged import Array, Field, Ragged, map_tree
from canter.learn.backend.deferred import jax, jnp
from canter.nets.ops import Ops, Tensor

_KEPT = "kept"


def is_ragged(field: Field) -> bool:
    return isinstance(field, Ragged)


class JaxOps(Ops):
    @property
    def xp(self) -> Any:
        return jax.numpy  # The module itself, which an encoder may test for.

    def relu(self, x: Tensor) -> Tensor:
        return jax.nn.relu(x)

    def erf(self, x: Tensor) -> Tensor:
        return jax.lax.erf(x)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return jax.lax.stop_gradient(x)

    def index_sum(self, values: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return jax.ops.segment_sum(values, index, rows)

    def shift(self, x: Tensor, origin: Tensor) -> Tensor:
        """JAX has only 32 bits, so `Features.shifted` has done this on the host."""
        return x

    def multiplier(self, w: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        return _matmul()

    def stored(self, x: Tensor) -> Tensor:
        return jax.lax.optimization_barrier(x)  # type: ignore[no-untyped-call]

    def in_pieces(self, function: Callable[[Tensor], Tensor], x: Tensor, rows: int) -> Tensor:
        """A piece's intermediate values fit in a CPU's caches. An accelerator does better with all rows at once."""
        if (pieces := len(x) // rows) < 2 or jax.default_backend() != "cpu":
            return function(x)
        padded = jnp.pad(x, [(0, -len(x) % pieces)] + [(0, 0)] * (x.ndim - 1))
        policy = jax.checkpoint_policies.save_only_these_names(_KEPT)
        results = jax.lax.map(
            jax.checkpoint(function, prevent_cse=False, policy=policy), padded.reshape(pieces, -1, *x.shape[1:])
        )
        return results.reshape(-1, *results.shape[2:])[: len(x)]

    def kept(self, x: Tensor) -> Tensor:
        from jax.ad_checkpoint import checkpoint_name

        return checkpoint_name(x, _KEPT)  # type: ignore[no-untyped-call]

    def split(self, x: Tensor, parts: int) -> Sequence[Tensor]:
        """The gradient of slices would be a sum of padded arrays. That of a split is one concatenation."""
        return jnp.split(x, parts, -1)

    def correlate(self, x: Tensor, w: Tensor, side: int) -> Tensor:
        """Moving the data takes as long as the product. With fewer filters than channels, less moves after it."""
        rows, height, width, channels = x.shape
        if w.shape[1] >= channels:
            return super().correlate(x, w, side)
        w = self.stored(w.reshape(side * side, channels, -1).transpose(1, 0, 2).reshape(channels, -1))
        products = _matmul()(x.reshape(-1, channels), w).reshape(rows, height, width, w.shape[1])
        parts = zip(np.ndindex(side, side), self.split(products, side * side), strict=True)
        return self.stored(sum(part[:, i : i + height - side + 1, j : j + width - side + 1] for (i, j), part in parts))

    def segment_sum(self, values: Tensor, sets: Ragged) -> Tensor:
        return jax.ops.segment_sum(values, _owners(sets.offsets, len(values)), len(sets), indices_are_sorted=True)

    def segment_max(self, values: Tensor, sets: Ragged) -> Tensor:
        owners = _owners(sets.offsets, len(values))
        largest = jax.ops.segment_max(values, owners, len(sets), indices_are_sorted=True)
        return jnp.where(sets.lengths.reshape(-1, *[1] * (values.ndim - 1)) > 0, largest, 0.0)

    def spread(self, rows: Tensor, sets: Ragged) -> Tensor:
        return self.take(rows, self.owners(sets))

    def owners(self, sets: Ragged) -> Tensor:
        return _owners(sets.offsets, len(jax.tree.leaves(sets.values)[0]))

    def longest(self, sets: Ragged) -> Tensor:
        return len(jax.tree.leaves(sets.values)[0] if sets.room is None else sets.room)


JAX = JaxOps()


def weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    """`x.T @ gradient`. XLA's fast CPU kernels take no transposed left side, so the narrower of the two is copied."""
    if x.shape[1] <= gradient.shape[1]:
        return JAX.stored(x.T) @ gradient
    return JAX.stored(JAX.stored(gradient.T) @ x).T


@cache
def _matmul() -> Callable[[Tensor, Tensor], Tensor]:
    matmul = jax.custom_vjp(lambda x, w: x @ w)
    matmul.defvjp(
        lambda x, w: (x @ w, (x, w)), lambda kept, gradient: (gradient @ kept[1].T, weight_gradient(kept[0], gradient))
    )
    return matmul


def _owners(offsets: Tensor, elements: int) -> Tensor:
    """`[elements]`: the row of each. Those past the last row get B, which segment operations drop."""
    return jnp.zeros(elements, jnp.int32).at[offsets[1:]].add(1, mode="drop").cumsum()


class Lines(NamedTuple):
    """K sets of rows of a table, for a compiled loop to take one set at a time.

    Attributes:
        places: `[K, ...]`. A row that only fills out a line is the complement of a real one, and so is negative.
        number: K, since `places` may be padded.
        capacities: For each `Ragged` field, an array as long as the most elements in any line. Shapes are fixed when an
            update is compiled, so this is how `take` learns how much room to make.
    """

    places: Tensor
    number: Tensor
    capacities: Iterable[Tensor]

    @classmethod
    def of(cls, table: Mapping[str, Field], index: Array) -> "Lines":
        rows = np.maximum(index, ~index).reshape(len(index), -1)
        totals = [sets.lengths[rows].sum(1) for sets in jax.tree.leaves(table, is_ragged) if is_ragged(sets)]
        return cls(index, np.int32(len(index)), [np.zeros(max(total.max(), 1), bool) for total in totals])

    def rows(self, line: Tensor) -> Tensor:
        index = self.places[line].ravel()
        return jnp.maximum(index, ~index)

    def take(self, table: Mapping[str, Field], line: Tensor) -> dict[str, Field]:
        return _take_rows(table, self.rows(line), self.capacities) if self.places.size else {}


def _take_rows(table: Mapping[str, Field], rows: Tensor, capacities: Iterable[Tensor]) -> dict[str, Field]:
    sizes = map(len, capacities)

    def take(field: Field) -> Field:
        if not is_ragged(field):
            return JAX.take(field, rows)
        starts, room = field.offsets[rows], next(sizes)
        offsets = jnp.cumulative_sum(field.offsets[rows + 1] - starts, include_initial=True)
        sources = jnp.arange(room) + JAX.take(starts - offsets[:-1], _owners(offsets, room))
        return field.with_values(map_tree(lambda values: JAX.take(values, sources), field.values), offsets)

    return jax.tree.map(take, dict(table), is_leaf=is_ragged)  # type: ignore[no-any-return]
