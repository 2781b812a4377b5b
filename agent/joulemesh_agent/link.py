"""One gRPC stream: sends one spool's batches within its credit, and exchanges clocks."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from joulemesh_proto import bursts
from joulemesh_proto.clock import Clock
from joulemesh_proto.v1 import ingest_pb2, ingest_pb2_grpc, readings_pb2

if TYPE_CHECKING:
    import grpc

    from joulemesh_agent.recorder import Recorder


class Backlog(Protocol):
    """Batches to deliver: a spool, or an import."""

    origin: ingest_pb2.Origin
    finished: bool

    @property
    def last_sequence(self) -> int: ...

    def layout(self, layout_id: int) -> readings_pb2.Layout | None: ...

    def batches(self, after: int) -> Iterator[ingest_pb2.Batch | None]: ...


class Link:
    def __init__(
        self,
        backlog: Backlog,
        *,
        live: "Recorder | None" = None,
        clock: Clock | None = None,
        earlier: Sequence[Backlog] = (),
        on_stored: Callable[[Mapping[str, int]], None] = lambda _: None,
    ) -> None:
        """`live` records into the backlog. `on_stored` is told the collector's cursors by spool id."""
        self.welcome: ingest_pb2.Welcome | None = None
        self.behind: list[Backlog] = []
        """The `earlier` backlogs that the store lacks. They go first, so the stream ends at once."""
        self.progressed = False
        """The collector has stored something."""
        self._backlog = backlog
        self._live = live
        self._clock = clock or Clock()
        self._earlier = {each.origin.spool_id: each for each in earlier}
        self._on_stored = on_stored
        self._unreadable: OSError | None = None
        self._changed = threading.Condition()
        self._closed = False
        self._acked = 0
        self._credit = 0
        self._unacked: list[int] = []
        self._burst: list[ingest_pb2.Exchange] | None = None
        self._ping_out = False
        self._next_burst = 0.0
        self._flush_after_burst = True

    def run(self, channel: "grpc.Channel") -> None:
        """Return when a finished backlog is all stored, or some are `behind`. Raises `RpcError`.

        Raises `OSError` if a backlog cannot be read just now.
        """
        responses = ingest_pb2_grpc.IngestServiceStub(channel).Stream(self._requests())
        try:
            for response in responses:
                now_ns = self._clock.now_ns()
                with self._changed:
                    self._handle(response, now_ns)
                    self._changed.notify_all()
                    if self.behind or self.done:
                        return
            if self._unreadable:
                raise self._unreadable
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify_all()
            responses.cancel()

    @property
    def done(self) -> bool:
        return self._backlog.finished and self._acked >= self._backlog.last_sequence

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _handle(self, response: ingest_pb2.StreamResponse, now_ns: int) -> None:
        match response.WhichOneof("message"):
            case "welcome":
                self.welcome = welcome = response.welcome
                self._acked, self._credit = welcome.cursor, welcome.credit
                cursors = {key: welcome.earlier_cursors.get(key, 0) for key in self._earlier}
                self._on_stored(cursors | {self._backlog.origin.spool_id: self._acked})
                self.behind = [
                    each for key, each in self._earlier.items() if cursors[key] < each.last_sequence
                ]
            case "ack":
                self.progressed = True
                self._acked, self._credit = response.ack.sequence, response.ack.credit
                self._unacked = [sent for sent in self._unacked if sent > self._acked]
                self._on_stored({self._backlog.origin.spool_id: self._acked})
            case "pong" if self._burst is not None and self._live:
                response.pong.exchange.returned_ns = now_ns
                self._burst.append(response.pong.exchange)
                self._ping_out = False
                if bursts.is_over(self._burst, at_edge=self._flush_after_burst):
                    self._end_burst(self._burst, self._live)
            case "flush" if self._live and response.flush.deliver_only:
                self._live.flush()
            case "flush" if self._live:
                self._live.read_edge()
                self._next_burst, self._flush_after_burst = 0.0, True

    def _end_burst(self, burst: list[ingest_pb2.Exchange], live: "Recorder") -> None:
        live.add_exchange(min(burst, key=bursts.delay_ns))
        self._burst, self._next_burst = None, time.monotonic() + bursts.EVERY_S
        if self._flush_after_burst:
            self._flush_after_burst = False
            live.flush()

    def _requests(self) -> Iterator[ingest_pb2.StreamRequest]:
        hello = ingest_pb2.Hello(
            origin=self._backlog.origin,
            earlier_spool_ids=list(self._earlier),
            recording=self._live is not None,
        )
        yield ingest_pb2.StreamRequest(hello=hello)
        with self._changed:
            self._changed.wait_for(lambda: self.welcome is not None or self._closed)
        try:
            yield from self._deliveries()
        except OSError as error:
            # This runs on a thread of gRPC's, which would only log a traceback.
            self._unreadable = error

    def _deliveries(self) -> Iterator[ingest_pb2.StreamRequest]:
        batches = self._backlog.batches(self._acked)
        layouts_sent: set[int] = set()
        while not self.behind and (item := self._next(batches)) is not None:
            if isinstance(item, ingest_pb2.Ping):
                item.sent_ns = self._clock.now_ns()
                yield ingest_pb2.StreamRequest(ping=item)
                continue
            for layout_id in {block.layout_id for block in item.blocks} - layouts_sent:
                layouts_sent.add(layout_id)
                if (layout := self._backlog.layout(layout_id)) is not None:
                    yield ingest_pb2.StreamRequest(layout=layout)
            yield ingest_pb2.StreamRequest(batch=item)

    def _next(
        self, batches: Iterator[ingest_pb2.Batch | None]
    ) -> ingest_pb2.Ping | ingest_pb2.Batch | None:
        """Wait for something to send. No batch goes out during a burst: it would delay the pings."""
        with self._changed:
            while not self._closed:
                if self._live and self._burst is None and time.monotonic() >= self._next_burst:
                    self._burst = []
                if self._burst is not None:
                    if not self._ping_out:
                        self._ping_out = True
                        return ingest_pb2.Ping()
                elif len(self._unacked) < self._credit and (batch := next(batches, None)):
                    self._unacked.append(batch.sequence)
                    return batch
                idle = self._live and self._burst is None
                self._changed.wait(self._next_burst - time.monotonic() if idle else None)
        return None
