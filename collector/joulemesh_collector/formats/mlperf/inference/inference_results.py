"""MLPerf Inference results as recordings: a run for each performance test, with its spl.txt."""

import hashlib
import os
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from datetime import tzinfo
from pathlib import Path

import numpy as np

from joulemesh_collector.formats import stamps, text
from joulemesh_collector.formats.mlperf import submission
from joulemesh_collector.formats.mlperf.inference import inference_layout as layout
from joulemesh_collector.formats.mlperf.inference import loadgen
from joulemesh_collector.formats.mlperf.inference.loadgen import DetailLog, NoPerformanceError
from joulemesh_collector.formats.mlperf.inference.power_session import Session
from joulemesh_collector.formats.power import ptdaemon
from joulemesh_collector.model import progress
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.run import PERFORMANCE, BenchmarkFacts, Facts, Phase, Run, Window
from joulemesh_collector.model.trace import Floats, Recording, Stamps, Trace
from joulemesh_proto.errors import InputError

NAME = "an MLPerf Inference result or LoadGen's detail log"
DEVICE = "sut"
"""The system under test, all of which the analyzer meters."""

_TOKEN_RATES = (
    "result_tokens_per_second",
    "result_completed_tokens_per_second",
    "result_inferred_tokens_per_second",
    "result_inferred_completed_tokens_per_second",
)


@dataclass(frozen=True)
class _Test:
    path: Path
    log: DetailLog
    power: ptdaemon.Readings | None


def recognizes(path: Path) -> bool:
    return any(layout.detail_logs(path))


def read(path: Path, zone: tzinfo | None) -> list[Recording]:
    """The performance runs at or below `path`. One that cannot be read is named in a finding."""
    tests, others, faults = [], [], []
    for log in progress.steps("Reading runs", list(layout.detail_logs(path))):
        try:
            tests.append(_performance_test(log))
        except NoPerformanceError as error:
            others.append(error)
        except InputError as error:
            faults.append(error)
    if not tests:
        lacking = InputError(f"{path} holds no LoadGen detail log; name a folder that does")
        raise [*faults, *others, lacking][0]
    skipped = [Finding("mlperf_skipped_log", "warning", f"Left out: {each}.") for each in faults]
    tests = [same[0] for same in grouped(tests, _identity).values()]
    names = _names([test.path for test in tests])
    return [
        _recording(test, name, tests, zone, skipped if test is tests[0] else [])
        for test, name in zip(tests, names, strict=True)
    ]


def _performance_test(path: Path) -> _Test:
    filed_as_ranging = layout.folder_of(path).name.lower() == layout.RANGING
    if filed_as_ranging or ((test := _test(path)).power and test.power.ranging):
        raise NoPerformanceError(
            f"{path} is of a ranging run, which only sets the analyzer's range; name the testing"
            " run's folder, such as run_1"
        )
    return test


def _test(path: Path) -> _Test:
    log, spl = loadgen.parse(text.read_text(path), path), layout.power_log(path)
    power = ptdaemon.readings(text.read_text(spl), spl, near_ns=log.window[0]) if spl else None
    return _Test(path, log, power)


def _identity(test: _Test) -> Hashable:
    """Equal for copies. Submitters also file one run under several benchmarks or scenarios."""
    place = layout.scenario_folder(test.path) or layout.result_folder(test.path).parent
    return place, test.log.window, test.power is None


def _names(logs: list[Path]) -> list[str]:
    """Each run's folder, with as much of the path as tells them apart."""
    folders = [layout.folder_of(log) for log in logs]
    if len(logs) == 1:
        return [folders[0].name or text.stem(logs[0])]
    places = [
        folder / text.stem(log) if folders.count(folder) > 1 else folder
        for folder, log in zip(folders, logs, strict=True)
    ]
    common = Path(os.path.commonpath(places))
    return [
        place.relative_to(common).as_posix() if place != common else place.name for place in places
    ]


def _recording(
    test: _Test, name: str, tests: list[_Test], zone: tzinfo | None, skipped: list[Finding]
) -> Recording:
    log, power = test.log, test.power
    session = Session(layout.folder_of(test.path).parent / "power")
    client_ns, server_ns = _shifts(test, session)
    edges = _placed(np.array(log.window, np.int64), client_ns, zone, test.path)
    window = int(edges[0]), int(edges[1])
    figures, findings = _performance(test), [*log.findings, *skipped]
    traces: list[Trace] = []
    if power is not None:
        at = _placed(power.clock_ns, server_ns, zone, test.path.with_name("spl.txt"))
        spl = power.placed_at(at, DEVICE, "spl.txt")
        traces += spl.traces
        findings += spl.findings
        watts = _inside(at, power.watts, window)
        figures |= {
            "testing_mean_w": _positive_mean(watts),
            "readings": len(watts),
            "non_positive_readings": int(np.count_nonzero(~(watts > 0))),
            "ranging_mean_w": _ranging_mean_w(test.path, (server_ns or 0) - (client_ns or 0)),
            "analyzer": session.analyzer(),
            "ntp_offset_ms": session.ntp_offset_ms(),
            "phase_skew_ms": session.phase_skew_ms(),
        }
    folder = layout.result_folder(test.path)
    repeats = [each.log.window for each in tests if layout.result_folder(each.path) == folder]
    facts = BenchmarkFacts(
        suite="inference",
        result_set=_digest(repeats),
        result_set_size=len(repeats),
        hosts=None if power else layout.hosts(test.path),
        zoneless=client_ns is None,
        figures={key: value for key, value in figures.items() if value is not None},
    )
    run = Run(
        id=_digest([name, window, figures]),
        name=name,
        devices=(DEVICE,) if power else (),
        phases=(Phase(PERFORMANCE, (window,), log.work()),),
        facts=Facts(
            benchmark=facts,
            findings=tuple(findings),
            submitted=submission.submitted(test.path.parent),
        ),
    )
    return Recording(run, traces, dict.fromkeys(run.devices, "node"))


def _shifts(test: _Test, session: Session) -> tuple[int | None, int | None]:
    """What makes Unix times of the client's stamps and of the server's, where that is known."""
    if test.log.utc:
        return 0, 0
    client = session.to_unix_ns("client", test.log.window[1])
    if test.power is None or test.log.version >= (1, 1) or test.power.zoned:
        return client, 0
    server = session.to_unix_ns("server", int(test.power.clock_ns.max()))
    return server if client is None else client, client if server is None else server


def _placed(clock_ns: Stamps, shift_ns: int | None, zone: tzinfo | None, path: Path) -> Stamps:
    return stamps.placed(clock_ns, zone, path) if shift_ns is None else clock_ns + shift_ns


def _performance(test: _Test) -> dict[str, float | int | str | None]:
    log, filed = test.log, layout.scenario_folder(test.path)
    scenario = loadgen.SCENARIOS[filed.name.lower()] if filed else log.scenario
    throughput, key = _throughput(log, scenario)
    return {
        "benchmark": filed.parent.name if filed else None,
        "scenario": scenario,
        "log_scenario": log.scenario,
        "result_valid": int(log.valid),
        "queries": log.queries(),
        "samples_per_query": log.number("generated_samples_per_query"),
        "throughput": throughput,
        "throughput_key": key,
    }


def _throughput(log: DetailLog, scenario: str) -> tuple[float | None, str | None]:
    """The rate that MLPerf scores, with its key in the log."""
    if scenario in ("SingleStream", "MultiStream"):
        return None, None
    if log.scenario == "MultiStream":
        key = "result_mean_query_latency_ns"
        size, latency_ns = log.number("generated_samples_per_query"), log.number(key)
        return (size * 1e9 / latency_ns, key) if size and latency_ns else (None, None)
    server = "scheduled" if log.version < (4, 1) else "completed"
    keys = [*_TOKEN_RATES, "result_samples_per_second", f"result_{server}_samples_per_sec"]
    if log.scenario == "SingleStream":
        keys = ["result_qps_without_loadgen_overhead"]
    return next(((rate, key) for key in keys if (rate := log.number(key))), (None, None))


def _ranging_mean_w(testing: Path, to_client_ns: int) -> float | None:
    with suppress(InputError):
        if (path := layout.ranging_log(testing)) and (ranging := _test(path)).power:
            at = ranging.power.clock_ns + to_client_ns
            return _positive_mean(_inside(at, ranging.power.watts, ranging.log.window))
    return None


def _inside(at: Stamps, watts: Floats, window: Window) -> Floats:
    return watts[(at > window[0]) & (at < window[1])]


def _positive_mean(watts: Floats) -> float | None:
    return float(watts[watts > 0].mean()) if (watts > 0).any() else None


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]
