"""MLPerf Storage results in any folder layout: the runs of all its workloads, in result sets."""

import os
import re
from collections import Counter, defaultdict
from datetime import tzinfo
from pathlib import Path

from joulemesh_collector.formats.benchmarks import logged
from joulemesh_collector.formats.mlperf import submission
from joulemesh_collector.formats.mlperf.storage import dlio, kv_cache, vector_database
from joulemesh_collector.formats.mlperf.storage import storage_system as system
from joulemesh_collector.formats.mlperf.storage.invocation import Invocation, NoTimesError
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import BenchmarkFacts, Run, iso_time
from joulemesh_collector.model.trace import Recording
from joulemesh_proto.errors import InputError

NAME = "MLPerf Storage (training, checkpointing, kv_cache or vector database)"

_WORKLOADS = (dlio, kv_cache, vector_database)
_WARM_UP = re.compile(r"warm[-_ ]?up", re.IGNORECASE)
# Rounds from v2.0 on put one warm-up before the five runs that count.
_WITH_WARM_UP = 6


def recognizes(path: Path) -> bool:
    return any(workload.runs(path) for workload in _WORKLOADS)


def read(path: Path, zone: tzinfo | None) -> list[Recording]:
    found, untimed = _invocations(path, zone)
    unread = [Finding("logs_unread", "warning", f"A run is left out: {why}.") for why in untimed]
    if not found:
        raise InputError(
            untimed[0]
            if untimed
            else f"{path} has DLIO's output, but of no training or checkpointing; name the folder of"
            " the runs, not that of the data's generation"
        )
    found = dict(sorted(found.items(), key=lambda item: item[1].phases[0].windows[0]))
    root = Path(os.path.commonpath([folder.parent for folder in found]))
    runs = {}
    for (home, label), folders in _results(found).items():
        first = found[folders[0]]
        warm_ups = _warm_ups(folders, home) if first.kind == "training" else []
        result = f"{label}, from {iso_time(first.phases[0].windows[0][0])}"
        for folder in folders:
            size = sum(found[other].kind == found[folder].kind for other in folders)
            runs[folder] = _run(folder, root, found[folder], result, size, folder in warm_ups)
    first_run, *others = (runs[folder] for folder in found)
    return [Recording(run, []) for run in (first_run.noted(*unread), *others)]


def _invocations(path: Path, zone: tzinfo | None) -> tuple[dict[Path, Invocation], list[str]]:
    """By their folders, and why others could not be placed in time."""
    found: dict[Path, Invocation] = {}
    untimed = []
    for workload in _WORKLOADS:
        for place in workload.runs(path):
            try:
                invocation = workload.read(place, zone)
            except NoTimesError as error:
                untimed.append(str(error))
                continue
            # Submitters also keep copies of a run, such as one called "latest".
            if invocation and invocation.phases not in (each.phases for each in found.values()):
                alone = workload is dlio and place.parent not in found
                found[place.parent if alone else place] = invocation
    return found, untimed


def _results(found: dict[Path, Invocation]) -> dict[tuple[Path, str], list[Path]]:
    """A run belongs with those of its workload and system in the nearest folder that has any."""
    keys = {folder: (each.workload, system.find(folder)) for folder, each in found.items()}
    homes = {folder: (folder, *folder.parents) for folder in found}
    counts = Counter((home, keys[folder]) for folder in found for home in homes[folder])
    results: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for folder, (workload, described) in keys.items():
        shared = (home for home in homes[folder] if counts[home, keys[folder]] > 1)
        label = f"{workload}, on {described.stem}" if described else workload
        results[next(shared, folder), label].append(folder)
    return results


def _warm_ups(folders: list[Path], home: Path) -> list[Path]:
    named = [folder for folder in folders if _WARM_UP.search(os.path.relpath(folder, home))]
    return named or (folders[:1] if len(folders) == _WITH_WARM_UP else [])


def _run(
    folder: Path, root: Path, invocation: Invocation, result: str, size: int, warm_up: bool
) -> Run:
    findings = list(invocation.findings)
    described = system.find(folder)
    remote = system.remote(described) if described else None
    if remote is None and (invocation.hosts or 1) > 1 and invocation.kind != "kv_cache":
        remote = True
        message = (
            f"The result does not say where its storage is. Its {invocation.hosts} hosts share one"
            " data set, so the storage is taken to be remote."
        )
        findings.append(Finding("storage_location_assumed", "info", message))
    if warm_up:
        message = "This is the warm-up run, so the summary and the score leave it out."
        findings.append(Finding("mlperf_warm_up", "info", message))
    benchmark = BenchmarkFacts(
        suite="storage",
        result_set=f"{result}; {invocation.kind}",
        result_set_size=size,
        hosts=invocation.hosts,
        remote_storage=remote,
        zoneless=invocation.zoneless,
        figures=invocation.figures | {"result": result, "warm_up": int(warm_up)},
        transfers=invocation.transfers,
    )
    run = logged.run(os.path.relpath(folder, root), invocation.phases, benchmark, findings)
    return run.with_facts(submitted=submission.submitted(folder))
