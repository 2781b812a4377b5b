"""AIPerf's summary, `profile_export_aiperf.json`, and the manifest of its phases."""

import os
import re
from collections.abc import Iterator
from datetime import UTC, tzinfo
from pathlib import Path

from joulemesh_collector.formats import json_documents, log_search, stamps
from joulemesh_collector.formats.benchmarks import serving
from joulemesh_collector.formats.benchmarks.logged import Saved
from joulemesh_collector.formats.json_documents import Document, count, inner, number, objects
from joulemesh_collector.model.run import Window
from joulemesh_collector.model.trace import Recording
from joulemesh_collector.model.windows import merged

NAME = "AIPerf's profile_export_aiperf.json"

# Its exports of server metrics and of time slices have an input_config too.
_MARK = re.compile(
    r'(?!.*"(?:timeslices|metrics_phase)"\s*:)(?=.*"(?:aiperf_version|input_config)"\s*:)'
    r'(?=.*"(?:was_cancelled|request_count|request_latency|error_request_count)"\s*:)',
    re.DOTALL,
)
_MANIFEST = "phase_manifest.json"
_LOAD = ("type", "concurrency", "rate", "users")


def recognizes(path: Path) -> bool:
    return any(_summaries(path))


def read(path: Path, zone: tzinfo | None) -> list[Recording]:
    results = {file: json_documents.last(file) for file in _summaries(path)}
    tests = [
        _test(log_search.run_name(file, path), result, file, zone)
        for file, result in results.items()
        # The means over several trials, and the like, are of no one time.
        if "start_time" in result and not ("metrics" in result and "summary" in result)
    ]
    return serving.recordings(tests, path, "AIPerf with a start_time")


def _summaries(path: Path) -> Iterator[Path]:
    """Each phase has a summary of its own, which is no further run."""
    if path.name == _MANIFEST:
        return log_search.matching(path.parent, _MARK.match, deep=False)
    found = log_search.matching(path, _MARK.match)
    return (
        file for file in found if file.parent.parent.name != "phases" or path in (file, file.parent)
    )


def _test(name: str, result: Document, path: Path, zone: tzinfo | None) -> serving.LoadTest:
    windows, zoneless = _listed(result, path), False
    if not windows:
        start, zoneless = stamps.stated(result["start_time"], "start_time", zone, path)
        end, _ = stamps.stated(result.get("end_time"), "end_time", zone, path)
        windows = [(start, start + json_documents.length_ns((end - start) / 1e9, path))]

    def metric(tag: str) -> float | None:
        # The first versions kept them under "records".
        return count(inner(result, tag) or inner(result, "records", tag), "avg", path)

    def tokens(total: str, each: str) -> float | None:
        return metric(total) or round((metric(each) or 0) * (completed or 0)) or None

    failed = metric("error_request_count")
    completed = metric("request_count") or (0 if failed else None)
    return serving.LoadTest(
        suite="aiperf",
        name=name.removesuffix("/profile_export_aiperf"),
        saved=Saved(path),
        windows=windows,
        input_tokens=tokens("total_isl", "input_sequence_length"),
        output_tokens=tokens("total_osl", "output_sequence_length"),
        completed=completed,
        failed=failed,
        cut_short=result.get("was_cancelled") is True or result.get("is_complete") is False,
        settings=_settings(result),
        zoneless=zoneless,
    )


def _listed(result: Document, path: Path) -> list[Window]:
    """Its windows in the manifest, which has Unix time. There are none in an earlier run's."""
    folder = Path(os.path.abspath(path)).parent
    manifest = (folder.parents[1] if folder.parent.name == "phases" else folder) / _MANIFEST
    if not manifest.is_file():
        return []
    phases = [
        (phase.get("phase_kind"), (start, end))
        for phase in objects(json_documents.last(manifest).get("phases"))
        if 0 < (start := _ns(phase.get("start_ns"))) < (end := _ns(phase.get("end_ns"))) < 2**62
    ]
    wall = [stamps.stated(result.get(key), key, UTC, path)[0] for key in ("start_time", "end_time")]
    profiling = merged(window for kind, window in phases if kind == "profiling")
    for windows in filter(None, [profiling, *([window] for _, window in phases)]):
        edges = zip(wall, (windows[0][0], windows[-1][1]), strict=True)
        # A zone's offset is whole quarters of an hour.
        if all((local - unix + 10**6) % stamps.QUARTER_NS < 2 * 10**6 for local, unix in edges):
            return list(windows)
    return []


def _ns(value: object) -> int:
    """0 for a phase that never began or ended."""
    return value if isinstance(value, int) else round(number(value) or 0)


def _settings(result: Document) -> dict[str, object]:
    config = inner(result, "input_config")
    phases = [each for each in objects(config.get("phases")) if each.get("kind") != "warmup"]
    load, data = (phases or [inner(config, "loadgen")])[0], objects(config.get("datasets"))[:1]
    models = [str(each.get("name")) for each in objects(inner(config, "models").get("items"))]
    settings: dict[str, object] = {"model": ",".join(models)}
    settings |= {key: load.get(key) for key in _LOAD}
    settings |= {
        key: inner(each, "prompts", key).get("mean") for each in data for key in ("isl", "osl")
    }
    # AIPerf's own sweeps name what they vary, by its path in the configuration.
    for key, value in inner(result, "run_info", "variation_values").items():
        short = key.removesuffix(".mean").rpartition(".")[2]
        settings[short if settings.get(short, value) == value else key] = value
    return settings
