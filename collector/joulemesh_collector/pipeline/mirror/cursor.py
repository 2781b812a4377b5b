"""How far the mirror has come, kept in one file that is replaced whole."""

from pathlib import Path
from typing import Literal

import msgspec

from joulemesh_collector.model.run import Window
from joulemesh_proto import durable
from joulemesh_proto.errors import JoulemeshError


class Page(msgspec.Struct, frozen=True, array_like=True):
    """A stretch of one stream. Each span holds its start and not its end."""

    stamps: Window
    unix_ns: Window
    """Where those stamps lie. Later clock exchanges would move them, and a resend would double."""
    steps_ns: Window
    """The steps of the grid that it completes, in Unix time."""


class Cursor(msgspec.Struct, kw_only=True):
    """Streams go by their spools' ids and stamps, which no compaction or restore changes."""

    format: Literal[1] = 1
    sent: dict[str, Page] = {}
    """The last page of each stream that the server has."""
    sending: dict[str, Page] = {}
    """Saved before any of it is sent."""
    roles: dict[str, list[tuple[int, str]]] = {}
    """Each device's, and from when on: a step that is written again must keep its tags."""
    store_id: str = ""
    marks_seen: int = 0
    mark_counts: dict[str, int] = {}
    """Of a shared store, which may name a run that has no new mark."""
    runs_due: set[str] = set()
    run_times: dict[str, int] = {}
    """The time of each run's point, which a better result must overwrite."""


class CursorFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._saved = path.read_bytes()
            self.cursor = msgspec.json.decode(self._saved, type=Cursor)
        except FileNotFoundError:
            self._saved, self.cursor = b"", Cursor()
        except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise JoulemeshError(
                f"cannot read the InfluxDB mirror's cursor {path} ({error}); restore it, or remove it"
                " and the measurement joulemesh_reading to send everything again"
            ) from None

    def save(self) -> None:
        if (data := msgspec.json.encode(self.cursor)) == self._saved:
            return
        fresh = self._path.with_suffix(".new")
        try:
            fresh.parent.mkdir(parents=True, exist_ok=True)
            fresh.write_bytes(data)
            durable.publish(fresh, self._path)
        except OSError as error:
            raise JoulemeshError(f"cannot write {self._path}: {error.strerror}") from None
        self._saved = data
