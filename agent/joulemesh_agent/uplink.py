"""Keeps an agent connected to one of its collectors, and its spools delivered."""

import logging
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

import grpc

from joulemesh_agent.link import Backlog, Link
from joulemesh_agent.recorder import Recorder
from joulemesh_agent.spool_folder import SpoolFolder
from joulemesh_proto import collectors, transport
from joulemesh_proto.clock import Clock
from joulemesh_proto.credentials import Credentials
from joulemesh_proto.errors import InputError

log = logging.getLogger(__name__)

_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 4.0
_DRAIN_S = 3.0
_RETURN_S = 300.0
"""How often an agent looks whether its own collector is back, or restarts would crowd the others."""
_HEALTH_S = 2.0


class Uplink:
    """Delivers while it is entered. Leaving waits briefly for the last batches to be stored.

    The first address is its own collector, and the others stand in for that in their order.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        folder: SpoolFolder,
        live: Recorder,
        clock: Clock,
        credentials: Credentials,
    ) -> None:
        self._credentials = credentials
        self._addresses = addresses
        self._folder = folder
        self._live = live
        self._clock = clock
        self._leaving = threading.Event()
        self._left = False
        self._channel: grpc.Channel | None = None
        self._progressed = False
        self._reached = False
        self._name_taken = False
        self._returning = False
        self._link: Link | None = None
        self._thread = threading.Thread(target=self._run, name="uplink", daemon=True)

    def __enter__(self) -> Self:
        # gRPC shuts down with its last channel, and aborts the process if it has no file handle
        # to start again with. This one is never called, so it never connects.
        self._anchor = grpc.insecure_channel("dns:///127.0.0.1")
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._thread.join(_DRAIN_S)
        self._left = True
        if self._channel:
            self._channel.close()
        self._thread.join(1.0)
        self._anchor.close()

    @property
    def connected(self) -> bool:
        link = self._link
        return link is not None and link.welcome is not None

    def _run(self) -> None:
        pause_s = _FIRST_PAUSE_S
        complaints: dict[str, str] = {}
        last_tries = turn = 0
        while True:
            address = self._addresses[turn]
            last_tries += self._leaving.is_set()
            self._progressed = self._reached = self._name_taken = self._returning = False
            try:
                problem = self._try(address)
            except Exception as error:
                # Short of file handles, even an import fails. Without this thread nothing is sent.
                problem = f"{type(error).__name__}: {error}"
            if problem is None:
                return
            # A welcome is no progress: a collector with a full disk gives one too.
            if self._progressed:
                pause_s, complaints = _FIRST_PAUSE_S, {}
            if self._returning and not self._leaving.is_set():
                turn = 0
                continue
            if complaints.get(address) != problem:
                log.warning(
                    "cannot %s the collector at %s: %s; readings wait in the spool",
                    "deliver to" if self._reached else "reach",
                    address,
                    problem,
                )
            complaints[address] = problem
            if self._left or last_tries == len(self._addresses):
                return
            self._leaving.wait(pause_s * random.uniform(0.5, 1.5))
            # Another collector would not know that the name is in use.
            turn = (turn + (not self._name_taken)) % len(self._addresses)
            if turn == 0 or self._name_taken:
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _try(self, address: str) -> str | None:
        """Deliver to one collector until all is stored, or else say what ended it."""
        try:
            # Read each time, so that rotated ones need no restart.
            secrets = self._credentials.read()
            with transport.connect(address, secrets) as self._channel, self._visit(address):
                if not self._left and self._deliver(self._channel):
                    return None
            problem = "it closed the stream"
        except grpc.RpcError as error:
            problem = transport.explain(error, address, secrets)
            self._name_taken = error.code() == grpc.StatusCode.ALREADY_EXISTS
            self._reached = self._name_taken or transport.about_store(error)
            if transport.refused(error):
                problem = f"it refused: {problem}"
        except OSError as error:
            problem = f"reading {error.filename or 'the spool'} failed: {error.strerror}"
            self._reached = True
        except (InputError, ValueError) as error:
            # gRPC raises the latter if the channel was closed while a call began.
            problem = str(error)
        return "the agent stopped before all was stored" if self._left else problem

    @contextmanager
    def _visit(self, address: str) -> Iterator[None]:
        """With a collector that stands in, close the channel once the agent's own answers again."""
        over, channel = threading.Event(), self._channel

        def watch() -> None:
            while channel and not over.wait(_RETURN_S * random.uniform(0.5, 1.5)):
                if self._own_answers() and not over.is_set() and not self._leaving.is_set():
                    self._returning = True
                    channel.close()
                    return

        if address != self._addresses[0]:
            threading.Thread(target=watch, name="return", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _own_answers(self) -> bool:
        with (
            suppress(grpc.RpcError, InputError, OSError),
            transport.connect(self._addresses[0], self._credentials.read()) as channel,
        ):
            return collectors.ask_health(channel, _HEALTH_S).result() == collectors.SERVING
        return False

    def _deliver(self, channel: grpc.Channel) -> bool:
        current = self._folder.current
        link = self._carry(channel, current, self._folder.earlier)
        if not link.behind:
            return link.done
        return all(self._carry(channel, backlog).done for backlog in (*link.behind, current))

    def _carry(
        self, channel: grpc.Channel, backlog: Backlog, earlier: Sequence[Backlog] = ()
    ) -> Link:
        folder = self._folder
        link = self._link = Link(
            backlog,
            live=self._live if backlog is folder.current else None,
            clock=self._clock,
            earlier=earlier,
            on_stored=folder.note_stored,
        )
        folder.current.on_append = link.wake
        try:
            link.run(channel)
        finally:
            self._link = None
            self._progressed |= link.progressed
        return link
