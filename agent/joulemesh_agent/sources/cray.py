"""Energy and power of an HPE Cray node and its parts, from /sys/cray/pm_counters."""

import re
from functools import partial

from joulemesh_agent.sources.base import AbsentError, Sample, SourceError
from joulemesh_agent.sources.freshness import Freshness
from joulemesh_agent.sources.sysfs import Attribute, SysfsConfig, SysfsSource, entries, peek
from joulemesh_proto.channels import ENERGY, POWER, UNITS, Channel

_FILE = re.compile(r"(?:(cpu|memory|accel)(\d*)_)?(energy|power)")
_BOUNDARIES = {"": "dc", "cpu": "cpu", "memory": "dram", "accel": "gpu"}
_LIMITS = {POWER: 0xFFFF, ENERGY: 1e15}
_TRIES = 3
# The node's controller refreshes the files ten times a second.
_STALE_S = 2.0


class CraySource(SysfsSource):
    def __init__(self, config: SysfsConfig, node: str) -> None:
        super().__init__(config, node)
        self._root = f"{config.sys_root}/cray/pm_counters"
        self._files: dict[Channel, Attribute] = {}
        self._state: dict[str, Attribute] = {}
        self._seen: dict[str, int] = {}
        self._freshness = Freshness(_STALE_S)
        self._zeros: dict[Channel, float] | None = None
        """After a restart: what each counter read first."""

    def _scan(self) -> None:
        names = entries(self._root)
        found = [match for name in names if (match := _FILE.fullmatch(name))]
        # An empty accelerator slot has files that read 0.
        empty = {
            _part(match)
            for match in found
            if match[1] and match[3] == ENERGY and peek(f"{self._root}/{match[0]}").startswith("0 ")
        }
        found = [match for match in found if _part(match) not in empty]
        if not found:
            raise AbsentError(f"there are no counters in {self._root}")
        parts = {_part(match) for match in found}
        self._files = {self._channel(m, parts): self._keep(f"{self._root}/{m[0]}") for m in found}
        self._state = {
            name: self._keep(f"{self._root}/{name}")
            for name in ("freshness", "startup", "generation")
            if name in names
        }

    def _channel(self, match: re.Match[str], parts: set[str]) -> Channel:
        part, group, quantity = _part(match), f"cray.{match[1]}", match[3]
        return Channel(
            device=self.device,
            name=(part or "cray") + (".power" if quantity == POWER else ""),
            quantity=quantity,
            kind="instant" if quantity == POWER else "counter",
            boundary=_BOUNDARIES[match[1] or ""],
            part=part,
            within=group if match[2] and group in parts else "",
            meter="cray",
            labels=(("refresh_s", "0.1"),),
            resolution=1,
        )

    def _sample(self) -> Sample:
        state, sample = self._snapshot()
        seen, self._seen = self._seen, state
        if "freshness" in state and self._freshness.is_stale(state["freshness"], 0):
            raise SourceError(f"{self._root}/freshness stands still; check the node's controller")
        if seen and state.get("generation") != seen.get("generation"):
            self._faults.append("the node's power cap was changed")
        if seen and state.get("startup") != seen.get("startup"):
            self._faults.append("the node's controller restarted, and its counters with it")
            self._zeros = {}
        # Restarted counters may go on from anywhere. Only a fall tells a report of the break.
        for channel, value in sample.items():
            if self._zeros is not None and channel.quantity == ENERGY and value is not None:
                sample[channel] = value - self._zeros.setdefault(channel, value - 1)
        return sample

    def _snapshot(self) -> tuple[dict[str, int], dict[Channel, float | None]]:
        """The files as of one refresh."""
        after = self._read_state()
        for _ in range(_TRIES):
            self._faults.clear()
            sample = {c: self._attempt(partial(_value, c, file)) for c, file in self._files.items()}
            before, after = after, self._read_state()
            if before == after:
                return after, sample
        raise SourceError(f"{self._root} changed during each of {_TRIES} reads")

    def _read_state(self) -> dict[str, int]:
        return {name: file.number() for name, file in self._state.items()}


def _part(match: re.Match[str]) -> str:
    return f"cray.{match[1]}{match[2]}" if match[1] else ""


def _value(channel: Channel, file: Attribute) -> float:
    value = file.number(UNITS[channel.quantity])
    if not 0 < value < _LIMITS[channel.quantity]:
        raise SourceError(f"{file.path} reads {value}, which is no reading")
    return value
