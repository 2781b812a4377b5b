"""Lets one recording agent at a time use a name, without locking out its own next start."""

import logging
from typing import TYPE_CHECKING

from joulemesh_proto.errors import JoulemeshError
from joulemesh_proto.v1 import ingest_pb2

if TYPE_CHECKING:
    from joulemesh_collector.service.grpc.ingest import Session

log = logging.getLogger(__name__)

_ANSWER_S = 3.0


class NameTakenError(JoulemeshError):
    """Another agent is live under that name."""


class Names:
    def __init__(self) -> None:
        self._holders: dict[str, Session] = {}
        self._refused: dict[str, str] = {}
        """The spool that was last refused each name, so that its retries are not logged."""

    async def claim(self, session: "Session", hello: ingest_pb2.Hello) -> None:
        """Take the name from a stream that is the agent's own or is dead; else raise."""
        name, spool_id = hello.origin.agent, hello.origin.spool_id
        own = {spool_id, *hello.earlier_spool_ids}
        while (holder := self._holders.get(name)) is not None:
            # A half-open stream outlives its agent until keepalives find it, so ask.
            if holder.origin.spool_id not in own and await holder.answers(_ANSWER_S):
                if self._refused.get(name) != spool_id:
                    log.warning("a second agent called %r is refused while the first is live", name)
                self._refused[name] = spool_id
                raise NameTakenError(
                    f"another agent called {name} is live there; give each agent its own `node`"
                )
            holder.end("a newer stream of this name took over")
            self.release(holder)
        self._holders[name] = session

    def release(self, session: "Session") -> None:
        if self._holders.get(name := session.origin.agent) is session:
            del self._holders[name]
            self._refused.pop(name, None)
