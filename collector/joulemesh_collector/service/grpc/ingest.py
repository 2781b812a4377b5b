"""The ingest service: checks and stores each agent's stream, and answers its pings."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Sized
from contextlib import suppress
from functools import partial

import grpc

from joulemesh_collector.model import source_problems
from joulemesh_collector.model.marks import check_marks
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.service.grpc.acks import PacedAcks
from joulemesh_collector.service.grpc.admission import GroupOpener, Lobby
from joulemesh_collector.service.grpc.names import Names, NameTakenError
from joulemesh_collector.service.grpc.writer import GroupWriter, StoreThread
from joulemesh_collector.store.interface import Delivery, Stream
from joulemesh_proto import layouts, limits
from joulemesh_proto.codec import CodecError
from joulemesh_proto.errors import InputError, JoulemeshError
from joulemesh_proto.v1 import ingest_pb2, ingest_pb2_grpc, readings_pb2

log = logging.getLogger(__name__)

CREDIT = 16
_STOPPING = "it is stopping"
_REPLACED = "a newer stream of this spool took over"
_TIMEBASES = (ingest_pb2.TIMEBASE_BOOT, ingest_pb2.TIMEBASE_UNIX)

Context = grpc.aio.ServicerContext[ingest_pb2.StreamRequest, ingest_pb2.StreamResponse]


class Session:
    """One open stream. Its replies queue up in `outbox`; None ends them, an error aborts them."""

    def __init__(
        self, stream: Stream, catalog: layouts.Catalog, writer: GroupWriter, line: Line
    ) -> None:
        self.origin = stream.origin
        self.devices: set[str] = set()
        self.outbox: asyncio.Queue[ingest_pb2.StreamResponse | Exception | None] = asyncio.Queue()
        self._stream = stream.key
        self._catalog = catalog
        self._heard = asyncio.Event()
        self._ended = False
        self._writer = writer
        self._line = line
        self._new_layouts: list[Delivery] = []
        self._credit = asyncio.Semaphore(CREDIT)
        self._failed = False
        self._paced: PacedAcks | None = None

    def pace_acks(self, streams: Sized) -> None:
        self._paced = PacedAcks(self._ack, streams, CREDIT // 2)

    def flush(self, *, deliver_only: bool = False) -> None:
        if self.outbox.qsize() < 2 * CREDIT:
            flush = ingest_pb2.Flush(deliver_only=deliver_only)
            self.outbox.put_nowait(ingest_pb2.StreamResponse(flush=flush))

    async def answers(self, timeout_s: float) -> bool:
        """Whether its agent is still there."""
        if not self._ended:
            self._heard.clear()
            self.flush()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._heard.wait(), timeout_s)
        return self._heard.is_set() and not self._ended

    def end(self, reason: str) -> None:
        self._ended = True
        self._heard.set()
        self._close(JoulemeshError(reason))

    async def receive(
        self, requests: AsyncIterator[ingest_pb2.StreamRequest], lobby: Lobby
    ) -> None:
        try:
            if self._paced:
                await lobby.wait()
            async for request in requests:
                self._heard.set()
                if self.outbox.qsize() > 4 * CREDIT:
                    raise InputError("the client does not read the collector's replies")
                await self._handle(request)
            for _ in range(CREDIT):
                await self._credit.acquire()
            self._close(None)
        except Exception as error:
            self._close(error)

    def _close(self, error: Exception | None) -> None:
        if self._paced:
            self._paced.flush()
        self.outbox.put_nowait(error)

    async def _handle(self, request: ingest_pb2.StreamRequest) -> None:
        match request.WhichOneof("message"):
            case "ping":
                exchange = ingest_pb2.Exchange(
                    received_ns=self._line.now_ns(),
                    sent_ns=request.ping.sent_ns,
                    epoch=self._line.epoch.id,
                )
                pong = ingest_pb2.Pong(exchange=exchange)
                self.outbox.put_nowait(ingest_pb2.StreamResponse(pong=pong))
            case "layout":
                self._add_layout(request.layout)
            case "batch":
                await self._credit.acquire()
                if not self._failed and not self._ended:
                    await self._add_batch(request.batch)

    def _add_layout(self, layout: readings_pb2.Layout) -> None:
        try:
            new = self._catalog.add(layout)
        except CodecError:
            return  # The batches that use it are refused, with the reason.
        self.devices.update(device.name for device in layout.devices)
        if new:
            self._new_layouts.append(Delivery(self._stream, layout))

    async def _add_batch(self, batch: ingest_pb2.Batch) -> None:
        if not 0 < batch.sequence < layouts.STAMP_LIMIT_NS:
            raise InputError(f"a batch has the number {batch.sequence}; they count from 1")
        try:
            await self._check(batch)
        except (CodecError, InputError) as error:
            # Refusing it for ever would block all that follows it in the agent's spool.
            log.warning("batch %d of %r is refused: %s", batch.sequence, self.origin.agent, error)
            reason = f"the collector refused them ({error})"
            tombstone = ingest_pb2.Tombstone(first_sequence=batch.sequence, reason=reason)
            batch = ingest_pb2.Batch(sequence=batch.sequence, tombstone=tombstone)
        deliveries, self._new_layouts = [*self._new_layouts, Delivery(self._stream, batch)], []
        self._writer.submit(deliveries, partial(self._stored, batch.sequence, batch.final))

    async def _check(self, batch: ingest_pb2.Batch) -> None:
        self._catalog.check(batch)
        for block in batch.blocks[:]:
            if block.problem and block.layout_id not in self._catalog.in_own_words:
                block.problem = source_problems.WITHHELD
        if batch.marks:
            # Logs and node sets may take seconds to unpack, which other agents must not wait for.
            await asyncio.to_thread(check_marks, batch.marks)

    def _stored(self, sequence: int, final: bool, error: Exception | None) -> None:
        self._credit.release()
        if error is not None:
            self._failed = True
            self._close(error)
        elif self._paced:
            self._paced.stored(sequence, final=final)
        else:
            self._ack(sequence)

    def _ack(self, sequence: int) -> None:
        reply = ingest_pb2.StreamResponse()
        reply.ack.sequence, reply.ack.credit = sequence, CREDIT
        self.outbox.put_nowait(reply)


def _identity(origin: ingest_pb2.Origin) -> tuple[str, str, str]:
    return origin.spool_id, origin.agent, origin.run_id


class IngestService(ingest_pb2_grpc.IngestServiceServicer):
    def __init__(self, thread: StoreThread, line: Line) -> None:
        self._thread = thread
        self._line = line
        self.sessions: set[Session] = set()
        self.writer = GroupWriter(thread, self.sessions)
        self._names = Names()
        self._lobby = Lobby()
        self._opener = GroupOpener(thread)
        self._newest: dict[tuple[str, str, str], Session] = {}
        self._stopping = False

    def end_streams(self) -> None:
        """Streams never end by themselves, and both ends' gRPC is noisy about cancelled ones."""
        self._stopping = True
        for session in self.sessions:
            session.end(_STOPPING)

    def flush(self, devices: Iterable[str]) -> None:
        """Ask the agents that read any of `devices` to read, exchange clocks and deliver now."""
        wanted = set(devices)
        for session in self.sessions:
            if not session.devices.isdisjoint(wanted):
                session.flush()

    def hurry(self) -> None:
        """Ask every agent here to deliver what it has read."""
        for session in self.sessions:
            if not session.origin.run_id:
                session.flush(deliver_only=True)

    async def Stream(  # type: ignore[override]  # grpc.aio also lets a handler write replies.
        self, requests: AsyncIterator[ingest_pb2.StreamRequest], context: Context
    ) -> None:
        hello = (await anext(requests, ingest_pb2.StreamRequest())).hello
        origin, store = hello.origin, self._thread.store
        names = origin.spool_id, origin.agent
        if origin.timebase not in _TIMEBASES or not all(
            0 < len(name) <= limits.NAME_LENGTH for name in names
        ):
            raise InputError(
                "a stream must open with a Hello that has a spool id, agent and timebase"
            )
        spool = _identity(origin)
        if older := self._newest.get(spool):
            # Or each could define a layout that the other does not know of.
            older.end(_REPLACED)
            await self.writer.settle()
        (stream, known_layouts), cursors = await self._opener.open(hello)
        if _identity(stream.origin) != spool:
            raise InputError("that spool id belongs to another agent or run")
        welcome = ingest_pb2.Welcome(
            store_id=store.id, cursor=stream.cursor, credit=CREDIT, earlier_cursors=cursors
        )
        session = Session(stream, layouts.Catalog(known_layouts), self.writer, self._line)
        if older := self._newest.get(spool):
            older.end(_REPLACED)
        self._newest[spool] = session
        try:
            if hello.recording and not origin.run_id:
                session.pace_acks(self.sessions)
                await self._names.claim(session, hello)
            await context.write(ingest_pb2.StreamResponse(welcome=welcome))
            await self._converse(session, requests, context)
        except NameTakenError:
            await self._thread.call(store.note_refusal, stream.key, self._line.now_ns())
            raise
        finally:
            session.end("the stream is over")
            self._names.release(session)
            if self._newest.get(spool) is session:
                del self._newest[spool]

    async def _converse(
        self, session: Session, requests: AsyncIterator[ingest_pb2.StreamRequest], context: Context
    ) -> None:
        if self._stopping:
            raise JoulemeshError(_STOPPING)
        receiving = asyncio.create_task(session.receive(requests, self._lobby))
        self.sessions.add(session)
        try:
            while (reply := await session.outbox.get()) is not None:
                if isinstance(reply, Exception):
                    raise reply
                if reply.HasField("pong"):
                    reply.pong.exchange.answered_ns = self._line.now_ns()
                await context.write(reply)
        finally:
            self.sessions.discard(session)
            receiving.cancel()
