"""From a request for usage to its answer."""

from copy import copy
from itertools import pairwise

from joulemesh_collector.model import periods
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import iso_time
from joulemesh_collector.model.system import system_from_json
from joulemesh_collector.model.usage import DEVICE, RUN, Usage
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.runs import selection
from joulemesh_collector.pipeline.runs.run_registry import RunBook
from joulemesh_collector.store.interface import Store
from joulemesh_proto import labels, limits
from joulemesh_proto.errors import InputError
from joulemesh_proto.layouts import STAMP_LIMIT_NS
from joulemesh_proto.v1.runs_pb2 import GetReportRequest, GetUsageRequest

_LONGEST_DAYS = 1100


def resolve(store: Store, book: RunBook, request: GetUsageRequest) -> GetUsageRequest:
    """The same request, checked, with the ids of the runs that it selects."""
    edges = request.edges_ns
    if not 2 <= len(edges) <= periods.MOST + 1 or any(a >= b for a, b in pairwise(edges)):
        raise InputError("the window is empty; put its start before its end")
    if edges[0] < 0 or edges[-1] >= STAMP_LIMIT_NS or not 0 <= request.wait_s < 1e9:
        raise InputError("the window must lie between 1970 and 2116, and the wait be zero or more")
    if edges[-1] - edges[0] > _LONGEST_DAYS * 86_400 * 10**9:
        raise InputError(
            f"the window is over {_LONGEST_DAYS:,} days long; ask for a year at a time"
        )
    if len(request.by) > limits.LABELS_PER_RUN:
        raise InputError(f"rows can be by up to {limits.LABELS_PER_RUN} keys")
    for key in request.by:
        labels.check_key(key)
    system_from_json(request.system_json)
    resolved, asked = copy(request), request.selection
    resolved.by[:] = dict.fromkeys(request.by)
    resolved.selected = bool(asked.runs or asked.where or asked.since_ns or asked.until_ns)
    resolved.selection.repeats, resolved.selection.required = 1, True
    chosen = selection.select(store, book, resolved.selection) if resolved.selected else ()
    resolved.runs[:] = [run.id for run in chosen]
    return resolved


def last_moment(store: Store, request: GetUsageRequest, now_ns: int) -> GetReportRequest | None:
    """A report that waits for the same deliveries. None if there is nothing to wait for."""
    end_ns = _edges_so_far(store, request, now_ns)[-1]
    if any(store.pages((end_ns - 1, end_ns))) or not (devices := sorted(store.devices())):
        return None
    return GetReportRequest(devices=devices, end_ns=end_ns, last_s=1.0, wait_s=request.wait_s)


def _edges_so_far(store: Store, request: GetUsageRequest, now_ns: int) -> list[int]:
    present_ns = Placer(store, now_ns=now_ns).home.wall_time(now_ns)
    if request.edges_ns[0] >= present_ns:
        raise InputError(
            f"the window starts at {iso_time(request.edges_ns[0])}, and it is only"
            f" {iso_time(present_ns)}; check the start and its time zone"
        )
    past = [edge for edge in request.edges_ns if edge < present_ns]
    return past if len(past) == len(request.edges_ns) else [*past, present_ns]


def usage(store: Store, request: GetUsageRequest, now_ns: int) -> Usage:
    """Of a resolved request."""
    from joulemesh_collector.pipeline.usage.bill import Bill

    edges = _edges_so_far(store, request, now_ns)
    (bill := Bill(store, request, edges, now_ns)).add_up()
    sums, findings = bill.sums, [*bill.remarks.findings(), *bill.pricing.findings()]
    currencies = bill.pricing.currencies
    # What no selected run holds is not theirs, but for their part of it when it is spread.
    unallocated = [] if request.selected else sums.unallocated
    if edges[-1] < request.edges_ns[-1]:
        message = "The window has not ended yet, so this is its energy so far."
        findings.append(Finding("run_open", "info", message))
    if not bill.metered and request.selected and not findings:
        message = "No run that is selected lies in the window."
        findings.append(Finding("no_runs", "warning", message))
    elif not bill.metered:
        message = "No power meter was read in the window, so its energy is unknown."
        findings.append(Finding("no_meter", "error", message))
    if sums.unknown_units:
        message = (
            f"Some rows have no {', '.join(sorted(sums.unknown_units))}: work that was stated for a"
            " run cannot be cut in time, nor a count be split among the runs on its node."
        )
        findings.append(Finding("work_not_split", "info", message))
    if len(currencies) > 1:
        message = "The runs have several currencies, so no cost is given. State one with --system."
        findings.append(Finding("currencies_differ", "warning", message))
        for row in (*sums.rows, *unallocated):
            row.cost = None
    for key in set(request.by) - {RUN, DEVICE} if sums.rows else ():
        if not any(row.keys[key] for row in sums.rows):
            message = (
                f"No run in the window has the label {key!r}; `joulemesh runs list` shows theirs."
            )
            findings.append(Finding("label_unused", "warning", message))
    unallocated_j = sum(row.energy_j for row in unallocated)
    return Usage(
        start=iso_time(edges[0]),
        end=iso_time(edges[-1]),
        by=list(request.by),
        simulated=bill.remarks.simulated,
        total_j=sum(row.energy_j for row in sums.rows) + unallocated_j if bill.metered else None,
        unallocated_j=unallocated_j if bill.metered else None,
        currency=next(iter(currencies)) if len(currencies) == 1 else None,
        rows=sums.rows,
        unallocated=unallocated,
        findings=sorted(findings, key=Finding.rank),
    )
