"""What every store offers, and the records that pass in and out of it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec

from joulemesh_collector.model.naming import Naming
from joulemesh_collector.model.run import Window
from joulemesh_proto.errors import JoulemeshError
from joulemesh_proto.v1 import ingest_pb2, marks_pb2, readings_pb2


class StoreError(JoulemeshError):
    """The store cannot be opened, read or written."""


Renewal = Callable[[ingest_pb2.Batch], bool]
"""Gives a chunk a new rollup if it needs one and can have one, and tells whether it did."""
Thinning = Callable[[list[ingest_pb2.Batch]], list[ingest_pb2.Batch]]
"""Gives what stands for those chunks and batches from now on. Each is marked as `thinned`."""
Loose = tuple[int, list[ingest_pb2.Batch]]
"""A stream, and batches of it that are in no chunk yet."""
PAGE_NS = 3600 * 10**9
EXCHANGES_AROUND = 16


class Usage(NamedTuple):
    format: int
    size_bytes: int
    runs: int
    streams: int
    batches: int
    chunks: int
    exchanges: int


class Room(NamedTuple):
    """What a store takes, and what its fullest disk has left, once `shrink` has run."""

    used_bytes: int
    free_bytes: int | None = None
    """None where that is not known."""
    total_bytes: int = 0


class Stream(NamedTuple):
    """What the store holds of one spool. Stamps are on that spool's clock."""

    key: int
    origin: ingest_pb2.Origin
    cursor: int
    first_ns: int | None
    last_ns: int | None
    final: bool


class Stretch(NamedTuple):
    """What is left of a stream, for work that goes through it backwards in slices."""

    stream: int
    last_ns: int
    first_ns: int | None = None
    """None until it has been looked up."""
    slice_ns: int = 0

    @classmethod
    def of_each(cls, streams: Sequence[Stream]) -> list["Stretch"]:
        return [cls(each.key, each.last_ns) for each in streams[::-1] if each.last_ns is not None]


class Opened(NamedTuple):
    stream: Stream
    layouts: list[readings_pb2.Layout]


class Delivery(NamedTuple):
    stream: int
    item: readings_pb2.Layout | ingest_pb2.Batch


class Compaction(NamedTuple):
    """Chunks that hold all that these batches of a stream do."""

    stream: int
    sequences: list[int]
    chunks: list[ingest_pb2.Batch]


class Outline(NamedTuple):
    """A stream's readings. Each is in `rollups` or in `batches`, and never in both."""

    rollups: list[tuple[int, bytes]]
    """With their layouts, in order."""
    batches: list[ingest_pb2.Batch]


class Loss(NamedTuple):
    """Batches that will never come, between two stamps of their spool; None is an open end."""

    batches: int
    after_ns: int | None
    before_ns: int | None
    reason: str


class StoredMark(NamedTuple):
    stream: int | None
    """None for a mark made on the collector's line."""
    mark: marks_pb2.Mark


class Totals(NamedTuple):
    """Of a run's performance phase, as in its report."""

    total_j: float | None
    low_j: float | None
    high_j: float | None
    measured_j: float | None
    attributed_j: float | None
    work: dict[str, float]


class Result(NamedTuple):
    """The small part of a run's stored result. Only its basis tells whether it is current."""

    totals: Totals
    basis: bytes


class RunEntry(msgspec.Struct, frozen=True, gc=False):
    """What a store knows of a run without its marks."""

    id: str
    name: str
    labels: dict[str, str]
    start_ns: int | None
    """Roughly, on a collector's line. None for an import."""
    end_ns: int | None
    """None too if no mark has closed it."""
    attributed_j: float | None
    """Of its stored result, current or not."""


class ClusterRun(msgspec.Struct, frozen=True, gc=False):
    """What a bill and retention need of a run, without its marks. Times are as in `RunEntry`."""

    id: str
    name: str
    labels: dict[str, str]
    start_ns: int
    end_ns: int | None
    marks: int
    """How many it has."""
    scheduled: bool
    """As its first opening says."""


@dataclass(frozen=True)
class Epoch:
    """One boot of the collector's machine. Its line is its steady clock plus `shift_ns`."""

    id: int
    boot_id: str
    shift_ns: int
    start_ns: int
    last_ns: int = 0
    """The latest time on its line at which it is known to have run."""

    def same_boot_in(self, stored: Iterable["Epoch"]) -> "Epoch | None":
        """A clock that is behind an epoch's start belongs to a restored machine."""
        latest_ns = self.start_ns - self.shift_ns + 10**9
        alike = (each for each in stored if self.boot_id and each.boot_id == self.boot_id)
        return next((each for each in alike if each.start_ns - each.shift_ns <= latest_ns), None)


class ClockExchange(NamedTuple):
    """A ping and its answer. The first and last stamps are the asker's, the others an epoch's."""

    sent_ns: int
    received_ns: int = 0
    answered_ns: int = 0
    returned_ns: int = 0
    epoch: int = 0

    @classmethod
    def of(cls, sent: ingest_pb2.Exchange) -> "ClockExchange":
        return cls(sent.sent_ns, sent.received_ns, sent.answered_ns, sent.returned_ns, sent.epoch)


class Meeting(NamedTuple):
    """When a stream first and last exchanged clocks with one epoch, on the stream's clock."""

    stream: int
    agent: str
    first_ns: int
    last_ns: int


class Store(Protocol):
    """One thread uses a store object at a time; any number of them may be open on one store."""

    id: str
    shared: bool
    """Several collectors may serve it at once."""

    def close(self) -> None: ...

    def open_stream(self, origin: ingest_pb2.Origin) -> Stream:
        """The stream of that spool, which is created if it is new."""
        [opened] = self.open_streams([origin])
        if isinstance(opened, StoreError):
            raise opened
        return opened.stream

    def open_streams(self, origins: Sequence[ingest_pb2.Origin]) -> list[Opened | StoreError]:
        """Many for the cost of one. A fault that touches only some stands in their places."""

    def cursors(self, spool_ids: Iterable[str]) -> dict[str, int]: ...

    def note_refusal(self, stream: int, line_ns: int) -> None:
        """Its agent was refused, because another had its name."""

    def refusals(self) -> list[tuple[str, Window]]:
        """The agent, and the first and last refusal, of each stream that has not been let in."""

    def append(self, deliveries: Sequence[Delivery]) -> None:
        """Store all or nothing, durably. Batches at or below their stream's cursor are ignored."""

    def add_marks(self, marks: Sequence[marks_pb2.Mark]) -> None: ...

    def claim_epoch(self, candidate: Epoch) -> Epoch:
        """The stored epoch of the same boot, or else `candidate`, now stored."""

    def extend_epoch(self, epoch: int, line_ns: int) -> None:
        """Record that it still ran at that time."""

    def meetings(self, epoch: int) -> list[Meeting]:
        """In the order of their streams."""

    def add_wall_pairs(self, pairs: Sequence[tuple[int, int]], epoch: int = 0) -> None:
        """Record (line, wall) pairs of the collector of that epoch."""

    def epoch_wall_pairs(self, epoch: int) -> list[tuple[int, int]]:
        """In order. With 0, a collector's of no one epoch."""
        return self.wall_pairs(-epoch)

    def epochs(self) -> list[Epoch]: ...

    def wall_pairs(self, stream: int) -> list[tuple[int, int]]:
        """A stream's (clock, wall) pairs in order. An epoch's have its id, negated, for a key."""

    def exchanges(self, stream: int, start_ns: int, end_ns: int) -> list[ClockExchange]:
        """Those sent between two stamps of the stream, and a few on each side, in order."""

    def stamp_near(self, stream: int, line_ns: int) -> int | None:
        """The stream's stamp for a time on the line, roughly; None if it has no exchange."""

    def run_ids(self, limit: int | None = None) -> list[str]:
        """The newest first."""

    def run_entries(self, limit: int | None = None) -> list[RunEntry]:
        """The newest first."""

    def naming(self, run_id: str) -> Naming:
        """Its labels, and its name unless that is still the one in its marks."""

    def edit_run(self, run_id: str, change: Naming) -> None: ...

    def find_run(self, id_or_name: str) -> str | None: ...

    def runs_near(self, start_ns: int, end_ns: int, *, embedded: bool) -> list[str]:
        """The embedded runs, or the cluster's, that roughly overlap that span. Never imports."""

    def cluster_runs(self, start_ns: int, end_ns: int) -> list[ClusterRun]:
        """Those that `runs_near` gives, in any order."""

    def marking_streams(self) -> set[int]:
        """Those that have carried a mark."""

    def set_system(self, system_json: str) -> None:
        """The system description to freeze into each run of the cluster that opens from now on."""

    def system(self) -> str:
        """The one that was set last."""

    def run_system(self, run_id: str) -> str: ...

    def put_result(self, run_id: str, result: Result, report: bytes) -> None:
        """In place of an earlier one. Nothing is stored for a run that is not there."""

    def result(self, run_id: str) -> Result | None: ...

    def result_report(self, run_id: str, result: Result) -> bytes:
        """The report that was stored with that result; empty if it has been replaced."""

    def put_page(self, window: Window, summary: bytes, detail: bytes | None) -> None:
        """Of the ledger, in place of one with the same start. With None, its detail stays."""

    def pages(self, window: Window) -> Iterator[tuple[Window, bytes]]:
        """The summaries of those that overlap it, in order. No page is longer than an hour."""

    def page_detail(self, start_ns: int) -> bytes: ...

    def set_note(self, key: str, text: str) -> None: ...

    def note(self, key: str) -> str:
        """Empty if none was set."""

    def marks(self, run_id: str) -> list[StoredMark]: ...

    def stream(self, key: int) -> Stream: ...

    def run_streams(self, run_id: str) -> list[Stream]:
        """The streams that belong to that run alone."""

    def agent_streams(self, agent: str) -> list[Stream]:
        """That agent's streams of no one run."""

    def device_streams(self, devices: Collection[str]) -> list[Stream]:
        """The streams, of no one run, of every agent that has ever read one of `devices`."""

    def devices(self) -> dict[str, str]:
        """The role of each device in streams of no one run."""

    def layouts(self, stream: int) -> list[readings_pb2.Layout]: ...

    def batches(self, stream: int, start_ns: int, end_ns: int) -> Iterator[ingest_pb2.Batch]:
        """Those that may hold stamps in that span, in order. Chunks and thinned ones come too."""

    def outline(self, stream: int, span: Window) -> Outline:
        """What `batches` gives, as of one moment, with each chunk's rollup in its place."""

    def last_batch(self, stream: int) -> ingest_pb2.Batch | None: ...

    def compactable(self, ticks: int) -> list[int]:
        """The streams with more than that many ticks in batches, and those that have ended."""

    def loose_batches(self, streams: list[int], ticks: int) -> Iterable[Loose]:
        """The oldest of each, up to that many ticks; never the newest, which has the watermarks."""

    def replace_batches(self, compactions: Sequence[Compaction]) -> int:
        """All at once, but for any whose batches are gone. Returns how many were replaced."""

    def renew_rollups(self, stream: int, span: Window, renew: Renewal) -> int:
        """Offer it each chunk that ends in the span, and store and count those that it changed."""

    def losses(self, stream: int) -> list[Loss]: ...

    def all_streams(self) -> list[Stream]: ...

    def usage(self) -> Usage: ...

    def room(self) -> Room: ...

    def first_stamp(self, stream: int) -> int | None:
        """Of the readings that are still kept."""

    def runs_marked_since(self, seen: int) -> tuple[list[str], int]:
        """The runs with marks after the one of that number (0 for all), and the newest number."""

    def first_prunable(self, stream: int, span: Window, *, thinned: bool = False) -> int | None:
        """The last stamp of the oldest that `thin` would take, or of the oldest that it has made."""

    def thin(self, stream: int, span: Window, convert: Thinning) -> int:
        """Replace and count the chunks and batches strictly inside, but never the newest batch."""

    def prune(self, stream: int, span: Window) -> int:
        """Remove and count the same, and what `thin` has made there."""

    def prune_exchanges(self, stream: int, span: Window) -> None:
        """Remove those inside, but for the neighbours that `exchanges` gives to spans outside."""

    def forget_stream(self, stream: int, cursor: int, on_line: Window) -> bool:
        """Remove all but its cursor, which keeps a resend out. False if it stays as it is."""

    def pruned(self, stream: int) -> list[Window]:
        """The stretches from which readings were removed."""

    def forgotten(self, devices: Collection[str], span: Window) -> list[str]:
        """Those whose agents had a stream, now forgotten, in that span of the line."""

    def delete_run(self, run_id: str) -> None:
        """With its marks, result and own streams. What still arrives for those is dropped."""

    def shrink(self) -> None:
        """Give free room back to the file system."""
