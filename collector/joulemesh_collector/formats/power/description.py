"""Says in one line how a power file was read: its series, their quantity and unit, and its zone."""

from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.grouping import grouped
from joulemesh_proto import nodeset
from joulemesh_proto.channels import UNITS, Channel

_MOST_NAMES = 4


def line(source: str, log: PowerFile, options: FileOptions) -> str:
    """Such as `a.csv: 2 series of n01 (gpu0, gpu1) as power in W; times in UTC`."""
    alike = grouped((t.channel for t in log.traces if t.channel.meters_energy), _quantity)
    parts = [f"{_series(channels)} as {quantity}" for quantity, channels in alike.items()]
    said = [*(parts or ["no readings"]), log.read_as, _times(log, options)]
    return f"{source}: {'; '.join(filter(None, said))}"


def _quantity(channel: Channel) -> str:
    quantity = f"{channel.quantity} in {UNITS[channel.quantity]}"
    return f"mean {quantity}" if channel.kind == "mean" else quantity


def _series(channels: list[Channel]) -> str:
    names = list(dict.fromkeys(channel.name for channel in channels))
    shown = ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")
    devices = nodeset.fold(dict.fromkeys(channel.device for channel in channels))
    return f"{len(channels):,} series of {devices} ({shown})"


def _times(log: PowerFile, options: FileOptions) -> str:
    if log.undated:
        return "times with no date"
    if not log.zoneless:
        return "times as stated, with their zone"
    by_zone = grouped((spec.name for spec in log.devices), options.zone_of)
    whose = " for {}" if len(by_zone) > 1 else ""
    return "times " + ", ".join(
        f"in {zone or 'the local zone'}{whose.format(nodeset.fold(devices))}"
        for zone, devices in by_zone.items()
    )
