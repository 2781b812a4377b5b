"""The accounts of a run that is exported, a few devices at a time."""

from collections.abc import Iterator

from joulemesh_collector.analysis.accounting import counted_power
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.quality.sensor_faults import checked
from joulemesh_collector.analysis.report import devices
from joulemesh_collector.model.membership import families
from joulemesh_collector.model.streamed import TracesOf
from joulemesh_collector.model.trace import Recording


def by_family(about: Recording, traces_of: TracesOf) -> Iterator[list[Account]]:
    """Of the performance phase: each outermost device with those that lie in it."""
    run, members = about.run, about.run.members()
    spans, span = counted_power.spans_of(run.performance, run), counted_power.whole_span(run)
    for family in families(members):
        gathered = (devices.of_run(about, members[name], traces_of(name)) for name in family)
        yield counted_power.settled([checked(each, span)[0] for each in gathered], spans)
