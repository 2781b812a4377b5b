import gzip
from datetime import UTC, datetime

import pytest

from joulemesh_collector.formats import power_formats
from joulemesh_collector.formats.power_file import FileOptions
from joulemesh_proto.errors import InputError
from peers.needs import shared_data


def spl(day="01-25-2026", mark="run", watts=(100.5, -1, 300)):
    return "".join(
        f"Time,{day} 10:00:0{second}.250,Watts,{each:f},Volts,230.000000,Amps,1.000000,PF,0.9,"
        f"Mark,{mark},Ch1,Watts,7.000000,Volts,230.000000\n"
        for second, each in enumerate(watts)
    )


def read(tmp_path, content, **options):
    path = tmp_path / "spl.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return power_formats.read(path, FileOptions("sut", UTC, **options))


def began(log):
    return datetime.fromtimestamp(log.traces[0].stamps_ns[0] / 1e9, UTC).isoformat()[:23]


@pytest.mark.parametrize(
    "content",
    [
        spl(),
        spl("25-01-2026"),
        "Analyzer 1\n\n" + spl().replace("\n", "\r\n\r\n"),
        spl().replace(",", ";").replace(".500", ",500"),
        spl().replace(",", ", ").upper(),
        spl().replace("Time", "\0Time", 1),
        spl().encode("utf-16"),
        gzip.compress(spl().encode()),
    ],
    ids=["plain", "day first", "title", "semicolons", "capitals", "NUL", "UTF-16", "gzip"],
)
def test_it_takes_the_total_at_the_wall_and_no_negative_reading(tmp_path, content):
    log = read(tmp_path, content)
    (trace,) = log.traces
    assert (trace.values.tolist(), trace.channel.boundary) == ([100.5, 300], "wall")
    assert (began(log), log.zoneless) == ("2026-01-25T10:00:00.250", True)
    assert [finding.code for finding in log.findings] == ["bad_readings"]


def test_a_date_that_reads_both_ways_needs_the_option_or_a_dated_mark(tmp_path):
    with pytest.raises(InputError, match=r"01-02-2026.*--date-order"):
        read(tmp_path, spl("01-02-2026"))
    assert began(read(tmp_path, spl("01-02-2026"), date_order="dmy")).startswith("2026-02-01")
    for day in ("2026-01-02", "2026-02-01"):
        assert began(read(tmp_path, spl("01-02-2026", f"{day}_09-00-00_testing"))).startswith(day)


def test_a_cut_last_reading_is_left_out(tmp_path):
    log = read(tmp_path, spl(watts=(100, 200)) + "Time,01-25-2026 10:00:02.250,Watts,30")
    assert log.traces[0].values.tolist() == [100, 200]
    assert [finding.code for finding in log.findings] == ["log_cut"]


@pytest.mark.parametrize(
    "line", ["Time,noon,Watts,1,Volts", "Time,01-25-2026 10:00:09,Watts,1,234"]
)
def test_a_garbled_line_is_named(tmp_path, line):
    with pytest.raises(InputError, match="line 4"):
        read(tmp_path, f"{spl()}{line}\n")


def test_the_makers_sample():
    path = shared_data("sensors", "ptdaemon", "three-samples.txt")
    log = power_formats.read(path, FileOptions("sut", UTC))
    assert log.traces[0].values.tolist() == [22.95, 23.08, 22.99]
    assert began(log) == "2020-12-28T15:21:14.682"
