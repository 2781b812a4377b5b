"""Gathers the traces and findings of a power file, whatever its format."""

from pathlib import Path
from typing import Any

import numpy as np

from joulemesh_collector.formats.power_file import PowerFile
from joulemesh_collector.model.finding import Finding, Severity
from joulemesh_collector.model.system import DeviceSpec
from joulemesh_collector.model.trace import Floats, Stamps, Trace
from joulemesh_proto.channels import ENERGY, POWER, UNSTATED, Channel
from joulemesh_proto.errors import InputError


def channel(device: str, name: str, quantity: str = POWER, **place: Any) -> Channel:
    """Unless `place` says more, power is instantaneous, energy a counter, and the extent unknown."""
    kind = "counter" if quantity == ENERGY else "instant"
    place = {"kind": kind, "boundary": UNSTATED, "resolution": 0.0, **place}
    return Channel(device=device, name=name, quantity=quantity, **place)


class Contents:
    """Every message begins with the file's name. Findings are of `device`, if it has only one."""

    def __init__(self, path: Path | str, device: str | None = None) -> None:
        self.source, self.device = str(path), device
        self.traces: list[Trace] = []
        self.findings: list[Finding] = []

    def add_trace(self, channel: Channel, stamps_ns: Stamps, values: Floats) -> None:
        """NaN is no reading."""
        if not (read := np.isfinite(values)).all():
            stamps_ns, values = stamps_ns[read], values[read]
        self.traces.append(Trace(channel, stamps_ns, values, self.source))

    def add_positive(self, channel: Channel, stamps_ns: Stamps, watts: Floats, advice: str) -> None:
        """For a meter that writes zero or less when it fails."""
        if (usable := watts > 0).any():
            self.add_trace(channel, stamps_ns[usable], watts[usable])
        if bad := np.count_nonzero(~usable):
            seen = f"has {bad:,} of {len(watts):,} readings that are zero, negative or not a number"
            self.warn("bad_readings", f"{seen}. {advice}")

    def note(self, code: str, severity: Severity, message: str, device: str | None = None) -> None:
        message = f"{self.source} {message}"
        self.findings.append(Finding(code, severity, message, device or self.device))

    def warn(self, code: str, message: str, device: str | None = None) -> None:
        self.note(code, "warning", message, device)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.source}{',' * message.startswith('line')} {message}")

    def power_file(self, **about: Any) -> PowerFile:
        names = dict.fromkeys([self.device, *(trace.channel.device for trace in self.traces)])
        devices = [DeviceSpec(name=name) for name in names if name is not None]
        return PowerFile(self.traces, devices, list(dict.fromkeys(self.findings)), **about)
