"""A log whose columns already have types: a Parquet or NumPy file, a data frame, or a dict of arrays."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from canter.datasets.table import Table
from canter.errors import UsageError

SUFFIXES = ".parquet", ".pq", ".npz"


class Frame:
    """Has the interface of `CsvFile`. A field of a column of dicts is a column of its own, as in `obs.goal`."""

    def __init__(self, source: Any) -> None:
        self.source = str(source) if isinstance(source, Path) else f"The {type(source).__name__}"
        try:
            columns = [flat for name, values in _columns_of(source) for flat in _flattened(str(name), values)]
        except (pa.ArrowException, OSError, ValueError) as error:
            raise UsageError(f"{self.source} cannot be read as a table: {error}") from error
        self.names, self._columns = [name for name, _ in columns], [column for _, column in columns]

    def table(self, places: Collection[int], known: int, floats: Collection[int]) -> Table:
        """Rows are numbered from 0, as a frame's are."""
        if not (rows := len(self._columns[known])):
            raise UsageError(f"{self.source} has no rows.")
        for length in Counter(len(self._columns[place]) for place in places).keys() - {rows}:
            name = next(self.names[place] for place in places if len(self._columns[place]) == length)
            raise UsageError(f"{self.source} has {length:,} rows in {name!r}, and {rows:,} in {self.names[known]!r}.")
        return Table(self.source, self.names, {place: self._columns[place] for place in places}, np.arange(rows))


def _columns_of(source: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(source, Path):
        from pyarrow import parquet  # It takes as long to import as a large CSV file takes to read.

        source = dict(np.load(source)) if source.suffix.lower() == ".npz" else parquet.read_table(source)
    if hasattr(source, "reset_index"):  # A pandas index may hold the episode or the time.
        for name in filter(None, source.index.names):
            yield from [] if name in source.columns else [(name, source.index.get_level_values(name))]
        yield from [("time", source.index)] if source.index.dtype.kind == "M" and not source.index.name else []
    if hasattr(source, "items"):
        yield from source.items()
    else:
        table = source.to_arrow() if hasattr(source, "to_arrow") else pa.table(source)
        yield from zip(table.column_names, table.columns, strict=True)


def _flattened(name: str, values: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(values, Mapping):
        for key, part in values.items():
            yield from _flattened(f"{name}.{key}", part)
        return
    column = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([_to_arrow(values)])
    if pa.types.is_struct(column.type):
        yield from _flattened(name, dict(zip((field.name for field in column.type), column.flatten(), strict=True)))
    elif pa.types.is_dictionary(column.type):
        yield name, pc.cast(column, column.type.value_type)
    else:
        yield name, column


def _to_arrow(values: Any) -> Any:
    array = np.atleast_1d(np.array(values, object) if isinstance(values, list) else np.asarray(values))
    if array.ndim > 1:
        flat = _to_arrow(array.reshape(-1))
        return flat if len(flat) <= len(array) else pa.FixedSizeListArray.from_arrays(flat, len(flat) // len(array))
    if array.dtype == object and len(array) and np.ndim(array[0]) > 1:  # Arrow takes only flat arrays as cells.
        array = np.fromiter((np.asarray(cell).tolist() for cell in array), object, len(array))
    try:
        return pa.array(array, from_pandas=True)
    except (pa.ArrowException, TypeError):  # Cells of several types. Their text may still be numbers.
        return pa.array(map(str, array), pa.string())
