"""Puts the HTTP routes together, checks who may call each, and words the refusals."""

from starlette.applications import Starlette
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from joulemesh_collector.pipeline.runs.run_registry import UnknownRunError
from joulemesh_collector.service.auth.access import DeniedError, UnauthenticatedError
from joulemesh_collector.service.http.cluster_routes import ClusterRoutes
from joulemesh_collector.service.http.openapi import description
from joulemesh_collector.service.http.operations import Operation
from joulemesh_collector.service.http.pages import fixed_route, page_routes
from joulemesh_collector.service.http.run_routes import RunRoutes
from joulemesh_proto.errors import InputError, JoulemeshError

_STATUS = (
    (UnauthenticatedError, 401),
    (DeniedError, 403),
    (UnknownRunError, 404),
    (InputError, 400),
)
_ERROR_LENGTH = 600


class _AnyText(PathConvertor):
    """A run's name may hold slashes and line ends."""

    regex = "(?s:.+)"


register_url_convertor("joulemesh_name", _AnyText())


def make_app(cluster: ClusterRoutes, runs: RunRoutes) -> Starlette:
    def route(owner: object, operation: Operation) -> Route:
        async def checked(request: Request) -> Response:
            if operation.action:
                cluster.identify(request).require(operation.action)
            return await operation.answer(owner, request)

        path = operation.path.replace("{run}", "{run:joulemesh_name}")
        return Route(path, checked, methods=[operation.method])

    operations = [
        (owner, each)
        for owner, kind in ((cluster, ClusterRoutes), (runs, RunRoutes))
        for each in vars(kind).values()
        if isinstance(each, Operation)
    ]
    described = description([each for _, each in operations])
    routes = [route(*each) for each in operations]
    routes += fixed_route("/api/v1/openapi.json", described, "application/json"), *page_routes()
    handlers = dict.fromkeys((JoulemeshError, HTTPException, Exception), _refusal)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False
    return app


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if not isinstance(error, JoulemeshError):
        return JSONResponse({"error": "the collector failed; its log says how"}, 500)
    status = next((status for kind, status in _STATUS if isinstance(error, kind)), 500)
    headers = {"www-authenticate": "Bearer"} if status == 401 else None
    return JSONResponse({"error": str(error)[:_ERROR_LENGTH]}, status, headers)
