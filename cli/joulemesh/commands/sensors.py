"""`joulemesh sensors`."""

from collections import defaultdict
from pathlib import Path

import click
import msgspec

from joulemesh.options import common
from joulemesh.options.declaring import Command
from joulemesh.terminal.output import Output
from joulemesh_agent.config import load_config, origin
from joulemesh_agent.probe import Probe, probe
from joulemesh_agent.sources import SOURCES
from joulemesh_collector.analysis.accounting.snapshot import whole_power_w
from joulemesh_collector.model.sensors import SensorChannel, SensorDevice, Sensors, Unavailable
from joulemesh_collector.render.sensors import print_sensors
from joulemesh_proto.channels import UNITS, Channel


@click.command("sensors", cls=Command)
def command(config: Path | None = common.config, output: Output = common.output) -> None:
    """Show what can be read here, with one reading each, and why each other source cannot."""
    settings = load_config(config)
    found = _gather(probe(settings.build_sources(origin(config))))
    if not settings.source:
        found.unavailable += [
            Unavailable(kind, f"needs a [[source]] with {entry.needs}, in the --config file")
            for kind, entry in SOURCES.items()
            if entry.needs and kind != "simulated"
        ]
    output.result(msgspec.json.encode(found), lambda file: print_sensors(found, file))


def _gather(probes: list[Probe]) -> Sensors:
    devices: dict[str, SensorDevice] = {}
    readings: dict[Channel, list[tuple[float, float]]] = defaultdict(list)
    unavailable = []
    for each in probes:
        source = each.source
        for name, role in source.devices.items():
            device = devices.setdefault(name, SensorDevice(name, role))
            device.role = role if device.role == "node" else device.role
            device.simulated |= source.simulated
        latest = each.samples[-1][1] if each.samples else dict.fromkeys(source.promised)
        for channel, value in latest.items():
            taken = [(at, sample.get(channel)) for at, sample in each.samples]
            readings[channel] += [(at, known) for at, known in taken if known is not None]
            unit = UNITS.get(channel.quantity) or channel.label("unit") or ""
            devices.setdefault(
                channel.device, SensorDevice(channel.device, "node")
            ).channels.append(
                SensorChannel(channel.name, channel.boundary, value, unit, source.config.type)
            )
        if each.problem:
            unavailable.append(Unavailable(source.config.type, each.problem, source.identity))
    for name, watts in whole_power_w(readings).items():
        devices[name].power_w = watts
    return Sensors(devices=list(devices.values()), unavailable=unavailable)
