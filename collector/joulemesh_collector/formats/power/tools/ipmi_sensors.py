"""A logged loop of `ipmitool sdr`, `ipmitool sensor` or ipmi-sensors, as whole devices' power."""

import math
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from joulemesh_collector.formats.power.tools import tokens
from joulemesh_collector.formats.power.tools.log import Log, Series
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_proto import power_sensors
from joulemesh_proto.channels import UNSTATED, VIA_BMC
from joulemesh_proto.power_sensors import UNKNOWN_W, Sensor

NAME = "a logged loop of `ipmitool sdr` or `ipmitool sensor`"

_WATTS = re.compile(r"Watts|\|\s*W\s*\|", re.IGNORECASE)
_STATES = {"ok", "ns", "na", "nc", "cr", "nr", "lnc", "lcr", "lnr", "unc", "ucr", "unr"}
# A discrete sensor's states follow a comma. `Watts * hour` and `Watts/second` are other units.
_READING = re.compile(r"([\d.,]+) +watts *(?:,.*)?", re.IGNORECASE)
_PLAIN = re.compile(r"[0-9]+([.,][0-9]+)?")


def recognizes(head: str) -> bool:
    lines = (line for _, line in tokens.lines(head)) if _WATTS.search(head) else ()
    return any(_WATTS.search(line) and _row(tokens.prefix(line)[2]) for line in lines)


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    log = Log(path, options, NAME, (), "run `date +%s` before each poll")
    hosts: dict[str, dict[Sensor, Series]] = defaultdict(lambda: defaultdict(Series))
    in_poll: Counter[tuple[str, str, int]] = Counter()
    dated = False
    for line, said in tokens.lines(content):
        if not _WATTS.search(said):
            if said.count("|") < 2 and tokens.time_line(said):
                log.between(line, said)
                in_poll.clear()
                dated = True
            continue
        host, time, rest = tokens.prefix(said)
        if (row := _row(rest)) and (place := log.place(line, time)) is not None:
            name, entity, reading = row
            in_poll[host, name, entity] += 1
            repeat = in_poll[host, name, entity] if dated and not time else 1
            # ipmitool 1.8.19 prints the locale's decimal mark, and never groups thousands.
            watts = _plain(reading) if "|" in rest else log.number(reading)
            sensor = Sensor(name, int(entity), min(repeat, 2))
            hosts[host][sensor].add(line, place, watts if watts < UNKNOWN_W else math.nan)
    read = [name for host, sensors in hosts.items() for name in _add(log, host, sensors)]
    return log.finish(read)


def _row(line: str) -> tuple[str, int, str] | None:
    """The name, the entity and the reading of a sensor in watts."""
    separator = next((each for each in "|\t;" if each in line), ",")
    cells = tokens.cells(line, separator)
    while cells and not cells[-1]:
        cells.pop()
    match cells:
        case [name, value, unit, state, *_] if unit.lower() == "watts" and _is_state(state):
            return name, 0, value
        case [name, whole, fraction, "Watts", state, *_] if separator == "," and _is_state(state):
            return name, 0, f"{whole}.{fraction}"
        case [name, value, state] if _is_state(state) and (watts := _READING.fullmatch(value)):
            return name, 0, watts[1]
        case [name, _, state, at, value] if _is_state(state) and (
            watts := _READING.fullmatch(value)
        ):
            entity = re.match(r"\d{1,3}", at, re.ASCII)
            return name, int(entity[0]) if entity else 0, watts[1]
        case [id_, name, _, *_, value, "W", event] if id_.isdecimal() and event[0] in "'N":
            return name, 0, value
    return None


def _plain(reading: str) -> float:
    return float(reading.replace(",", ".")) if _PLAIN.fullmatch(reading) else math.nan


def _is_state(cell: str) -> bool:
    return cell.lower() in _STATES or cell.startswith("0x")


def _add(log: Log, host: str, found: dict[Sensor, Series]) -> list[str]:
    """Adds the sensors that give the device's power, chosen as the live source does."""
    polls = max(len(series.values) for series in found.values())
    # A name seen twice now and then only shows that a `date` line is missing.
    sensors = [
        sensor
        for sensor, series in found.items()
        if np.isfinite(series.values).any()
        and (sensor.repeat == 1 or 4 * len(series.values) > polls)
    ]
    whole = [
        chosen
        for chosen in power_sensors.candidates(sensors)
        if any(found[sensor].has_readings for sensor in chosen)
    ]
    names = list(dict.fromkeys(sensor.name for sensor in sensors))
    if (log.options.column or "all").lower() != "all":
        wanted = log.wanted(names)
        chosen = [sensor for sensor in sensors if sensor.name in wanted]
    elif whole or not sensors:
        chosen = whole[0] if whole else []
    else:
        chosen = [sensor for sensor in sensors if sensor.repeat > 1]
        if not chosen:
            raise log.error(
                f"has no sensor that is known to meter the whole machine, only"
                f" {', '.join(names[:20])}; name the one that does with --column, or its supplies as A+B"
            )
    if twice := {s.name for s in sensors if s.repeat > 1} & {sensor.name for sensor in chosen}:
        raise log.error(
            f"has {min(twice)} several times to each time. If that is of several hosts,"
            " begin each line with `HOST: `; else run `date +%s` before each poll"
        )
    supplies = all(map(power_sensors.is_supply_input, chosen))
    boundary = UNSTATED if chosen not in whole else "wall" if supplies else "whole"
    alike = len({sensor.name for sensor in chosen}) < len(chosen)
    for position, sensor in enumerate(chosen, 1):
        feed = f"{sensor.name} #{position}" if alike else sensor.name
        if len(chosen) == 1:
            # One supply of several may stand by at 0 W, but no machine that answers does.
            watts = np.frombuffer(found[sensor].values)
            watts[watts == 0] = math.nan
        place = {"boundary": boundary, "meter": "ipmi", "feed": feed if len(chosen) > 1 else ""}
        log.add(found[sensor], log.channel(host, feed, labels=(VIA_BMC,), **place))
    return [sensor.name for sensor in chosen]
