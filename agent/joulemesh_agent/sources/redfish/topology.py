"""Tells which of a service's chassis is the device, and which are its parts or its neighbours."""

import re

from joulemesh_agent.sources.redfish.client import ROOT, DocumentError
from joulemesh_agent.sources.redfish.tree import Tree, is_absent, name_of
from joulemesh_agent.sources.redfish.values import text
from joulemesh_proto import settings

# Accelerator boards show as computer systems of their own beside the host.
BASEBOARD = re.compile(r"hgx|ubb|(gpu|accel\w*)[\W_]*(base)?board", re.IGNORECASE)
PART = re.compile(
    r"hgx|ubb|[cgd]pu|sxm|accel|asic|fpga|nvswitch|pcie|processor|memory|dimm|dram|nvme|fan|riser"
    r"|(base|mother|main)[\W_]?board|(back|mid)plane|storagedevice|networkingdevice"
    r"|(?<![a-z])(mem|oam|pdb|nic|psu?[\W_]?\d|(power[\W_]?)?supply[\W_#]*\d)(?![a-z])",
    re.IGNORECASE,
)

_PART_TYPES = ("Card", "Component", "Module", "Zone")
_ADD_ON_TYPES = ("Expansion", "IPBasedDrive", "Sidecar", "StorageEnclosure", "HeatExchanger")
_GROUP_TYPES = ("Rack", "RackGroup", "Row", "Pod", "ImmersionTank", "PowerStrip")
_SLED_TYPES = ("Blade", "Cartridge", "Sled")
_SERVER_TYPES = ("RackMount", "StandAlone", *_SLED_TYPES)
_ADVICE = "set chassis to the one that is this device, or uri to its reading"


class Topology:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.chassis = tree.members(tree.link(ROOT, "Chassis"), needed=True)
        self._systems = tree.members(tree.link(ROOT, "Systems"), needed=True)
        self._parent: dict[str, str] = {}

    def hosts(self) -> list[str]:
        """The computers that the service manages."""
        return [
            path
            for path in self._systems
            if not BASEBOARD.search(name_of(path))
            and text(self._tree.get(path), "SystemType") not in ("Virtual", "OS", "DPU")
        ]

    def named(self, name: str) -> str:
        names = {name_of(path): path for path in self.chassis}
        if name not in names:
            hint = settings.suggest(name, [*names])
            raise DocumentError(f"{self._tree.origin} has no chassis {name!r}; {hint}")
        return names[name]

    def device(self) -> str | None:
        """The chassis that encloses the one device, if there is any. Doubt is an error."""
        hosts = self.hosts()
        boxes = [path for path in self._survey() if self._could_be_device(path, bool(hosts))]
        sleds = [path for path in boxes if self._type(path) in _SLED_TYPES]
        if len(hosts) > 1:
            raise self._ambiguous(f"manages {len(hosts)} computers", boxes or self.chassis)
        if len(sleds) > 1:
            raise self._ambiguous(f"shows {len(sleds)} sleds", boxes)
        boxes = sleds or self._closest_to(hosts, boxes)
        boxes = [path for path in boxes if not set(self.around(path)) & set(boxes)]
        if len(boxes) > 1:
            raise self._ambiguous("shows several chassis that could be the device", boxes)
        return boxes[0] if boxes else None

    def shares_supplies(self, chassis: str) -> bool:
        """A sled's BMC lists the supplies of its enclosure, which feed the other sleds too."""
        fed = self._tree.get(chassis).get("PoweredByParent") is True and not self._outer(chassis)
        return fed or bool(self.enclosure(chassis)) or self._type(chassis) in _SLED_TYPES

    def enclosure(self, chassis: str) -> str | None:
        outer = self._outer(chassis)
        return outer if outer and self._type(outer) not in _GROUP_TYPES else None

    def _outer(self, chassis: str) -> str | None:
        outer = self._tree.link(chassis, "Links", "ContainedBy") or self._parent.get(chassis)
        return outer if outer != chassis else None

    def parts(self) -> list[str]:
        return [path for path in self._survey() if self._is_part(path)]

    def around(self, chassis: str) -> list[str]:
        """The chassis that contain this one."""
        outer = [chassis]
        while (parent := self._parent.get(outer[-1])) and parent not in outer:
            outer.append(parent)
        return outer[1:]

    def _survey(self) -> list[str]:
        for path in self.chassis:
            self._parent.update(dict.fromkeys(self._tree.links(path, "Links", "Contains"), path))
            if parent := self._tree.link(path, "Links", "ContainedBy"):
                self._parent[path] = parent
        return [path for path in self.chassis if (it := self._tree.get(path)) and not is_absent(it)]

    def _closest_to(self, hosts: list[str], boxes: list[str]) -> list[str]:
        """The boxes that the host names as its own; else those that name it; else all."""
        tree = self._tree
        own = [path for host in hosts for path in tree.links(host, "Links", "Chassis")]
        claiming = [
            path for path in boxes if {*hosts} & {*tree.links(path, "Links", "ComputerSystems")}
        ]
        closest = [path for path in boxes if path in own] or claiming
        # What could not be read may be the real device.
        for path in own if closest else [*hosts, *self.chassis]:
            if path in tree.unreadable and not set(closest) & set(own):
                raise DocumentError(tree.unreadable[path])
        return closest or boxes

    def _type(self, chassis: str) -> str:
        return text(self._tree.get(chassis), "ChassisType")

    def _is_part(self, chassis: str) -> bool:
        # Older OpenBMC types every board as RackMount, so the Id counts as well.
        kind = self._type(chassis)
        name = "" if kind in _SERVER_TYPES else text(self._tree.get(chassis), "Name")
        return kind in _PART_TYPES or bool(PART.search(f"{name_of(chassis)} {name}"))

    def _could_be_device(self, chassis: str, beside_host: bool) -> bool:
        kind = self._type(chassis)
        add_on = beside_host and kind in _ADD_ON_TYPES
        # Cisco's rack servers call themselves Rack. A real rack is not a computer's only chassis.
        group = kind in _GROUP_TYPES and not (beside_host and self.chassis == [chassis])
        return not (add_on or group or self._is_part(chassis))

    def _ambiguous(self, what: str, boxes: list[str]) -> DocumentError:
        names = ", ".join(map(name_of, boxes[:16]))
        return DocumentError(
            f"{self._tree.origin} {what}, so the device's power is ambiguous; {_ADVICE} "
            f"(chassis: {names or 'none'})"
        )
