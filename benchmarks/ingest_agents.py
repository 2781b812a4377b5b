"""Many stand-in agents in one process, each on its own gRPC connection with TLS and a token.

They keep to the protocol as `joulemesh_agent.link` does, but their batches are encoded beforehand.
"""

import asyncio
import gc
import math
import random
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import ingest_traces as traces
from ingest_http2 import Call

from joulemesh_proto import bursts, credentials
from joulemesh_proto.clock import Clock
from joulemesh_proto.v1.ingest_pb2 import Hello, Ping, StreamRequest, StreamResponse

_STREAM = "/joulemesh.v1.IngestService/Stream"
_HANDSHAKES = 128
"""At a time. With all at once, this one process's own share of them would pass their time limit."""
_APART_S = 0.01
"""By which nodes' wall clocks, and the times that their spools take to sync, differ."""
_MOST_RETRIES = 30
now_ns = Clock().now_ns


def now_s() -> float:
    return now_ns() / 1e9


@dataclass(frozen=True)
class Load:
    nodes: int
    seconds: int
    """Of each node's trace."""
    batch_s: int = 5
    speed: int = 1
    """Fewer nodes that run this much faster send as many batches and pings a second."""
    backlog_s: int = 0
    """With a backlog, all connect at once."""
    bare: bool = False
    """No layouts and no pings."""

    def zero_s(self, node: int, start_s: float) -> float:
        """This machine's time at that node's first tick, and so at each cut of a batch."""
        draw = random.Random(node).random
        started_s = draw() * self.batch_s
        cut_s = started_s + bursts.next_batch_s(self.batch_s, started_s) - self.batch_s
        return start_s - self.backlog_s - cut_s / self.speed - draw() * _APART_S

    def cut_s(self, sequence: int) -> float:
        """When that batch is cut, after its node's first tick."""
        return min((sequence - 1) * self.batch_s, self.seconds) / self.speed

    @property
    def readings(self) -> int:
        return self.nodes * self.seconds * traces.READINGS_PER_NODE_S


@dataclass
class Outcome:
    """One agent's. Times count from the start of the load."""

    connected_s: float = 0.0
    acked: int = 0
    retries: int = 0
    pings: int = 0
    zero_s: float = 0.0
    """This machine's time at its first tick."""

    @property
    def clock_shift_ns(self) -> int:
        """Its clock minus this machine's."""
        return traces.START_NS - round(self.zero_s * 1e9)


class Agent:
    def __init__(self, node: int, load: Load, batches: list[bytes], keys: Path) -> None:
        self.outcome = Outcome()
        self._load, self._batches = load, batches
        folder = keys / "clients" / traces.name_of(node)
        self._token = (folder / credentials.TOKEN).read_text().strip()
        self._hello = StreamRequest(hello=Hello(origin=traces.origin_of(node), recording=True))
        layouts = [] if load.bare else traces.layouts_of(node)
        self._layouts = [StreamRequest(layout=each).SerializeToString() for each in layouts]
        self._node, self._random = node, random.Random(f"pauses of {node}")
        self._changed = asyncio.Event()
        self._exchanges, self._call, self._start_s = [], None, 0.0

    async def join(self, address: str, tls: ssl.SSLContext, turns: asyncio.Semaphore) -> None:
        """Connect before the load starts, and have the layouts stored."""
        await self._connect(address, tls, turns)
        await self._introduce()
        self._call.write(self._batches[0])
        await self._until(lambda: self.outcome.acked)

    async def run(
        self, address: str, tls: ssl.SSLContext, turns: asyncio.Semaphore, start_s: float
    ) -> None:
        load, pause_s = self._load, 0.25
        self._start_s = start_s
        self.outcome.zero_s = load.zero_s(self._node, start_s)
        while True:
            try:
                if self._call is None or self._call.over:
                    await self._connect(address, tls, turns)
                    await self._introduce()
                return await self._deliver()
            except OSError:
                self._call.close()
                self.outcome.retries += 1
                if self.outcome.retries > _MOST_RETRIES:
                    raise
            await asyncio.sleep(pause_s * self._random.uniform(0.5, 1.5))
            pause_s = min(2 * pause_s, 4.0)

    async def _connect(self, address: str, tls: ssl.SSLContext, turns: asyncio.Semaphore) -> None:
        self._credit, self._call = 0, Call(self._hear)
        async with turns:
            await self._call.open(address, tls, _STREAM, self._token)
        self._call.write(self._hello.SerializeToString())
        await self._until(lambda: self._credit)
        self.outcome.connected_s = now_s() - self._start_s

    async def _introduce(self) -> None:
        if not self._load.bare:
            await self._burst(at_edge=True)
        for layout in self._layouts:
            self._call.write(layout)

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._call.over:
                raise ConnectionError("the server ended the stream")
            self._changed.clear()
            await self._changed.wait()

    async def _deliver(self) -> None:
        load, outcome, sent = self._load, self.outcome, self.outcome.acked
        every_s = bursts.EVERY_S / load.speed
        # Agents of a real cluster have not all started at once.
        burst_s = math.inf if load.bare else now_s() + self._random.random() * every_s
        while sent < len(self._batches):
            due_s = outcome.zero_s + load.cut_s(sent + 1)
            if burst_s < max(due_s, now_s()):
                await asyncio.sleep(burst_s - now_s())
                outcome.pings += await self._burst(at_edge=False)
                burst_s += every_s
            await asyncio.sleep(due_s - now_s())
            await self._until(lambda: sent - outcome.acked < self._credit)  # noqa: B023
            self._call.write(self._with_exchanges(self._batches[sent]))
            sent += 1
        await self._until(lambda: outcome.acked == sent)

    def _with_exchanges(self, message: bytes) -> bytes:
        if not self._exchanges:
            return message
        request = StreamRequest.FromString(message)
        for exchange in self._exchanges:
            exchange.sent_ns += self.outcome.clock_shift_ns
            exchange.returned_ns += self.outcome.clock_shift_ns
        request.batch.exchanges.extend(self._exchanges)
        self._exchanges.clear()
        return request.SerializeToString()

    async def _burst(self, *, at_edge: bool) -> int:
        burst = []
        while not bursts.is_over(burst, at_edge=at_edge):
            self._pong = None
            ping = Ping(sent_ns=now_ns())
            self._call.write(StreamRequest(ping=ping).SerializeToString())
            await self._until(lambda: self._pong)
            burst.append(self._pong)
        self._exchanges.append(min(burst, key=bursts.delay_ns))
        return len(burst)

    def _hear(self, message: bytes | None) -> None:
        at_ns, outcome = now_ns(), self.outcome
        reply = StreamResponse.FromString(message or b"")
        match reply.WhichOneof("message"):
            case "welcome":
                outcome.acked, self._credit = reply.welcome.cursor, reply.welcome.credit
            case "pong":
                self._pong = reply.pong.exchange
                self._pong.returned_ns = at_ns
            case "ack":
                outcome.acked, self._credit = reply.ack.sequence, reply.ack.credit
        self._changed.set()


def drive(load: Load, address: str, keys: Path, pipe: Connection) -> None:
    """Sends the time at which the load starts, and in the end the outcomes. A message ends it early.

    Without a backlog, all have connected before the start.
    """
    encoded = [
        [
            StreamRequest(batch=batch).SerializeToString()
            for batch in traces.batches(variant, load.seconds, load.batch_s)
        ]
        for variant in range(traces.VARIANTS)
    ]
    agents = [Agent(n, load, encoded[n % traces.VARIANTS], keys) for n in range(load.nodes)]
    # Checking the certificate costs the server nothing, and this one process too much.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    tls.set_alpn_protocols(["h2"])

    async def run_all() -> None:
        turns = asyncio.Semaphore(_HANDSHAKES)
        if not load.backlog_s:
            await asyncio.gather(*(each.join(address, tls, turns) for each in agents))
        pipe.send(start_s := now_s() + 0.1)
        await asyncio.sleep(start_s - now_s())
        running = asyncio.gather(*(each.run(address, tls, turns, start_s) for each in agents))
        asyncio.get_running_loop().add_reader(pipe, running.cancel)
        with suppress(asyncio.CancelledError):
            await running

    # A collection here would hold up every agent's pings, as none does in a real cluster.
    gc.disable()
    asyncio.run(run_all())
    pipe.send([agent.outcome for agent in agents])
