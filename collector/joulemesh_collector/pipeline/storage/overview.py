"""A store's format, size, span of time, counts and outlook, as `store info` shows them."""

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from joulemesh_collector.pipeline.storage.outlook import outlook
from joulemesh_collector.pipeline.storage.retention import stored_span
from joulemesh_collector.store import Location, backups, open_store, ownership


def overview(location: Location) -> dict[str, object]:
    """It creates no store."""
    if isinstance(location, Path):
        path, served = str(backups.existing_store(location)), ownership.is_served(location)
    else:
        path, served = str(location), None
    with closing(open_store(location, create=False)) as store:
        start, end = map(_iso, span) if (span := stored_span(store)) else (None, None)
        facts = {"path": path, "id": store.id, **store.usage()._asdict()}
        facts |= {"start": start, "end": end, "served": served}
        ahead = outlook(store, (span[1] - span[0]) / 1e9 if span else 0.0)._asdict()
    thinned = _iso(at_ns) if (at_ns := ahead.pop("thinned_ns")) else None
    free_bytes = ahead.pop("room").free_bytes
    return facts | {"free_bytes": free_bytes, **ahead, "thinned_until": thinned}


def _iso(unix_ns: int) -> str:
    return datetime.fromtimestamp(round(unix_ns / 1e9), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
