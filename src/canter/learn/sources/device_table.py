"""A copy of a replay's observations on an accelerator, so that each crosses once and not with every minibatch."""

from typing import Any

import numpy as np

from canter.data.ragged import Array
from canter.learn.backend.deferred import jax, jnp
from canter.nets.ops import Tensor


class DeviceTable:
    """Rows on `device`, as many and of the same shape as those of `like`, narrowed to 32 bits."""

    def __init__(self, like: Array, device: Any) -> None:
        self._device, dtype = device, jax.dtypes.canonicalize_dtype(like.dtype)
        self._rows = jnp.zeros(like.shape, dtype, device=device)
        self._written, self._taken = jax.jit(_written, donate_argnums=0), jax.jit(_taken)

    def write(self, slots: Array, rows: Array) -> None:
        self._rows = self._written(self._rows, *self._sent(slots, rows, len(self._rows)))

    def take(self, slots: Array, places: Array, others: Array) -> Tensor:
        """The rows at `slots`, but with `others` at `places` of the result."""
        return self._taken(self._rows, jax.device_put(slots, self._device), *self._sent(places, others, len(slots)))

    def _sent(self, places: Array, rows: Array, outside: int) -> Any:
        """Padded to a power of two, for few compiles, with rows that go nowhere."""
        more = (1 << max(len(rows) - 1, 0).bit_length()) - len(rows)
        padded = np.concatenate([rows, np.zeros((more, *rows.shape[1:]), rows.dtype)])
        return jax.device_put((np.pad(places, (0, more), constant_values=outside), padded), self._device)


def _written(table: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    return table.at[slots].set(rows, mode="drop")


def _taken(table: Tensor, slots: Tensor, places: Tensor, others: Tensor) -> Tensor:
    return table[slots].at[places].set(others, mode="drop")
