"""Writes one spool's layouts and batches straight into a store, with no service between."""

import threading
from collections import deque
from copy import copy

from joulemesh_collector.store.interface import Delivery, Store, StoreError
from joulemesh_proto.layouts import STAMP_LIMIT_NS
from joulemesh_proto.v1 import ingest_pb2, readings_pb2

_WAITING_BYTES = 256 << 20


class StoreSink:
    """What the store does not take, as on a full disk, waits in memory."""

    def __init__(self, store: Store, origin: ingest_pb2.Origin) -> None:
        self._store, self._origin = store, origin
        self._stream: int | None = None
        self._layouts: list[readings_pb2.Layout] = []
        self._waiting: deque[ingest_pb2.Batch] = deque()
        self._waiting_bytes = 0
        self.trouble: StoreError | None = None
        """Why batches wait."""
        self.tried = threading.Event()

    def add_layout(self, layout: readings_pb2.Layout) -> None:
        self._layouts.append(layout)

    def append(self, batch: ingest_pb2.Batch) -> None:
        self._waiting.append(batch)
        self._waiting_bytes += batch.ByteSize()
        while self._waiting_bytes > _WAITING_BYTES and len(self._waiting) > 1:
            # The hole in the numbers shows in reports.
            oldest, following = self._waiting.popleft(), self._waiting[0]
            self._waiting_bytes -= oldest.ByteSize() + following.ByteSize()
            following.marks.extend(oldest.marks)
            following.wall_pairs.extend(oldest.wall_pairs)
            self._waiting_bytes += following.ByteSize()
        try:
            self._stream = self._stream or self._store.open_stream(self._origin).key
            while self._waiting:
                _deliver(self._store, self._stream, *self._layouts, self._waiting[0])
                self._layouts.clear()
                self._waiting_bytes -= self._waiting.popleft().ByteSize()
            self.trouble = None
        except StoreError as error:
            self.trouble = error
        self.tried.set()

    def copy(self, source: Store, target: Store) -> None:
        """Gives `target` the whole run: what `source`, which is the sink's store, has, and the rest."""
        layouts, cursor = [*self._layouts], 0
        batches: list[ingest_pb2.Batch] = []
        if (key := self._stream) is not None:
            layouts += source.layouts(key)
            batches += source.batches(key, -STAMP_LIMIT_NS, STAMP_LIMIT_NS)
            cursor = source.stream(key).cursor
        if key is not None and batches:
            marks = source.marks(self._origin.run_id)
            batches[0].marks.extend(mark for stream, mark in marks if stream == key)
            for clock_ns, wall_ns in source.wall_pairs(key):
                batches[0].wall_pairs.add(clock_ns=clock_ns, wall_ns=wall_ns)
            batches[-1].final = source.stream(key).final
        # A collector on the same folder may have packed batches into chunks, which have no numbers.
        for number, batch in enumerate(batches, 1):
            batch.sequence = number
        shift = len(batches) - cursor
        for batch in self._waiting:
            batches.append(renumbered := copy(batch))
            renumbered.sequence += shift
        _deliver(target, target.open_stream(self._origin).key, *layouts, *batches)


def _deliver(store: Store, stream: int, *items: readings_pb2.Layout | ingest_pb2.Batch) -> None:
    store.append([Delivery(stream, item) for item in items])
