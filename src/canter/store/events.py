"""Scalars in TensorBoard's event format: protocol buffers in checksummed records.

It is written out here because importing tensorboardX imports PyTorch, if that is installed, and so doubles start-up.
"""

import struct
import time
from array import array
from collections.abc import Mapping

import google_crc32c

# Field numbers from TensorBoard's event.proto and summary.proto.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY, _SESSION_LOG = 1, 2, 3, 5, 7
_STATUS, _STARTED = 1, 1
_VALUE, _TAG, _SIMPLE_VALUE = 1, 1, 2
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5


def opening(steps: int) -> bytes:
    """How a file begins. It tells TensorBoard to drop what earlier files have past `steps`."""
    started = _sized(_SESSION_LOG, _key(_STATUS, _VARINT) + _varint(_STARTED))
    return _event(steps, _sized(_FILE_VERSION, b"brain.Event:2")) + _event(steps + 1, started)


def scalars(steps: int, values: Mapping[str, float]) -> bytes:
    entries = (
        # Unlike `struct`, `array` makes a number that is too large infinite, and does not raise.
        _sized(_VALUE, _sized(_TAG, tag.encode()) + _key(_SIMPLE_VALUE, _FIXED_32) + array("f", [value]).tobytes())
        for tag, value in values.items()
    )
    return _event(steps, _sized(_SUMMARY, b"".join(entries)))


def _event(steps: int, content: bytes) -> bytes:
    event = (
        _key(_WALL_TIME, _FIXED_64) + struct.pack("<d", time.time()) + _key(_STEP, _VARINT) + _varint(steps) + content
    )
    return _checksummed(struct.pack("<Q", len(event))) + _checksummed(event)


def _checksummed(data: bytes) -> bytes:
    checksum = google_crc32c.value(data)
    return data + struct.pack("<I", ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _sized(field: int, data: bytes) -> bytes:
    return _key(field, _SIZED) + _varint(len(data)) + data


def _key(field: int, kind: int) -> bytes:
    return _varint(field << 3 | kind)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
