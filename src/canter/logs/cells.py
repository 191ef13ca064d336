"""A CSV file as people keep them: finding its header, and reading its cells as numbers."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from canter.data.ragged import Array
from canter.errors import UsageError, suggest

_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE, _CELLS_AT_ONCE = 100, 100_000
_FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_COULD_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Chunk(NamedTuple):
    """Some rows: the number of each as a spreadsheet shows it, and the cells of each column."""

    rows: Array
    columns: list[tuple[str, ...]]


class Table:
    """Reads the rows below the first line that names the column `known`."""

    def __init__(self, path: Path, file: IO[str], known: str) -> None:
        self._path, self._file = path, file
        self._with_mark: dict[str, str] = {}  # A cell that has a point, and one that has a comma.
        self._decimal_marks: set[str] = set()  # Those that some cell shows to be so.
        for number, line in enumerate(itertools.islice(file, _MOST_LINES_ABOVE), 1):
            for separator in _SEPARATORS:
                self.names = [
                    " ".join(name.split())
                    for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                ]
                if known.casefold() in map(str.casefold, self.names):
                    self._separator, self._header_row = separator, number
                    return
        raise UsageError(
            f"{path} has no header with the column {known!r}. A log is UTF-8 text, with the columns of a trace from "
            "canter eval --trace, separated by commas, semicolons, tabs or |."
        )

    def find(self, name: str) -> int | None:
        """The place of a column, in whatever letter case."""
        for fold in (str, str.casefold):
            places = [at for at, other in enumerate(self.names) if fold(other) == fold(name)]
            if len(places) > 1:
                raise UsageError(f"{self._path} has two columns called {name!r}.")
            if places:
                return places[0]
        return None

    def place(self, name: str) -> int:
        if (place := self.find(name)) is None:
            odd = [other for other in self.names if other.count("[") == name.count("[") and other[-3:] == name[-3:]]
            raise UsageError(
                f"{self._path} has no column {name!r}, which the env's spaces call for.{suggest(name, odd)}"
            )
        return place

    def chunks(self) -> Iterator[Chunk]:
        """Without the empty rows."""
        reader, width = csv.reader(self._file, delimiter=self._separator, skipinitialspace=True), len(self.names)
        first = self._header_row + 1
        while True:
            try:
                lines = list(itertools.islice(reader, max(_CELLS_AT_ONCE // width, 1)))
            except csv.Error as error:
                raise UsageError(f"{self._path}, near row {self._header_row + reader.line_num:,}: {error}.") from None
            if not lines:
                return
            kept = [at for at, cells in enumerate(lines) if "".join(cells).strip()]
            for at in [at for at in kept if len(lines[at]) != width]:
                if "".join(lines[at][width:]).strip():
                    raise UsageError(
                        f"{self._path}, row {first + at:,} has {len(lines[at])} cells, and the header has {width}. "
                        "Where commas separate the cells, a number with a decimal comma needs quotes."
                    )
                lines[at] = (lines[at] + [""] * width)[:width]
            if kept:
                yield Chunk(first + np.array(kept), list(zip(*map(lines.__getitem__, kept), strict=True)))
            first += len(lines)

    def numbers(self, chunk: Chunk, place: int) -> Array:
        """One column, all finite. True and false are 1 and 0."""
        cells: Sequence[str] = chunk.columns[place]
        text = "\0".join(cells)
        for mark in ".,":
            if mark in text and mark not in self._with_mark:
                at = next(at for at, cell in enumerate(cells) if mark in cell)
                self._with_mark[mark] = f"{cells[at]!r} in row {chunk.rows[at]:,}, column {self.names[place]!r}"
            if (
                mark in text
                and mark not in self._decimal_marks
                and any(mark in cell and not _COULD_BE_THOUSANDS.fullmatch(cell.strip()) for cell in cells)
            ):
                self._decimal_marks.add(mark)
        try:
            values = np.array(cells, np.float64)
        except ValueError:
            plain = text.replace(",", ".").replace("\N{MINUS SIGN}", "-").lower().split("\0")
            values = np.array([_number(_FLAGS.get(cell.strip(), cell)) for cell in plain[: len(cells)]])
        self.require(chunk, place, np.isfinite(values), "is not a finite number")
        return values

    def require(self, chunk: Chunk, place: int, is_sound: Array, fault: str) -> None:
        """Names the first cell that is not."""
        if not is_sound.all():
            cell = chunk.columns[place][at := int(is_sound.argmin())].strip()
            problem = f"{cell[:40]!r} {fault}" if cell else "the value is missing"
            raise UsageError(f"{self._path}, row {chunk.rows[at]:,}, column {self.names[place]!r}: {problem}.")

    def require_one_decimal_mark(self) -> None:
        """Once all has been read."""
        advice = "Save the numbers with one decimal mark, and with no mark between thousands."
        if len(self._with_mark) > 1:
            raise UsageError(f"{self._path} has both {' and '.join(self._with_mark.values())}. {advice}")
        # Those who write a point between thousands do not separate cells by commas.
        for mark in self._with_mark.keys() - self._decimal_marks - ({"."} if self._separator == "," else set()):
            raise UsageError(f"{self._path} has {self._with_mark[mark]}, whose {mark!r} could mark thousands. {advice}")


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan
