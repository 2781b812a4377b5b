"""Finds the stretches of a run whose readings retention has thinned or removed."""

from collections.abc import Collection, Iterable

from joulemesh_collector.model.finding import Finding, sole
from joulemesh_collector.model.run import Run, Window
from joulemesh_collector.pipeline.query.delivery import Supplier
from joulemesh_collector.pipeline.query.reading import Reader
from joulemesh_collector.store.interface import Store
from joulemesh_proto import nodeset


def devices(
    store: Store, among: Collection[str], span: Window, found: Iterable[Supplier]
) -> set[str]:
    """Ask after reading the batches, so that a removal meanwhile is not missed."""
    names = set(store.forgotten(among, span))
    for supplier in found:
        if spans := store.pruned(supplier.stream.key):
            # The reading next to an edge counts too.
            pace_ns = round(max(each.interval_s for each in supplier.layouts.values()) * 1e9)
            start, end = map(supplier.clock.to_stamp, span)
            if any(first - pace_ns < end and start < last + pace_ns for first, last in spans):
                names.update(supplier.devices)
    return names


def findings(store: Store, run: Run, found: Iterable[Supplier]) -> list[Finding]:
    if not (names := devices(store, run.members(), run.span, found)):
        return []
    message = (
        f"Readings of {nodeset.fold(sorted(names))} in this time were removed by retention, so its"
        " energy and work are not all measured. `joulemesh usage` still has them by the quarter of"
        " an hour. For a report, restore a backup that has them into another folder."
    )
    return [Finding("pruned", "error", message, sole(names))]


def thinned(readers: Iterable[Reader]) -> list[Finding]:
    if not (names := {name for each in readers if each.thinned for name in each.supplier.devices}):
        return []
    message = (
        f"Readings of {nodeset.fold(sorted(names))} in this time were thinned to a mean for each"
        " minute. The interval allows for that, and peaks are those of minutes."
    )
    return [Finding("thinned", "info", message, sole(names))]
