"""One run of any of MLPerf Storage's workloads, as its reader hands it on."""

from dataclasses import dataclass
from datetime import timedelta, timezone, tzinfo
from pathlib import Path

from joulemesh_collector.formats import json_documents, stamps
from joulemesh_collector.formats.json_documents import inner
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import Phase, Transfer
from joulemesh_proto.errors import InputError

Figures = dict[str, float | int | str | None]

GIB = 2**30
AGAIN = "copy the run's whole folder again"


class NoTimesError(InputError):
    """The file that has a run's times was not kept. Other runs of the folder can still be read."""


@dataclass(frozen=True, kw_only=True)
class Invocation:
    phases: tuple[Phase, ...]
    figures: Figures
    findings: tuple[Finding, ...]
    workload: str
    """Equal for invocations of one configuration."""
    kind: str
    """`training`, `kv_cache`, `vector_database`, or the checkpoint phases that it has."""
    hosts: int | None = None
    zoneless: bool = False
    transfers: tuple[Transfer, ...] = ()


def host_zone(folder: Path) -> tzinfo | None:
    """The run's metadata has its start in local time, and a moment soon after in UTC."""
    for file in sorted(folder.glob("*_metadata.json*"))[:1]:
        try:
            metadata = json_documents.last(file)
        except InputError:
            return None
        local = stamps.parse(str(metadata.get("run_datetime")))
        unix = stamps.parse(str(inner(metadata, "system_info").get("collection_timestamp")))
        if local and not local[1] and unix and unix[1]:
            offset_ns = stamps.zone_offset_ns(local[0] - unix[0])
            return None if offset_ns is None else timezone(timedelta(seconds=offset_ns // 10**9))
    return None
