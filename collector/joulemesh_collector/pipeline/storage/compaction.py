"""Repacks a stream's many small batches into a chunk per source. No reading changes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.pipeline.query import rollups
from joulemesh_collector.pipeline.storage import chunk_codec, columns
from joulemesh_collector.store.interface import Compaction, Store
from joulemesh_proto import limits
from joulemesh_proto.v1 import ingest_pb2, readings_pb2

CHUNK_TICKS = 750
_STREAMS_PER_COMMIT = 32
_VALUES_AT_ONCE = 125_000

_Unrolled = tuple[ingest_pb2.Batch, readings_pb2.Layout, columns.Table]
"""A chunk that waits for its rollup, since those are made several at a time."""


def compact(store: Store, ticks: int) -> int:
    """A chunk's worth of each stream that has as much, or has ended. Returns the batches repacked."""
    due = store.compactable(ticks)
    groups = (due[at : at + _STREAMS_PER_COMMIT] for at in range(0, len(due), _STREAMS_PER_COMMIT))
    return sum(store.replace_batches(_repacked(store, streams, ticks)) for streams in groups)


def _repacked(store: Store, streams: list[int], ticks: int) -> list[Compaction]:
    done: list[Compaction] = []
    unrolled: list[_Unrolled] = []
    for stream, batches in store.loose_batches(streams, ticks):
        layouts, chunks = {layout.id: layout for layout in store.layouts(stream)}, []
        for chunk, table in _chunks(batches, layouts):
            chunks.append(chunk)
            # A source's trouble is told only by its chunk.
            if table is None or chunk.blocks[0].problem:
                continue
            if rollups.applies(layout := layouts[chunk.blocks[0].layout_id]):
                unrolled.append((chunk, layout, table))
                if sum(each.size for _, _, each in unrolled) > _VALUES_AT_ONCE:
                    _roll_up(unrolled)
                    unrolled = []
        done.append(Compaction(stream, [batch.sequence for batch in batches], chunks))
    _roll_up(unrolled)
    return done


def _roll_up(unrolled: Sequence[_Unrolled]) -> None:
    made = rollups.of_tables([(layout, table) for _, layout, table in unrolled])
    for (chunk, _, _), rollup in zip(unrolled, made, strict=True):
        chunk.rollup = rollup


def _chunks(
    batches: Sequence[ingest_pb2.Batch], layouts: Mapping[int, readings_pb2.Layout]
) -> Iterator[tuple[ingest_pb2.Batch, columns.Table | None]]:
    damaged: list[ingest_pb2.Batch] = []
    decoded = columns.pieces(batches, layouts, lambda batch, _: damaged.append(batch))
    by_layout = grouped(decoded, lambda piece: piece[1].layout_id)
    # They are kept as they are, so that reports go on naming the damage.
    yield from ((batch, None) for batch in damaged)
    for pieces in by_layout.values():
        # A source's trouble stays with the stretch of time in which it had it.
        for _, alike in groupby(pieces, lambda piece: piece[1].problem):
            yield from _merged(list(alike))


def _merged(pieces: list[columns.Piece]) -> Iterator[tuple[ingest_pb2.Batch, columns.Table]]:
    if len(pieces) > 1 and sum(table.size for _, _, table in pieces) > limits.VALUES_PER_BATCH:
        yield from _merged(pieces[: len(pieces) // 2])
        yield from _merged(pieces[len(pieces) // 2 :])
        return
    chunk, table = columns.spanning(pieces)
    chunk.blocks.append(pieces[-1][1])
    chunk.chunk = chunk_codec.encode(table) if table.size else b""
    chunk.blocks[0].ticks = table.shape[1]
    yield chunk, table
