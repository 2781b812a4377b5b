"""The GPUs that a run's pods held, and the findings on runs that are made of pods."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from joulemesh_collector.analysis.accounting import gpus
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.meters import best, read_meters
from joulemesh_collector.analysis.accounting.presence import STAMP_S, Holdings, Visit
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.model.finding import Finding, sole, some
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.run import Run
from joulemesh_collector.model.stay import are_pods
from joulemesh_collector.model.windows import common, united
from joulemesh_proto import nodeset
from joulemesh_proto.kubernetes import ALLOCATION, POD_UID


def with_holdings(account: Account) -> Account:
    device = account.device
    if not device.visits or not device.visits[0].stay.pod:
        return account
    by_pod = _allocations(account)
    held, times = Holdings(), defaultdict[str, list[Span]](list)
    for visit in device.visits:
        if spans := common([visit.span], account.spans):
            parts = [_part(account, each) for each in _held(by_pod[visit.stay.pod], visit)]
            if "" in parts or (visit.stay.wants_gpus and not parts):
                held.unknown.append(visit.stay.pod)
            for part in filter(None, parts):
                times[part] += spans
    for part, spans in times.items():
        spans[:] = united(spans)
        if meters := read_meters((s for s in device.series if s.channel.part == part), spans):
            held.own.append(best(meters))
        else:
            held.unknown.append(device.visits[0].stay.pod)
    others = sorted(by_pod.keys() - {visit.stay.pod for visit in device.visits})
    held.neighbours = [p for p in others if any(_seen(each, account.spans) for each in by_pod[p])]
    held.sharers = [
        pod
        for pod in held.neighbours
        if any(_seen(each, times.get(_part(account, each), ())) for each in by_pod[pod])
    ]
    return replace(account, held=held)


def gpus_held(account: Account, visit: Visit) -> list[str]:
    """By the ids that the kubelet gave them."""
    own = _allocations(account)[visit.stay.pod]
    return [each.channel.label("gpu") or "?" for each in _held(own, visit)]


def _allocations(account: Account) -> dict[str, list[Series]]:
    told = (each for each in account.device.series if each.channel.quantity == ALLOCATION)
    return grouped(told, lambda each: each.channel.label("pod") or "")


def _held(allocations: Sequence[Series], visit: Visit) -> list[Series]:
    """A pod keeps its GPUs for life. One seen briefly was that of an earlier pod of its name."""
    counts = [each.readings([visit.span]) for each in allocations]
    if not any(counts):  # The span may be cut to less than the time between two reads.
        start, end = visit.span
        counts = [
            each.readings([(start - by_s, end + by_s)])
            for each in allocations
            for by_s in [each.trace.interval_s]
        ]
    return [each for each, n in zip(allocations, counts, strict=True) if 2 * n > max(counts)]


def _seen(allocation: Series, spans: Iterable[Span]) -> bool:
    """Away from the edges, where one pod hands over to the next."""
    inner = [(a + by, b - by) for a, b in spans for by in [min(2 * STAMP_S, (b - a) / 4)]]
    return bool(inner and allocation.readings(inner))


def _part(account: Account, allocation: Series) -> str:
    """Empty unless exactly one metered GPU goes by that id."""
    named = gpus.named(account, [allocation.channel.label("gpu") or "?"])
    return named[0].part if len(named) == 1 else ""


def of_device(account: Account) -> Iterator[Finding]:
    held, name = account.held, account.device.name
    if held is None:
        return
    if held.neighbours:
        message = (
            f"{name} also ran {_some(held.neighbours)} on its GPUs, so the total holds other people's"
            " work. Use the run's attributed energy, or that of its own GPUs."
        )
        yield Finding("shared_node", "warning", message, name)
    if held.sharers:
        message = (
            f"{_some(held.sharers)} used a GPU of the run at the same time. A GPU has one meter, so"
            " the run's own GPUs' energy holds that work too."
        )
        yield Finding("shared_gpu", "warning", message, name)
    visits = account.device.visits or ()
    if unread := [v.stay.pod for v in visits if _tokens_missed(account, v)]:
        message = (
            f"The token counters of {_some(unread)} were not read from the start. What was served"
            " unread is missing, and the tokens per joule too low. The agent needs the source `pods`."
        )
        yield Finding("tokens_unread", "warning", message, name)


def _tokens_missed(account: Account, visit: Visit) -> bool:
    """A counter that is first read late, but at 0, is that of a server that was loading its model."""
    own = [s for s in account.device.series if s.channel.label(POD_UID) == visit.stay.uid]
    if not (read := [each for each in own if each.count > 1]):
        return visit.stay.serves
    first_s = min(each.at[0] for each in read)
    late = first_s > visit.span[0] + 2 * (STAMP_S + read[0].trace.interval_s)
    return bool(late and any(each.values[:1].any() for each in read if each.at[0] == first_s))


def of_run(run: Run, accounts: Sequence[Account], spans: Sequence[Span]) -> Iterator[Finding]:
    if unseen := [stay.pod for stay in run.stays if stay.end_unseen]:
        message = (
            f"No collector saw {_some(unseen)} end, and Kubernetes kept no time for it. The node is"
            " charged until the end was noticed, which may be far too long."
        )
        yield Finding("pod_end_unseen", "error", message)
    if unknown := {a.device.name: a.held.unknown for a in accounts if a.held and a.held.unknown}:
        pods, names = [pod for each in unknown.values() for pod in each], list(unknown)
        message = (
            f"It is not known which metered GPUs of {nodeset.fold(names)} belonged to {_some(pods)},"
            " so the run's own GPUs' energy is unknown. The agent must read those GPUs, and have"
            " the source `kubelet` (the chart's runs.ownGpus)."
        )
        yield Finding("unknown_gpu", "warning", message, sole(names))
    partly = [each for each in accounts if each.device.visits and each.spans != list(spans)]
    who = (
        "The run's pods were" if are_pods(run.stays) else "The job was suspended or shrank, and ran"
    )
    if names := [each.device.name for each in partly if each.counts]:
        message = (
            f"{who} on {nodeset.fold(names)} for a part of its time, and only that part"
            " of each node's energy counts."
        )
        yield Finding("part_time", "info", message, sole(names))
    if names := [each.device.name for each in partly if not each.counts]:
        message = (
            f"{who} on {nodeset.fold(names)} for a part of its time, but the meter"
            " around them counts throughout, so the total holds time in which the run was not there."
        )
        yield Finding("part_time", "warning", message, sole(names))


def _some(pods: Iterable[str]) -> str:
    return some(list(dict.fromkeys(pods)))
