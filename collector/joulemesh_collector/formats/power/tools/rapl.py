"""RAPL's domains as parts of a node, for the tools that print them."""

from collections.abc import Collection

from joulemesh_collector.formats.power.tools.log import Log
from joulemesh_proto.channels import ENERGY, UNSTATED, Channel

# What psys encloses is up to the board's maker.
_PARTS = {
    "pkg": ("cpu", "cpu"),
    "ram": ("dram", "dram"),
    "psys": ("psys", UNSTATED),
    "cores": ("cores", "cpu"),
    "gpu": ("graphics", "cpu"),
}
_IN_PACKAGE = ("cores", "gpu")


def counts(domain: str, present: Collection[str]) -> bool:
    return domain in _PARTS and not (domain in _IN_PACKAGE and "pkg" in present)


def channel(log: Log, host: str, domain: str, socket: str) -> Channel:
    """`socket` is empty for the sum over all."""
    name, boundary = _PARTS[domain]
    name += socket
    return log.channel(host, name, boundary=boundary, part=name, meter="rapl", quantity=ENERGY)
