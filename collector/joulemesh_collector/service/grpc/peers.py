"""The other collectors of this store: ties this one's clock to theirs, and passes flushes on."""

import asyncio
import logging
import secrets
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

import grpc

from joulemesh_collector.pipeline.clocks.peer_exchanges import TieLog
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.service.config import CollectorConfig
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.jobs.background import repeat
from joulemesh_proto import transport
from joulemesh_proto.credentials import Credentials, Secrets
from joulemesh_proto.errors import InputError, JoulemeshError
from joulemesh_proto.v1 import ingest_pb2, peers_pb2, peers_pb2_grpc

log = logging.getLogger(__name__)

T = TypeVar("T")

_PINGS = 8
_TIE_EVERY_S = 10.0
_REST_S = 0.2
"""Between two bursts to one peer, however many edges are marked."""
_CALL_S = 5.0


def check_peers(config: CollectorConfig) -> None:
    """Refuse at the start what would otherwise only show as clocks that nothing ties."""
    given = Credentials(config.peer_credentials).read()
    for address in config.peers:
        transport.check_safe(address, given)
    if config.peers and not config.peer_credentials and (config.tls or config.identities_path):
        raise InputError(
            "`peers` needs `peer_credentials` where collectors ask for credentials; make a viewer"
            " with `joulemesh keys add`, and name its folder"
        )


class _Peer:
    """One address. Its calls block, so they run on threads, where a hung peer delays no other."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self.address = address
        self.devices: set[str] = set()
        self.relay_due, self.tie_due = asyncio.Event(), asyncio.Event()
        self.is_self = False
        self._credentials = credentials
        self._connected: tuple[grpc.Channel, Secrets] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def call(self, action: Callable[[peers_pb2_grpc.PeerServiceStub], T]) -> T:
        with self._lock:
            if self._closed:
                raise JoulemeshError("this collector is stopping")
            if self._connected is None:
                given = self._credentials.read()
                self._connected = transport.connect(self.address, given), given
            channel, given = connected = self._connected
        try:
            return action(peers_pb2_grpc.PeerServiceStub(channel))
        except (grpc.RpcError, ValueError) as error:
            # A new channel waits for no backoff, and has the credentials of its day.
            with self._lock:
                if self._connected is connected:
                    self._connected = None
            channel.close()
            failed = isinstance(error, grpc.RpcError)
            cause = transport.explain(error, self.address, given) if failed else str(error)  # type: ignore[arg-type]
            raise JoulemeshError(cause) from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._connected:
                self._connected[0].close()


class Peers(peers_pb2_grpc.PeerServiceServicer):
    def __init__(
        self,
        config: CollectorConfig,
        thread: StoreThread,
        line: Line,
        flush_here: Callable[[Iterable[str]], None],
    ) -> None:
        credentials = Credentials(config.peer_credentials)
        self._peers = [_Peer(address, credentials) for address in dict.fromkeys(config.peers)]
        self._threads = ThreadPoolExecutor(max(1, 2 * len(self._peers)), "peer")
        self._thread = thread
        self._line = line
        self._flush_here = flush_here
        self._process = secrets.token_hex(8)
        self._log = TieLog(thread.store, line.epoch.id)
        self._unstored: asyncio.Queue[ingest_pb2.Exchange] = asyncio.Queue()

    def flush(self, devices: Iterable[str]) -> None:
        """Reach the agents of `devices` on every collector, without waiting for any."""
        names = set(devices)
        self._flush_here(names)
        for peer in self._peers:
            if not peer.is_self:
                peer.devices |= names
                peer.relay_due.set()
                peer.tie_due.set()

    async def run(self) -> None:
        """Until it is cancelled."""
        lost = "ties to other collectors are lost, so clock bounds grow"
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(repeat(self._store_ties, 0, lost))
                for peer in self._peers:
                    tasks.create_task(self._keep_tied(peer))
                    tasks.create_task(self._keep_relaying(peer))
        finally:
            for peer in self._peers:
                peer.close()
            self._threads.shutdown(wait=False, cancel_futures=True)

    async def Relay(self, request: peers_pb2.RelayRequest, _: object) -> peers_pb2.RelayResponse:
        self._flush_here(request.devices)
        # The run may be on the line of a third collector.
        for peer in self._peers:
            peer.tie_due.set()
        return peers_pb2.RelayResponse()

    async def Tie(
        self, request_iterator: AsyncIterator[peers_pb2.TieRequest], _: object
    ) -> AsyncIterator[peers_pb2.TieResponse]:
        async for request in request_iterator:
            now_ns = self._line.now_ns()
            exchange = ingest_pb2.Exchange(
                sent_ns=request.sent_ns, received_ns=now_ns, answered_ns=now_ns, epoch=now_ns.epoch
            )
            yield peers_pb2.TieResponse(
                exchange=exchange, store_id=self._thread.store.id, process=self._process
            )

    async def _call(self, peer: _Peer, action: Callable[[peers_pb2_grpc.PeerServiceStub], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, peer.call, action)

    async def _keep_relaying(self, peer: _Peer) -> None:
        while await peer.relay_due.wait():
            peer.relay_due.clear()
            request, peer.devices = peers_pb2.RelayRequest(devices=peer.devices), set()
            # Its agents deliver by themselves a little later, and the tie says what is wrong.
            with suppress(JoulemeshError):
                await self._call(peer, lambda stub: stub.Relay(request, timeout=_CALL_S))  # noqa: B023

    async def _keep_tied(self, peer: _Peer) -> None:
        said = ""
        while not peer.is_self:
            peer.tie_due.clear()
            try:
                await self._tie(peer)
                if said != "tied" and not peer.is_self:
                    log.info("tied to the collector at %s", peer.address)
                said = "tied"
            except JoulemeshError as error:
                if said != str(error):
                    log.warning("cannot tie to the collector at %s: %s", peer.address, error)
                said = str(error)
            await asyncio.sleep(_REST_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(peer.tie_due.wait(), _TIE_EVERY_S)

    async def _tie(self, peer: _Peer) -> None:
        best = await self._call(peer, self._burst)
        exchange = best.exchange
        peer.is_self = best.process == self._process
        if best.store_id != self._thread.store.id:
            raise JoulemeshError("it has another store; `peers` names the collectors of this one")
        if exchange.epoch != self._line.epoch.id:
            self._unstored.put_nowait(exchange)
        elif not exchange.sent_ns <= exchange.received_ns <= exchange.returned_ns:
            raise JoulemeshError(
                "its machine has this one's boot id but another clock, so reports misplace the"
                " readings of one of them; reboot the machine that was cloned"
            )

    async def _store_ties(self) -> None:
        """Apart from the pings, or a slow write would hold up the burst at an edge."""
        exchanges = [await self._unstored.get()]
        exchanges += [self._unstored.get_nowait() for _ in range(self._unstored.qsize())]
        await self._thread.call(self._log.add, exchanges)

    def _burst(self, stub: peers_pb2_grpc.PeerServiceStub) -> peers_pb2.TieResponse:
        """The answer that came quickest."""
        go_on: SimpleQueue[bool] = SimpleQueue()

        def pings() -> Iterator[peers_pb2.TieRequest]:
            while go_on.get():
                yield peers_pb2.TieRequest(sent_ns=self._line.now_ns())

        answers = []
        try:
            go_on.put(True)
            for answer in stub.Tie(pings(), timeout=_CALL_S):
                answer.exchange.returned_ns = self._line.now_ns()
                answers.append(answer)
                go_on.put(len(answers) < _PINGS)
        finally:
            go_on.put(False)
        if not answers:
            raise JoulemeshError("it answered no ping")
        return min(answers, key=lambda each: each.exchange.returned_ns - each.exchange.sent_ns)
