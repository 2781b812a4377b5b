"""Packs readings into a batch's columns, as ingest.proto lays down."""

import struct
import sys
import zlib
from array import array

MISSING = -(1 << 63)
_DOUBLE = struct.Struct("<d")
_INTEGER = struct.Struct("<q")


class CodecError(Exception):
    """A layout or batch is not what the wire format allows."""


def quantize(value: float | None, resolution: float) -> int:
    """The integer that stands for `value`. What it cannot hold is no reading."""
    # Unlike math.isfinite, this also copes with an integer beyond the range of a float.
    if value is None or not abs(value) <= sys.float_info.max:
        return MISSING
    if not resolution:
        # Adding 0.0 turns -0.0, whose bits are those of MISSING, into 0.0.
        return int(_INTEGER.unpack(_DOUBLE.pack(value + 0.0))[0])
    steps = value if resolution == 1 else value / resolution
    return round(steps) if abs(steps) < -MISSING else MISSING


def pack(columns: "array[int]") -> bytes:
    if sys.byteorder == "big":
        columns = array("q", columns)
        columns.byteswap()
    raw = columns.tobytes()
    return zlib.compress(b"".join(raw[plane::8] for plane in range(8)), 1)
