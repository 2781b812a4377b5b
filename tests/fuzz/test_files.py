"""Whatever a file holds, it gives one clear refusal or a finite report."""

import gzip
import hashlib
import io
import json
import struct
import tempfile
import zipfile
import zlib
from contextlib import suppress
from datetime import UTC
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulemesh_agent.config import load_config as load_agent
from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.formats import bundle, log_formats, power_formats, text
from joulemesh_collector.formats.power.tools import gpu_monitors
from joulemesh_collector.model.membership import membership
from joulemesh_collector.model.system import load_system
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_collector.render.text import print_report
from joulemesh_collector.service.auth.access import Access
from joulemesh_collector.service.config import CollectorConfig
from joulemesh_collector.service.config import load_config as load_collector
from joulemesh_proto import limits, nodeset
from joulemesh_proto.errors import InputError
from peers.builders import recordings, result_files, tool_logs, training_logs
from peers.fuzzing import assert_finite, mutated, mutations, no_hang, seeded

NOON = 1_748_779_200  # 2025-06-01T12:00:00Z
SECONDS = range(6)
TABLE = [("time", "power (W)", "energy (Wh)")] + [
    (f"2025-06-01 12:00:0{at}", 3600.5 + at, 10 + at) for at in SECONDS
]
SPL = "".join(
    f"Time,06-01-2025 12:00:0{at}.000,Watts,100.5,Volts,230,Amps,1,PF,1,Mark,a_testing\n"
    for at in SECONDS
)
LOADGEN = {
    "loadgen_version": "5.1.0 @ 0123456789",
    "test_datetime": "2025-06-01T12:00:00Z",
    "effective_scenario": "SingleStream",
    "effective_test_mode": "PerformanceOnly",
    "generated_query_count": 9999,
    "generated_samples_per_query": 1,
    "power_begin": "06-01-2025 12:00:01.000",
    "power_end": "06-01-2025 12:00:04.000",
    "result_validity": "VALID",
    "result_query_count": 500,
    "result_qps_with_loadgen_overhead": 40.0,
}
HPL = """\
HPLinpack 2.3  --  High-Performance Linpack benchmark
T/V                N    NB     P     Q               Time                 Gflops
WR11C2R4       30000   256     2     2               4.00             4.5003e+03
HPL_pdgesv() start time Sun Jun  1 12:00:00 2025
HPL_pdgesv() end time   Sun Jun  1 12:00:04 2025
||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)=   2.1e-03 ...... PASSED
"""
SYSTEM = """\
pue = 1.15
[[device]]
name = "n[01-04]"
conversion_eff = 0.94
[[device]]
name = "rack1"
contains = "n[01-02],leaf"
[[device]]
name = "leaf"
role = "switch"
declared_w = 1720
serves = ["n01", "n03"]
ssds = 2
"""


def workbook():
    openpyxl = pytest.importorskip("openpyxl")
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in TABLE:
        book.active.append(row)
    book.save(file)
    with zipfile.ZipFile(file) as archive:
        # Its properties hold the time of writing, which would make each test run differ.
        return {n: archive.read(n) for n in archive.namelist() if not n.startswith("docProps")}


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return {"n1.xlsx": file.getvalue()}


def bundle_parts():
    trace = recordings.trace(recordings.power(), lambda at: 100 + at, recordings.every(1, 0, 5))
    data = bundle.encode(recordings.recording(trace, window=(0, 5), work={"tokens": 5}))
    body, (length,) = zlib.decompress(data[25:-32]), struct.unpack_from("<Q", data, 17)
    return {"description": body[:length], "readings": body[length:]}


def bundled(parts):
    """With a sound checksum, which would otherwise stop every mutation."""
    head = b"\x89joulemesh\0\r\n\x1a\n" + struct.pack("<HQ", 1, len(parts["description"]))
    content = head + zlib.compress(parts["description"] + parts["readings"])
    return {"run.joulemesh": content + hashlib.sha256(content).digest()}


def storage():
    epochs = {"1": {"start": "2025-06-01T12:00:00", "block1": {}, "end": "2025-06-01T12:00:04"}}
    metric = {
        "train_throughput_samples_per_second": [10.0],
        "train_throughput_mean_samples_per_second": 10.0,
        "train_io_mean_MB_per_second": 10.0,
    }
    summary = {"num_accelerators": 2, "num_hosts": 1, "metric": metric}
    summary |= {"num_files_train": 1000, "num_samples_per_file": 1}
    return {"summary.json": json.dumps(summary), "0_per_epoch_stats.json": json.dumps(epochs)}


def fio():
    side = {"io_bytes": 1 << 30, "io_kbytes": 1 << 20, "runtime": 4000}
    job = {
        "jobname": "a",
        "groupid": 0,
        "job options": {"ramp_time": "1s"},
        "job_start": NOON * 1000,
    }
    jobs = [job | {"read": side, "write": side}]
    report = {"fio version": "fio-3.36", "timestamp_ms": NOON * 1000 + 5000, "jobs": jobs}
    return {"fio.json": json.dumps(report, indent=1)}


def prometheus():
    series = [
        {
            "metric": {"__name__": name, "instance": "n1:9100", "gpu": "0", "UUID": "GPU-1"},
            "values": [[NOON + at, str(100 + at)] for at in SECONDS],
        }
        for name in ("ipmi_dcmi_power_consumption_watts", "DCGM_FI_DEV_POWER_USAGE")
    ]
    answer = {"status": "success", "data": {"resultType": "matrix", "result": series}}
    return {"n1.json": json.dumps(answer)}


def written(write):
    """The files that `write` puts into a folder."""
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name))
        files = (file for file in sorted(folder.rglob("*")) if file.is_file())
        return {str(file.relative_to(folder)): file.read_text() for file in files}


def storage_v3(folder):
    result_files.kv_cache(folder / "kv", NOON, [(1, 0, 0, 5)], timed_s=4)
    result_files.vector_database(folder / "vdb", NOON)


SAMPLES = {
    "inference_results": lambda: {
        "mlperf_log_detail.txt": "".join(
            f":::MLLOG {json.dumps({'key': key, 'value': value, 'time_ms': 1000})}\n"
            for key, value in LOADGEN.items()
        ),
        "spl.txt": SPL,
    },
    "training_results": lambda: {
        "result_0.txt": training_logs.result_log(4),
        "power/result_0/node_0.txt": training_logs.power_log(end=5, conversion_eff=0.9),
        "power/result_0/sw_0.txt": training_logs.switch_estimate(500),
    },
    "storage_results": lambda: storage() | written(storage_v3),
    "endpoints": lambda: written(
        lambda to: result_files.endpoints(to, 4, 5, test_started_at=NOON * 10**9)
    ),
    "aiperf": lambda: written(lambda to: result_files.aiperf(to, NOON)),
    "guidellm": lambda: written(
        lambda to: result_files.guidellm(to / "a.json", NOON, [({"rate": 1}, 9), ({}, 5)], 2)
    ),
    "fio": fio,
    "vllm": lambda: {
        "vllm.json": '{"date": "20250601-120004", "num_prompts": 8, "duration": 4.0,'
        ' "completed": 8, "total_input_tokens": 800, "total_output_tokens": 100}'
    },
    "hpl": lambda: {"HPL.out": HPL},
    "bundle": bundle_parts,
    "power_log": lambda: {"n1.txt": training_logs.power_log(end=5, conversion_eff=0.9)},
    "prometheus": prometheus,
    "dcmi": lambda: {
        "n1.log": "".join(
            f"2025-06-01T12:00:0{at}Z\n    Instantaneous power reading:      20{at} Watts\n"
            f"    IPMI timestamp:          Sun Jun  1 12:00:0{at} 2025\n"
            "    Power reading state is:  activated\n\n"
            for at in SECONDS
        )
    },
    "ptdaemon": lambda: {"n1.txt": SPL},
    "nvidia_smi": lambda: {
        "n1.csv": "timestamp, index, power.draw [W], utilization.gpu [%]\n"
        + "".join(f"2025/06/01 12:00:0{at}.000, 0, 30{at}.50 W, 90 %\n" for at in SECONDS)
    },
    "workbook": workbook,
    "csv_file": lambda: {"n1.csv": "".join(",".join(map(str, row)) + "\n" for row in TABLE)},
}
TOOLS = {
    gpu_monitors.NVIDIA_DMON.NAME: tool_logs.GPU_LOGS["dmon -o DT"],
    gpu_monitors.DCGMI_DMON.NAME: tool_logs.GPU_LOGS["dcgmi through ts, with MIG"],
    gpu_monitors.AMD_SMI.NAME: tool_logs.GPU_LOGS["amd-smi metric"],
    gpu_monitors.ROCM_SMI.NAME: tool_logs.GPU_LOGS["rocm-smi 5 before date"],
    gpu_monitors.XPU_SMI.NAME: tool_logs.GPU_LOGS["xpu-smi's tiles"],
    "turbostat": tool_logs.RAPL_LOGS["turbostat"],
    "perf": tool_logs.RAPL_LOGS["perf"],
    "ipmi_sensors": tool_logs.BMC_LOGS["sdr"],
    "zeus": tool_logs.ZEUS,
    "codecarbon": tool_logs.CODECARBON,
    "export": tool_logs.EXPORT,
}
SAMPLES |= {name: lambda log=log: {"n1.log": log} for name, log in TOOLS.items()}
PACKERS = {"workbook": zipped, "bundle": bundled}
METERED_APART = ("storage_results", "fio", "vllm", "hpl", "endpoints", "aiperf", "guidellm")


def short_name(module):
    return getattr(module, "__name__", module.NAME).rpartition(".")[2]


def analyzed(folder, module, parts):
    files = PACKERS.get(short_name(module), dict)(parts)
    for name, content in files.items():
        (folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "in" / name).write_bytes(content)
    path = folder / "in" / (next(iter(files)) if len(files) == 1 else "")
    (folder / "meter.txt").write_text(SPL)
    power = [("n1", folder / "meter.txt")] * (short_name(module) in METERED_APART)
    report = build_report(load(FileRequest(path, power, zones={"": UTC}, date_order="mdy")))
    assert_finite(report)
    report.to_json()
    print_report(report, io.TextIOWrapper(io.BytesIO(), "utf-8"))
    return path, report


@pytest.mark.parametrize("module", log_formats.FORMATS + power_formats.FORMATS, ids=short_name)
def test_a_damaged_file_gives_a_refusal_or_a_finite_report(tmp_path, module):
    assert short_name(module) in SAMPLES, "add a small valid sample of this format"
    sample = SAMPLES[short_name(module)]()
    sample = {k: v.encode() if isinstance(v, str) else v for k, v in sample.items()}
    path, report = analyzed(tmp_path, module, sample)
    assert report.runs[0].energy.total_j > 0
    if module in log_formats.FORMATS:
        assert log_formats.recognize(path) is module
    else:
        assert power_formats.recognize(text.read_head(path)) is module

    @seeded(12)
    @given(st.sampled_from(sorted(sample, key=lambda name: "sheet" not in name)), mutations)
    def damaged(name, steps):
        with no_hang(), suppress(InputError):
            analyzed(tmp_path, module, sample | {name: mutated(sample[name], steps)})

    damaged()


@seeded(30)
@given(st.sampled_from([gzip.compress(SPL.encode(), mtime=0), SPL.encode("utf-16")]), mutations)
def test_damaged_packing_or_encoding_gives_a_refusal_or_text(tmp_path, sample, steps):
    (path := tmp_path / "spl.txt").write_bytes(mutated(sample, steps))
    with no_hang(), suppress(InputError):
        assert text.read_text(path).encode().strip()


CALIBRATION = """\
{"schema": "joulemesh.calibration/1", "verdict": "pass", "accuracy": 0.03, "device": "n01",
 "meter": "bmc", "reference": "analyzer", "reference_accuracy": 0.01, "tolerance": 0.05,
 "simulated": false, "loads": [], "notes": []}
"""
IDENTITIES = f"""\
{{"identities": [
  {{"name": "n01", "role": "agent", "devices": "n[01-04]", "common_name": "n01.example"}},
  {{"name": "ci", "role": "operator", "token_sha256": ["{"ab" * 32}"]}}]}}
"""


def citing(path):
    system = path.with_name("citing.toml")
    system.write_text(f'[[device]]\nname = "n01"\ncalibration = "{path.name}"\n')
    return load_system(system)


SETTINGS = {
    "calibration": (CALIBRATION, citing),
    "identities": (IDENTITIES, lambda p: Access(CollectorConfig(identities_file=str(p))).required),
    "system": (SYSTEM, lambda path: membership(("n01", "n02"), load_system(path))),
    "collector": ('listen = "127.0.0.1:1"\nupkeep_s = 2.5\ninsecure = false\n', load_collector),
    "agent": (
        'node = "n01"\ncollector = ["127.0.0.1:1"]\nbatch_s = 2.5\nspool_max_mb = 10\n',
        load_agent,
    ),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_damaged_settings_give_a_refusal_or_finite_values(tmp_path, kind):
    (sample, read), path = SETTINGS[kind], tmp_path / "settings.toml"
    path.write_text(sample)
    assert read(path)

    @seeded(30)
    @given(mutations)
    def damaged(steps):
        path.write_bytes(mutated(sample.encode(), steps))
        with no_hang(), suppress(InputError):
            assert_finite(read(path))

    damaged()


@seeded(100)
@given(
    st.lists(st.sampled_from([*"n[]-,/!&^@%* 019", "[1-3]", "[08-11/2]", "9" * 12])).map("".join)
)
def test_any_node_set_is_refused_or_folds_and_stays_within_the_limit(nodes):
    with no_hang(), suppress(InputError):
        names = nodeset.expand(nodes)
        assert len(names) <= limits.NODES_PER_SET
        assert bool(nodeset.fold(names)) == bool(names)
