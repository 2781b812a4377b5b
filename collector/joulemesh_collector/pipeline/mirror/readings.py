"""The lines of a page's readings, each at its time on the collector's wall clock."""

from collections.abc import Callable, Iterator

import numpy as np

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.pipeline.mirror.cursor import Page
from joulemesh_collector.pipeline.storage import columns
from joulemesh_collector.remote import line_protocol
from joulemesh_collector.store.interface import Store, Stream
from joulemesh_proto import layouts
from joulemesh_proto.channels import Channel


def channel_series(measurement: str, channel: Channel, *, simulated: bool) -> bytes:
    tags = {key: getattr(channel, key) for key in ("device", "quantity", "boundary", "kind")}
    tags |= {"channel": channel.name, "part": channel.part, "simulated": simulated and "true"}
    return line_protocol.series(measurement, tags)


def lines(store: Store, stream: Stream, page: Page, warn: Callable[[str], None]) -> Iterator[bytes]:
    (start_ns, end_ns), (first_ns, last_ns) = page.stamps, page.unix_ns
    batches = list(store.batches(stream.key, start_ns, end_ns))
    known = {layout.id: layout for layout in store.layouts(stream.key)}
    agent = stream.origin.agent
    if any(batch.means for batch in batches):
        warn(f"retention removed some readings before they were sent ({agent})")
    unreadable = f"a stored batch of {agent} is unreadable and left out"
    decoded = columns.pieces(batches, known, lambda _, error: warn(f"{unreadable}: {error}"))
    pace = (last_ns - first_ns) / (end_ns - start_ns)
    for key, pieces in grouped(decoded, lambda piece: piece[1].layout_id).items():
        _, table = columns.spanning(pieces)
        table = table[:, (table[0] >= start_ns) & (table[0] < end_ns)]
        unix_ns = first_ns + np.rint((table[0] - start_ns) * pace).astype(np.int64)
        for trace in columns.traces(
            known[key], layouts.channels_of(known[key]), unix_ns, table[1:]
        ):
            channel, at_ns, values = trace.channel, trace.stamps_ns, trace.values
            # 15 digits hold a stepped value, without the noise of multiplying it by its step.
            short = np.abs(values).max(initial=0) < 1e13 * channel.resolution
            yield line_protocol.points(
                channel_series("joulemesh_reading", channel, simulated=known[key].simulated),
                b"value=%.15g" if short else b"value=%r",
                values.tolist(),
                at_ns.tolist(),
            )
