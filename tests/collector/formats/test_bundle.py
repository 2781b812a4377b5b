"""A bundle gives the report that its run gave, and a damaged one gives none."""

import gzip
import hashlib
import io
import json
import struct
import zlib
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from joulemesh.backend.local import LocalBackend
from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.formats import bundle
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import BenchmarkFacts, Facts
from joulemesh_collector.model.trace import DeviceClock
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_collector.pipeline.runs.importing import ImportBacklog
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1.runs_pb2 import GetReportRequest
from peers.builders.recordings import (
    counter,
    every,
    gpu,
    ns,
    phase,
    power,
    recording,
    system,
    trace,
)

HEAD = struct.Struct("<15sHQ")


@pytest.fixture
def live():
    """With all that only a live run has, and a switch that the run has half of."""
    traces = [
        trace(power("a", meter="bmc", feed="a"), lambda t: 500 + 90 * np.sin(t), source="bmc"),
        trace(power("b", meter="bmc", feed="b"), 0, [], source="bmc"),
        trace(gpu(0, counts=True), lambda t: 100 * (t + 5), source="nvml", simulated=True),
        trace(power(device="n2"), 700, np.r_[every(1, -5, 30), every(1, 60, 105)]),
        trace(counter(device="leaf", resolution=3600), lambda t: 3600 * ((t + 5) // 9)),
    ]
    run = recording(
        *traces,
        devices=("n1", "n2"),
        facts=Facts(benchmark=BenchmarkFacts(suite="fio", zoneless=True)),
        roles={"leaf": "switch"},
        phases=(phase("eval", (50, 60), (70, 80)), phase("performance", (0, 100), tokens=5e6)),
        system=system({"name": "leaf", "role": "switch", "serves": "n[1-4]"}, pue=1.2),
    )
    return replace(
        run,
        clocks={"n1": DeviceClock(2.5, 0.001), "n2": DeviceClock(None, None)},
        findings=[Finding("lost_batches", "error", "Some were lost.", "n2")],
        complete=False,
        wall_shift_ns=7_123_456_789,
    )


def document(report):
    return json.loads(report.to_json().decode().replace(f'"{report.runs[0].id}"', '"ID"'))


def saved(folder, data, name="job.joulemesh"):
    (folder / name).write_bytes(data)
    return FileRequest(folder / name)


def rewritten(data, change, extra=b""):
    """With a sound checksum, as another program might write it."""
    magic, version, length = HEAD.unpack_from(data)
    body = zlib.decompress(data[HEAD.size : -32])
    change(told := json.loads(body[:length]))
    text = json.dumps(told).encode()
    content = HEAD.pack(magic, version, len(text)) + zlib.compress(text + body[length:] + extra)
    return content + hashlib.sha256(content).digest()


@pytest.mark.parametrize(("name", "pack"), [("renamed.txt", bytes), ("b.gz", gzip.compress)])
def test_analyze_gives_the_same_report(live, tmp_path, name, pack):
    for request in saved(tmp_path, pack(bundle.encode(live)), name), FileRequest(tmp_path):
        assert document(build_report(load(request))) == document(build_report([live]))


def test_it_is_read_device_by_device_in_any_order(live):
    for order in (list, reversed):
        streamed = bundle.streamed(io.BytesIO(bundle.encode(live)), "it")
        for device in order(streamed.devices):
            written = [each for each in live.traces if each.channel.device == device]
            assert [(t.channel, t.values.tolist()) for t in streamed.traces_of(device)] == [
                (t.channel, t.values.tolist()) for t in written
            ]
    assert {each.channel.device for each in live.traces} <= set(streamed.devices)


def test_import_gives_the_same_report(live, tmp_path):
    (read,) = load(saved(tmp_path, bundle.encode(live)))
    with closing(LocalBackend(tmp_path / "store")) as backend:
        backend.deliver(ImportBacklog(read))
        assert document(backend.report(GetReportRequest())) == document(build_report([live]))
        assert not backend.report(GetReportRequest(last_s=10)).runs[0].complete


def test_a_file_beyond_any_bundle_is_refused_unread(live, tmp_path):
    with (path := tmp_path / "huge.joulemesh").open("wb") as file:
        file.write(bundle.encode(live))
        file.truncate(1 << 40)
    with pytest.raises(InputError, match="more than any bundle"):
        bundle.read(path)


def test_a_window_is_in_unix_time(tmp_path):
    shifted = replace(recording(trace(power(), lambda t: 100 + t)), wall_shift_ns=50 * 10**9)
    request = replace(saved(tmp_path, bundle.encode(shifted)), start_ns=ns(50), end_ns=ns(60))
    assert build_report(load(request)).runs[0].energy.total_j == pytest.approx(1050)


def test_a_copy_counts_once_and_two_versions_are_refused(live, tmp_path):
    for name in "ab":
        saved(tmp_path, bundle.encode(live), name)
    assert len(load(FileRequest(tmp_path))) == 1
    saved(tmp_path, bundle.encode(replace(live, complete=True)), "c")
    with pytest.raises(InputError, match="differing bundles of one run"):
        load(FileRequest(tmp_path))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:-1], "checksum"),
        (lambda data: data[:20], "cut off"),
        (lambda data: b"", "is empty"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "checksum"),
        (lambda data: data.replace(b"\r\n", b"\n"), "text mode"),
        (lambda data: data[:15] + b"\2\0" + data[17:], "version 2.*upgrade"),
        (lambda data: rewritten(data, dict, bytes(20_000_000)), "does not end where"),
        (lambda data: rewritten(data, lambda d: d["traces"][0].update(readings=10**8)), "less"),
        (
            lambda data: rewritten(data, lambda d: d["traces"][0].update(readings=10**12)),
            "announces",
        ),
        (lambda data: rewritten(data, lambda d: d["run"].update(phases=[])), "performance phase"),
        (lambda data: rewritten(data, lambda d: d.pop("complete")), "complete"),
    ],
)
def test_damage_is_refused(live, tmp_path, spoil, words):
    with pytest.raises(InputError, match=f"job.joulemesh .*{words}"):
        load(saved(tmp_path, spoil(bundle.encode(live))))
