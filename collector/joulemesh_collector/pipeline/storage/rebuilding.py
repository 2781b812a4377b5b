"""Makes rollups anew from their chunks, where they are missing, damaged or of another method."""

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial

from joulemesh_collector.analysis.integrate import rollup
from joulemesh_collector.pipeline.query import rollups
from joulemesh_collector.pipeline.storage import columns
from joulemesh_collector.store.interface import Store, Stretch
from joulemesh_proto.codec import CodecError
from joulemesh_proto.v1 import ingest_pb2, readings_pb2

_READINGS_PER_SLICE = 2_000_000
_MOST_SLICES = 10_000
"""Of one stream, whose stamps may be wild."""


def rebuild(
    store: Store, stretches: Iterable[Stretch], seconds: float = math.inf
) -> tuple[int, list[Stretch]]:
    """Returns how many it made in about that time, and what is left.

    Streams take turns, a slice each and from their ends, since recent readings are asked for most.
    """
    left, made, deadline = deque(stretches), 0, time.monotonic() + seconds
    while left and time.monotonic() < deadline:
        stream, last_ns, first_ns, slice_ns = left.popleft()
        layouts = {each.id: each for each in store.layouts(stream) if rollups.applies(each)}
        if layouts and first_ns is None:
            first_ns = store.first_stamp(stream)
        if not layouts or first_ns is None:
            continue
        if not slice_ns:
            reading_s = min(each.interval_s / len(each.channels) for each in layouts.values())
            usual_ns = round(1e9 * _READINGS_PER_SLICE * reading_s)
            slice_ns = max(usual_ns, (last_ns - first_ns) // _MOST_SLICES, 1)
        start_ns = max(first_ns, last_ns - slice_ns)
        stored, others = store.outline(stream, (start_ns, last_ns))
        sound = all(rollup.is_current(each) for _, each in stored)
        if not sound or any(_lacks_one(layouts, each) for each in others):
            made += store.renew_rollups(stream, (start_ns, last_ns), partial(_renew, layouts))
        if start_ns > first_ns:
            left.append(Stretch(stream, start_ns - 1, first_ns, slice_ns))
    return made, list(left)


def _lacks_one(layouts: Mapping[int, readings_pb2.Layout], chunk: ingest_pb2.Batch) -> bool:
    if not chunk.chunk or chunk.blocks[0].problem or chunk.blocks[0].layout_id not in layouts:
        return False
    return not rollup.is_current(chunk.rollup)


def _renew(layouts: Mapping[int, readings_pb2.Layout], chunk: ingest_pb2.Batch) -> bool:
    if not _lacks_one(layouts, chunk):
        return False
    layout = layouts[chunk.blocks[0].layout_id]
    try:
        [(_, table)] = columns.tables(chunk, {layout.id: len(layout.channels)})
    except CodecError:
        return False  # It stays as it is, so that reports go on naming the damage.
    chunk.rollup = rollups.of_table(layout, table)
    chunk.ClearField("summary")
    return bool(chunk.rollup)
