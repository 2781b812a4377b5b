"""One start's batches on disk, from which they are sent and, if need be, sent again.

A spool is a folder of `origin`, `layouts` and segments named after their first batch. Only the
process that made it ever appends to it, so no number is used twice, whatever a crash left behind.
"""

import errno
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from joulemesh_agent import segments
from joulemesh_proto import durable, limits
from joulemesh_proto.errors import JoulemeshError
from joulemesh_proto.v1 import ingest_pb2, readings_pb2

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)

_HELD_BYTES = 16 << 20
"""How much waits in memory while the disk takes nothing."""
_ENVELOPE_BYTES = 16
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_UNREADABLE_S = 300.0
"""A file that fails for this long, and not for a shortage, no longer holds up those after it."""


def fits_a_message(item: Message) -> bool:
    return item.ByteSize() + _ENVELOPE_BYTES <= limits.MESSAGE_BYTES


def _parse(kind: type[M], data: bytes) -> Iterator[M | None]:
    for payload in segments.records(data):
        try:
            yield None if payload is None else kind.FromString(payload)
        except DecodeError:
            yield None


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _tombstone(first: int, last: int, reason: str) -> ingest_pb2.Batch:
    stone = ingest_pb2.Tombstone(first_sequence=first, reason=reason)
    return ingest_pb2.Batch(sequence=last, tombstone=stone)


class Spool:
    """One thread adds to it, and others read. Reading raises `OSError` where a retry may work."""

    def __init__(self, path: Path, origin: ingest_pb2.Origin, *, finished: bool) -> None:
        """The first `write` makes the folder of a new one."""
        self.path = path
        self.origin = origin
        self.finished = finished
        """No more batches will be added."""
        self.stored = 0
        """The collector last said that it has the batches up to this one."""
        self.on_append: Callable[[], None] = lambda: None
        self.size = 0
        self._lock = threading.Lock()
        self._sizes: dict[int, int] = {}
        """The synced length of each segment, by its first batch, the oldest first."""
        self._layouts: dict[int, readings_pb2.Layout] = {}
        self._layouts_written = 0
        self._held: deque[tuple[int, bytes]] = deque()
        """The newest batches, which are not on disk yet."""
        self._held_bytes = 0
        self._overflowed = 0
        """The last batch that left memory without reaching the disk."""
        self._failing_since: dict[Path, float] = {}
        if not finished:
            self.last_sequence = 0

    @classmethod
    def load(cls, path: Path) -> "Spool | None":
        """An earlier start's spool; None if it holds nothing. Raises if it cannot be delivered."""
        files = {
            int(name[:12]): path / name
            for name in os.listdir(path)
            if name[12:] == ".seg" and name.isascii() and name[:12].isdecimal() and int(name[:12])
        }
        data = (path / "origin").read_bytes() if _size(path / "origin") else b""
        if (version := segments.format_of(data)) > segments.FORMAT:
            raise JoulemeshError(
                f"{path} has spool format {version}, and this joulemesh reads up to"
                f" {segments.FORMAT}; upgrade joulemesh to deliver it"
            )
        if (origin := next(filter(None, _parse(ingest_pb2.Origin, data)), None)) is None:
            if files:
                raise JoulemeshError(f"{path} is damaged: nothing says whose readings it holds")
            return None
        spool = cls(path, origin, finished=True)
        spool._sizes = {first: _size(files[first]) for first in sorted(files)}
        spool.size = sum(spool._sizes.values())
        return spool

    @cached_property
    def last_sequence(self) -> int:
        """A torn tail counts as one more batch, so that its loss is reported."""
        first = max(self._sizes, default=1)
        last, torn, final = first - 1, False, False
        for batch in _parse(ingest_pb2.Batch, self._read(self._segment(first))):
            torn = batch is None
            if batch is not None and batch.sequence > last:
                last, final = batch.sequence, batch.final
        return last + (torn and not final)

    def add_layout(self, layout: readings_pb2.Layout) -> None:
        self._layouts[layout.id] = layout

    def layout(self, layout_id: int) -> readings_pb2.Layout | None:
        if not self._layouts and self.finished:
            stored = _parse(readings_pb2.Layout, self._read(self.path / "layouts"))
            self._layouts = {layout.id: layout for layout in stored if layout is not None}
        return self._layouts.get(layout_id)

    def hold(self, batch: ingest_pb2.Batch) -> None:
        """Keep a batch in memory until a `write` succeeds."""
        payload = batch.SerializeToString()
        with self._lock:
            while self._held and self._held_bytes + len(payload) > _HELD_BYTES:
                self._overflowed = self._release()
            self._held.append((batch.sequence, payload))
            self._held_bytes += len(payload)

    def publish(self, batch: ingest_pb2.Batch) -> None:
        """Let readers have the batches up to this one, from the disk or else from memory."""
        with self._lock:
            self.last_sequence = batch.sequence
            self.finished = batch.final
        self.on_append()

    def write(self, segment_bytes: int) -> None:
        """Sync all that is only in memory, and what a wipe took of the origin and layouts."""
        self._write_heading()
        while self._held:
            sequence, payload = self._held[0]
            first = next(reversed(self._sizes), sequence)
            size = self._sizes.get(first, 0)
            # Readers go by offsets, so a segment that was cut or deleted is never continued.
            if size >= segment_bytes or size != _size(self._segment(first)):
                first = sequence
            size = segments.append_durably(self._segment(first), payload)
            with self._lock:
                self.size += size - self._sizes.get(first, 0)
                self._sizes[first] = size
                self._release()

    def drop_oldest(self, *, only_stored: bool = False) -> bool:
        """Delete the oldest segment that is no longer written to. False if there is none."""
        firsts = list(self._sizes)
        if not self.size or (len(firsts) < 2 and not self.finished):
            return False
        following = firsts[1] if len(firsts) > 1 else self.last_sequence + 1
        if only_stored and following > self.stored + 1:
            return False
        with self._lock:
            self.size -= self._sizes.pop(firsts[0])
            self._sizes.setdefault(following, 0)
        with suppress(OSError):
            if len(firsts) > 1:
                self._segment(firsts[0]).unlink()
            else:
                # An empty segment's name still tells how many batches there were.
                os.truncate(self._segment(firsts[0]).rename(self._segment(following)), 0)
                (self.path / "layouts").unlink()
        return True

    def batches(self, after: int) -> Iterator[ingest_pb2.Batch | None]:
        """Every batch past `after` for ever, tombstones for those gone, and None when caught up."""
        ready: deque[ingest_pb2.Batch] = deque()
        segment, offset = 0, 0
        while True:
            if not ready:
                last = self.last_sequence
                if after < last:
                    segment, offset = self._fill(ready, after, segment, offset)
            following = ready[0].sequence if ready else last + 1
            if following > after + 1:
                first, after = after + 1, following - 1
                yield _tombstone(first, after, self._why_gone(first, after))
            elif ready:
                after = following
                yield self._sendable(ready.popleft())
            else:
                yield None

    def _fill(
        self, ready: deque[ingest_pb2.Batch], after: int, segment: int, offset: int
    ) -> tuple[int, int]:
        """Read on from `offset` in `segment` until there are batches. Returns where that ended."""
        with self._lock:
            sizes, held, last = dict(self._sizes), list(self._held), self.last_sequence
        start = max([segment, *(first for first in sizes if first <= after + 1)])
        for first, size in sizes.items():
            if first >= start and not ready:
                data = self._read(self._segment(first), offset if first == segment else 0, size)
                for batch in _parse(ingest_pb2.Batch, data):
                    if batch is not None and batch.sequence > after:
                        ready.append(batch)
                        after = batch.sequence
                segment, offset = first, size
        if not ready:
            waiting = (payload for sequence, payload in held if after < sequence <= last)
            ready.extend(map(ingest_pb2.Batch.FromString, waiting))
        return segment, offset

    def _why_gone(self, first: int, last: int) -> str:
        with self._lock:
            if first <= self._overflowed <= last:
                return "the spool's disk took no more"
            capped = first < min(self._sizes, default=0)
        return "the spool was over its cap" if capped else "the spool lost them"

    def _sendable(self, batch: ingest_pb2.Batch) -> ingest_pb2.Batch:
        """A message over the limit would end every stream that carries it, for ever."""
        layouts = filter(None, (self.layout(block.layout_id) for block in batch.blocks))
        if fits_a_message(batch) and all(map(fits_a_message, layouts)):
            return batch
        reason = f"they or their layout were over the limit of {limits.MESSAGE_BYTES:,} bytes"
        log.error("batch %d of %s is set aside: %s", batch.sequence, self.path, reason)
        return _tombstone(batch.sequence, batch.sequence, reason)

    def _read(self, path: Path, start: int = 0, end: int | None = None) -> bytes:
        """Nothing for a file that is gone for good: its batches then count as lost."""
        data = b""
        try:
            with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
                file.seek(start)
                data = file.read(-1 if end is None else end - start)
        except OSError as error:
            if error.errno in _SHORTAGES:
                raise
            since = self._failing_since.setdefault(path, time.monotonic())
            if time.monotonic() - since < _UNREADABLE_S:
                raise
            log.error("gave up reading %s: %s", path, error.strerror)
        else:
            self._failing_since.pop(path, None)
        return data

    def _write_heading(self) -> None:
        if not _size(self.path / "origin"):
            self.path.mkdir(mode=0o700, exist_ok=True)
            segments.append_durably(self.path / "origin", self.origin.SerializeToString())
            durable.sync(self.path.parent)
            if self._sizes:
                log.warning("%s was deleted, with any readings that waited in it", self.path)
                # So that the next start does not blame the cap.
                self._segment(min(self._sizes)).touch(0o600)
        if not _size(self.path / "layouts"):
            self._layouts_written = 0
        for layout in list(self._layouts.values())[self._layouts_written :]:
            segments.append_durably(self.path / "layouts", layout.SerializeToString())
            self._layouts_written += 1

    def _release(self) -> int:
        sequence, payload = self._held.popleft()
        self._held_bytes -= len(payload)
        return sequence

    def _segment(self, first: int) -> Path:
        return self.path / f"{first:012d}.seg"
