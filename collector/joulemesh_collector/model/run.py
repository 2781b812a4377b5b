"""A run: its devices, its phases and the work done in them."""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Final, Literal

import msgspec

from joulemesh_collector.model.finding import ABANDONED, Finding
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.holder import Company
from joulemesh_collector.model.membership import Member, membership
from joulemesh_collector.model.stay import Stay, within
from joulemesh_collector.model.system import System
from joulemesh_collector.model.windows import common, length

PERFORMANCE: Final = "performance"
IDLE: Final = "idle"
COMMAND: Final = "command"

Window = tuple[int, int]
"""Start and end in nanoseconds, on the same line as the run's traces."""


def seconds_since(origin_ns: int, window: Window) -> tuple[float, float]:
    return (window[0] - origin_ns) / 1e9, (window[1] - origin_ns) / 1e9


def iso_time(unix_ns: int) -> str:
    moment = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=(unix_ns + 500_000) // 10**6)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Phase(msgspec.Struct, frozen=True):
    """One or more windows, in order and not overlapping."""

    name: str
    windows: tuple[Window, ...]
    work: dict[str, float] = {}

    @property
    def duration_s(self) -> float:
        return length(self.windows) / 1e9


class OfficialShare(msgspec.Struct, frozen=True, kw_only=True):
    """What MLPerf Training's arithmetic makes of one device's power log."""

    energy_j: float
    start_ns: int | None = None
    """The span whose mean power stands for the run; None for a log that is not integrated."""
    end_ns: int | None = None
    conversion_eff: float = 1.0
    """The one that the arithmetic applied."""
    readings_ignored: bool = False
    """A switch's log of measured readings, which the arithmetic counts as 0 J."""
    cleaned_j: float | None = None
    """The same arithmetic on the positive readings alone, in time order."""
    in_run_j: float | None = None
    """As `cleaned_j`, with the readings cut to the run; None if they miss it."""


class TrainingFacts(msgspec.Struct, frozen=True, kw_only=True, tag="training", tag_field="suite"):
    """One run of an MLPerf Training result."""

    benchmark: str | None
    result_set: str
    """Equal for the runs that are scored together."""
    result_set_size: int
    scaling_factor: float = 1.0
    converged: bool = True
    official: dict[str, OfficialShare] = {}
    """By device. Empty if the run has no power logs, or if the arithmetic is undefined for one."""
    unfinished: tuple[str, ...] = ()
    """The set's logs that never reach run_stop. They give no run, but count in its size."""
    nodes: int | None = None
    """How many took part, where the result log or the system's JSON says so."""


Direction = Literal["write", "read"]


class Transfer(msgspec.Struct, frozen=True):
    """A part of the bytes in a phase's work."""

    phase: str
    direction: Direction | None
    bytes: float
    ios: float = 0.0


class BenchmarkFacts(msgspec.Struct, frozen=True, kw_only=True):
    """One run of any benchmark but MLPerf Training."""

    suite: str
    result_set: str = ""
    """Equal for the runs that are aggregated together."""
    result_set_size: int = 1
    hosts: int | None = None
    """How many took part, where the log says so."""
    remote_storage: bool | None = None
    zoneless: bool = False
    """The log's times have no zone, so the one that the reader was given placed them."""
    anchored: bool = True
    """False where the log has a duration but no exact time, so that the user may place it."""
    figures: dict[str, float | int | str | None] = {}
    """What the log reports, and what the suite's own arithmetic makes of its power log."""
    transfers: tuple[Transfer, ...] = ()
    params: dict[str, str] = {}
    """The settings in which it differs from other runs of its log: a point of a sweep."""


class AttachedLog(msgspec.Struct, frozen=True, kw_only=True):
    """A Training result log, which an export writes out again beside the power logs."""

    name: str
    """The file's name."""
    text: str
    shift_ns: int = 0
    """A time in the log plus this is on the run's line."""


class Carried(msgspec.Struct, frozen=True, kw_only=True):
    """What an import carries into a store that readings and marks cannot tell again."""

    phase_order: tuple[str, ...]
    clocks: dict[str, tuple[float | None, float | None]]
    """Each device's offset and bound, in seconds."""
    findings: tuple[Finding, ...]
    complete: bool
    own_words: bool = False
    """Its findings quote no other program."""


class Submitted(msgspec.Struct, frozen=True):
    """The names of the folders around a log in an MLPerf submission."""

    system: str
    benchmark: str
    """Empty where a run's own folder lies in the system's."""


class Facts(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a benchmark's own files say about a run, beyond its phases."""

    suite: TrainingFacts | None = None
    benchmark: BenchmarkFacts | None = None
    findings: tuple[Finding, ...] = ()
    log: AttachedLog | None = None
    carried: Carried | None = None
    exit_status: int | None = None
    """Of its job, or minus the signal that ended that."""
    files: tuple[str, ...] = ()
    """How each power file was read, in a line."""
    submitted: Submitted | None = None
    company: Company | None = None
    """A store works it out for each report, and a bundle takes it along."""

    @property
    def figures(self) -> dict[str, float | int | str | None]:
        return self.benchmark.figures if self.benchmark else {}

    @property
    def suite_name(self) -> str | None:
        return "training" if self.suite else self.benchmark.suite if self.benchmark else None

    @property
    def benchmark_name(self) -> str | None:
        if self.suite or not self.benchmark:
            return self.suite.benchmark if self.suite else None
        figures, suite = self.benchmark.figures, self.benchmark.suite
        stated = " ".join(
            str(figures[key]) for key in ("benchmark", "scenario") if figures.get(key)
        )
        filed = self.submitted.benchmark if self.submitted else None
        return stated or filed or {"other": None, "storage": "MLPerf Storage"}.get(suite, suite)

    @property
    def result_set(self) -> str | None:
        stated = self.suite or self.benchmark
        return stated.result_set if stated else None

    @property
    def result(self) -> str | None:
        """Equal for the runs that a suite scores together, such as writes and their reads."""
        stated = self.figures.get("result")
        return None if stated is None else str(stated)

    @property
    def hosts(self) -> int | None:
        return self.suite.nodes if self.suite else self.benchmark.hosts if self.benchmark else None

    def of_another_window(self) -> "Facts":
        """The benchmark's own figures are of its own window alone. Who took part still holds."""
        remote = self.benchmark.remote_storage if self.benchmark else None
        kept = BenchmarkFacts(suite="other", hosts=self.hosts, remote_storage=remote)
        benchmark = kept if self.hosts or remote else None
        return msgspec.structs.replace(self, suite=None, benchmark=benchmark, log=None)


class Run(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    id: str
    name: str
    devices: tuple[str, ...]
    phases: tuple[Phase, ...]
    """One of them is the performance phase."""
    gpus: tuple[str, ...] = ()
    """Its own GPUs, by any of their names."""
    system: System = System()
    facts: Facts = Facts()
    open: bool = False
    stays: tuple[Stay, ...] = ()
    """If there are any, a node counts only during its own."""
    labels: dict[str, str] = {}
    cpus: dict[str, float] = {}
    """By node, the fraction of its CPUs that the run holds. A node that is absent states none."""

    @property
    def performance(self) -> Phase:
        return next(phase for phase in self.phases if phase.name == PERFORMANCE)

    @property
    def abandoned(self) -> bool:
        """Nobody saw its end, and a later mark may still move that."""
        return any(finding.code == ABANDONED for finding in self.facts.findings)

    @property
    def span(self) -> Window:
        """From the first phase's start to the last phase's end."""
        edges = [edge for phase in self.phases for window in phase.windows for edge in window]
        return min(edges), max(edges)

    def with_facts(self, **changes: object) -> "Run":
        return msgspec.structs.replace(self, facts=msgspec.structs.replace(self.facts, **changes))

    def noted(self, *findings: Finding) -> "Run":
        return self.with_facts(findings=(*self.facts.findings, *findings))

    def amended(self, system: System, work: Mapping[str, float]) -> "Run":
        """This run with what the user states when asking for its report."""
        phases = self._phases_with(self.performance.windows, self.performance.work | dict(work))
        return msgspec.structs.replace(self, phases=phases, system=self.system.overlaid(system))

    def _phases_with(self, timed: tuple[Window, ...], work: dict[str, float]) -> tuple[Phase, ...]:
        performance = Phase(PERFORMANCE, timed, work)
        return tuple(performance if each.name == PERFORMANCE else each for each in self.phases)

    @cached_property
    def stays_by_node(self) -> dict[str, list[Stay]]:
        return dict(grouped(self.stays, lambda stay: stay.node))

    def span_on(self, devices: Collection[str]) -> Window:
        """Its span, or less where these are all nodes that had its pods for a part of that."""
        own = [stay for name in devices for stay in self.stays_by_node.get(name, ())]
        if not own or len({stay.node for stay in own}) < len(devices):
            return self.span
        return min(stay.window[0] for stay in own), max(stay.window[1] for stay in own)

    def with_present_pods(self) -> "Run":
        """After its phases were cut: without the time, pods and nodes that no longer meet."""
        if not self.stays:
            return self
        stays = within(self.stays, *self.span)
        occupied, nodes = [stay.window for stay in stays], {stay.node for stay in stays}
        windows = tuple(common(self.performance.windows, occupied) or occupied)
        phases = self._phases_with(windows, self.performance.work)
        devices = tuple(name for name in self.devices if name in nodes) or self.devices
        return msgspec.structs.replace(self, phases=phases, stays=stays, devices=devices)

    def members(self) -> dict[str, Member]:
        return membership(self.devices, self.system)
