"""The list of sensors in a terminal."""

from typing import TextIO

from rich.console import Group

from joulemesh_collector.model.sensors import SensorChannel, SensorDevice, Sensors
from joulemesh_collector.render import terminal, units
from joulemesh_collector.render.tables import Table
from joulemesh_collector.render.terminal import text


def print_sensors(sensors: Sensors, file: TextIO) -> None:
    sections = [_device(device) for device in sensors.devices]
    if sensors.unavailable:
        reasons = (
            (text(u.name or u.source, "yellow"), text(u.reason)) for u in sensors.unavailable
        )
        sections.append(Group(text("Unavailable", "bold"), terminal.labelled(reasons)))
    terminal.show(file, *sections)


def _device(device: SensorDevice) -> Group:
    whole = "no meter reads the whole device"
    if device.power_w is not None:
        whole = f"{units.si(device.power_w, 'W')} for the whole device"
    simulated = "  SIMULATED" if device.simulated else ""
    title = text(f"{device.name} ({device.role}): {whole}{simulated}", "bold")
    rows = [(c.name, c.source, c.boundary, _value(c)) for c in device.channels]
    table = terminal.table(Table(("Channel", "Source", "Boundary", "Reading"), rows, left=3))
    return Group(title, table) if rows else Group(title)


def _value(channel: SensorChannel) -> str:
    if channel.value is None:
        return "no reading"
    if channel.unit == "W":
        return units.si(channel.value, "W")
    if channel.unit in ("J", "B"):
        return f"counter at {units.si(channel.value, channel.unit)}"
    return f"{units.count(channel.value)} {channel.unit}".strip()
