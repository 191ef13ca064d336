"""The cells of one log, wherever they came from, as numbers and labels. Every error names its row and column."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from canter.data.ragged import Array
from canter.errors import UsageError

_NUMBER = r"^-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"
_COULD_BE_THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*$"
_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_AROUND_NUMBERS = r"array|tensor|dtype=[\w.]+|np\.\w+|[\[\](),;\s]"  # In a list as Python, NumPy or JSON prints it.


class Table:
    """The columns of a log that are to be read.

    Args:
        source: What messages call the log.
        names: Of all its columns.
        columns: Arrow arrays, by their place among the names.
        rows: The number of each row, as its user sees it.
        sittings: For each row, how many times the header has been repeated above it.
        points_are_decimal: Whether a point is known not to stand between thousands.
    """

    def __init__(
        self,
        source: str,
        names: Sequence[str],
        columns: Mapping[int, Any],
        rows: Array,
        sittings: Array | None = None,
        points_are_decimal: bool = True,
    ) -> None:
        self.source, self.names, self._columns, self.rows = source, names, columns, rows
        self.sittings = np.zeros(len(rows), np.int32) if sittings is None else sittings
        self._points_are_decimal, self._numeric_text, self._has_commas = points_are_decimal, list[int](), False

    def numbers(self, place: int, may_lack: bool = False) -> Array:
        """A column's numbers, all finite. True and false are 1 and 0. With `may_lack`, a missing one is NaN."""
        column = self._columns[place]
        if is_text(column):
            self._numeric_text.append(place)
        values = self._as_numbers(column)
        if not (is_sound := np.isfinite(values)).all():
            is_sound |= self.is_blank(place) if may_lack else False
            self.require(place, is_sound, "is not a finite number")
        return values

    def whole_numbers(self, place: int) -> Array | None:
        """A column of 64-bit integers, which a float could not hold exactly. None if it holds anything else."""
        try:
            column = self._columns[place]
            return None if column.null_count else pc.cast(column, pa.int64()).to_numpy()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return None

    def flags(self, place: int) -> Array:
        values = self.numbers(place)
        self.require(place, (values == 0) | (values == 1), "is neither true nor false")
        return values > 0

    def holds_lists(self, place: int) -> bool:
        """A number in round brackets is no list, since accountants write a negative number so."""
        column = self._columns[place]
        first = pc.drop_null(column.slice(0, 100))
        return _is_list(column) or (is_text(column) and pc.any(pc.match_substring_regex(first, r"\[|,\s*\)")).as_py())

    def starts_with(self, place: int, prefix: str) -> bool:
        """Whether the column's first cell does."""
        return self._cell(place, 0).startswith(prefix)

    def lists(self, place: int, size: int, may_lack: bool = False) -> Array:
        """`[rows, size]`, from a column in which each cell is a list of numbers."""
        column = self._columns[place].combine_chunks()
        if is_text(column):
            column = pc.ascii_trim_whitespace(pc.replace_substring_regex(column, _AROUND_NUMBERS, " "))
            column = pc.ascii_split_whitespace(column)
        owners = np.arange(len(column))
        while _is_list(column):
            column = pc.cast(column, pa.large_list(column.type.value_type))
            owners, column = owners[pc.list_parent_indices(column).to_numpy()], pc.list_flatten(column)
        is_finite = np.isfinite(values := self._as_numbers(column))
        is_sound = np.bincount(owners, minlength=len(self.rows)) == size
        is_sound[owners[~is_finite]] = False
        self.require(place, is_sound | (may_lack and self.is_blank(place)), f"is not a list of {size:,} finite numbers")
        lists = np.full((len(self.rows), size), np.nan)
        lists[is_sound] = values[is_sound[owners]].reshape(-1, size)
        return lists

    def objects(self, place: int) -> list[Any]:
        """Each cell as a Python value. Text comes as bytes, since it need not be UTF-8."""
        column = self._columns[place]
        return (pc.cast(column, pa.large_binary()) if is_text(column) else column).to_pylist()  # type: ignore[no-any-return]

    def labels(self, place: int) -> tuple[Array, list[bytes]]:
        """The different cells of a column without the spaces round them, and the place of each row's among those."""
        encoded = pc.dictionary_encode(self._columns[place], null_encoding="encode").combine_chunks()
        cells = pc.cast(pc.cast(encoded.dictionary, pa.large_string()), pa.large_binary()).to_pylist()
        labels, codes = [(cell or b"").strip() for cell in cells], encoded.indices.to_numpy()
        self.require(place, np.array([label not in (b"", b"nan") for label in labels]).take(codes), "is no label")
        return codes, labels

    def times(self, place: int) -> tuple[Array, bool, bool]:
        """Numbers that rise with a column's times, or NaN. Also whether the times are numbers, and ISO dates.

        In a date such as 01/03/2024 the order of day and month is unknown. Most neighbours still compare rightly.
        """
        column = self._columns[place]
        if pa.types.is_temporal(column.type):
            column = pc.cast(column, pa.large_string())
        if not is_text(column) or np.isfinite(self._as_numbers(column.slice(0, 10))).any():
            return self._as_numbers(column), True, False
        is_iso = pc.all(pc.match_substring_regex(column.slice(0, 100), r"^\s*\d{4}\D")).as_py()
        padded = column if is_iso and len(pc.unique(pc.binary_length(column))) == 1 else _with_padded_digits(column)
        return (
            np.where(self.is_blank(place), np.nan, pc.rank(padded, tiebreaker="dense").to_numpy()),
            False,
            bool(is_iso),
        )

    def is_blank(self, place: int) -> Array:
        column = self._columns[place]
        if is_text(column):
            return _to_numpy(pc.match_substring_regex(pc.fill_null(column, ""), r"(?i)^\s*(nan|none|null|na)?\s*$"))
        return _to_numpy(pc.is_null(column, nan_is_null=True))

    def require(self, place: int, is_sound: Array, fault: str) -> None:
        """Names the first cell that is not."""
        if not is_sound.all():
            self.refuse(place, int(is_sound.argmin()), fault)

    def refuse(self, place: int, at: int, fault: str) -> NoReturn:
        cell = self._cell(place, at)
        problem = f"{cell[:40] + '…' * (len(cell) > 40)!r} {fault}" if cell else "the value is missing"
        raise UsageError(f"{self.source}, row {self.rows[at]:,}, column {self.names[place]!r}: {problem}.")

    def require_one_decimal_mark(self) -> None:
        """Once all the numbers have been read."""
        if self._points_are_decimal and not self._has_commas:
            return
        advice = "Save the numbers with one decimal mark, and with no mark between thousands."
        examples = {mark: example for mark in ".," if (example := self._example_with(mark))}
        if len(examples) > 1:
            raise UsageError(f"{self.source} has both {' and '.join(examples.values())}. {advice}")
        for mark, example in examples.items():
            marked = (self._columns[place].filter(self._has(place, mark)) for place in self._numeric_text)
            if all(
                pc.all(pc.match_substring_regex(cells, _COULD_BE_THOUSANDS), min_count=0).as_py() for cells in marked
            ):
                raise UsageError(f"{self.source} has {example}, whose {mark!r} could mark thousands. {advice}")

    def _has(self, place: int, mark: str) -> Any:
        return pc.match_substring(self._columns[place], mark)

    def _example_with(self, mark: str) -> str | None:
        for place in self._numeric_text if mark == "." or self._has_commas else ():
            if (at := pc.index(self._has(place, mark), True).as_py()) >= 0:
                return f"{self._cell(place, at)!r} in row {self.rows[at]:,}, column {self.names[place]!r}"
        return None

    def _cell(self, place: int, at: int) -> str:
        cell = self._columns[place].slice(at, 1)
        value = (pc.cast(cell, pa.large_binary()) if is_text(cell) else cell)[0].as_py()
        if value is None:
            return ""
        return value.decode(errors="replace").strip() if is_text(cell) else str(value).removesuffix(".0")

    def _as_numbers(self, column: Any) -> Array:
        """NaN for each cell that is no number."""
        for kind in (pa.float64(), pa.bool_()):
            try:
                # A cast that fails costs as much as one that does not, so the first cell is tried by itself.
                pc.cast(column.slice(0, 1), kind, safe=False)
                return _to_numpy(pc.cast(pc.cast(column, kind, safe=False), pa.float64()))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeDecodeError):
                continue
        if not is_text(column):
            return np.full(len(column), np.nan)
        self._has_commas |= bool(pc.any(pc.match_substring(column, ",")).as_py())
        for old, new in (("\N{NO-BREAK SPACE}", " "), ("\N{MINUS SIGN}", "-"), (",", ".")):
            column = pc.replace_substring(column, old, new)
        column = pc.ascii_lower(pc.ascii_ltrim(pc.ascii_trim(column, ' \t"'), "+"))
        words = pc.take(pa.array(_WORDS.values(), column.type), pc.index_in(column, pa.array(_WORDS, column.type)))
        return _to_numpy(pc.cast(pc.if_else(pc.match_substring_regex(column, _NUMBER), column, words), pa.float64()))


def is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _is_list(column: Any) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _with_padded_digits(column: Any) -> Any:
    return pc.replace_substring_regex(column, r"\b(\d)\b", r"0\1")


def _to_numpy(column: Any) -> Array:
    return column.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]
