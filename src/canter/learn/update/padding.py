"""Makes `x.mean()` right in an on-policy algorithm of the user's.

The arrays of an update are padded to a size that has been compiled for. `batch.mean` leaves the padding out, and a
plain reduction does not. So an algorithm that has a plain reduction over rows is given its rollout with no padding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from canter.errors import UsageError
from canter.learn.backend.deferred import jax, jnp
from canter.learn.interface.batches import Rows, Windows
from canter.nets.ops import Tensor

Read = Callable[[Any, Windows, Rows], tuple[Callable[[Tensor], Rows], dict[str, Tensor]]]

_MARKED_ROWS = 1009  # A prime, so that no axis but that of the rows is likely to be a multiple of it.


def with_marked_rows(example: Windows) -> Windows:
    """The same made-up rollout, with a number of rows by which `reduces_over_rows` can recognise their axis."""
    columns = {name: np.repeat(column, _MARKED_ROWS, 0) for name, column in example.columns.items()}
    minibatches = np.repeat(example.lines["minibatches"][..., :1], _MARKED_ROWS, -1)
    return example._replace(columns=columns, lines=example.lines | {"minibatches": minibatches})


def reduces_over_rows(jaxpr: Any) -> bool:
    """Whether a program that was traced on marked rows takes a plain sum, maximum or the like of floats over them."""
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith("reduce_") and "axes" in equation.params:
            operand = equation.invars[0].aval
            is_over_rows = any(operand.shape[axis] % _MARKED_ROWS == 0 for axis in equation.params["axes"])
            if is_over_rows and operand.size and jnp.issubdtype(operand.dtype, jnp.floating):
                return True
        inner = [getattr(one, "jaxpr", one) for one in jax.tree.leaves(list(equation.params.values()))]
        if any(reduces_over_rows(one) for one in inner if hasattr(one, "eqns")):
            return True
    return False


def without_padding(read: Read, rows: int) -> Read:
    """An algorithm's `read_minibatches` for rollouts of exactly that many rows. A repeated row counts as real."""

    def read_exactly(nets: Any, windows: Windows, shared: Rows) -> tuple[Callable[[Tensor], Rows], dict[str, Tensor]]:
        columns = {name: column[:rows] for name, column in windows.columns.items()}
        minibatch, summary = read(nets, windows._replace(columns=columns), shared)

        def evenly_weighted(number: Tensor) -> Rows:
            batch: Any = minibatch(number)
            return batch.evenly_weighted()  # type: ignore[no-any-return]

        return evenly_weighted, summary

    return read_exactly


def require_rows(windows: Windows, rows: int, algorithm: str) -> None:
    if len(windows.columns["next"]) != rows:
        raise UsageError(
            f"{algorithm} reduces over rows with a plain x.mean(), x.sum() or the like. In this run the number of a "
            "policy's transitions changes from round to round, so its arrays are padded, and the result would count "
            "the padding. Use batch.mean(x), batch.variance(x) and batch.standardize(x), which leave it out."
        )
