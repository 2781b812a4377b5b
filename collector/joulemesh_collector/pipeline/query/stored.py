"""From a store to the report of its runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from joulemesh_collector.analysis.report.accumulate import Tally, fewer_collections
from joulemesh_collector.analysis.report.build import report_of, report_tally
from joulemesh_collector.model import system_names
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.mark_findings import INCOMPLETE
from joulemesh_collector.model.report import Report, RunReport
from joulemesh_collector.model.run import Run
from joulemesh_collector.model.streamed import Streamed, in_order
from joulemesh_collector.model.trace import Recording
from joulemesh_collector.pipeline.clocks import alignment
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.query import delivery, energy, pruned, requested
from joulemesh_collector.pipeline.query.reading import Reader
from joulemesh_collector.pipeline.runs import importing, refusals, sharing
from joulemesh_collector.store.interface import Store
from joulemesh_proto.v1 import runs_pb2


def report(store: Store, request: runs_pb2.GetReportRequest, now_ns: int) -> Report:
    """Of a resolved request, from the readings. Open runs are reported up to `now_ns`."""
    reported = (
        (run, Loading(store, run, placer, now_ns).report(request.rules, timeline=request.timeline))
        for run, placer in requested.runs(store, request, now_ns)
    )
    return report_of(reported, request.rules)


def recordings(store: Store, request: runs_pb2.GetReportRequest, now_ns: int) -> Iterator[Streamed]:
    for run, placer in requested.runs(store, request, now_ns):
        yield Loading(store, run, placer, now_ns).streamed()


class Loading:
    """What a store tells of a run, before and after its readings are read."""

    @fewer_collections()
    def __init__(self, store: Store, run: Run, placer: Placer, now_ns: int) -> None:
        self._store, self._placer = store, placer
        self.suppliers = known = delivery.suppliers(store, run.members(), run.span, placer)
        self.found = found = [supplier for supplier in known if not supplier.retired]
        live = [s for s in found if s.live]
        self.imported = bool(placer.own_streams) and not live
        self._shortfalls = [] if self.imported else delivery.shortfalls(store, run, found)
        clocks, notes = alignment.clocks_and_findings(live, run, placer)
        self._notes = notes + delivery.retired_feeds(known) + _open_note(run)
        if placer.own_streams and not self.imported:
            devices = dict.fromkeys([*run.devices, *(name for s in found for name in s.devices)])
            run = msgspec.structs.replace(run, devices=tuple(devices))
        if not self.imported:
            beside = sharing.NOBODY
            if run.id != requested.WINDOW:
                beside = sharing.beside(store, run, placer, now_ns)
            self._notes += beside.findings
            run = run.with_facts(company=beside.company)
        self._readers = [Reader(store, supplier, run.span) for supplier in found]
        wall_shift_ns = placer.wall.shift_at(run.span[0])
        self.about = Recording(run, [], energy.roles(found), clocks, wall_shift_ns=wall_shift_ns)
        """Without its traces and findings."""

    @fewer_collections()
    def report(self, rules: Sequence[str] = (), *, timeline: bool = False) -> RunReport:
        run, readers = self.about.run, self._readers
        stays = {node: [[s.window] for s in own] for node, own in run.stays_by_node.items()}
        phases = [] if self.imported else [phase.windows for phase in run.phases]
        readings = energy.Readings(readers, run.members(), run.span, phases, stays)
        about = importing.restored(self.about)
        tally = Tally(about, readings.of, rules, timeline=timeline)
        return report_tally(self._with_findings(), tally)

    def streamed(self) -> Streamed:
        run, readers = self.about.run, self._readers
        devices = in_order(run, [name for supplier in self.found for name in supplier.devices])
        every = (layout for supplier in self.found for layout in supplier.layouts.values())
        own = set(devices)
        layouts = (each for each in every if any(device.name in own for device in each.devices))
        return Streamed(
            about=self._with_findings,
            traces_of=energy.Readings(readers, devices, run.span).traces,
            devices=devices,
            simulated=any(layout.simulated and layout.channels for layout in layouts),
        )

    def _with_findings(self) -> Recording:
        """The readers know what was amiss with what they have read."""
        store, run, placer, readers = self._store, self.about.run, self._placer, self._readers
        shortfalls = self._shortfalls + [f for reader in readers for f in reader.damage.values()]
        notes = self._notes + [each for reader in readers for each in reader.problems()]
        if not placer.own_streams:
            shortfalls += pruned.findings(store, run, self.found)
            notes += pruned.thinned(readers)
            notes += refusals.findings(store, run, self.found, placer)
        if not self.imported:
            unmatched = system_names.findings(run.system, run.devices)
            new = (each for each in unmatched if each not in run.facts.findings)
            # A collector's description names the devices of other runs as a matter of course.
            notes += [each for each in new if placer.own_streams or each.severity != "info"]
        findings = shortfalls + list(dict.fromkeys(notes))
        unmarked = any(finding.code in INCOMPLETE for finding in run.facts.findings)
        complete = not (shortfalls or run.open or unmarked)
        return importing.restored(replace(self.about, findings=findings, complete=complete))


def _open_note(run: Run) -> list[Finding]:
    message = f"The run is still open; `joulemesh runs stop {run.id}` closes it."
    if run.id == requested.WINDOW:
        message = "The window has not ended yet, so this is its energy so far."
    return [Finding("run_open", "info", message)] if run.open else []
