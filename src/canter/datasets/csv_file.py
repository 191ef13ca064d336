"""A CSV file as people keep them: finding its header, and mending the lines that Arrow's parser would misread."""

import codecs
import csv
import io
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from canter.datasets.table import Table, is_text
from canter.errors import UsageError

_SEPARATORS = ",;\t| "
_MB = 1 << 20
_MOST_LINES_ABOVE, _MOST_BYTES_ABOVE, _BLOCK_BYTES = 100, 4 * _MB, 16 * _MB
_LINES_IN_BLOCK = 4096  # Arrow parses blocks in parallel, and pays for each column of each block.


class CsvFile:
    """Finds the header, in the first few megabytes.

    Args:
        rank_header: Says how much some names look like a log's header: 0 for not at all, and 2 for surely.

    Attributes:
        names: Of its columns.
    """

    def __init__(self, path: Path, rank_header: Callable[[Sequence[str]], int]) -> None:
        self.source, self._path, best = str(path), path, 0
        with pa.input_stream(path) as stream:
            text_stream = io.TextIOWrapper(io.BufferedReader(stream), "latin-1", newline="")  # It keeps every byte.
            lines = [line.encode("latin-1") for line in _first_lines(text_stream)]
        if path.suffix.lower() in (".json", ".jsonl") or b"".join(lines[:2])[:64].lstrip().startswith((b"{", b"[{")):
            raise UsageError(f"{path} is JSON. Read it into a data frame, as with pandas.read_json, and pass that.")
        self._longest_line = max(map(len, lines), default=0)
        for number, line in enumerate(lines):
            text = line.removeprefix(codecs.BOM_UTF8).decode(errors="replace").strip("\r\n").removeprefix("#")
            for separator in filter(text.__contains__, _SEPARATORS):
                names = [" ".join(name.split()) for name in _cells(text, separator)]
                if (rank := rank_header(names)) > best:
                    best, self.names, self._separator = rank, names, separator
                    self._lines_above, self._bytes_above = number + 1, sum(map(len, lines[: number + 1]))
            if best == 2:
                break
        if not best:
            first = lines[0].decode(errors="replace").strip()[:80] if lines else ""
            raise UsageError(
                f"{path} has no header with a column for the action. Its first line is {first!r}. A log is UTF-8 text, "
                "separated by commas, semicolons, tabs, spaces or |. If its columns have other names, map them with "
                'columns={"action": ..., "obs": [...]} (--columns).'
            )

    def table(self, places: Collection[int], known: int, floats: Collection[int]) -> Table:
        """Reads those columns, without the empty rows.

        Args:
            known: A column whose name marks a header that is repeated.
            floats: Columns that should hold numbers. In a clean file they are parsed as such, which is the fastest.
        """
        block_bytes = min(max(_LINES_IN_BLOCK * self._longest_line, _MB), _BLOCK_BYTES)
        points_are_decimal = self._separator in ", "  # Those who write 1.200 for 1200 do not separate cells so.
        with self._below_header() as stream:
            parsed = self._parse(stream, places, block_bytes, floats)
        if parsed is not None and (points_are_decimal or _has_fraction(parsed[str(place)] for place in floats)):
            points_are_decimal = True
        else:
            with self._below_header() as stream:
                parsed = self._parse(stream, places, block_bytes)
        if parsed is None or self._has_swallowed_rows(parsed.num_rows):
            with self._below_header() as stream:
                lines = stream.read().splitlines() or [b""]
            parsed = self._parse(pa.BufferReader(b"\n".join([*self._mended(lines), b""])), places, _BLOCK_BYTES)
        if parsed is None:
            raise UsageError(f"{self.source} has a row of over {_BLOCK_BYTES // _MB} MB, or is not a CSV file.")
        name = pc.ascii_trim_whitespace(parsed[str(known)])
        is_header = pc.ends_with(name, self.names[known]).to_numpy()
        is_empty = pc.equal(name, "").to_numpy()
        for column in parsed.columns if is_empty.any() else ():
            is_empty = is_empty & (is_text(column) and pc.equal(pc.ascii_trim_whitespace(column), "").to_numpy())
        if not (is_kept := ~(is_header | is_empty)).any():
            raise UsageError(f"{self.source} has no rows below its header.")
        parsed = parsed if is_kept.all() else parsed.filter(is_kept)
        return Table(
            self.source,
            self.names,
            {place: parsed[str(place)] for place in places},
            self._lines_above + 1 + is_kept.nonzero()[0],
            is_header.cumsum(dtype=np.int32)[is_kept] if is_header.any() else None,
            points_are_decimal,
        )

    def _below_header(self) -> Any:
        (stream := pa.input_stream(self._path)).read(self._bytes_above)
        return stream

    def _blocks(self) -> Iterator[bytes]:
        with self._below_header() as stream:
            yield from iter(partial(stream.read, _MB), b"")

    def _has_swallowed_rows(self, rows: int) -> bool:
        """A quote that is never closed swallows rows without an error, so each line must have become a row."""
        if not any(b'"' in block for block in self._blocks()):
            return False
        lines, last = 0, b""
        for last in self._blocks():
            lines += last.count(b"\n")
        return rows != lines + (not last.endswith(b"\n"))

    def _parse(self, stream: Any, places: Collection[int], block_bytes: int, floats: Collection[int] = ()) -> Any:
        """Gives None if a row has too few cells or too many, or if a cell among the `floats` is no plain number."""
        types = {str(place): pa.float64() if place in floats else pa.string() for place in places}
        try:
            return pa.csv.read_csv(
                stream,
                pa.csv.ReadOptions(column_names=list(map(str, range(len(self.names)))), block_size=block_bytes),
                pa.csv.ParseOptions(delimiter=self._separator, ignore_empty_lines=False),
                pa.csv.ConvertOptions(include_columns=[*types], column_types=types, null_values=[], check_utf8=False),
            )
        except (pa.ArrowInvalid, UnicodeDecodeError):
            return None

    def _mended(self, lines: Sequence[bytes]) -> Iterator[bytes]:
        """One line for each row of a spreadsheet, with as many cells as the header has."""
        separator, width = self._separator.encode(), len(self.names)
        at, row = 0, self._lines_above
        while at < len(lines):
            line, at, row = lines[at], at + 1, row + 1
            if b'"' not in line and line.count(separator) == width - 1:
                yield line
                continue
            text = line.decode("latin-1")  # This keeps every byte as it is.
            if _ends_in_quotes(text, self._separator):
                if all(one.count(separator) >= width - 1 for one in lines[at - 1 : at + 1]):
                    text = text.replace('"', "'")  # Both lines are whole rows, so the quote is a stray one.
                else:
                    text, at = self._with_next_lines(lines, at, row)
            cells = _cells(text, self._separator)
            if len(cells) < width and text.startswith("#"):
                cells = []
            if "".join(cells[width:]).strip():
                raise UsageError(
                    f"{self.source}, row {row:,} has {len(cells)} cells, and the header has {width}. "
                    "Where commas separate the cells, a number with a decimal comma needs quotes."
                )
            csv.writer(out := io.StringIO(), delimiter=self._separator).writerow((cells + [""] * width)[:width])
            yield out.getvalue().removesuffix("\r\n").encode("latin-1")

    def _with_next_lines(self, lines: Sequence[bytes], at: int, row: int) -> tuple[str, int]:
        """The row that starts just before line `at` and has a cell of several lines, and the next line's number."""
        separator, width, parts = self._separator.encode(), len(self.names), [lines[at - 1].decode("latin-1")]
        for end in range(at, len(lines)):
            parts.append(lines[end].decode("latin-1"))
            if not _ends_in_quotes('"' + parts[-1], self._separator):
                return " ".join(parts), end + 1
            if lines[end].count(separator) == width - 1:  # It would swallow a whole row.
                break
        raise UsageError(f"{self.source}, row {row:,} has a quote that is never closed.")


def _has_fraction(columns: Iterable[Any]) -> bool:
    """Whether a number lies between 0 and 1, which shows that its point stands between no thousands."""
    return any(((size := abs(column.to_numpy())) < 1)[size > 0].any() for column in columns)


def _first_lines(text: io.TextIOWrapper) -> Iterator[str]:
    left = _MOST_BYTES_ABOVE
    for _ in range(_MOST_LINES_ABOVE):
        if line := text.readline(left):
            left -= len(line)
            yield line


def _cells(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split() if separator == " " else line.split(separator)
    limit = csv.field_size_limit(len(line) + 1)
    try:
        return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
    finally:
        csv.field_size_limit(limit)


def _ends_in_quotes(line: str, separator: str) -> bool:
    """Whether a separator after the line would be taken for part of its last cell."""
    return '"' in line and _cells(f"{line}{separator}x", separator)[-1] != "x"
