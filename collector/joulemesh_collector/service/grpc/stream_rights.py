"""Holds each message of an ingest stream against what its sender may write."""

import logging
from collections.abc import Iterable
from contextlib import suppress

from joulemesh_collector.model.membership import membership
from joulemesh_collector.model.system import system_from_json
from joulemesh_collector.service.auth.access import DeniedError, Identity
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.store.interface import Store
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import ingest_pb2, marks_pb2

log = logging.getLogger(__name__)

_IMPORT_PREFIX = "import-"
_HINT = "`joulemesh keys allow` changes that"


class StreamRights:
    """A refusal ends the stream and leaves no tombstone, so the batches stay in their spool.

    A refused mark is only taken out of its batch: any job can leave one, and readings must go on.
    """

    def __init__(self, identity: Identity, thread: StoreThread) -> None:
        self._identity = identity
        self._thread = thread
        self._opened: set[str] = set()
        self._node = ""

    async def check(self, request: ingest_pb2.StreamRequest) -> None:
        match request.WhichOneof("message"):
            case "hello":
                self._check_origin(request.hello.origin)
            case "layout":
                layout = request.layout
                # A poller names its own node, with no channel, to say that it is there.
                named = {(device.name, device.role) for device in layout.devices}
                self._check_devices(name for name, _ in named - {(self._node, "node")})
                self._check_devices(channel.device for channel in layout.channels)
            case "batch" if request.batch.marks and self._identity.devices is not None:
                await self._sift(request.batch)

    async def _sift(self, batch: ingest_pb2.Batch) -> None:
        kept, refusals = [], {}
        for mark in sorted(batch.marks, key=lambda m: not m.HasField("opened")):
            try:
                await self._check_mark(mark)
                kept.append(mark)
            except DeniedError as error:
                refusals[mark.run_id] = mark.at_ns, error
        for run_id, (at_ns, _) in refusals.items():
            devices = await self._thread.call(_run_devices, self._thread.store, run_id)
            # Only a run that rests on this agent's readings anyway may be told of its loss.
            if set(devices or ()) & set(self._identity.devices or ()):
                reason = f"the collector refused those of the agent {self._identity.name[:60]!r}"
                lost = marks_pb2.MarksLost(reason=reason)
                kept.append(marks_pb2.Mark(run_id=run_id, at_ns=at_ns, lost=lost))
        if refusals:
            run_id, (_, refusal) = next(iter(refusals.items()))
            more = f" and {len(refusals) - 1} more" if len(refusals) > 1 else ""
            log.warning("marks of the run %r%s are dropped: %s", run_id[:60], more, refusal)
            del batch.marks[:]
            batch.marks.extend(kept)

    def _check_origin(self, origin: ingest_pb2.Origin) -> None:
        # An import's spool id follows from its files, so an agent could take it beforehand.
        private = origin.run_id or origin.spool_id.startswith(_IMPORT_PREFIX)
        self._identity.require("import" if private else "stream")
        if private and not origin.run_id:
            raise DeniedError("an import must name its run")
        # Ingest holds a spool to the agent that began it, so the name guards the spool too.
        self._check_node(origin.agent)
        self._node = origin.agent

    def _check_node(self, node: str) -> None:
        name, allowed = self._identity.name, self._identity.nodes
        if allowed is not None and node not in allowed:
            raise DeniedError(f"{name!r} may not stream as the node {node[:60]!r}; {_HINT}")

    def _check_devices(self, devices: Iterable[str]) -> None:
        name, allowed = self._identity.name, self._identity.devices
        if allowed is not None and (others := sorted(set(devices) - allowed)):
            more = f" and {len(others) - 1} more" if others[1:] else ""
            raise DeniedError(
                f"{name!r} may not write the device {others[0][:60]!r}{more}; {_HINT}"
            )

    async def _check_mark(self, mark: marks_pb2.Mark) -> None:
        if mark.HasField("opened"):
            self._check_devices(mark.opened.devices)
            with suppress(InputError):  # Ingest sets aside a mark that it cannot read.
                system = system_from_json(mark.opened.system_json)
                self._check_devices(membership(tuple(mark.opened.devices), system))
        if mark.HasField("log"):
            self._check_node(mark.log.node)
        opening = {mark.run_id} if mark.HasField("opened") else set()
        for run_id in {mark.run_id, mark.log.command_run_id or mark.run_id}:
            devices = await self._thread.call(_run_devices, self._thread.store, run_id)
            if devices is None or not (devices or run_id in self._opened | opening):
                raise DeniedError(f"{self._identity.name!r} may not mark the run {run_id[:60]!r}")
            self._check_devices(devices)
        self._opened |= opening


def _run_devices(store: Store, run_id: str) -> list[str] | None:
    """None for a run with readings of its own, which is no agent's."""
    if store.run_streams(run_id):
        return None
    return [device for _, mark in store.marks(run_id) for device in mark.opened.devices]
