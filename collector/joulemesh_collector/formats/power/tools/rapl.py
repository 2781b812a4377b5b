"""RAPL's domains as parts of a node, for the tools that print them."""

from collections.abc import Mapping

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


def counted(log: Log, domains: Mapping[str, str]) -> list[str]:
    """Those of a log's names for domains that are wanted, and lie in no other that is."""
    wanted = [name for name in log.wanted(domains) if domains[name] in _PARTS]
    inner = _IN_PACKAGE if "pkg" in map(domains.get, wanted) else ()
    return [name for name in wanted if domains[name] not in inner]


def channel(log: Log, host: str, domain: str, socket: str) -> Channel:
    """`socket` is empty for the sum over all."""
    name, boundary = _PARTS[domain]
    name += socket
    return log.channel(host, name, boundary=boundary, part=name, meter="rapl", quantity=ENERGY)
