"""Keeps other sites' pages away from the HTTP server, and marks every answer as data."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from joulemesh_proto.transport import Hosts

_HEADERS = {
    "x-content-type-options": "nosniff",
    "content-security-policy": "default-src 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


class Guard:
    def __init__(self, app: ASGIApp, hosts: Hosts | None) -> None:
        """With no `hosts`, the server answers under any name."""
        self._app = app
        self._hosts = hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        refusal = self._refusal(scope["method"], scope["path"], Headers(scope=scope))
        app = JSONResponse({"error": refusal[1]}, refusal[0]) if refusal else self._app
        await app(scope, receive, marked)

    def _refusal(self, method: str, path: str, headers: Headers) -> tuple[int, str] | None:
        host = headers.get("host", "").lower()
        if self._hosts is not None and host not in self._hosts:
            return 421, "this collector does not answer under that name; add it to `http_hosts`"
        # These hold with authentication too, since a browser shows its certificate unasked.
        own = f"http://{host}", f"https://{host}"
        foreign = any(origin.lower() not in own for origin in headers.getlist("origin"))
        elsewhere = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        # The live view's page holds no data, so a wiki or a dashboard may link to it.
        link = (method, path, headers.get("sec-fetch-dest")) == ("GET", "/", "document")
        if foreign or (elsewhere and not link):
            return 403, "requests from another site's page are refused"
        # No page can send this type to another site without a preflight, which is never granted.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method not in ("GET", "HEAD", "OPTIONS") and kind != "application/json":
            return 415, "send the header `Content-Type: application/json`"
        return None
