"""What a site's series in InfluxDB meter: their devices by tags, and their units by names."""

import math
from functools import partial
from itertools import combinations

import numpy as np

from joulemesh_collector.formats.power.contents import Contents, channel
from joulemesh_collector.formats.power.prometheus import query_result
from joulemesh_collector.formats.power.prometheus.query_result import Metric
from joulemesh_collector.formats.power.table import headings
from joulemesh_collector.formats.power.table.headings import Unit
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.remote.influxdb_query import Points, Query
from joulemesh_proto import limits
from joulemesh_proto.channels import POWER
from joulemesh_proto.errors import InputError
from joulemesh_proto.power_sensors import UNKNOWN_W

# Where Telegraf polls other machines, `host` is the one that it runs on.
_POLLED_TAGS = ("server", "source", "agent_host")
_DEVICE_TAGS = (*_POLLED_TAGS, "hostname", "nodename", "node", "host", "device")


def metric_of(points: Points) -> Metric:
    tags = {key: value for key, value in points.tags.items() if value}
    stamps, values = zip(*points.values, strict=True)
    return Metric(tags, np.array(stamps, np.int64), np.array(values, np.float64))


def add(log: Contents, query: Query, metrics: list[Metric], unnamed: str, unit: str | None) -> None:
    """`unnamed` is the device of series whose tags name none."""
    devices = grouped(metrics, partial(_device, log, query, unnamed))
    if twice := devices.keys() & {trace.channel.device for trace in log.traces}:
        raise InputError(f"two of --query give series of {min(twice)}; keep one for each device")
    for device, own in sorted(devices.items()):
        _add_device(log, query, device, own, unit)


def _device(log: Contents, query: Query, unnamed: str, metric: Metric) -> str:
    if query.device_tag is None:
        return next((metric.labels[tag] for tag in _DEVICE_TAGS if tag in metric.labels), unnamed)
    if query.device_tag not in metric.labels:
        raise log.error(
            f"has a series with no tag {query.device_tag!r}, only"
            f" {', '.join(metric.labels) or 'none'}; check GROUP BY in --query"
        )
    return metric.labels[query.device_tag]


def _add_device(
    log: Contents, query: Query, device: str, metrics: list[Metric], stated: str | None
) -> None:
    units = {_unit(log, query, metric, stated) for metric in metrics}
    if len(units) > 1:
        raise log.error(f"has series of {device} in several units; narrow --query")
    metrics = _continued(metrics)
    tags = query_result.differing_labels(metrics)
    feeds = [",".join(f"{tag}={metric.labels.get(tag, '')}" for tag in tags) for metric in metrics]
    _check_pollers(log, device, metrics)
    if len(metrics) > 1 and not query.summed:
        raise log.error(
            f"has {len(metrics)} series of {device} ({'; '.join(feeds[:3])}), and does not"
            f" say whether they add up; pick one with WHERE, add them with SELECT sum({query.field}),"
            " or name the tag of the device with GROUP BY"
        )
    (quantity, factor), meter = units.pop(), f"{query.measurement}.{query.field}"
    for feed, metric in zip(feeds, metrics, strict=True):
        name, values = f"{meter}/{feed}" if feed else meter, metric.values * factor
        is_power = quantity == POWER
        sound = (values >= 0) & (values <= limits.LARGEST) & ~(is_power & (values == UNKNOWN_W))
        if dropped := int((~sound).sum()):
            message = f"has {dropped:,} impossible readings, which are left out."
            log.warn("bad_readings", message, device)
        if is_power and 0 < (zeros := int((values == 0).sum())) < sound.sum():
            message = (
                f"has 0 W in {zeros:,} of {len(values):,} points of {name}, which count as such."
                " If they stand for no reading, leave them out with WHERE."
            )
            log.warn("bad_readings", message, device)
        made = channel(device, name, quantity, meter=meter, feed=feed)
        log.add_trace(made, metric.stamps_ns[sound], values[sound])


def _changed_tags(one: Metric, other: Metric) -> set[str]:
    return {tag for tag, _ in one.labels.items() ^ other.labels.items()}


def _continued(metrics: list[Metric]) -> list[Metric]:
    """A series that begins after another has ended is that meter under new tags, not one more."""
    meters: list[list[Metric]] = []
    for metric in sorted(metrics, key=lambda each: each.stamps_ns[0]):
        ended = [each for each in meters if each[-1].stamps_ns[-1] < metric.stamps_ns[0]]
        if ended:
            changes = [len(_changed_tags(each[-1], metric)) for each in ended]
            ended[changes.index(min(changes))].append(metric)
        else:
            meters.append([metric])
    return [query_result.joined(each) for each in meters]


def _check_pollers(log: Contents, device: str, metrics: list[Metric]) -> None:
    polled = [m for m in metrics if any(m.labels.get(tag) == device for tag in _POLLED_TAGS)]
    for one, other in combinations(polled, 2):
        if _changed_tags(one, other) == {"host"}:
            hosts = " and ".join(sorted(each.labels.get("host", "") for each in (one, other)))
            raise log.error(
                f"has one meter of {device} from two hosts, {hosts}, and a sum would count"
                " it twice; pick one host with WHERE, or if they are the devices, GROUP BY host"
            )


def _unit(log: Contents, query: Query, metric: Metric, stated: str | None) -> Unit:
    """The series' own goes before --unit, as in a table."""
    tag, names = metric.labels.get("unit"), (query.field, query.measurement)
    own = headings.unit(tag) if tag else None
    own = own or next(filter(None, map(headings.stated_unit, names)), None)
    if own and not math.isnan(own.factor):
        return own
    what = f"{query.measurement}.{query.field}" + (f" (in {tag})" if tag else "")
    if (tag and not own) or headings.is_other_quantity(query.field):
        raise InputError(f"{what} of {log.source} is neither power nor energy; narrow --query")
    if stated is not None:
        if not (given := headings.unit(stated)) or math.isnan(given.factor):
            raise InputError(f"--unit: {stated!r} is no clear unit; write it like W, mW, kWh or J")
        return given
    if own or any(map(headings.hints_at_unit, names)):
        raise InputError(f"the unit of {what} in {log.source} is unclear; give it with --unit")
    log.warn("unit_assumed", f"gives no unit for {what}, which is read as watts. Check that it is.")
    return Unit(POWER, 1.0)
