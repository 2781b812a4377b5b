"""What an operation of the HTTP API takes and gives, and how a request becomes its arguments."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from joulemesh_collector.service.auth.access import Action
from joulemesh_proto import limits, settings
from joulemesh_proto.errors import InputError

T = TypeVar("T", bound=msgspec.Struct)

DOCUMENTS = {"html": "text/html", "csv": "text/csv", "markdown": "text/markdown"}
"""By a query's `format`."""
ATTACHMENT = {"content-disposition": "attachment"}
"""A browser saves it, so that no report runs as a page of this server."""


@dataclass
class Operation:
    """Decorates a method, which names those of `request`, `run`, `query` and `body` that it needs.

    That returns a response, or the bytes of its query's format, or what is to be written as JSON.
    """

    path: str
    summary: str
    gives: Any
    """The type of its JSON, or else its media type."""
    action: Action | None = "read"
    status: int = 200

    def __call__(self, endpoint: Callable[..., Awaitable[Any]]) -> "Operation":
        self.endpoint, self._takes = endpoint, endpoint.__annotations__
        self.query, self.body = self._takes.get("query"), self._takes.get("body")
        self.method = "POST" if self.body else "GET"
        return self

    async def answer(self, owner: object, request: Request) -> Response:
        given: dict[str, Any] = {"request": request, **request.path_params}
        given["query"] = self.query and _query(request, self.query)
        given["body"] = self.body and await _body(request, self.body)
        made = await self.endpoint(owner, **{k: v for k, v in given.items() if k in self._takes})
        if isinstance(made, Response):
            return made
        if media_type := DOCUMENTS.get(getattr(given["query"], "format", "json")):
            return Response(made, 200, ATTACHMENT, media_type)
        content = made if isinstance(made, bytes) else msgspec.json.encode(made)
        return Response(content, self.status, media_type="application/json")


def _query(request: Request, into: type[T]) -> T:
    given = request.query_params
    lists = {each.name for each in msgspec.structs.fields(into) if each.default_factory is list}
    values = {key: given.getlist(key) if key in lists else given[key] for key in given}
    for key in values.keys() & {"start", "end", "since", "until"}:
        # The + of a time zone arrives as a space unless it was escaped.
        values[key] = re.sub(r" (?=\d\d:\d\d$)", "+", given[key])
    try:
        return msgspec.convert(values, into, strict=False)
    except msgspec.ValidationError as error:
        known = ", ".join(into.__struct_fields__)
        raise InputError(f"the query is wrong ({error}); it takes {known}") from None


async def _body(request: Request, into: type[T]) -> T:
    too_large = HTTPException(413, f"the body has more than {limits.HTTP_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > limits.HTTP_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.HTTP_REQUEST_S):
            async for piece in request.stream():
                body += piece
                if len(body) > limits.HTTP_BODY_BYTES:
                    raise too_large
        return settings.convert(msgspec.json.decode(body or b"{}"), into, "the body")
    except (TimeoutError, ClientDisconnect):
        message = f"the body did not arrive in {limits.HTTP_REQUEST_S:g} s"
        raise HTTPException(408, message) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"the body is not JSON: {error}") from None
