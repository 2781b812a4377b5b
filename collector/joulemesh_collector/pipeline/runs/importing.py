"""A recording from files as layouts and batches, ready for an agent's stream or a store."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from joulemesh_collector.model import source_problems
from joulemesh_collector.model.marks import to_marks
from joulemesh_collector.model.run import Carried, Run
from joulemesh_collector.model.trace import DeviceClock, Recording
from joulemesh_collector.pipeline.storage import columns
from joulemesh_proto import __version__
from joulemesh_proto.codec import CodecError
from joulemesh_proto.errors import InputError
from joulemesh_proto.layouts import Catalog, make_layout
from joulemesh_proto.v1 import ingest_pb2, readings_pb2

_READINGS_PER_BATCH = 100_000


def _carrying(recording: Recording) -> Run:
    run = recording.run
    carried = Carried(
        phase_order=tuple(phase.name for phase in run.phases),
        clocks={name: (c.offset_s, c.bound_s) for name, c in recording.clocks.items()},
        findings=tuple(recording.findings),
        complete=recording.complete,
        own_words=True,
    )
    return run.with_facts(carried=carried)


def restored(recording: Recording) -> Recording:
    """A recording from a store, with what its import carried put back in place."""
    run, carried = recording.run, recording.run.facts.carried
    if carried is None:
        return recording
    findings = carried.findings if carried.own_words else source_problems.withheld(carried.findings)
    order = {name: number for number, name in enumerate(carried.phase_order)}
    run = msgspec.structs.replace(
        run,
        phases=tuple(sorted(run.phases, key=lambda phase: order.get(phase.name, len(order)))),
        facts=msgspec.structs.replace(run.facts, carried=None),
    )
    return replace(
        recording,
        run=run,
        clocks={name: DeviceClock(*clock) for name, clock in carried.clocks.items()},
        findings=[*findings, *recording.findings],
        complete=recording.complete and carried.complete,
    )


class ImportBacklog:
    """The same files and options give the same spool, so a repeated import adds nothing."""

    finished = True

    def __init__(self, recording: Recording) -> None:
        run = recording.run
        self.origin = ingest_pb2.Origin(
            spool_id=f"import-{run.id}",
            agent="import",
            timebase=ingest_pb2.TIMEBASE_UNIX,
            run_id=run.id,
            version=__version__,
        )
        self.layouts = [make_layout(0, "import", recording.roles, ())]
        self._batches: list[ingest_pb2.Batch] = []
        for trace in recording.traces:
            resolution, integers = columns.integers_of(trace.values, trace.channel.resolution)
            channel = msgspec.structs.replace(trace.channel, resolution=resolution)
            roles = {channel.device: recording.roles.get(channel.device, "node")}
            layout = make_layout(
                len(self.layouts),
                trace.source,
                roles,
                [channel],
                interval_s=trace.interval_s,
                simulated=trace.simulated,
            )
            self.layouts.append(layout)
            for first in range(0, max(1, len(trace.values)), _READINGS_PER_BATCH):
                piece = slice(first, first + _READINGS_PER_BATCH)
                stamps = trace.stamps_ns[piece]
                span = (int(stamps.min()), int(stamps.max())) if len(stamps) else run.span
                batch = self._new_batch(span, layout.id, len(stamps))
                batch.columns = columns.packed(stamps, integers[piece])
        # The marks come last, so that the run appears only when all its readings are stored.
        last = self._new_batch(run.span, 0, 0)
        last.marks.extend(to_marks(_carrying(recording)))
        last.final = True
        self._check(run.name)

    def _check(self, name: str) -> None:
        """A collector would store the run without the batches that it refuses."""
        catalog = Catalog()
        try:
            for layout in self.layouts:
                catalog.add(layout)
            for batch in self._batches:
                catalog.check(batch)
        except CodecError as error:
            raise InputError(
                f"the run {name!r} cannot be stored ({error}); `joulemesh analyze` reports on it"
            ) from None

    @property
    def last_sequence(self) -> int:
        return len(self._batches)

    def layout(self, layout_id: int) -> readings_pb2.Layout:
        return self.layouts[layout_id]

    def batches(self, after: int) -> Iterator[ingest_pb2.Batch]:
        return iter(self._batches[after:])

    def _new_batch(self, span: tuple[int, int], layout_id: int, ticks: int) -> ingest_pb2.Batch:
        batch = ingest_pb2.Batch(sequence=len(self._batches) + 1, first_ns=span[0], last_ns=span[1])
        batch.blocks.add(layout_id=layout_id, ticks=ticks, watermark_ns=span[1])
        self._batches.append(batch)
        return batch
