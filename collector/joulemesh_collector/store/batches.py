"""What every store keeps of a batch's readings."""

from joulemesh_proto.v1 import ingest_pb2


def body_of(batch: ingest_pb2.Batch) -> bytes:
    """Without its layouts, marks and clock data, which are stored apart."""
    readings = ingest_pb2.Batch(
        sequence=batch.sequence,
        first_ns=batch.first_ns,
        last_ns=batch.last_ns,
        blocks=batch.blocks[:],
        columns=batch.columns,
    )
    return readings.SerializeToString()


def without_rollup(chunk: ingest_pb2.Batch) -> bytes:
    bare = ingest_pb2.Batch()
    bare.CopyFrom(chunk)
    bare.ClearField("rollup")
    return bare.SerializeToString()


def parsed(body: bytes, rollup: bytes | None = None) -> ingest_pb2.Batch:
    batch = ingest_pb2.Batch.FromString(body)
    if rollup:
        batch.rollup = rollup
    return batch


def ticks_of(batch: ingest_pb2.Batch) -> int:
    return max([1, *[block.ticks for block in batch.blocks[:]]])
