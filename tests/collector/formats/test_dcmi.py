import os
import re
import subprocess
import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from joulemesh.options import parsing
from joulemesh_proto.errors import InputError
from peers.builders.power_reports import START_S, codes, readings, recorded, reported
from peers.hardware.ipmi import PASSWORD, USERNAME, IpmiBmc
from peers.needs import program, shared_data

WATTS = (200, 300, 500, 400)
EXPECTED = [(10.0 * step, watts) for step, watts in enumerate(WATTS)]


def moment(at, zone="UTC"):
    return datetime.fromtimestamp(START_S + at, ZoneInfo(zone))


def block(watts, clock="Thu Jan  1 00:00:00 1970", state="activated"):
    return (
        f"\n    Instantaneous power reading:      {watts} Watts\n"
        "    Minimum during sampling period:     11 Watts\n"
        "    Average power reading over sample period:   33 Watts\n"
        f"    IPMI timestamp:          {clock}\n"
        "    Sampling period:         00000001 Seconds.\n"
        f"    Power reading state is:  {state}\n\n"
    )


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def logged(tmp_path, poll):
    path = tmp_path / "n1.log"
    path.write_text("".join(poll(int(at), watts) for at, watts in EXPECTED))
    return path


@pytest.mark.parametrize(
    ("spelling", "zone"),
    [
        ("", "UTC"),
        ("", "Europe/Berlin"),
        ("", "America/Los_Angeles"),
        ("", "Asia/Dubai"),
        ("", "Asia/Kathmandu"),
        ("+%s", "Asia/Tokyo"),
        ("+%s.%N", "UTC"),
        ("+%s%3N", "UTC"),
        ("-Iseconds", "Asia/Kolkata"),
        ("-Ins", "America/Chicago"),
        ("-R", "America/Chicago"),
        ("--rfc-3339=ns", "Europe/Berlin"),
        ("+%a %b %e %r %Z %Y", "America/New_York"),
        ("+%a %d %b %Y %r %Z", "Australia/Adelaide"),
        ("+%a %e %b %T %Z %Y", "Europe/London"),
        ("+=== %F %T %Z ===", "Asia/Tokyo"),
        ("+Date: %FT%TZ", "UTC"),
    ],
)
def test_the_spellings_of_date(tmp_path, spelling, zone):
    def poll(at, watts):
        command = ["date", "-d", f"@{START_S + at}", *filter(None, [spelling])]
        env = {"TZ": zone, "LC_ALL": "C", "PATH": os.environ["PATH"]}
        return subprocess.check_output(command, env=env, text=True) + block(watts)

    recording = recorded(logged(tmp_path, poll))
    assert readings(recording.traces[0]) == EXPECTED
    assert recording.run.facts.findings == ()


LAYOUTS = {
    "date after": lambda at, w: f"{block(w)}{START_S + at}\n",
    "date on both sides": lambda at, w: f"{START_S + at}\n{block(w)}{START_S + at + 1}\n",
    "ts": lambda at, w: prefixed(f"{START_S + at}.000000 ", block(w)),
    "ts in brackets": lambda at, w: prefixed(f"[{moment(at):%F %T}] ", block(w)),
    "ts with no year": lambda at, w: prefixed(
        f"{moment(at):%b %d %T} ", block(w, moment(99).ctime())
    ),
    "one line": lambda at, w: f"{moment(at):%a %b %e %T %Z %Y} {' '.join(block(w).split())}\n",
    "grep": lambda at, w: f"{START_S + at},    Instantaneous power reading: {w} Watts\n",
    "pdsh": lambda at, w: prefixed("n1: ", f"{START_S + at}\n{block(w)}"),
    "pdsh into ts": lambda at, w: prefixed(f"{moment(at):%FT%T%z} n1: ", block(w)),
    "ts into pdsh": lambda at, w: prefixed(f"n1: {moment(at):%F %T} ", block(w)),
    "CRLF": lambda at, w: f"{START_S + at}\n{block(w)}".replace("\n", "\r\n"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    recording = recorded(logged(tmp_path, LAYOUTS[layout]), zones={"": UTC})
    (trace,) = recording.traces
    assert (trace.channel.device, trace.channel.boundary) == ("n1", "whole")
    assert readings(trace) == EXPECTED
    assert recording.run.facts.findings == ()


@pytest.mark.parametrize(
    ("name", "watts"),
    [
        ("dcmi-2017", 215),
        ("dcmi-deactivated-live", 360),
        ("dcmi-joined-line", 186),
        ("freeipmi-dcmi", 332),
    ],
)
def test_published_outputs(tmp_path, name, watts):
    output = shared_data("sensors", "ipmi", f"{name}.txt").read_text()
    run = reported(logged(tmp_path, lambda at, _: f"{START_S + at}\n{output}"))
    assert run.energy.total_j == pytest.approx(30 * watts)
    assert ("sensor_caveat" in codes(run)) == ("deactivated" in name)
    assert "log_garbled" not in codes(run)


@pytest.mark.parametrize("tool", ["ipmitool", "ipmi-dcmi"])
def test_the_real_tools_by_their_bmcs_clock(tmp_path, tool):
    with IpmiBmc(watts=412) as bmc:
        arguments = {
            "ipmitool": f"-I lanplus -C 3 -H 127.0.0.1 -p {bmc.port} -U {USERNAME} -P {PASSWORD}"
            " dcmi power reading",
            "ipmi-dcmi": f"-h 127.0.0.1:{bmc.port} -u {USERNAME} -p {PASSWORD}"
            " --get-system-power-statistics",
        }
        command = [program(tool, "ipmitool and freeipmi-tools"), *arguments[tool].split()]
        before = time.time()
        output = subprocess.check_output(command, env={"TZ": "Asia/Tokyo"}, text=True)
        after = time.time()
    (path := tmp_path / "n1.log").write_text(output)
    recording = recorded(path, window_s=(0, 1), zones={"": UTC}, date_order="mdy")
    assert recording.traces[0].values.tolist() == [412]
    assert before - 2 <= recording.traces[0].stamps_ns[0] / 1e9 <= after
    assert [finding.code for finding in recording.run.facts.findings] == ["bmc_clock"]


def test_sentinels_and_errors_are_no_readings(tmp_path):
    polls = [block(200), block(0, state="deactivated"), "DCMI request failed because: (ff)\n"]
    polls += [block(65535), block(300), "    Instantaneous power reading:      31"]
    (path := tmp_path / "n1.log").write_text(
        "".join(f"{START_S + i}\n{p}" for i, p in enumerate(polls))
    )
    assert readings(recorded(path).traces[0]) == [(0, 200), (4, 300)]
    found = codes(reported(path))
    assert {"bad_readings", "log_garbled"} <= found
    assert "sensor_caveat" not in found


def test_hosts_are_devices_even_where_their_lines_interleave(tmp_path):
    def poll(at, watts):
        pairs = zip(
            block(watts).splitlines(), block(100, state="deactivated").splitlines(), strict=True
        )
        return f"{START_S + at}\n" + "".join(f"a1: {one}\na2: {other}\n" for one, other in pairs)

    path = logged(tmp_path, poll)
    one, other = recorded(path).traces
    assert (one.channel.device, readings(one), one.channel.label("caveat")) == (
        "a1",
        EXPECTED,
        None,
    )
    assert (other.channel.device, set(other.values)) == ("a2", {100})
    assert recorded(("a2", path)).run.devices == ("a2",)


def test_a_host_after_an_offset_is_not_the_zones_name(tmp_path):
    path = logged(tmp_path, lambda at, w: prefixed(f"{moment(at):%F %T %z} login: ", block(w)))
    assert recorded(path).run.devices == ("login",)


def test_hosts_that_clush_gathered(tmp_path):
    def poll(at, watts):
        rule, at = "-" * 15, START_S + at
        return f"{at}\n{rule}\na[1-2] (2)\n{rule}\n{block(100)}{rule}\na3\n{rule}\n{block(watts)}"

    run = reported(logged(tmp_path, poll))
    assert {d.name: d.energy_j for d in run.devices} == pytest.approx(
        {"a1": 3e3, "a2": 3e3, "a3": 11e3}
    )


def test_a_zones_name_with_several_meanings_needs_the_zone(tmp_path):
    path = logged(
        tmp_path, lambda at, w: f"{moment(at, 'Asia/Shanghai'):%a %b %e %T %Z %Y}\n{block(w)}"
    )
    assert readings(recorded(path, zones={"": ZoneInfo("Asia/Shanghai")}).traces[0]) == EXPECTED
    if "CST" not in time.tzname:
        with pytest.raises(InputError, match=r"CST.*--timezone"):
            recorded(path)


def test_each_host_of_a_file_may_have_its_own_zone(tmp_path):
    zones = {"a1": "Asia/Tokyo", "a2": "UTC"}

    def poll(at, watts):
        return "".join(
            prefixed(f"{h}: ", f"{moment(at, z):%F %T}\n{block(watts)}") for h, z in zones.items()
        )

    recording = recorded(logged(tmp_path, poll), zones={h: ZoneInfo(z) for h, z in zones.items()})
    assert [readings(trace) for trace in recording.traces] == [EXPECTED, EXPECTED]


@pytest.mark.parametrize(
    "clock",
    [
        "Thu Jan  1 00:00:{:02} 1970",
        "01/01/1970 - 00:00:{:02}",
        "01/01/70 00:00:{:02} UTC",
        "PostInit {} s",
        "S+ 00:00:{:02}",
    ],
)
def test_a_clock_at_1970_is_usable_whole_or_with_an_offset(tmp_path, clock):
    path = logged(tmp_path, lambda at, watts: block(watts, clock.format(at + 5)))
    whole = reported(path)
    assert whole.energy.total_j == pytest.approx(11_000)
    assert "bmc_clock" in codes(whole)
    with pytest.raises(InputError, match="never set") as refusal:
        recorded(path, window_s=(0, 30))
    offsets = parsing.offsets_ns(re.findall(r"--offset (\S+)", str(refusal.value)))
    moved = recorded(path, window_s=(0, 30), offsets_ns=offsets)
    assert moved.traces[0].stamps_ns / 1e9 - START_S == pytest.approx([0, 10, 20, 30], abs=1e-5)


def test_a_bmcs_clock_that_is_ahead_is_not_read_year_first(tmp_path):
    year = datetime.now(UTC).year + 1
    day = f"15/01/{year % 100}"
    path = logged(tmp_path, lambda at, watts: block(watts, f"{day} 10:00:{at:02} UTC"))
    first_ns = recorded(path, window_s=None).traces[0].stamps_ns[0]
    assert first_ns == datetime(year, 1, 15, 10, tzinfo=UTC).timestamp() * 10**9


def test_a_bmcs_date_that_reads_both_ways_needs_the_order(tmp_path):
    path = logged(tmp_path, lambda at, watts: block(watts, f"{moment(at):%m/%d/%y %T} UTC"))
    with pytest.raises(InputError, match="--date-order"):
        recorded(path)
    assert readings(recorded(path, date_order="mdy").traces[0]) == EXPECTED


@pytest.mark.parametrize(
    ("poll", "said"),
    [
        (lambda at, w: block(w), "stands still"),
        (lambda at, w: f"Current Power : {w} Watts\n", "is not shown"),
        (lambda at, w: block(w, moment(at % 20).ctime()), "goes back"),
        (lambda at, w: f"{START_S + at}\n{block(0)}", "no power reading"),
        (lambda at, w: f"{START_S + at}\n{block(w)}{block(90)}", "several readings have one time"),
        (lambda at, w: f"a{at % 20}\n{START_S + at}\n{block(w)}", "several hosts"),
        (lambda at, w: prefixed(f"{moment(at):%b %d %T} ", block(w)), "no year"),
        (lambda at, w: prefixed(f"{moment(at):%T} ", block(w)), "nor a date"),
    ],
)
def test_refusals(tmp_path, poll, said):
    with pytest.raises(InputError, match=said):
        recorded(logged(tmp_path, poll), zones={"": UTC})


@pytest.mark.parametrize(
    "spelling",
    [
        "%a %b %e %H:%M:%S %Y\n",  # Up to 1.8.18. From 1.8.19 on it is the locale's `%x %X %Z`:
        "%m/%d/%y %H:%M:%S UTC",
        "%m/%d/%Y %I:%M:%S %p UTC",
        "%d/%m/%y %H:%M:%S GMT",
        "%d.%m.%Y %H:%M:%S UTC",
        "%d-%m-%y %H:%M:%S UTC",
        "%Y-%m-%d %H:%M:%S +00",
    ],
)
def test_the_bmcs_clock_as_each_version_of_ipmitool_prints_it(tmp_path, spelling):
    later_s = 20 * 86_400  # Past the 12th, so that the day is plain.

    def poll(at, watts):
        clock = moment(later_s + at).strftime(spelling)
        return block(watts, clock).replace(f"{clock}\n", clock)

    (trace,) = recorded(logged(tmp_path, poll), zones={"": UTC}).traces
    assert readings(trace) == [(later_s + at, watts) for at, watts in EXPECTED]
