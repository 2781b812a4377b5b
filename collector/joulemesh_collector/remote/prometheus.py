"""Asks a Prometheus server for raw samples, a page of time after the other."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Self
from urllib.parse import urlsplit

from joulemesh_collector.remote.http import Client, Endpoint, UnavailableError
from joulemesh_proto.errors import InputError

TOKEN_VARIABLE = "JOULEMESH_PROMETHEUS_TOKEN"
PAGE_S = 3600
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


def pages(
    server: Server, selector: str, after_s: int, until_s: int
) -> Iterator[tuple[str, int, int]]:
    """Answers in JSON, each with the times after which and up to which its samples are its own.

    They are instant queries of a range, since query_range would repeat stale samples across gaps.
    """
    length_s = PAGE_S
    while after_s < until_s:
        end_s = min(after_s + length_s, until_s)
        # Prometheus 2 takes in the start of a range, and 3 leaves it out, so each page asks for more.
        query = f"{selector}[{end_s - after_s + 1}s]"
        if answer := _ask(server, query, end_s):
            yield answer, after_s, end_s
            after_s = end_s
        elif not (length_s := (end_s - after_s) // 2):
            raise InputError(
                f"{server.url} has more series of {selector} than it will send; narrow --query"
            )


def _ask(server: Server, query: str, time_s: int) -> str | None:
    """None if that is too many samples for the server."""
    status, text = _get(server, {"query": query, "time": time_s})
    if status == 200 and re.match(r'\s*\{\s*"(status|data)"', text):
        return text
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
        return None
    advice = (
        '--query takes a plain selector, such as metric{instance=~"n01.*"} or {"dotted.name"}'
        if status == 400
        else "try again, or narrow --query"
    )
    raise InputError(f"{server.url} answered {query} with {said!r}; {advice}")


def _get(server: Server, parameters: dict[str, object]) -> tuple[int, str]:
    try:
        with closing(Client(server, _TIMEOUT_S)) as client:
            answer = client.ask("/api/v1/query", parameters, headers={"Accept-Encoding": "gzip"})
    except UnavailableError as error:
        raise InputError(f"{error}; check that Prometheus runs there, or narrow --query") from None
    text = answer.text
    return answer.status, server.without_secrets(text) if '"warnings"' in text else text
