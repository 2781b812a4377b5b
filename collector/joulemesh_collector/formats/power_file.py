"""What every format of power file is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path
from typing import Literal, Protocol

from joulemesh_collector.formats.dates import Order
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import OfficialShare, Window
from joulemesh_collector.model.system import DeviceSpec
from joulemesh_collector.model.trace import Trace
from joulemesh_proto.channels import Role


@dataclass(frozen=True)
class TableOptions:
    """What the user settles where a CSV or xlsx table leaves it open."""

    decimal: str | None = None
    """The decimal mark itself."""
    energy: Literal["total", "ending", "starting"] | None = None
    """Energy is a running total, or is of an interval that ends or starts at its row's time."""
    origin_ns: int | None = None
    """The Unix time from which times with no date count."""
    sheet: str | None = None
    series: str | None = None
    """What tells meters apart: headings, a number of rows to each poll, or "one" for nothing."""
    time_unit: str | None = None
    """Of elapsed time, such as "ms"."""
    interval_ns: int | None = None
    """Between the polls of a tool's log that has no times."""


@dataclass(frozen=True)
class FileOptions:
    device: str
    """For readings whose device the file does not name."""
    zone: tzinfo | None = None
    """Of stamps that have none. None is this machine's."""
    column: str | None = None
    date_order: Order = None
    """Of dates such as 01/02/2026. None leaves it to the file's other dates."""
    unit: str | None = None
    """Of a table's numbers, where it states none."""
    table: TableOptions = field(default_factory=TableOptions)
    zones: Mapping[str, tzinfo] = field(default_factory=dict)
    """Of single devices, where they differ from `zone`."""

    def zone_of(self, device: str) -> tzinfo | None:
        return self.zones.get(device, self.zone)


class Scored(Protocol):
    def official(self, role: Role, run: Window) -> OfficialShare | None: ...


@dataclass(frozen=True)
class PowerFile:
    traces: Sequence[Trace]
    devices: Sequence[DeviceSpec]
    """Every device that the file is about, with what it states of each."""
    findings: Sequence[Finding] = ()
    zoneless: bool = False
    """Its stamps have no zone, so `FileOptions.zone_of` placed them."""
    has_columns: bool = False
    """Whether `FileOptions.column` means anything to it."""
    scored: Scored | None = None
    """Where MLPerf Training's arithmetic applies to it."""
    undated: Path | None = None
    """The file, if its times have no date and so match nothing else."""
    windows: Sequence[Window] = ()
    """Those of its own run, where it has one."""
    pauses: Sequence[Window] = ()
    """Between them, where its traces hold a stand-in that no run may count."""
    read_as: str = ""
    """What the traces do not tell of how it was read, such as `from "Load (kW)", in kW`."""
    description: str = ""
    """The report's line on it, which the pipeline makes from all the above."""


class PowerFormat(Protocol):
    """A module or an object that reads one format."""

    @property
    def NAME(self) -> str: ...  # noqa: N802

    def recognizes(self, head: str) -> bool: ...

    def parse(self, path: Path, content: str, options: FileOptions) -> PowerFile: ...
