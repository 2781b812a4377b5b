"""Which devices of a system description take part in a run, and with what share."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from joulemesh_collector.model.system import DeviceSpec, System, names
from joulemesh_proto.channels import Role
from joulemesh_proto.errors import InputError


class Member(NamedTuple):
    spec: DeviceSpec
    within: str | None
    """The member that contains it."""


@lru_cache(maxsize=64)
def membership(devices: tuple[str, ...], system: System) -> dict[str, Member]:
    """The run's own devices with their contents, and the equipment that serves them.

    Equipment for a set of nodes is shared out by their number. A container takes part only if the
    run has all its nodes, or a stated share of it: its meter sees other people's nodes too.
    """
    tree = Tree(system)
    members = {name: tree.spec(name) for named in devices for name in (named, *tree.below(named))}
    own = set(members)
    for name in tree.names:
        if name in own or tree.is_node(name):
            continue
        try:
            spec, served = tree.spec(name), tree.served(name)
        except RecursionError:
            raise InputError(f"{name} serves too long a chain of devices; name its nodes") from None
        part = sum(node in own for node in served) / len(served) if served else 1.0
        if part == 1 or (part and spec.share):
            members[name] = spec
        elif part and not tree.nodes_in(name):
            members[name] = replace(spec, share=part)
    return {
        name: Member(spec, next((outer for outer in tree.above(name) if outer in members), None))
        for name, spec in members.items()
    }


def served(equipment: Collection[str], system: System) -> dict[str, Sequence[str]]:
    """The nodes that each is there for; none where that is not stated."""
    tree = Tree(system) if equipment else None
    return {name: tree.served(name) for name in sorted(equipment) if tree}


def families(members: Mapping[str, Member]) -> list[list[str]]:
    """Each outermost device with all that lies in it. Only one layer of them may count."""
    inside: dict[str, list[str]] = {}
    for name in members:
        outer = name
        while (within := members[outer].within) is not None:
            outer = within
        inside.setdefault(outer, []).append(name)
    return list(inside.values())


def shared_containers(devices: tuple[str, ...], system: System) -> dict[str, list[str]]:
    """The containers of a run's devices that take no part in it, with their other nodes."""
    members, tree = membership(devices, system), Tree(system)
    outers = dict.fromkeys(outer for name in devices for outer in tree.above(name))
    return {
        outer: [node for node in tree.nodes_in(outer) if node not in members]
        for outer in outers
        if outer not in members
    }


class Tree:
    """Which devices hold and serve which."""

    def __init__(self, system: System) -> None:
        self._specs = system.by_name()
        self._inside = system.contents()
        self._outer = {name: outer for outer, inner in self._inside.items() for name in inner}
        self.names = list(self._specs | self._outer)

    def spec(self, name: str) -> DeviceSpec:
        spec = self._specs.get(name) or DeviceSpec(name=name)
        share, outer = spec.share, self._outer.get(name)
        # Half of an array is half of each of its servers. Nodes decide the shares in their rack.
        if share is None and outer is not None and not self.is_node(name):
            stated = self.spec(outer).share
            share = stated if stated and not self.nodes_in(outer) else None
        return replace(spec, role=self.role(name), share=share)

    def role(self, name: str) -> Role | None:
        if name in self._specs and (stated := self._specs[name].role):
            return stated
        # What lies in an array is storage, and what lies in a rack is a node.
        outer = self.role(self._outer[name]) if name in self._outer else None
        role = outer if outer != "rack" else None
        return role or ("rack" if name in self._inside else None)

    def is_node(self, name: str) -> bool:
        return self.role(name) in (None, "node")

    def below(self, name: str) -> list[str]:
        inside = self._inside.get(name, ())
        return [each for inner in inside for each in (inner, *self.below(inner))]

    def above(self, name: str) -> list[str]:
        outer = self._outer.get(name)
        return [] if outer is None else [outer, *self.above(outer)]

    def root(self, name: str) -> str:
        return [name, *self.above(name)][-1]

    def leaves(self, name: str) -> list[str]:
        """Of it and what lies in it, those that hold no other: a rack stands for its trays."""
        return [each for each in (name, *self.below(name)) if not self._inside.get(each)]

    def innermost(self, names: Iterable[str]) -> set[str]:
        """Of these, and of all that are described."""
        return {leaf for name in {*names, *self._specs} for leaf in self.leaves(name)}

    def metered(self, names: Sequence[str]) -> dict[str, Member]:
        """Whole families as their meters show them, whichever runs they serve."""
        described = (self._specs[name] for name in names if name in self._specs)
        # Shares and ratings are about runs.
        specs = tuple(replace(each, share=None, declared_w=None, serves=None) for each in described)
        return membership(tuple(names), System(device=specs))

    def nodes_in(self, name: str) -> list[str]:
        return list(filter(self.is_node, self.below(name)))

    def served(self, name: str, asking: tuple[str, ...] = ()) -> Sequence[str]:
        """As stated, or else the nodes in it or beside it. None at all means every run."""
        for each in (name, *self.above(name)):
            if each in self._specs and (stated := self._specs[each].serves):
                return self._nodes_behind(names(stated), (*asking, name))
            if nodes := self.nodes_in(each):
                return nodes
        return ()

    def _nodes_behind(self, devices: list[str], asking: tuple[str, ...]) -> list[str]:
        """To serve a rack or a leaf switch is to serve its nodes."""
        nodes: list[str] = []
        for name in devices:
            if self.is_node(name):
                nodes.append(name)
            elif name not in asking:
                if not (behind := self.served(name, (*asking, *devices))):
                    return []
                nodes += behind
        return list(dict.fromkeys(nodes))
