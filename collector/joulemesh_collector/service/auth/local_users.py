"""On a loopback listener without keys, keeps the machine's users from changing each other's runs."""

import logging
import os
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.runs.run_registry import RunBook, UnknownRunError
from joulemesh_collector.service.auth.access import DeniedError
from joulemesh_collector.service.auth.socket_owner import Address, uid_of
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_proto.v1 import ingest_pb2, marks_pb2, runs_pb2

log = logging.getLogger(__name__)

_UNKNOWN = 0xFFFF_FFFF
"""No user has this id."""
_ADMINS = "the collector's own user and root"


class _Standing(NamedTuple):
    owner: int | None
    """None for a run of an older version, or one that the collector opened."""
    open: bool
    streamed: bool
    """An agent or an import opened it."""


def caller(client: Address | None, server: Address | None) -> int:
    uid = uid_of(client, server) if client and server else None
    return _UNKNOWN if uid is None else uid


def http_caller(scope: Mapping[str, Any]) -> int:
    return caller(scope.get("client"), scope.get("server"))


def is_admin(uid: int) -> bool:
    return uid in (0, os.geteuid())


class LocalUsers:
    """A run belongs to the user who opened it."""

    def __init__(self, thread: StoreThread, line: Line) -> None:
        self._call, self._store = thread.call, thread.store
        self._book = RunBook(thread.store, line)

    async def admit(self, uid: int, request: Any) -> None:
        """Raise `DeniedError`, or note the caller in the run that the request opens."""
        if not is_admin(uid):
            await self._call(self._check_request, uid, request)
        opened = getattr(request, "run", None)
        if isinstance(opened, marks_pb2.RunOpened) and request.HasField("run"):
            opened.owner_uid = uid

    async def admit_streamed(self, uid: int, request: ingest_pb2.StreamRequest) -> None:
        """A refused mark is only taken out of its batch, since readings must go on."""
        if request.hello.origin.run_id and not is_admin(uid):
            await self._call(self._check_origin, uid, request.hello.origin)
        if not (marks := request.batch.marks):
            return
        for mark in marks:
            if mark.HasField("opened"):
                mark.opened.owner_uid = uid
        if not is_admin(uid):
            kept = await self._call(self._own_marks, uid, list(marks))
            if dropped := len(marks) - len(kept):
                log.warning(
                    "%d marks from user %d are dropped: they are of others' runs", dropped, uid
                )
                del marks[:]
                marks.extend(kept)

    def _check_request(self, uid: int, request: Any) -> None:
        match request:
            case runs_pb2.StartRunRequest() | runs_pb2.AddRunRequest():
                self._check(uid, request.id)
            case runs_pb2.AddLogRequest():
                self._check(uid, request.log.command_run_id)
            case runs_pb2.AddMarksRequest():
                self._check(uid, request.run_id if request.marks else "", adding=True)
            case runs_pb2.StopRunRequest() | runs_pb2.MarkRunRequest() | runs_pb2.EditRunRequest():
                try:
                    # By its id from here on, or a newer run of that name could take its place.
                    request.run = self._book.info(request.run).id
                except UnknownRunError:
                    return
                self._check(uid, request.run, adding=isinstance(request, runs_pb2.MarkRunRequest))
            case _:
                raise DeniedError(
                    f"without keys, only {_ADMINS} may delete runs, on the collector's machine"
                )

    def _check_origin(self, uid: int, origin: ingest_pb2.Origin) -> None:
        """Readings of a run's own take the place of the agents'. A repeated import adds none."""
        known = (stream.origin.spool_id for stream in self._store.run_streams(origin.run_id))
        if origin.spool_id not in known:
            self._check(uid, origin.run_id)

    def _own_marks(self, uid: int, marks: list[marks_pb2.Mark]) -> list[marks_pb2.Mark]:
        standing = cache(self._standing)

        def allowed(mark: marks_pb2.Mark, run_id: str) -> bool:
            run = standing(run_id)
            if run is None or run.owner == uid:
                return True
            # Any user's job may leave its phases and work in an agent's outbox.
            adding = mark.WhichOneof("event") in ("phase", "work")
            return run.open and (adding or (run.streamed and run.owner is None))

        return [m for m in marks if allowed(m, m.run_id) and allowed(m, m.log.command_run_id)]

    def _check(self, uid: int, run_id: str, *, adding: bool = False) -> None:
        run = self._standing(run_id)
        # A scheduler's job adds its phases and work to the run that an agent opened for it.
        if run and run.owner != uid and not (adding and run.open and run.streamed):
            raise DeniedError(
                f"the run {run_id[:60]} is another user's; without keys, only that user, {_ADMINS}"
                " may change it"
            )

    def _standing(self, run_id: str) -> _Standing | None:
        stored = self._store.marks(run_id) if run_id else []
        closed = any(mark.HasField("closed") for _, mark in stored)
        for stream, mark in stored:
            if mark.HasField("opened"):
                owner = mark.opened.owner_uid if mark.opened.HasField("owner_uid") else None
                return _Standing(owner, open=not closed, streamed=stream is not None)
        return None
