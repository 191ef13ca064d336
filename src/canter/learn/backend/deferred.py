"""JAX and Optax, imported on first use. That takes half a second, in which a run's workers can start."""

from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

from canter.data.ragged import Ragged
from canter.machine import without_garbage_collection

__all__ = ["import_jax", "jax", "jnp", "optax"]


@cache
def import_jax() -> dict[str, ModuleType]:
    """Imports them now, and has JAX treat `Ragged` as a tree of arrays."""
    with without_garbage_collection():
        import jax
        import optax

    jax.tree_util.register_pytree_node(
        Ragged, lambda sets: ((sets.values, sets.offsets, sets.room), sets.stacked), _rebuilt_sets
    )
    return {"jax": jax, "jnp": jax.numpy, "optax": optax}


def _rebuilt_sets(stacked: bool, parts: Any) -> Ragged:
    values, offsets, room = parts
    rows = getattr(offsets, "shape", (1,))[-1] - 1  # JAX also rebuilds trees around things that are not arrays.
    return Ragged(values, offsets, (rows,), stacked, room)


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(import_jax()[self._module], name)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    import optax
else:
    jax, jnp, optax = map(_Deferred, ("jax", "jnp", "optax"))
