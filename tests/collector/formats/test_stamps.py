"""Times in files, against Unix times worked out with `date`."""

from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from joulemesh_collector.formats import stamps
from joulemesh_proto.errors import InputError

# Berlin went from 03:00 back to 02:00 at this time, on 2025-10-26.
TURN_S = 1761440400


def minutes_from_turn(times, day="2025/10/26"):
    wall = np.array([stamps.parse(f"{day} {time}:00")[0] for time in times.split()])
    unix_ns = stamps.placed(wall, ZoneInfo("Europe/Berlin"), Path("n1.csv"))
    return ((unix_ns // 10**9 - TURN_S) // 60).tolist()


@pytest.mark.parametrize(
    ("cell", "zoned"),
    [
        ("2025/10/26 01:00:00.250", False),
        ("2025-10-26 1:00:00,25", False),
        ("2025-10-26T03:00:00.25+02:00", True),
        ("2025-10-26 01:00:00.25 UTC", True),
        ("1761440400.25", True),
        ("1761440400250", True),
        ("1761440400250000000", True),
    ],
)
def test_spellings_of_one_time(cell, zoned):
    assert stamps.parse(cell) == (TURN_S * 10**9 + 250_000_000, zoned)


@pytest.mark.parametrize(
    "cell", ["01/02/2025 10:00:00", "2025/13/01 10:00:00", "12:46.5", "17", ""]
)
def test_anything_else_is_no_time(cell):
    assert stamps.parse(cell) is None


@pytest.mark.parametrize(
    ("times", "minutes"),
    [
        ("01:55 02:05 02:55 02:05 02:55 03:05", [-65, -55, -5, 5, 55, 65]),
        ("03:05 02:55 02:05 02:55 02:05 01:55", [65, 55, 5, -5, -55, -65]),
        ("02:50 02:55 02:00 02:05", [-10, -5, 0, 5]),
        ("01:55 02:00 02:05", [-65, -60, -55]),
        ("02:50 02:55 03:00", [50, 55, 60]),
    ],
)
def test_row_order_settles_the_repeated_hour(times, minutes):
    assert minutes_from_turn(times) == minutes


@pytest.mark.parametrize("times", ["02:10 02:20", "01:55 02:05 02:05 02:55 02:55 03:05"])
def test_a_repeated_hour_that_order_leaves_open_is_refused(times):
    with pytest.raises(InputError, match=r"repeats in Europe/Berlin.*--timezone"):
        minutes_from_turn(times)


def test_the_skipped_hour_shows_a_wrong_zone():
    with pytest.raises(InputError, match="02:30:00, which daylight saving skips"):
        minutes_from_turn("02:30", day="2025/03/30")


def test_a_date_of_next_year_is_not_taken_for_an_old_one_with_the_year_first():
    now = datetime.now(UTC)
    with pytest.raises(InputError, match="dmy or --date-order ymd"):
        stamps.date_order([f"15/06/{now.year % 100 + 1} 10:00"], None, Path("log"))
