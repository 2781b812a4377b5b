"""The column codec, against an independent reading of ingest.proto."""

import math
import zlib
from array import array
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from joulemesh_collector.pipeline.storage.columns import unpack
from joulemesh_proto import codec
from peers.builders import wire

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
integers = st.lists(st.integers(-(2**63), 2**63 - 1), max_size=40)


def test_planes_hold_every_first_byte_then_every_second():
    planes = zlib.decompress(codec.pack(array("q", [0x0201, -2])))
    assert planes.hex(" ", 2) == "01fe 02ff 00ff 00ff 00ff 00ff 00ff 00ff"


@seeded
@given(integers)
def test_a_foreign_decoder_reads_what_is_packed(numbers):
    assert wire.decode(codec.pack(array("q", numbers))) == numbers


@seeded
@given(integers, st.integers(0, 41))
def test_foreign_columns_are_taken_only_with_their_true_count(numbers, count):
    columns = wire.encode(numbers)
    assert unpack(columns, len(numbers)).tolist() == numbers
    if count != len(numbers):
        with pytest.raises(codec.CodecError, match=f"the {count} values"):
            unpack(columns, count)


def test_columns_that_are_cut_or_changed_anywhere_are_refused():
    columns = wire.encode(range(5))
    for position in range(len(columns)):
        changed = bytearray(columns)
        changed[position] ^= 0xFF
        for bad in (columns[:position], bytes(changed)):
            with pytest.raises(codec.CodecError):
                unpack(bad, 5)


@seeded
@given(st.floats(-1e9, 1e9), st.sampled_from([1e-3, 0.25, 1, 1000]))
def test_a_value_is_kept_to_half_a_step(value, resolution):
    steps = Fraction(value) / Fraction(resolution)
    assert abs(codec.quantize(value, resolution) - steps) <= 0.501


@seeded
@given(st.floats(allow_nan=False, allow_infinity=False) | st.just(-0.0))
def test_resolution_zero_keeps_every_float(value):
    assert wire.value(codec.quantize(value, 0), 0) == value


def test_a_large_counter_keeps_its_last_digit():
    assert codec.quantize(2**62 + 1, 1) == 2**62 + 1


@pytest.mark.parametrize("resolution", [0, 0.001, 1])
@pytest.mark.parametrize("value", [None, math.nan, math.inf, -math.inf, 10**400], ids=type)
def test_what_is_no_number_is_no_reading(value, resolution):
    assert codec.quantize(value, resolution) == wire.NO_READING


@pytest.mark.parametrize(("value", "step"), [(2**63, 1), (-(2.0**64), 1), (1e308, 0.001)])
def test_what_does_not_fit_is_no_reading(value, step):
    assert codec.quantize(value, step) == wire.NO_READING
