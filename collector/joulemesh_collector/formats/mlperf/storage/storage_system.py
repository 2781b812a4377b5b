"""What a Storage submission's system description says about where the storage is."""

import re
from pathlib import Path

from joulemesh_collector.formats import json_documents, text
from joulemesh_collector.formats.json_documents import objects
from joulemesh_proto.errors import InputError

# v3.0's tool quotes the keys.
_SETTING = re.compile(
    r"^[ \t\"']*(storage_location|benchmark_api)[ \t\"']*:([^#\n]*)", re.MULTILINE
)


def find(folder: Path) -> Path | None:
    """systems/NAME.yaml, or v1.0's systems/NAME.json, for a run under results/NAME."""
    folder = folder.resolve()
    for system in (folder, *folder.parents):
        if system.parent.name.lower() == "results":
            for suffix in (".yaml", ".yml", ".json"):
                if (file := system.parent.parent / "systems" / (system.name + suffix)).is_file():
                    return file
    return None


def remote(file: Path) -> bool | None:
    """None if it does not tell. Submitters write these by hand, and some do not parse."""
    try:
        return _by_nodes(file) if file.suffix == ".json" else _by_location(file)
    except InputError:
        return None


def _by_location(file: Path) -> bool | None:
    settings = dict(reversed(_SETTING.findall(text.read_text(file).lower())))
    location = settings.get("storage_location", "")
    if "remote" not in location and ("local" in location or "converged" in location):
        return False
    return "remote" in location or "object" in settings.get("benchmark_api", "") or None


def _by_nodes(file: Path) -> bool | None:
    """Remote if a kind of node has drives and runs no benchmark; local for one such host alone."""
    system = (json_documents.read(file) or [{}])[0]
    nodes, hosts = objects(system.get("nodes")), objects(system.get("benchmark_hosts"))
    clients = {str(host.get("node_type_name")).lower() for host in hosts}
    holders = {str(node.get("node_type_name")).lower() for node in nodes if node.get("drives")}
    if not clients or not holders:
        return None
    if len(nodes) > 1 and holders - clients:
        return True
    return False if len(nodes) == len(hosts) == 1 else None
