"""Walks a service's documents during discovery, getting each at most once."""

import re
import time
from typing import Any
from urllib.parse import unquote

from joulemesh_agent.sources.base import SourceError
from joulemesh_agent.sources.redfish.client import ROOT, Client, DocumentError, GoneError
from joulemesh_agent.sources.redfish.values import Document, at, items, text

KEYS = """
    Id Name Status Links Members Members@odata.nextLink Systems SystemType Chassis ChassisType
    Power PowerControl PowerSupplies PowerSubsystem PowerCapacityWatts EnvironmentMetrics Metrics
    Sensors Reading ReadingRangeMax ReadingType ReadingUnits PhysicalContext ReadingBasis
    RelatedItem PoweredByParent SerialNumber
    PowerWatts InputPowerWatts EnergyJoules EnergykWh PowerEquipment RackPDUs Outlets Mains
""".split()  # noqa: SIM905 - a list would take a line a word
_SCHEME_AND_HOST = re.compile(r"^(?:https?:)?//[^/?]*", re.IGNORECASE)
_MOST_DOCUMENTS = 2000
_LONGEST_WALK_S = 120


class Tree:
    """One discovery's view. It outlives a busy or silent spell, so that the walk can resume."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._documents: dict[str, Document] = {}
        self._deadline = 0.0
        self.origin = client.origin
        self.unreadable: dict[str, str] = {}
        """Why documents that seem to exist could not be read."""

    def resume(self) -> None:
        self._deadline = time.monotonic() + _LONGEST_WALK_S

    def get(self, path: str | None) -> Document:
        """A document, which is empty if it is missing or unreadable."""
        if path is None:
            return {}
        if path not in self._documents:
            if len(self._documents) >= _MOST_DOCUMENTS:
                raise DocumentError(f"{self.origin} has too many documents to search; set uri")
            if time.monotonic() > self._deadline:
                raise SourceError(f"{self.origin} is slow to search; setting uri saves the search")
            try:
                self._documents[path] = self._client.get(path, KEYS)
            except DocumentError as error:
                if path == ROOT:
                    raise SourceError(f"{error}; is url a Redfish service?") from None
                self._documents[path] = {}
                if not isinstance(error, GoneError):
                    self.unreadable[path] = str(error)
        return self._documents[path]

    def path(self, link: str) -> str | None:
        """`link` in one spelling; None if it is empty or leads to another host."""
        target = self.origin.target(link) if link else None
        return (target and target.rstrip("/")) or None

    def link(self, path: str | None, *pointer: str) -> str | None:
        """Where the link at `pointer` in a document leads."""
        return self.path(text(self.get(path), *pointer, "@odata.id"))

    def links(self, path: str | None, *pointer: str) -> list[str]:
        found = (self.path(text(item, "@odata.id")) for item in items(self.get(path), *pointer))
        return [*filter(None, found)]

    def members(self, collection: str | None, *, needed: bool = False) -> list[str]:
        """The members on all pages. If they are `needed`, an unreadable page is an error."""
        found: list[str] = []
        seen = set()
        while collection is not None and collection not in seen:
            seen.add(collection)
            page = self.get(collection)
            if needed and collection in self.unreadable:
                raise DocumentError(self.unreadable[collection])
            if needed and len(seen) > 1 and not page:
                raise DocumentError(f"{self.origin}{collection}, a collection's page, is missing")
            found += self.links(collection, "Members")
            # Scheme and host are no part of a resource's name, and a BMC has its own idea of them.
            link = _SCHEME_AND_HOST.sub("", text(page, "Members@odata.nextLink"))
            collection = self.origin.target(link, collection) if link else None
        return [*dict.fromkeys(found)]


def name_of(path: str) -> str:
    """The last segment of a path, which the standard makes the resource's Id."""
    return unquote(path.rpartition("/")[2])


def is_absent(resource: Any) -> bool:
    return bool(at(resource, "Status", "State") == "Absent")
