"""The IPMI source over LAN, against ipmi_sim."""

import contextlib
import json
import math
import os
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from joulemesh_agent.sources import build
from joulemesh_agent.sources.base import SourceError
from joulemesh_agent.sources.ipmi import lan
from joulemesh_proto.channels import Channel
from peers.hardware.ipmi import PASSWORD, USERNAME, IpmiBmc, Sensor
from peers.needs import program

NO_DCMI = 0xC1


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **more: stack.enter_context(IpmiBmc(*args, **more))


@pytest.fixture
def connect(start):
    with contextlib.ExitStack() as stack:
        yield lambda bmc, **more: stack.enter_context(
            contextlib.closing(build(bmc.source_table(**more), "n1"))
        )


def watts(source):
    return list(source.read(edge=False).values())


def other_sessions(bmc):
    """By ipmitool's Get Session Info, less its own session."""
    login = ["-H", "127.0.0.1", "-p", str(bmc.port), "-U", USERNAME, "-P", PASSWORD]
    command = [program("ipmitool", "ipmitool"), "-I", "lanplus", "-C", "3", *login]
    answer = subprocess.check_output([*command, "raw", "6", "0x3d", "0"], text=True)
    return int(answer.split()[2], 16) - 1


def test_reads_the_current_value(start, connect):
    bmc = start(1234)
    channel = Channel(
        device="n1",
        name="bmc",
        quantity="power",
        kind="instant",
        boundary="dc",
        meter="bmc",
        resolution=1,
        labels=(("via", "bmc"),),
    )
    assert connect(bmc, name="bmc", boundary="dc").read(edge=False) == {channel: 1234}
    assert [channel.boundary for channel in connect(bmc).read(edge=False)] == ["whole"]


def test_follows_a_curve(start, connect):
    bmc = start()
    bmc.set_curve(1000, 500, 600)
    source = connect(bmc)
    before, (value,), after = time.time(), watts(source), time.time()
    ends = [1000 + 500 * math.sin(2 * math.pi * t / 600) for t in (before, after)]
    assert min(ends) - 1 <= value <= max(ends) + 1


def test_keeps_one_session_and_closes_it(start, connect):
    bmc = start()
    source = connect(bmc)
    for value in range(100, 300):  # Sequence numbers wrap at 64.
        bmc.set_watts(value)
        assert watts(source) == [value]
    assert other_sessions(bmc) == 1
    source.close()
    assert other_sessions(bmc) == 0


@pytest.mark.parametrize("sentinel", [0, 65535])
@pytest.mark.parametrize("active", [True, False])
def test_a_sentinel_is_no_reading_and_changes_no_meter(start, connect, sentinel, active):
    bmc = start(400, sensors=[Sensor("System Level", 99)])
    source = connect(bmc)
    (channel,) = source.read(edge=False)
    bmc.set_watts(sentinel, active=active)
    assert source.read(edge=False) == {channel: None}
    assert str(sentinel) in source.problem
    bmc.set_watts(410)
    assert source.read(edge=False) == {channel: 410}
    assert not source.problem


def test_a_deactivated_meter_keeps_its_caveat(start, connect):
    bmc = start(360, active=False)
    source = connect(bmc)
    ((channel, value),) = source.read(edge=False).items()
    assert value == 360
    assert "deactivated" in channel.label("caveat")
    bmc.set_watts(361)
    assert source.read(edge=False) == {channel: 361}


def test_a_passing_code_fails_that_read_only(start, connect):
    bmc = start(code=0xFF, sensors=[Sensor("System Level", 99)])
    source = connect(bmc)
    for failures in (1, 5):
        bmc.set_watts(400, code=0xFF)
        for _ in range(failures):
            with pytest.raises(SourceError, match="0xff"):
                watts(source)
        bmc.set_watts(400)
        assert watts(source) == [400]


def test_logs_in_again_after_a_restart(start, connect):
    bmc = start(400)
    source = connect(bmc, timeout_s=0.5)
    watts(source)
    bmc.stop()
    bmc.start()
    with pytest.raises(SourceError, match="no answer"):
        watts(source)
    assert watts(source) == [400]
    bmc.stop()
    with pytest.raises(SourceError, match=f"cannot reach the BMC at 127.0.0.1 port {bmc.port}"):
        watts(source)
    bmc.start()
    assert watts(source) == [400]


def test_an_idle_session_is_replaced_without_a_failed_read(start, connect, monkeypatch):
    bmc = start(400)
    source = connect(bmc)
    watts(source)
    bmc.stop()
    bmc.start()
    monkeypatch.setattr(lan, "IDLE_S", 0)
    assert watts(source) == [400]


def test_a_late_answer_is_not_taken_for_the_next(start, connect):
    bmc = start(400)
    source = connect(bmc, timeout_s=0.5)
    watts(source)
    bmc.hang()
    with pytest.raises(SourceError, match="no answer"):
        watts(source)
    bmc.resume()
    assert other_sessions(bmc) == 0
    bmc.set_watts(500)
    assert watts(source) == [500]


@contextlib.contextmanager
def lossy_relay(port, lost):
    """Passes datagrams to and from `port`, but not the requests whose numbers are in `lost`."""
    done = threading.Event()

    def relay(front):
        count, client = 0, None
        while not done.is_set():
            if select.select([front], [], [], 0.02)[0]:
                packet, sender = front.recvfrom(3000)
                if sender[1] == port:
                    front.sendto(packet, client)
                    continue
                count, client = count + 1, sender
                if count not in lost:
                    front.sendto(packet, ("127.0.0.1", port))

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as front, ThreadPoolExecutor() as pool:
        front.bind(("127.0.0.1", 0))
        pool.submit(relay, front)
        try:
            yield front.getsockname()[1]
        finally:
            done.set()


@pytest.mark.parametrize("lost", range(1, 9))
def test_a_lost_packet_is_sent_again(start, connect, monkeypatch, lost):
    monkeypatch.setattr(lan, "RESEND_S", 0.1)
    bmc = start(400)
    with lossy_relay(bmc.port, {lost}) as port:
        source = connect(bmc, port=port)
        assert watts(source) + watts(source) == [400, 400]


def test_hung_bmcs_hold_up_no_other(start, connect):
    hung, *healthy = (start(100 * n) for n in range(1, 6))
    in_session, logging_in = connect(hung, timeout_s=100), connect(hung, timeout_s=100)
    watts(in_session)
    hung.hang()
    sources = [connect(bmc, timeout_s=60) for bmc in healthy for _ in range(8)]
    with ThreadPoolExecutor(len(sources) + 2) as pool:
        waiting = [pool.submit(watts, source) for source in (in_session, logging_in)]
        try:
            seen = list(pool.map(lambda source: {watts(source)[0] for _ in range(20)}, sources))
            assert not any(future.done() for future in waiting)
        finally:
            hung.resume()
        assert seen == [{100 * n} for n in range(2, 6) for _ in range(8)]
        assert [future.result() for future in waiting] == [[100], [100]]


def test_a_hung_bmc_holds_up_neither_close_nor_exit(start):
    bmc = start()
    script = """if True:
        import json, sys, threading
        from joulemesh_agent.sources import build
        closed, stuck = (build(json.loads(sys.argv[1]), "n1") for _ in range(2))
        closed.read(edge=False), stuck.read(edge=False)
        print(threading.active_count(), flush=True)
        input()
        threading.Thread(target=stuck.read, kwargs={"edge": False}, daemon=True).start()
        closed.close()
    """
    command = [sys.executable, "-c", script, json.dumps(bmc.source_table(timeout_s=1000))]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    try:
        assert child.stdout.readline() == "1\n"
        bmc.hang()
        child.communicate("\n", timeout=60)
        assert child.returncode == 0
    finally:
        child.kill()


def test_a_wrong_password_is_not_shown_or_tried_at_every_tick(start, connect, monkeypatch):
    bmc = start()
    monkeypatch.setenv("BMC_PASSWORD", "not-this-one")
    source = connect(bmc, password_file=None, password_env="BMC_PASSWORD")
    for _ in range(2):
        with pytest.raises(SourceError, match="refused the login") as error:
            watts(source)
        assert "not-this-one" not in str(error.value)
        bmc.stop()  # A second attempt would fail in another way.


def test_failures_leak_no_sockets(start, connect):
    bmc = start()
    source = connect(bmc)
    bmc.stop()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        with pytest.raises(SourceError):
            watts(source)
    assert len(os.listdir("/proc/self/fd")) <= before


SUPPLIES = [
    Sensor("Inlet Temp", 25, unit=1),
    Sensor("CPU Total Power", 90),
    Sensor("PS1 Power Out", 30, m=4, entity=10),
    Sensor("PS1 Power In", 33, m=4, entity=10),
    Sensor("PS2 Power In", 55, m=300, b=-5, b_exp=2, r_exp=-2, entity=10),
]


@pytest.fixture(params=["own", "ipmitool", "freeipmi"])
def client(request, monkeypatch, tmp_path):
    """Settings for each way to a BMC. The two tools decode the records independently of us."""
    # As in conda-forge's Python, which is built for an old C library.
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if request.param == "ipmitool":
        program("ipmitool", "ipmitool")
        return {"tool": "ipmitool", "cipher_suite": 3}
    if request.param == "freeipmi":
        # Keeps FreeIPMI's cache of sensor records out of the user's home folder.
        real = program("ipmi-sensors", "freeipmi-tools")
        wrapper = tmp_path / "ipmi-sensors"
        wrapper.write_text(f'#!/bin/sh\nexec {real} --sdr-cache-directory={tmp_path} "$@"\n')
        wrapper.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        return {"tool": "freeipmi", "workarounds": ["opensesspriv"]}
    return {}


@pytest.mark.parametrize("active", [True, False])
def test_every_client_reads_dcmi(start, connect, client, active):
    ((channel, value),) = connect(start(777, active=active), **client).read(edge=False).items()
    assert value == 777
    assert (channel.label("caveat") is None) == active


@pytest.mark.parametrize("dcmi", [{"code": NO_DCMI}, {"watts": 0}, {"watts": 65535}])
def test_supply_inputs_are_feeds_of_one_meter(start, connect, client, dcmi):
    source = connect(start(**dcmi, sensors=SUPPLIES), **client)
    for _ in range(2):
        sample = source.read(edge=False)
        feeds = {channel.feed: value for channel, value in sample.items()}
        assert feeds == {"PS1 Power In": 132, "PS2 Power In": 160}
        assert {(channel.meter, channel.boundary) for channel in sample} == {("ipmi", "wall")}


def test_dcmi_that_always_fails_gives_way_to_a_system_sensor(start, connect, client):
    system = Sensor("Pwr Consumption", -10, m=14, b=42, b_exp=1, signed=True)
    source = connect(start(code=0xFF, sensors=[*SUPPLIES, system]), **client)
    for _ in range(2):
        with pytest.raises(SourceError):
            watts(source)
    ((channel, value),) = source.read(edge=False).items()
    assert (channel.name, channel.boundary, value) == ("ipmi", "whole", 280)


def test_parts_never_pass_as_the_whole(start, connect, client):
    with pytest.raises(SourceError, match=r"'PS1 Power Out'.*name it with `sensor`"):
        watts(connect(start(code=NO_DCMI, sensors=SUPPLIES[:3]), **client))


def test_sensor_overrides_dcmi(start, connect, client):
    bmc = start(400, sensors=SUPPLIES)
    assert watts(connect(bmc, sensor="PS1 Power Out", **client)) == [120]
    with pytest.raises(SourceError, match="did you mean 'PS1 Power In'"):
        watts(connect(bmc, sensor="PS1 Pwr In", **client))


@pytest.mark.parametrize("raw", [0, 255, None])
def test_a_dead_system_sensor_gives_way_to_the_supplies(start, connect, raw):
    bmc = start(code=NO_DCMI, sensors=[Sensor("System Level", raw), *SUPPLIES])
    assert watts(connect(bmc)) == [132, 160]
