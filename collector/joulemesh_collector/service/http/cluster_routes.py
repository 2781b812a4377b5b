"""The HTTP operations on the collector and its cluster: probes, metrics and the live state."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from joulemesh_collector.model.live import Live
from joulemesh_collector.service.auth import local_users
from joulemesh_collector.service.auth.access import Access, DeniedError, Identity
from joulemesh_collector.service.http import shapes
from joulemesh_collector.service.http.operations import Operation
from joulemesh_collector.service.jobs.monitor import Monitor
from joulemesh_proto import exposition


class ClusterRoutes:
    def __init__(self, access: Access, monitor: Monitor, *, by_user: bool) -> None:
        self._access, self._monitor, self._by_user = access, monitor, by_user

    @Operation("/healthz", "Whether it answers", shapes.Health, None)
    async def health(self) -> shapes.Health:
        return shapes.Health("ok")

    @Operation("/readyz", "Whether its store works", shapes.Health, None)
    async def ready(self) -> shapes.Health | Response:
        reason = await self._monitor.unready()
        return JSONResponse({"error": reason}, 503) if reason else shapes.Health("ok")

    @Operation("/metrics", "Metrics for Prometheus", "text/plain")
    async def metrics(self) -> Response:
        return Response(await self._monitor.metrics(), media_type=exposition.CONTENT_TYPE)

    @Operation("/api/v1/caller", "Who is asking", shapes.Caller, None)
    async def caller(self, request: Request) -> shapes.Caller:
        shown = request.headers.get("authorization") or request.state.certificate
        if not (self._access.required and shown):
            return shapes.Caller(None, None, may_read=not self._access.required)
        found = self.identify(request)
        return shapes.Caller(found.name, found.role, found.may("read"))

    @Operation("/api/v1/live", "Power, agents and open runs now", Live)
    async def live(self) -> bytes:
        return await self._monitor.live_json()

    @Operation(
        "/api/v1/agents/dismiss",
        "Leave out agents that are gone, until they deliver again",
        shapes.Dismissal,
        "dismiss",
    )
    async def dismiss(self, request: Request, body: shapes.Dismissal) -> shapes.Dismissal:
        if self._by_user and not local_users.is_admin(local_users.http_caller(request.scope)):
            raise DeniedError("without keys, only the collector's own user and root may dismiss")
        await self._monitor.dismiss(body.agents)
        return body

    def identify(self, request: Request) -> Identity:
        return self._access.identify(
            request.headers.get("authorization"), request.state.certificate
        )
