"""Finds the runs that held the same devices at the same time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from joulemesh_collector.analysis.attribution.holders import holder_of, with_job_stays
from joulemesh_collector.model.finding import Finding, sole, some
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.holder import Company, Holder
from joulemesh_collector.model.marks import key_of
from joulemesh_collector.model.run import Run, Window
from joulemesh_collector.model.stay import Stay, are_pods
from joulemesh_collector.model.windows import common
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.runs.run_registry import load_run
from joulemesh_collector.store.interface import Store
from joulemesh_proto import nodeset
from joulemesh_proto.v1.ingest_pb2 import TIMEBASE_BOOT

_SLACK_NS = 60 * 10**9
_POD_SLACK_NS = 2 * 10**9
"""Kubernetes gives its times in whole seconds."""
POD_LABEL = "pod"


class Loaded(NamedTuple):
    run: Run
    placer: Placer
    holder: Holder

    @classmethod
    def of(cls, store: Store, run: Run, placer: Placer) -> "Loaded":
        """An embedded run has every device that its sources read."""
        live = (each for each in placer.own_streams if each.origin.timebase == TIMEBASE_BOOT)
        layouts = (layout for stream in live for layout in store.layouts(stream.key))
        if read := [device.name for layout in layouts for device in layout.devices]:
            run = replace(run, devices=tuple(dict.fromkeys([*run.devices, *read])))
        return cls(run, placer, holder_of(run))


class Beside(NamedTuple):
    company: Company | None
    findings: list[Finding]


NOBODY = Beside(None, [])


def near(store: Store, placer: Placer, window: Window) -> list[str]:
    """The runs that may reach into a window of that line: embedded ones, or else the cluster's."""
    embedded = bool(placer.own_streams)
    slack_ns = _SLACK_NS + (0 if embedded else placer.home.spread_ns(window[0]))
    return store.runs_near(window[0] - slack_ns, window[1] + slack_ns, embedded=embedded)


def holders(runs: Sequence[Loaded], placer: Placer) -> list[Holder]:
    """On that line, each knowing the others of which it is a part."""
    carried = [_carried(each, placer) for each in runs]
    by_key = grouped((each.run.id for each in runs), key_of)

    def outers(each: Loaded) -> Iterator[str]:
        # A command stands for the runs in its log, and the job slurm-12 for its step slurm-12.0.
        if each.placer.run_id != each.run.id:
            yield each.placer.run_id
        key = key_of(each.placer.run_id)
        while key := key.rpartition(".")[0]:
            yield from by_key.get(key, ())

    pods_on: dict[str, list[tuple[str, Stay]]] = defaultdict(list)
    for holder in carried:
        for stay in holder.stays if are_pods(holder.stays) else ():
            pods_on[stay.node].append((holder.id, stay))
    found = []
    for holder, each in zip(carried, runs, strict=True):
        around, named = _pods_around(holder, pods_on), each.run.labels.get(POD_LABEL)
        own = [run for run, stay in around if named in (stay.pod, stay.pod.partition("/")[2])]
        amid = () if own else tuple(dict.fromkeys(run for run, _ in around))
        found.append(replace(holder, inside=(*outers(each), *own[:1]), amid=amid))
    by_id = {each.id: each for each in found}
    return [with_job_stays(each, by_id) for each in found]


def _pods_around(
    holder: Holder, pods_on: Mapping[str, Sequence[tuple[str, Stay]]]
) -> list[tuple[str, Stay]]:
    if holder.stays or len(holder.nodes) != 1:
        return []
    start, end = holder.window
    return [
        (run, stay)
        for run, stay in pods_on.get(min(holder.nodes), ())
        if stay.window[0] - _POD_SLACK_NS <= start and end <= stay.window[1] + _POD_SLACK_NS
    ]


def _carried(loaded: Loaded, to: Placer) -> Holder:
    """On the line of a run that another collector may have opened."""
    if to.own_streams:
        return loaded.holder
    shift_ns = to.home.bridge(loaded.placer.home.epoch, loaded.run.span[0]).shift_ns
    return loaded.holder.shifted(shift_ns) if shift_ns else loaded.holder


def beside(store: Store, run: Run, placer: Placer, now_ns: int) -> Beside:
    """All that the run's part depends on, and no more, since a stored result is held against it."""
    ids = [each for each in near(store, placer, run.span) if each != run.id]
    if not ids:
        return NOBODY
    loaded = [Loaded.of(store, *load_run(store, each, now_ns)) for each in ids]
    # The runs in an embedded command's log are listed among the cluster's.
    loaded = [each for each in loaded if bool(each.placer.own_streams) == bool(placer.own_streams)]
    own, *all_others = holders([Loaded.of(store, run, placer), *loaded], placer)
    devices = _shares(own)
    others = [
        cut
        for each in all_others
        if run.id not in each.inside and (cut := each.cut(run.span, devices))
    ]
    known = {each.id for each in others}
    others = [replace(h, inside=tuple(filter(known.__contains__, h.inside))) for h in others]
    if not others:
        return NOBODY
    company = Company(tuple(others), tuple(filter(known.__contains__, own.inside)), own.amid)
    names = {each.run.id: each.run.name for each in loaded}
    # A run and those around it are no strangers, and a job speaks for its steps.
    strangers = [h for h in others if h.id not in own.inside and set(h.inside) <= set(own.inside)]
    return Beside(company, list(_findings(run, own, strangers, names)))


def _findings(
    run: Run, own: Holder, others: Sequence[Holder], names: dict[str, str]
) -> Iterator[Finding]:
    """A device whose shares add up to no more than all of it is shared as intended."""
    shares = _shares(own)
    users: dict[str, list[tuple[Holder, float]]] = defaultdict(list)
    for other in others:
        if common([other.window], run.performance.windows):
            for name, share in _shares(other).items():
                if common(_there(own, name), _there(other, name)):
                    users[name].append((other, share))
    devices_by_users: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, using in users.items():
        if shares[name] + _most_at_once(using) > 1 + 1e-9:
            devices_by_users[tuple(f"{names[o.id]} ({o.id})" for o, _ in using)].append(name)
    for named, devices in devices_by_users.items():
        message = (
            f"{nodeset.fold(devices)} also served {some(named)} during this run, and that energy is"
            " in both totals. The attributed energy is this run's part alone."
        )
        yield Finding("shared_device", "warning", message, sole(devices))


def _there(holder: Holder, device: str) -> list[Window]:
    return [each.window for each in holder.stays if each.node == device] or [holder.window]


def _shares(holder: Holder) -> dict[str, float]:
    return holder.nodes | {name: use.share or 1.0 for name, use in holder.equipment.items()}


def _most_at_once(others: list[tuple[Holder, float]]) -> float:
    spans = [(holder.window, share) for holder, share in others]
    return max(sum(share for (a, b), share in spans if a <= at < b) for (at, _), _ in spans)
