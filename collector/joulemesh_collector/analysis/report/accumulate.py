"""Adds a run up a few devices at a time, so that no readings need be kept."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from joulemesh_collector.analysis import rules
from joulemesh_collector.analysis.accounting import gpus, nesting, pods
from joulemesh_collector.analysis.accounting.account import Account, Device
from joulemesh_collector.analysis.accounting.counted_power import spans_of, whole_span
from joulemesh_collector.analysis.accounting.peak import Peak
from joulemesh_collector.analysis.accounting.work import Work
from joulemesh_collector.analysis.attribution.split import Part
from joulemesh_collector.analysis.attribution.stretches import device_j
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.quality import coverage, health, phase_coverage
from joulemesh_collector.analysis.report import attributed, devices
from joulemesh_collector.analysis.report.facility import load_edges_ns
from joulemesh_collector.analysis.report.models import Models
from joulemesh_collector.analysis.report.timeline import Plotter
from joulemesh_collector.analysis.rules.evidence import Pace, paces
from joulemesh_collector.analysis.uncertainty import intervals
from joulemesh_collector.analysis.uncertainty.budget import Budget, of_account
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import DeviceReport
from joulemesh_collector.model.run import IDLE, PERFORMANCE, Phase, Run
from joulemesh_collector.model.trace import Floats, Recording

_VALUES_AT_ONCE = 1_000_000
"""Each step is done for a few devices in turn, which keeps its code in the processor's cache."""
_YOUNG_OBJECTS = 50_000


class Remarks(NamedTuple):
    """The findings that need a device's readings, by the check that made them."""

    coverage: list[Finding]
    health: list[Finding]
    nesting: list[Finding]
    gpus: list[Finding]


class PhaseTally:
    def __init__(self, phase: Phase, run: Run, edges: Floats | None) -> None:
        self.phase, self.spans = phase, spans_of(phase, run)
        self.accounts: dict[str, Account] = {}
        self.budgets: dict[str, Budget] = defaultdict(Budget)
        """By the field of the energy that each is of."""
        self.device_budgets: dict[str, Budget] = {}
        self.own_parts: list[Part] | None = None
        """Once it is added up, where the run's part is not the total."""
        self.work = Work(run.gpus)
        self.seen = phase_coverage.Seen()
        self.peak = Peak(self.spans, len(run.members()), edges)
        self.window_j = np.zeros(len(self.spans))
        self._edges = edges
        self.split = attributed.split_for(run)
        self.metered = bool(phase.duration_s)
        self._run, self._timed = run, spans_of(run.performance, run)

    def add(self, accounts: Sequence[Account]) -> None:
        self.accounts |= {each.device.name: each for each in accounts}
        self.work.add(accounts)
        if self.metered and self.phase.name not in (PERFORMANCE, IDLE):
            self.metered = phase_coverage.reaches(accounts, self.spans, self._timed)
        if self.metered:
            self.seen.add(accounts, self._timed)
            for each in accounts:
                own = intervals.add_device(self.budgets, each, self._run.gpus)
                self.device_budgets[each.device.name] = own
            counting, own_j = [each for each in accounts if each.counts], dict[str, Floats]()
            for each in counting if len(self.spans) > 1 else ():
                # A calibration's negative offset may exceed what one window read.
                joules = device_j(each, np.ravel(self.spans))[0, ::2].clip(0)
                self.window_j += joules * each.energy_j / (joules.sum() or 1.0)
            if self.split:
                self.split.add(accounts)
                if self._edges is not None:
                    own_j = attributed.over_time(self.split, self._run.id, counting, self._edges)
            self.peak.add(counting, own_j)


@contextmanager
def fewer_collections() -> Iterator[None]:
    """A group's objects outlive the default young generation, and would bring on full collections."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _YOUNG_OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class Tally:
    @fewer_collections()
    def __init__(
        self,
        about: Recording,
        readings: devices.ReadingsOf,
        rule_sets: Sequence[str] = (),
        watcher: Callable[[Account], None] | None = None,
        *,
        timeline: bool = False,
    ) -> None:
        """The watcher sees each account of the performance phase while that has its readings."""
        run, shift_ns = about.run, about.wall_shift_ns
        self._about, self._watcher = about, watcher
        self.rule_sets = rules.chosen(run, rule_sets)
        self.edges_ns = load_edges_ns(run, shift_ns)
        edges = np.array([(at - shift_ns - run.span[0]) / 1e9 for at in self.edges_ns])
        self.plotter = Plotter(run) if timeline and run.performance.duration_s else None
        self.phases = {
            phase.name: PhaseTally(phase, run, edges if phase.name == PERFORMANCE else None)
            for phase in run.phases
        }
        self.devices: dict[str, DeviceReport] = {}
        self.remarks: dict[str, Remarks] = {}
        self.paces: dict[str, list[Pace]] = {}
        self.models = Models()
        self.simulated = False
        span = whole_span(run)
        for group in _in_groups(devices.by_family(about, readings), span):
            self._add(group, span)
            for device in group:
                # A mended copy was released in its place.
                device.series.clear()

    def _add(self, group: Sequence[Device], span: Span) -> None:
        """Afterwards their accounts hold sums alone."""
        by_phase = devices.sound_accounts(group, span, *(p.spans for p in self.phases.values()))
        settled = {
            name: list(map(pods.with_holdings, accounts))
            for name, accounts in zip(self.phases, by_phase, strict=True)
        }
        for name, accounts in settled.items():
            self.phases[name].add(accounts)
        self.models.add([each for each in settled[PERFORMANCE] if each.device.visits is None])
        if self.plotter:
            self.plotter.add(settled)
        inside = nesting.contents(settled[PERFORMANCE])
        for counted in settled[PERFORMANCE]:
            self._describe(counted, inside.get(counted.device.name, []))
        for accounts in settled.values():
            for each in accounts:
                each.release()

    def _describe(self, counted: Account, inside: list[Account]) -> None:
        name, run = counted.device.name, self._about.run
        lasts = run.performance.duration_s
        budget = self.phases[PERFORMANCE].device_budgets.get(name) or of_account(counted)
        clock = self._about.clocks.get(name)
        self.devices[name] = devices.describe(counted, budget, clock, run.gpus)
        self.remarks[name] = Remarks(
            list(coverage.of_device(counted)) if lasts else [],
            list(health.of_device(counted)) if lasts else [],
            list(nesting.of_container(counted, inside)),
            [*gpus.of_device(counted, run.gpus), *pods.of_device(counted)],
        )
        self.paces[name] = paces(counted) if self.rule_sets else []
        self.simulated |= any(each.trace.simulated for each in counted.device.series)
        if self._watcher:
            self._watcher(counted)


def _in_groups(gathered: Iterable[list[Device]], span: Span) -> Iterator[list[Device]]:
    """Of whole families. Rollups have a value for each second in place of readings."""
    group, values = list[Device](), 0.0
    for family in gathered:
        group += family
        for device in family:
            values += len(device.series) * (span[1] - span[0])
            values += sum([len(each.trace.values) for each in device.series])
        if values >= _VALUES_AT_ONCE:
            yield group
            group, values = [], 0.0
    if group:
        yield group
