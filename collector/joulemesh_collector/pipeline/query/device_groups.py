"""Which devices hold which. They are analysed together, since only one of them may count."""

from collections.abc import Iterable, Sequence

from joulemesh_collector.model.membership import Member, membership
from joulemesh_collector.model.system import System


class Families:
    def __init__(self, system: System) -> None:
        self._specs, self._inside = system.by_name(), system.contents()
        self._outer = {name: outer for outer, inner in self._inside.items() for name in inner}

    def around(self, name: str) -> list[str]:
        """It, and what holds it, the outermost last."""
        return [name, *(self.around(self._outer[name]) if name in self._outer else ())]

    def root(self, name: str) -> str:
        return self.around(name)[-1]

    def role(self, name: str, read_as: str) -> str:
        """What the description says goes first."""
        stated = self._specs[name].role if name in self._specs else None
        return stated or ("rack" if read_as == "node" and name in self._inside else read_as)

    def metered(self, names: Sequence[str]) -> dict[str, Member]:
        """Whole families as their meters show them, whichever runs they serve."""
        specs = tuple(self._specs[name].bare() for name in names if name in self._specs)
        return membership(tuple(names), System(device=specs))

    def members(self, name: str) -> list[str]:
        inside = self._inside.get(name, ())
        return [name, *(each for inner in inside for each in self.members(inner))]

    def leaves(self, name: str) -> list[str]:
        """Those of its members that hold no other: a rack stands for its trays."""
        return [each for each in self.members(name) if not self._inside.get(each)]

    def innermost(self, names: Iterable[str]) -> set[str]:
        """Of these, and of all that are described."""
        return {leaf for name in {*names, *self._specs} for leaf in self.leaves(name)}
