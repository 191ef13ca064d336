"""Info dicts in shared memory: numbers are packed in place, and only the rest is pickled."""

import copy
import hashlib
import struct
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from canter.data.infos import batch_infos
from canter.data.ragged import Array

Allocate = Callable[[tuple[int, ...], Any], Array]

_NUMBERS_PER_ROW = 64
_ROW_BYTES = 8 * _NUMBERS_PER_ROW
_MOST_FORMS = 256  # An env that makes up new keys on every step must not grow the table without end.
_EMPTY, _UNPACKED = 0, 1
_CODES: dict[type, str] = {
    kind: np.dtype(kind).char
    for kind in (float, int, bool, np.bool_, np.float32, np.float64, np.uint8, np.int8, np.int16, np.int32, np.int64)
}


class _Form:
    """The keys of an info, and the types of those that are packed (None for the others)."""

    def __init__(self, keys: tuple[str, ...], kinds: tuple[type | None, ...]) -> None:
        self.keys, self.kinds = keys, kinds
        self.whole = all(kinds)
        packed = [(key, kind) for key, kind in zip(keys, kinds, strict=True) if kind]
        self.struct = struct.Struct("".join(_CODES[kind] for _, kind in packed))
        fields = {"names": [key for key, _ in packed], "formats": [kind for _, kind in packed], "itemsize": _ROW_BYTES}
        self.dtype = np.dtype(fields, align=True)  # type: ignore[call-overload]
        # Every worker must give a form the same number without asking the others.
        digest = hashlib.blake2b(repr((keys, kinds)).encode(), digest_size=7).digest()
        self.number = int.from_bytes(digest) + _UNPACKED + 1


class Unshared(NamedTuple):
    """What a reader in another process cannot find in the shared arrays."""

    forms: list[tuple[tuple[str, ...], tuple[type | None, ...]]]
    rest: dict[int, dict[Any, Any]]


class InfoTable:
    """The latest info of each of some envs, rows `rows` of a table for `size`.

    Attributes:
        arrays: The number of each row's form, and its packed values.
        usual: The latest form that is all numbers, as the kernel's `stepper` takes it.
    """

    def __init__(self, size: int, rows: slice, allocate: Allocate) -> None:
        self.arrays = numbers, packed = allocate((size,), np.int64)[rows], allocate((size, _ROW_BYTES), np.uint8)[rows]
        self.form_numbers, self._packed = numbers.data, packed.reshape(-1).data
        self.usual: list[Any] = []
        self._forms: dict[int, _Form] = {}
        self._by_signature: dict[tuple[Any, ...], _Form] = {}
        self._rest: dict[int, dict[Any, Any]] = {}
        self.unshared = Unshared([], {})

    def write(self, row: int, info: dict[Any, Any]) -> None:
        if not info:
            self.form_numbers[row] = _EMPTY
            return
        values = info.values()
        signature = (*info, *map(type, values))
        form = self._by_signature.get(signature) or self._learn(info, signature)
        if form:
            try:
                form.struct.pack_into(
                    self._packed, row * _ROW_BYTES, *(values if form.whole else compress(values, form.kinds))
                )
            except struct.error:  # An int of more than 64 bits.
                form = None
        self.form_numbers[row] = form.number if form else _UNPACKED
        if form and form.whole:
            self.usual[:] = form.number, tuple(info), form.kinds, form.struct.format.encode()
        else:
            rest = {key: info[key] for key, kind in zip(info, form.kinds, strict=True) if not kind} if form else info
            self._rest[row] = self.unshared.rest[row] = copy.deepcopy(rest)

    def _learn(self, info: dict[Any, Any], signature: tuple[Any, ...]) -> _Form | None:
        kinds = tuple(type(value) if type(value) in _CODES else None for value in info.values())
        named = all(type(key) is str and key for key in info)
        if not named or len(self._by_signature) >= _MOST_FORMS or sum(map(bool, kinds)) > _NUMBERS_PER_ROW:
            return None
        form = _Form(tuple(info), kinds)
        self._by_signature[signature] = self._forms[form.number] = form
        self.unshared.forms.append((form.keys, form.kinds))
        return form

    def read(self, row: int) -> dict[Any, Any]:
        number = self.form_numbers[row]
        if number <= _UNPACKED:
            return dict(self._rest[row]) if number else {}
        form = self._forms[number]
        packed = iter(form.struct.unpack_from(self._packed, row * _ROW_BYTES))
        return {
            key: kind(next(packed)) if kind else self._rest[row][key]
            for key, kind in zip(form.keys, form.kinds, strict=True)
        }

    def batch(self, rows: Sequence[int] | None = None) -> dict[Any, Any]:
        """All rows, or only those given, as `batch_infos` gives them."""
        numbers = self.form_numbers.tolist()
        if not any(numbers):
            return {}
        form = self._forms.get(numbers[0]) if rows is None else None
        if not (form and form.whole and np.bool_ not in form.kinds and numbers.count(form.number) == len(numbers)):
            chosen = range(len(numbers)) if rows is None else rows
            return batch_infos(((row, self.read(row)) for row in chosen if numbers[row]), len(numbers))
        records = np.frombuffer(self._packed, form.dtype)
        everyone = np.frombuffer(b"\1" * len(numbers), bool)
        batched = {}
        for key in form.keys:
            batched[key], batched["_" + key] = records[key].copy(), everyone.copy()
        return batched

    def export(self) -> Unshared:
        """What has been written since the last export and is not in the shared arrays."""
        unshared, self.unshared = self.unshared, Unshared([], {})
        return unshared

    def export_again(self) -> None:
        self.unshared = Unshared([(form.keys, form.kinds) for form in self._forms.values()], dict(self._rest))

    def absorb(self, unshared: Unshared, first_row: int) -> None:
        self._forms.update((form.number, form) for form in (_Form(*known) for known in unshared.forms))
        self._rest.update((first_row + row, rest) for row, rest in unshared.rest.items())
