"""The command source on real programs."""

import json
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from joulemesh_agent import sources
from joulemesh_agent.sampler import Sampler
from joulemesh_agent.sources.base import SourceError
from joulemesh_agent.sources.command import inbox, lines
from joulemesh_collector.analysis.accounting.snapshot import whole_power_w
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import InputError
from peers.servers.cluster import Daemon, joulemesh, result, wait_for, write_toml


def python(code):
    return [sys.executable, "-I", "-S", "-c", f"import os, sys, time\n{code}"]


def repeating(*printed):
    return python(f"while True: print({chr(10).join(printed)!r}); time.sleep(0.02)")


@pytest.fixture
def build():
    with ExitStack() as stack:

        def build(command, **keys):
            source = sources.build({"type": "command", "command": command, **keys}, "n1")
            stack.callback(source.close)
            return source

        yield build


def values(source):
    return {channel.name: value for channel, value in source.read(edge=True).items()}


def complaint(source):
    try:
        source.read(edge=True)
    except SourceError as error:
        return str(error)
    return source.problem


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("2.5e2", {"": 250}),
        ("N/A", {"": None}),
        ("12,5", {"": "12,5"}),
        ("1_0", {"": "1_0"}),
        ("a=1 b=nan c=", {"a": 1, "b": None, "c": None}),
        ("a=1 200", {}),
        ('{"a": 1, "b": null, "c": "2.5"}', {"a": 1, "b": None, "c": 2.5}),
        ('{"a": 1', {}),
        ('{"a": ' + "9" * 5000 + "}", {}),
        ('{"a": ' + "[" * 50_000, {}),
    ],
    ids=lambda each: str(each)[:20],
)
def test_line_forms(line, found):
    assert lines.parse(line) == found


def test_a_bare_number_is_watts_of_unstated_extent_and_needs_no_flush(build):
    source = build(python("print('# a meter'); print(212.5); time.sleep(60)"))
    [(channel, watts)] = source.read(edge=True).items()
    assert (channel.quantity, channel.boundary, watts) == ("power", "unstated", 212.5)
    assert not source.problem


def test_channels_devices_and_units(build):
    """powerapi-ng/pyJoules#32: mixed units."""
    channels = {
        "a": {"feed": "a"},
        "b": {"feed": "b"},
        "leaf": {"device": "leaf1", "unit": "kW"},
        "total": {"device": "leaf1", "unit": "Wh"},
    }
    printed = repeating("a=150000 b=0 volts=230", '{"leaf": 0.5, "total": 2, "name": "x"}')
    source = build(
        printed, channels=channels, unit="mW", boundary="wall", roles={"leaf1": "switch"}
    )
    sample = source.read(edge=True)
    assert list(sample.values()) == [150, 0, 500, 7200]
    assert whole_power_w({c: [(0, v)] for c, v in sample.items()}) == {"n1": 150, "leaf1": 500}
    assert source.devices == {"n1": "node", "leaf1": "switch"}
    assert not source.problem


@pytest.mark.parametrize("number", ["0", "-1", "65535", "4294967.295", "nan", "1e999", "9999"])
def test_sentinels_are_no_readings(build, number):
    """lm-sensors/lm-sensors#460: 4.29 MW. openbmc/phosphor-host-ipmid#167: 0 W."""
    own = {"no_reading": [9999]} if number == "9999" else {}
    source = build(repeating(f"a={number} b=1"), channels={"a": own, "b": {"unit": "J"}})
    assert values(source) == {"command/a": None, "command/b": 1}
    assert "no reading for a" in source.problem


def test_a_stale_reading_is_never_repeated(build):
    source = build(python("print(100); time.sleep(60)"), timeout_s=0.1)
    wait_for(lambda: not complaint(source), "the one reading")
    with pytest.raises(SourceError, match="no reading within"):
        source.read(edge=False)


def test_a_channel_that_falls_silent_is_missed(build):
    code = "print('b=7')\nwhile True: print('a=5'); time.sleep(0.02)"
    source = build(python(code), channels={"a": {"feed": "a"}, "b": {"feed": "b"}}, timeout_s=0.3)
    wait_for(lambda: "no reading for b" in complaint(source), "the complaint")
    assert values(source) == {"command/a": 5, "command/b": None}


def test_lines_between_ticks_keep_their_own_stamps(build):
    """Each line holds the time at which it was printed. Two ticks see dozens of them."""
    code = "while True: print(time.clock_gettime(time.CLOCK_BOOTTIME)); time.sleep(0.02)"
    source = build(python(code), interval_s=0.5, unit="J")
    sampler, rows = Sampler(source, Clock(), optional=False, on_edge=lambda: None), []
    sampler.start()
    wait_for(lambda: rows.extend(sampler.take().ticks[-1].rows) or len(rows) > 60, "30 readings")
    sampler.stop()
    sampler.join(30)
    stamps, printed = np.array(rows).reshape(-1, 2).T * [[1e-9], [1e-3]]
    assert (np.diff(stamps) > 0).all()
    assert (stamps - printed).min() > -0.01
    # Stamping by the tick would make it a quarter of a second.
    assert np.median(stamps - printed) < 0.1
    assert np.median(np.diff(stamps)) < 0.25


def test_a_fast_meter_keeps_its_energy_in_fewer_rows(build):
    [channel] = build(["true"]).promised
    box = inbox.Inbox([channel], 10**7)
    # 1 kHz for 5 s: 1,100 W for 3 ms of every 10, else 100 W. The mean is 400 W.
    for ms in range(1, 5001):
        box.add(ms * 10**6, {channel: 1100 if ms % 10 < 3 else 100})
    at, watts = np.array([(row.monotonic_ns / 1e9, row.sample[channel]) for row in box.take()]).T
    assert len(at) == 500
    assert (np.diff(at) * (watts[1:] + watts[:-1]) / 2).sum() == pytest.approx(400 * 4.99)
    for second in range(10, 5000):
        box.add(second * 10**9, {channel: 1})
    assert len(box.take()) <= 1000


def test_buffered_output_is_called_out(build):
    source = build(python("while True: os.write(1, b'100\\n' * 50); time.sleep(1.1)"))
    wait_for(lambda: "bursts" in complaint(source), "the complaint")


def test_a_flood_is_held_back(build):
    source = build(["yes", "100"])
    wait_for(lambda: "too fast" in complaint(source), "the complaint")


def test_an_overlong_line_is_dropped_whole(build):
    source = build(python("print(' ' * 10**6 + '7'); print(5); time.sleep(60)"))
    wait_for(lambda: "longer than" in complaint(source), "the complaint")
    assert all(7 not in row.sample.values() for row in source.timed)


def test_a_program_that_exits_is_restarted_ever_later(build, tmp_path):
    starts = tmp_path / "starts"
    code = f"print(time.monotonic(), file=open({str(starts)!r}, 'a'), flush=True)\n"
    # A line that the exit cuts short may have lost digits.
    code += (
        "print(25, end='', flush=True); print('x' * 10**5, file=sys.stderr); sys.exit('no meter')"
    )
    source = build(python(code))
    with pytest.raises(SourceError, match=r"exited with status 1; it left a message"):
        source.read(edge=True)
    wait_for(lambda: starts.read_text().count("\n") >= 3, "two restarts")
    pauses = np.diff(np.loadtxt(starts))
    assert pauses[0] >= 0.5
    assert pauses[1] >= 1


def test_a_silent_program_is_restarted(build, tmp_path, monkeypatch):
    monkeypatch.setattr("joulemesh_agent.sources.command._SHORTEST_SILENCE_S", 0)
    script = '[ -e "$0" ] && echo 9; touch "$0"; sleep 60'
    source = build(["sh", "-c", script, str(tmp_path / "seen")], timeout_s=0.05)
    wait_for(lambda: complaint(source) is not None and source.timed, "the second start's reading")


STUBBORN = """\
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
if sys.argv[2] == "own group":
    os.setpgid(0, 0)
if child := os.fork():
    blocked = len(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    print(os.getpid(), child, blocked, file=open(sys.argv[1], "w"), flush=True)
    print(100)
time.sleep(60)
"""


def report_of(path):
    wait_for(lambda: path.exists() and path.read_text().endswith("\n"), "the program")
    *pids, blocked = map(int, path.read_text().split())
    return pids, blocked


def test_closing_ends_the_program_and_its_children(build, tmp_path):
    source = build([*python(STUBBORN), str(tmp_path / "pids"), ""])
    source.read(edge=True)
    pids, _ = report_of(tmp_path / "pids")
    source.close()
    wait_for(lambda: not any(map(alive, pids)), "their end")


@pytest.mark.parametrize("group", ["", "own group"])
def test_the_program_ends_with_a_killed_run_and_has_no_signal_blocked(tmp_path, group):
    table = {"type": "command", "command": [*python(STUBBORN), str(tmp_path / "pids"), group]}
    config = write_toml(tmp_path / "agent.toml", source=[table])
    job = python("parent = os.getppid()\nwhile os.getppid() == parent > 1: time.sleep(0.05)")
    options = ["--config", config, "--data-dir", tmp_path / "data"]
    run = Daemon(tmp_path / "log", "run", *options, "--", *job)
    try:
        pids, blocked = report_of(tmp_path / "pids")
        assert all(map(alive, pids))
    finally:
        run.stop(signal.SIGKILL)
    wait_for(lambda: not any(map(alive, pids)), "their end")
    assert blocked == 0


def test_a_pulse_between_two_ticks_counts_in_a_run(tmp_path):
    flag, out = tmp_path / "busy", tmp_path / "report.json"
    meter = f"while True: print(1100 if os.path.exists({str(flag)!r}) else 100); time.sleep(0.002)"
    table = {"type": "command", "command": python(meter), "boundary": "wall", "interval_s": 2}
    job = f"time.sleep(0.2); open({str(flag)!r}, 'w'); began = time.monotonic(); time.sleep(0.6)\n"
    job += f"os.remove({str(flag)!r}); print(time.monotonic() - began); time.sleep(0.2)"
    options = ["--config", write_toml(tmp_path / "agent.toml", source=[table]), "--json", out]
    done = joulemesh("run", *options, "--data-dir", tmp_path / "data", "--", *python(job))
    [run] = json.loads(out.read_text())["runs"]
    joules = 100 * run["duration_s"] + 1000 * float(done.stdout)
    assert run["energy"]["total_j"] == pytest.approx(joules, rel=0.15)
    assert run["energy"]["estimated_j"] == 0


def test_sensors_shows_the_reading(tmp_path):
    table = {"type": "command", "command": repeating("212.5"), "boundary": "wall"}
    found = result("sensors", "--config", write_toml(tmp_path / "agent.toml", source=[table]))
    assert [device["power_w"] for device in found["devices"]] == [212.5]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"command": "meter --watts"}, "command: expected `array`"),
        ({"command": [""]}, "a program and its arguments"),
        ({"channels": {"a": {}, "b": {}}}, "give each a feed"),
        ({"channels": {"a": {"units": "W"}}}, "channels.a: unknown key 'units'"),
        ({"boundary": "gpu"}, "needs a part"),
        ({"boundary": "wall", "part": "psu1"}, "use feed"),
        ({"quantity": "work"}, "needs a unit"),
        ({"wrap": 100}, "does not apply to power"),
        ({"roles": {"leaf1": "switch"}}, "not among"),
    ],
)
def test_bad_settings(keys, message):
    with pytest.raises(InputError, match=message):
        sources.build({"type": "command", "command": ["true"], **keys}, "n1")
