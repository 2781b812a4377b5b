"""The live view's own files. They hold no data, so they need no identity."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.responses import Response
from starlette.routing import Route

from joulemesh_collector.render.pages import page

_CLOSED = "default-src 'none'; base-uri 'none'; form-action 'none'"
# A report brings its own script and style. The sandbox keeps both from the token and the API.
_FRAME_POLICY = (
    f"{_CLOSED}; sandbox allow-scripts allow-modals; script-src 'unsafe-inline';"
    " style-src 'unsafe-inline'; img-src data:; frame-ancestors 'self'"
)


def page_routes() -> list[Route]:
    view, folder = page("live/view.html"), files("joulemesh_collector.render") / "templates/live"
    (style,) = re.findall(r"<style>(.*?)</style>", view, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = (
        f"{_CLOSED}; script-src 'self'; style-src 'sha256-{digest}'; img-src data:;"
        " connect-src 'self'; frame-src 'self'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'; trusted-types 'none'"
    )
    scripts = [each for each in folder.iterdir() if each.name.endswith(".js")]
    return [
        fixed_route("/", view, "text/html", policy),
        fixed_route("/live/frame", page("live/frame.html"), "text/html", _FRAME_POLICY),
        *(fixed_route(f"/live/{s.name}", s.read_text("utf-8"), "text/javascript") for s in scripts),
    ]


def fixed_route(path: str, content: str | bytes, media_type: str, policy: str = "") -> Route:
    headers = {"content-security-policy": policy} if policy else None
    return Route(path, Response(content, 200, headers, media_type), methods=["GET"])
