"""One invocation of DLIO: its epochs or checkpoints, their work, and the figures it reports."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import tzinfo
from pathlib import Path

import numpy as np

from joulemesh_collector.formats import json_documents, log_search, stamps, text
from joulemesh_collector.formats.json_documents import Document, inner, number
from joulemesh_collector.formats.mlperf.storage.invocation import (
    AGAIN,
    GIB,
    Figures,
    Invocation,
    host_zone,
)
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import PERFORMANCE, Direction, Phase, Transfer, Window
from joulemesh_proto.errors import InputError

# DLIO's "MB" and "GB" are MiB and GiB.
_MIB = 2**20
_CHECKPOINTS = {"save": "checkpoint_write", "load": "checkpoint_read"}
_DIRECTIONS: dict[str, Direction] = {"checkpoint_write": "write", "checkpoint_read": "read"}
_SAMPLES_PER_S = "train_throughput_mean_samples_per_second"
_SUMMARY = re.compile(r'(?=.*"num_accelerators"\s*:)(?=.*"metric"\s*:\s*\{)', re.DOTALL)
_STATS = re.compile(r'[^{]*\{\s*"\d+"\s*:\s*\{.*"(?:block|save_ckpt|load_ckpt)\d+"\s*:', re.DOTALL)


def runs(path: Path) -> list[Path]:
    """Their summaries. A file of epochs stands for the one beside it."""
    beside = not path.is_dir() and _STATS.match(text.read_head(path))
    found = log_search.matching(path.parent if beside else path, _SUMMARY.match, deep=not beside)
    return [Path(os.path.abspath(file)) for file in found]


def read(file: Path, zone: tzinfo | None) -> Invocation | None:
    """None for a run that only generated the data set."""
    summary = json_documents.last(file)
    trains = _metric(summary, _SAMPLES_PER_S)
    if not (trains or any(_rate(summary, verb) for verb in _CHECKPOINTS)):
        return None
    stats, own_zone = _stats(file), host_zone(file.parent)
    by_number = sorted(json_documents.last(stats).items(), key=lambda item: number(item[0]) or 0)
    epochs = [each for _, each in by_number if isinstance(each, dict)]
    # A training run's checkpoint metric is of a dummy of a few bytes, and is never scored.
    found = (_training if trains else _checkpointing)(summary, epochs, stats, own_zone or zone)
    hosts = int(number(summary.get("num_hosts")) or 0) or None
    accelerators = int(number(summary.get("num_accelerators")) or 0) or None
    return replace(
        found,
        figures=found.figures | {"num_hosts": hosts, "num_accelerators": accelerators},
        workload=f"{found.workload}, {hosts} hosts, {accelerators} accelerators",
        hosts=hosts,
        zoneless=own_zone is None,
    )


def _stats(summary: Path) -> Path:
    """Rank 0's, which sorts first. The summary's own start precedes the work by minutes."""
    if (stats := next(log_search.matching(summary.parent, _STATS.match, deep=False), None)) is None:
        raise InputError(
            f"{summary} has no per_epoch_stats.json with epochs beside it, and that holds the"
            " run's times; copy the run's whole folder"
        )
    return stats


def _metric(summary: Document, key: str) -> float | None:
    return number(inner(summary, "metric").get(key))


def _rate(summary: Document, verb: str) -> float | None:
    return _metric(summary, f"{verb}_checkpoint_io_mean_GB_per_second")


def _windows(entries: Sequence[Document], path: Path, zone: tzinfo | None) -> tuple[Window, ...]:
    edges, zoned = [], set()
    for entry in entries:
        for key in ("start", "end"):
            if not (parsed := stamps.parse(str(entry.get(key)))):
                raise InputError(f"{path} has {entry.get(key)!r} as a phase's {key}; {AGAIN}")
            edges.append(parsed[0])
            zoned.add(parsed[1])
    if zoned != {True}:
        edges = stamps.placed(np.array(edges, np.int64), zone, path).tolist()
    windows = tuple(zip(edges[::2], edges[1::2], strict=True))
    if edges != sorted(edges) or any(start == end for start, end in windows):
        raise InputError(
            f"{path} has phases whose times run backward; if daylight saving ended during the run,"
            " name the host's zone with --timezone"
        )
    return windows


def _training(
    summary: Document, epochs: Sequence[Document], path: Path, zone: tzinfo | None
) -> Invocation:
    rates = summary["metric"].get("train_throughput_samples_per_second")
    if not epochs or not isinstance(rates, list) or len(rates) != len(epochs):
        raise InputError(f"{path} does not have the epochs that the summary reports; {AGAIN}")
    phase = Phase(PERFORMANCE, _windows(epochs, path, zone))
    samples_per_s = _metric(summary, _SAMPLES_PER_S) or 0.0
    mib_per_s = _metric(summary, "train_io_mean_MB_per_second")
    by_rate = sum(
        (number(rate) or 0) * (end - start) / 1e9
        for rate, (start, end) in zip(rates, phase.windows, strict=True)
    )
    files, each = (number(summary.get(key)) for key in ("num_files_train", "num_samples_per_file"))
    samples = (files or 0) * (each or 0) * len(epochs)
    source = "the data set, once an epoch"
    # A limit on steps ends an epoch early, and only the rate shows it.
    if not 0 < samples <= 1.02 * by_rate:
        samples, source = by_rate, "each epoch's rate times its length, as it read part of the data"
    work = {"samples": samples}
    if mib_per_s:
        work["bytes"] = samples * mib_per_s * _MIB / samples_per_s
    ours = samples / phase.duration_s
    message = (
        f"The work is {source}: {ours:,.2f} samples/s over the whole epochs,"
        f" {ours / samples_per_s - 1:+z.1%} against DLIO's {samples_per_s:,.2f}. DLIO averages the"
        " epochs' rates, and leaves out checkpoints and some steps at their edges. Bytes are"
        " samples times their mean size, not read from the drives."
    )
    far = abs(ours / samples_per_s - 1) > 0.05
    findings = [Finding("log_work", "warning" if far else "info", message)]
    au_pct = _metric(summary, "train_au_mean_percentage")
    if summary["metric"].get("train_au_meet_expectation") == "fail":
        message = (
            f"DLIO reports that the accelerator utilization, {au_pct or 0:.1f}%, misses the"
            " workload's minimum, so MLPerf Storage would not take this run. Use fewer accelerators."
        )
        findings.append(Finding("benchmark_failed", "warning", message))
    size = (mib_per_s or 0) * (_MIB / samples_per_s)
    return Invocation(
        phases=(Phase(PERFORMANCE, phase.windows, work),),
        figures={"samples_per_s": samples_per_s, "mib_per_s": mib_per_s, "au_pct": au_pct},
        findings=tuple(findings),
        workload=f"{summary.get('num_files_train')} files of samples of {size:.0f} bytes",
        kind="training",
    )


def _checkpointing(
    summary: Document, epochs: Sequence[Document], path: Path, zone: tzinfo | None
) -> Invocation:
    size_gib = _metric(summary, "checkpoint_size_GB")
    if not size_gib:
        raise InputError(f"the summary beside {path} has no checkpoint_size_GB; {AGAIN}")
    phases, clauses = [], []
    figures: Figures = {"checkpoint_size_gib": size_gib}
    for verb, name in _CHECKPOINTS.items():
        if not (gib_per_s := _rate(summary, verb)):
            continue
        entries = [
            entry
            for epoch in epochs
            for key, entry in epoch.items()
            if re.fullmatch(rf"{verb}_ckpt\d+", key) and isinstance(entry, dict)
        ]
        if not entries:
            raise InputError(f"{path} lacks the {verb}_ckpt entries of its summary; {AGAIN}")
        # Reads may go in any order.
        entries.sort(key=lambda entry: str(entry.get("start")))
        phase = Phase(name, _windows(entries, path, zone), {"bytes": len(entries) * size_gib * GIB})
        phases.append(phase)
        figures[f"{verb}_gib_per_s"] = gib_per_s
        figures[f"{verb}_duration_s"] = _metric(summary, f"{verb}_checkpoint_duration_mean_seconds")
        figures[f"{verb}_count"] = len(entries)
        ours = len(entries) * size_gib / phase.duration_s
        clauses.append(
            f"{name} has {ours:,.2f} GiB/s, {ours / gib_per_s - 1:+z.1%} against DLIO's"
            f" {gib_per_s:,.2f}"
        )
    message = (
        f"As all bytes over all time, without the pauses, {' and '.join(clauses)}. DLIO averages"
        " the checkpoints' rates, which favors the fast ones."
    )
    windows = tuple(sorted(window for phase in phases for window in phase.windows))
    whole = Phase(PERFORMANCE, windows, {"bytes": sum(phase.work["bytes"] for phase in phases)})
    return Invocation(
        phases=(whole, *phases),
        figures=figures,
        findings=(Finding("log_work", "info", message),),
        workload=f"checkpoints of {size_gib:.3f} GiB",
        kind=" and ".join(phase.name for phase in phases),
        transfers=tuple(
            Transfer(name, _DIRECTIONS[phase.name], phase.work["bytes"])
            for phase in phases
            for name in (PERFORMANCE, phase.name)
        ),
    )
