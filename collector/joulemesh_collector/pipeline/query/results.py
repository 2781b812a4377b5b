"""Stored results: a closed, complete run is added up once, and its report outlives its readings."""

import zlib
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from zlib_ng import zlib_ng

from joulemesh_collector.analysis.report.build import report_of
from joulemesh_collector.analysis.report.facility import apply_factors
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import Report, RunReport
from joulemesh_collector.model.run import Run
from joulemesh_collector.model.system import System, system_from_json
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.query import delivery, requested, result_basis, stored
from joulemesh_collector.pipeline.query.result_basis import Basis
from joulemesh_collector.pipeline.runs import sharing
from joulemesh_collector.pipeline.storage.horizon import Horizon, run_is_kept
from joulemesh_collector.store.interface import Result, Store, StoreError, Totals
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1.runs_pb2 import GetReportRequest, RunEnergy, RunInfo

_SETTLED_NS = 15 * 60 * 10**9
"""By then an agent has made all the clock exchanges that bear on a run."""
_UNREADABLE = msgspec.DecodeError, zlib.error
"""A damaged result, or one of another version, is made anew."""


def awaited_devices(store: Store, request: GetReportRequest, now_ns: int) -> list[str]:
    """Those worth waiting for, of a resolved request. A current result shows that there are none."""
    late = []
    for run, placer in requested.runs(store, request, now_ns):
        if placer.own_streams or (_as_stored(request) and _current(store, run, placer, now_ns)):
            continue
        found = delivery.suppliers(store, run.members(), run.span, placer)
        late += delivery.awaited(store, run, found)
    return late


def report(store: Store, request: GetReportRequest, now_ns: int) -> Report:
    """Of a resolved request. It is what `stored.report` gives, as long as the readings are kept."""
    if not _as_stored(request):
        return stored.report(store, request, now_ns)
    each_run = requested.runs(store, request, now_ns)
    return report_of((_of_run(store, *each, now_ns, request.timeline) for each in each_run), ())


def settle(store: Store, run_id: str, now_ns: int, *, hurry: bool = False) -> bool:
    """Store its result if there is no current one. False if the run is open, or has only just ended."""
    # Whoever asks for the report of a run that has none is told why.
    with suppress(InputError):
        if store.find_run(run_id) != run_id:
            return True
        [(run, placer)] = requested.runs(store, GetReportRequest(runs=[run_id]), now_ns)
        if run.open or placer.from_collector(now_ns) - run.span[1] < _SETTLED_NS * (not hurry):
            return False
        if not (_final(store, run, placer) or _current(store, run, placer, now_ns)):
            _of_run(store, run, placer, now_ns, timeline=False)
    return True


def with_totals(store: Store, runs: Iterable[RunInfo], now_ns: int) -> list[RunInfo]:
    """Those that have a current result get its energy."""
    listed = list(runs)
    for info in listed:
        if store.result(info.id) is None:
            continue
        [(run, placer)] = requested.runs(store, GetReportRequest(runs=[info.id]), now_ns)
        if result := _current(store, run, placer, now_ns) or _final(store, run, placer):
            info.energy.CopyFrom(RunEnergy(**result.totals._asdict()))
    return listed


def _as_stored(request: GetReportRequest) -> bool:
    """Whether it asks for whole runs, and states nothing about them but the site's factors."""
    system = system_from_json(request.system_json).without_factors()
    stated = request.work or request.rules or system != System()
    return not (stated or request.last_s or requested.has_window(request))


def _of_run(
    store: Store, run: Run, placer: Placer, now_ns: int, timeline: bool
) -> tuple[Run, RunReport]:
    if run.open:
        return run, stored.Loading(store, run, placer, now_ns).report(timeline=timeline)
    current = _current(store, run, placer, now_ns)
    if current and not timeline and (kept := _report_in(store, run, current)):
        if any(each.code == "shared_device" for each in kept.findings):
            # The others may have been renamed.
            now = iter(sharing.beside(store, run, placer, now_ns).findings)
            kept.findings = [
                next(now, f) if f.code == "shared_device" else f for f in kept.findings
            ]
        return run, kept
    seen = result_basis.outset(store, run, placer, now_ns)
    loading = stored.Loading(store, run, placer, now_ns)
    basis = result_basis.take(store, run, placer, seen, loading.suppliers)
    made = loading.report(timeline=timeline)
    if kept := _outliving(store, run, made, basis, is_current=bool(current)):
        return run, kept
    if made.complete and not (current and timeline):
        # A store that is full or read-only still reports.
        with suppress(StoreError):
            document = msgspec.json.encode(msgspec.structs.replace(made, timeline=None))
            result = Result(_totals(made), msgspec.msgpack.encode(basis))
            store.put_result(run.id, result, zlib_ng.compress(document, 2))
    return run, made


def _totals(report: RunReport) -> Totals:
    if (energy := report.energy) is None:
        return Totals(None, None, None, None, None, report.work)
    joules = energy.total_j, energy.low_j, energy.high_j, energy.measured_j, energy.attributed_j
    return Totals(*joules, report.work)


def _current(store: Store, run: Run, placer: Placer, now_ns: int) -> Result | None:
    result = None if run.open else store.result(run.id)
    if (basis := _basis_of(result)) is None:
        return None
    seen = result_basis.outset(store, run, placer, now_ns)
    return result if result_basis.holds(basis, run, placer, seen) else None


def _final(store: Store, run: Run, placer: Placer) -> Result | None:
    """The result of a run whose readings retention has reached. Only a new mark replaces it."""
    start_ns = placer.wall.to_wall(run.span[0])
    if placer.own_streams or start_ns >= Horizon.of(store).thinned_ns:
        return None
    basis = _basis_of(result := store.result(run.id))
    same = basis and basis.marks == result_basis.marks_digest(store, run.id)
    return result if same and not run_is_kept(store, run.id) else None


def _basis_of(result: Result | None) -> Basis | None:
    with suppress(*_UNREADABLE):
        return msgspec.msgpack.decode(result.basis, type=Basis) if result else None
    return None


def _report_in(store: Store, run: Run, result: Result) -> RunReport | None:
    with suppress(*_UNREADABLE):
        document = zlib.decompress(store.result_report(run.id, result))
        kept = msgspec.json.decode(document, type=RunReport)
        apply_factors(kept, run.system)
        return msgspec.structs.replace(kept, name=run.name, labels=run.labels)
    return None


def _outliving(
    store: Store, run: Run, made: RunReport, basis: Basis, *, is_current: bool
) -> RunReport | None:
    """The stored report, where the readings to make it again are gone and the run is the same."""
    if all(finding.code not in ("pruned", "thinned") for finding in made.findings):
        return None
    result = store.result(run.id)
    earlier = _basis_of(result)
    if result is None or earlier is None or earlier.marks != basis.marks:
        return None
    if (kept := _report_in(store, run, result)) is None:
        return None
    message = (
        "Readings of this run have been thinned or removed, so this is the result that joulemesh"
        f" {earlier.method.split()[0]} stored while it had them all. It has no timeline"
        + ("." if is_current else ", and what has changed since could not be applied to it.")
    )
    # Who else used its devices is known without readings.
    findings = [each for each in kept.findings if each.code != "shared_device"]
    findings += [each for each in made.findings if each.code == "shared_device"]
    kept.findings = [*findings, Finding("result_kept", "info", message)]
    return kept
