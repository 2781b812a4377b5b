"""A Prometheus query's result, as the channels of the devices that its labels name."""

import re
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np

from joulemesh_collector.formats.power.contents import Contents
from joulemesh_collector.formats.power.prometheus import query_result
from joulemesh_collector.formats.power.prometheus.metric_meters import (
    DeviceMeters,
    exporter,
    gpu_uuid,
)
from joulemesh_collector.formats.power.prometheus.query_result import (
    PROMTOOL_HEAD,
    RAW_QUERY,
    Metric,
)
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_proto import nodeset

NAME = "a saved Prometheus query result"

_JSON = re.compile(r'"resultType"\s*:|"metric"\s*:\s*\{|"errorType"\s*:')
_SCRAPE = re.compile(r"^# TYPE \w+ (gauge|counter|untyped|summary|histogram)$", re.MULTILINE)
_HOST_LABELS = (
    "host",
    "hostname",
    "nodename",
    "node",
    "Hostname",
    "kubernetes_node",
    "host_name",
    "k8s_node_name",
)
# What a machine's name gains as its full name, or as its BMC's.
_SUFFIX = re.compile(r"(?:[-_](?:bmc|ipmi|idrac|ilo|mgmt))?(?:\.[A-Za-z].*)?$", re.IGNORECASE)
_OF_BMC = re.compile(r"^[\d.]+$|:|(?<![a-z])(bmc|ipmi|idrac|ilo|mgmt|oob)(?![a-z])", re.IGNORECASE)
_ADDRESS = re.compile(r"(?:\w+://)?(?:[^/]*@)?(?:\[([^\]]*)\]|([^:/]*))(?::\d+)?(?:/.*)?")


def recognizes(head: str) -> bool:
    if _is_json(head):
        return bool(_JSON.search(head))
    return (" @[" in head and bool(PROMTOOL_HEAD.search(head))) or bool(_SCRAPE.search(head))


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    log = Contents(path)
    if _is_json(content):
        metrics = query_result.from_json(content, log)
    elif _SCRAPE.search(content):
        raise log.error(f"is an exporter's page, which shows one moment; {RAW_QUERY}")
    else:
        metrics = query_result.from_promtool(content, log)
    if not metrics:
        raise log.error("holds no series; check the query's metric and its time range")
    if all(len(metric.values) == 1 for metric in metrics):
        raise log.error(f"has one sample of each series; {RAW_QUERY}")
    _note_stale(log, metrics)
    return power_file(log, metrics, options.device)


def power_file(log: Contents, metrics: list[Metric], device: str) -> PowerFile:
    """`device` is for series whose labels name none."""
    exporters, findings = {}, []
    for name, own in _by_device(metrics, device).items():
        if (meters := DeviceMeters(name, own, log.source)).traces:
            exporters[name] = frozenset(each for each in map(exporter, own) if each is not None)
            log.traces += meters.traces
            findings += meters.findings
    if not exporters:
        names = ", ".join(sorted({metric.name for metric in metrics})[:5])
        raise log.error(
            f"has no series of a device's power or energy, only {names}; query a metric whose name"
            " has its unit, such as _watts or _joules_total"
        )
    _check_matched(log, exporters)
    # The order of findings is part of an imported run's id.
    log.findings.sort(key=lambda finding: finding.code == "query_warning")
    log.findings += findings
    return log.power_file()


def _is_json(content: str) -> bool:
    # promtool begins a series that has no name with its labels, in braces too.
    return bool(re.match(r'\s*(\[|\{\s*")', content))


def _by_device(metrics: list[Metric], unnamed: str) -> dict[str, list[Metric]]:
    # Only some exporters add a host label. It then names the others at the same address too.
    hosts_at: dict[str, set[str]] = defaultdict(set)
    for metric in metrics:
        if (host := _host(metric)) and (address := _address(metric)):
            hosts_at[address].add(host)
    devices: dict[str, list[Metric]] = defaultdict(list)

    def named(metric: Metric) -> str:
        address = _address(metric)
        known = min(hosts_at[address]) if len(hosts_at[address]) == 1 else address
        return _host(metric) or known or unnamed

    # An exporter's pod gets a new name and address at each start, while its GPUs stay. Of a GPU's
    # several names, one that has other meters too is its node's.
    nodes = {named(metric) for metric in metrics if not gpu_uuid(metric)}
    homes: dict[str, str] = {}
    for metric in sorted(metrics, key=lambda metric: named(metric) not in nodes):
        uuid = gpu_uuid(metric).lower()
        devices[homes.setdefault(uuid, named(metric)) if uuid else named(metric)].append(metric)
    for name in list(devices):
        short = _SUFFIX.sub("", name)
        if short != name and short in devices and not _share_series(devices[name], devices[short]):
            devices[short] += devices.pop(name)
    return dict(sorted(devices.items()))


def _share_series(these: list[Metric], those: list[Metric]) -> bool:
    """If so, names such as n01 and n01.other.site may well be of two machines."""
    return bool({m.name for m in these if exporter(m)} & {m.name for m in those if exporter(m)})


def _host(metric: Metric) -> str:
    if exporter(metric) is None:
        return ""
    return next((metric.labels[key] for key in _HOST_LABELS if metric.labels.get(key)), "")


def _address(metric: Metric) -> str:
    instance = metric.labels.get("instance", "")
    match = _ADDRESS.fullmatch(instance)
    return (match[1] or match[2] or "") if match else instance


def _check_matched(log: Contents, exporters: dict[str, frozenset[str]]) -> None:
    """A BMC's address or a pod's name makes a second device of a machine that has a name."""
    bmcs = [name for name, each in exporters.items() if each == {"ipmi"} and _OF_BMC.search(name)]
    hosts = [
        name for name, each in exporters.items() if each & {"node", "DCGM"} and "ipmi" not in each
    ]
    if bmcs and hosts:
        raise log.error(
            f"has the BMCs {nodeset.fold(bmcs)} and the hosts {nodeset.fold(hosts)}, and does"
            " not tell which are one machine; query only ipmi_dcmi_power_consumption_watts or only"
            " the hosts' metrics, or give each BMC's series a `host` label"
        )
    for one, other in combinations(dict.fromkeys(exporters.values()), 2):
        if not one & other:
            these, those = (
                nodeset.fold(name for name in exporters if exporters[name] == each)
                for each in (one, other)
            )
            message = (
                f"has {these} from one exporter and {those} from another, and all were"
                " counted. If they are the same machines, query only one exporter's metrics."
            )
            log.warn("devices_unmatched", message)
            return


def _note_stale(log: Contents, metrics: list[Metric]) -> None:
    """query_range answers on one grid, and fills it with the last sample for up to 5 minutes."""
    metrics = [metric for metric in metrics if exporter(metric) is not None]
    step = min((np.diff(m.stamps_ns).min() for m in metrics if len(m.values) > 1), default=0)
    still = ((m.values[2:] == m.values[1:-1]) & (m.values[2:] == m.values[:-2]) for m in metrics)
    off_grid = ((m.stamps_ns - metrics[0].stamps_ns[0]) % step for m in metrics)
    if step and not any(map(np.any, off_grid)) and any(map(np.any, still)):
        message = (
            f"has values that repeat on an exact grid of {step / 1e9:g} s. If it is from query_range,"
            " which repeats the last sample for up to 5 minutes, gaps may pass as readings;"
            f" {RAW_QUERY}."
        )
        log.warn("stale_samples", message)
