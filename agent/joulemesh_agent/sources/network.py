"""Bytes received and sent on each InfiniBand port and physical Ethernet interface, from sysfs."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from joulemesh_agent.sources.base import AbsentError, Sample, SourceError
from joulemesh_agent.sources.sysfs import SysfsConfig, SysfsSource, contents, count, entries, peek
from joulemesh_agent.sources.traffic import Stream, Streams, Traffic

_ARPHRD_ETHER = "1"
# A switchdev representor repeats the traffic of the function that it stands for.
_REPRESENTOR = re.compile(r"(?:c\d+)?pf(\d+)(?:[vs]f\d+)?")
# InfiniBand counts 4-byte words, whatever the link's width. Its 32-bit counters stop at the top.
_WORD_BYTES = 4
_SATURATED = 2**32 - 1
_EXTENDED = ("counters_ext/port_rcv_data_64", "counters_ext/port_xmit_data_64")
_PLAIN = ("counters/port_rcv_data", "counters/port_xmit_data")


class _Port(NamedTuple):
    name: str
    fabric: str
    files: tuple[str, ...]
    function: Path
    """The physical PCI function that it is on."""
    unit_bytes: int = 1
    counts_wire: bool = False
    """Its counts include those of every other port on its function."""


class NetworkSource(SysfsSource):
    def __init__(self, config: SysfsConfig, node: str) -> None:
        super().__init__(config, node)
        self._net = f"{config.sys_root}/class/net"
        self._rdma = f"{config.sys_root}/class/infiniband"
        self._traffic = Traffic(self.device, f"{self.name}/", "network")
        self._ports: list[_Port] = []

    def _scan(self) -> None:
        found = [*self._rdma_ports(), *self._interfaces()]
        wires = {port.function for port in found if port.counts_wire}
        self._ports = [port for port in found if port.counts_wire or port.function not in wires]
        if not self._ports:
            raise AbsentError("there is no InfiniBand port or physical Ethernet interface")

    def _sample(self) -> Sample:
        streams: Streams = {}
        for port in self._ports:
            received, sent = (self._attempt(partial(self._bytes, port, at)) for at in port.files)
            streams[port] = Stream(
                port.name, {"rx": received, "tx": sent}, (("fabric", port.fabric),)
            )
        return self._traffic.update(streams)

    def _bytes(self, port: _Port, path: str) -> int:
        if (text := contents(path, "let this user read it")) is None:
            self.close()  # So that the next read looks for ports again.
            raise SourceError(f"{path} is gone")
        if (value := count(text)) is None:
            raise SourceError(f"{path} holds no count")
        if path.endswith(_PLAIN) and value == _SATURATED:
            raise SourceError(f"the 32-bit counter {path} is full; clear it with `perfquery -R`")
        return value * port.unit_bytes

    def _rdma_ports(self) -> Iterator[_Port]:
        for adapter in entries(self._rdma):
            function = _function(f"{self._rdma}/{adapter}")
            for number in entries(f"{self._rdma}/{adapter}/ports"):
                folder = f"{self._rdma}/{adapter}/ports/{number}"
                for names in (_EXTENDED, _PLAIN):
                    files = tuple(f"{folder}/{name}" for name in names)
                    # A driver with no performance agent has no files, or "N/A (no PMA)" in them.
                    if os.path.exists(files[0]) and not peek(files[0]).startswith("N/A"):
                        # RoCE bypasses the kernel, and with it the Ethernet interface's counts.
                        roce = peek(f"{folder}/link_layer") == "Ethernet"
                        fabric = "ethernet" if roce else "infiniband"
                        yield _Port(f"{adapter}/{number}", fabric, files, function, _WORD_BYTES)
                        break

    def _interfaces(self) -> Iterator[_Port]:
        folders = {name: f"{self._net}/{name}" for name in entries(self._net)}
        switched = {
            (peek(f"{folder}/phys_switch_id"), f"p{representor[1]}")
            for folder in folders.values()
            if (representor := _REPRESENTOR.fullmatch(peek(f"{folder}/phys_port_name")))
        }
        for name, folder in folders.items():
            if _is_physical_ethernet(folder):
                files = (f"{folder}/statistics/rx_bytes", f"{folder}/statistics/tx_bytes")
                wire = _counts_wire(folder, switched)
                yield _Port(name, "ethernet", files, _function(folder), counts_wire=wire)


def _function(folder: str) -> Path:
    device = Path(folder, "device")
    if (device / "physfn").exists():
        return (device / "physfn").resolve()
    device = device.resolve()
    return device.parent if ".sf." in device.name else device


def _counts_wire(folder: str, switched: set[tuple[str, str]]) -> bool:
    """In switchdev mode, mlx5's uplink counts the wire: RoCE and its virtual functions too.

    That mode shows in the uplink's representors, which are in `switched`, or in OFED's own file.
    """
    port = peek(f"{folder}/phys_switch_id"), peek(f"{folder}/phys_port_name")
    switchdev = port in switched or peek(f"{folder}/compat/devlink/mode") == "switchdev"
    return switchdev and Path(folder, "device/driver").resolve().name == "mlx5_core"


def _is_physical_ethernet(folder: str) -> bool:
    return (
        # Bonds, VLANs, bridges and veth have no device. IPoIB has one, but another type.
        os.path.exists(f"{folder}/device")
        and peek(f"{folder}/type") == _ARPHRD_ETHER
        # A port of an embedded switch names the interface that carries its traffic.
        and peek(f"{folder}/iflink") == peek(f"{folder}/ifindex")
        # Hyper-V's interface includes the counts of the virtual function under it.
        and not os.path.exists(f"{folder}/master/device")
        and not _REPRESENTOR.fullmatch(peek(f"{folder}/phys_port_name"))
    )
