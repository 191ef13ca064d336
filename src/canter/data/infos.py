"""Many info dicts as one dict of arrays, in Gymnasium's format."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from canter.data.ragged import Array
from canter.errors import ContractError


def batch_infos(infos: Iterable[tuple[int, dict[Any, Any]]], size: int) -> dict[Any, Any]:
    """Gives each key an array `[size, ...]`, and a mask under `_key` of the rows that have it. Dicts nest.

    Gymnasium takes a key's dtype from the first env that reports it and casts the rest. Here the
    dtype widens until every value fits, so nothing is rounded.
    """
    columns: dict[Any, tuple[list[int], list[Any]]] = {}
    for row, info in infos:
        for key, value in info.items():
            rows, values = columns.get(key) or columns.setdefault(key, ([], []))
            rows.append(row)
            values.append(value)
    batched: dict[Any, Any] = {}
    for key, (rows, values) in columns.items():
        if key == "final_obs":
            batched[key] = _objects(rows, values, size)
        elif all(isinstance(value, dict) for value in values):
            batched[key] = batch_infos(zip(rows, values, strict=True), size)
        else:
            batched[key] = _column(rows, values, size)
        batched[f"_{key}"] = mask = np.zeros(size, bool)
        for row in rows:
            mask[row] = True
    return batched


def _column(rows: list[int], values: list[Any], size: int) -> Array:
    forms = set(map(_form, values))
    if None in forms or len(shapes := {form[1] for form in forms if form}) > 1:
        return _objects(rows, values, size)
    dtypes = [form[0] for form in forms if form]
    if len(dtypes) > 1 and any(dtype.kind not in "biufc" for dtype in dtypes):
        return _objects(rows, values, size)
    column = np.zeros((size, *shapes.pop()), np.result_type(*dtypes))
    try:
        for row, value in zip(rows, values, strict=True):
            column[row] = value
    except OverflowError:
        return _objects(rows, values, size)
    # A float64 cannot hold every int64. Python compares an int with a float exactly.
    if len(dtypes) > 1 and any(
        isinstance(value, int | np.integer) and column[row].item() != int(value)
        for row, value in zip(rows, values, strict=True)
    ):
        return _objects(rows, values, size)
    return column


def _form(value: Any) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
    if type(value) in (int, float, bool) or isinstance(value, np.number):
        return np.dtype(type(value)), ()
    return (value.dtype, value.shape) if isinstance(value, np.ndarray) else None


def _objects(rows: list[int], values: list[Any], size: int) -> Array:
    column = np.empty(size, object)
    for row, value in zip(rows, values, strict=True):
        column[row] = value
    return column


def as_info(info: Any) -> dict[Any, Any]:
    """A dict of anything with `items`, such as a row of a pandas table, as in Gymnasium's vector envs."""
    if isinstance(info, dict):
        return info
    if info is not None and not hasattr(info, "items"):
        raise ContractError(f"info: expected a dict, got {type(info).__name__}")
    return {} if info is None else dict(info.items())


def as_number(value: Any) -> float:
    """NaN for anything but one number or flag."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, int | float) else math.nan
