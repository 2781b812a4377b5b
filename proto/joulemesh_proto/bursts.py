"""When an agent sends batches and exchanges clocks, and when a burst of pings has told enough."""

from collections.abc import Sequence

from joulemesh_proto.v1 import ingest_pb2

EVERY_S = 30.0
MOST_PINGS = 8
QUICK_NS = 1_000_000
_TURNS = 25


def next_batch_s(batch_s: float, wall_s: float) -> float:
    """The seconds until the next batch, which is at most `batch_s`.

    Agents cut theirs on a grid of their wall clocks, so that those of a cluster come in bunches.
    Waking for a single one costs the collector more than taking it in.
    """
    return batch_s - wall_s % (batch_s / _TURNS)


def delay_ns(exchange: ingest_pb2.Exchange) -> int:
    """The time on the way, there and back. The offset that it gives is off by half of it at most."""
    held = exchange.answered_ns - exchange.received_ns
    return exchange.returned_ns - exchange.sent_ns - held


def is_over(burst: Sequence[ingest_pb2.Exchange], *, at_edge: bool) -> bool:
    """Between edges, the bound on drift widens by more within a second than more pings could gain.

    Full bursts there would be more messages to the collector than all batches together.
    """
    quick = not at_edge and any(delay_ns(each) <= QUICK_NS for each in burst)
    return quick or len(burst) >= MOST_PINGS
