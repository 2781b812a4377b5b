"""Asks a Prometheus server for raw samples."""

import json
import re
from contextlib import closing
from dataclasses import replace
from typing import Self
from urllib.parse import urlsplit

from joulemesh_collector.remote.http import Client, Endpoint, UnavailableError
from joulemesh_proto.errors import InputError

TOKEN_VARIABLE = "JOULEMESH_PROMETHEUS_TOKEN"
# Prometheus itself gives a query up after 2 minutes.
_TIMEOUT_S = 130
_OWN_PATH = re.compile(r"(/api/v1(/query(_range)?)?|/graph|/query)?/*$")


class Server(Endpoint):
    @classmethod
    def at(cls, url: str, token: str | None = None) -> Self:
        """The URL may be copied from a browser, with the path of a page or of the API."""
        server = cls.checked("Prometheus", url, "Bearer", token)
        parts = urlsplit(server.url)
        prefix = _OWN_PATH.sub("", parts.path, 1)
        return replace(server, url=f"{parts.scheme}://{parts.netloc}{prefix}")


def samples(server: Server, selector: str, after_s: int, until_s: int) -> str | None:
    """Its answer in JSON, perhaps from a second earlier; None if it will only send less at once.

    That is an instant query of a range, since query_range would repeat stale samples across gaps.
    """
    # Prometheus 2 takes in the start of a range, and 3 leaves it out.
    query = f"{selector}[{until_s - after_s + 1}s]"
    try:
        with closing(Client(server, _TIMEOUT_S)) as client:
            parameters = {"query": query, "time": until_s}
            answer = client.ask("/api/v1/query", parameters, headers={"Accept-Encoding": "gzip"})
    except UnavailableError as error:
        raise InputError(f"{error}; check that Prometheus runs there, or narrow --query") from None
    status, text = answer.status, answer.text
    if status == 200 and re.match(r'\s*\{\s*"(status|data)"', text):
        return server.without_secrets(text) if '"warnings"' in text else text
    if status in (401, 403):
        advice = (
            "check the bearer token"
            if server.token
            else f"give a bearer token in {TOKEN_VARIABLE} or with --prometheus-token-file"
        )
        raise InputError(f"{server.url} refused the query (HTTP {status}); {advice}")
    try:
        said = server.quoted(json.loads(text)["error"])
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        seen = "a redirect" if 300 <= status < 400 else "no answer of Prometheus's API"
        raise InputError(
            f"{server.url} gave {seen} (HTTP {status}); check the URL, with its path prefix"
        ) from None
    if "too many samples" in said:
        if until_s - after_s > 1:
            return None
        raise InputError(
            f"{server.url} has more series of {selector} than it will send; narrow --query"
        )
    advice = (
        '--query takes a plain selector, such as metric{instance=~"n01.*"} or {"dotted.name"}'
        if status == 400
        else "try again, or narrow --query"
    )
    raise InputError(f"{server.url} answered {query} with {said!r}; {advice}")
