"""Admits each gRPC call, ends it if its identity changes, and makes a status of its error."""

import asyncio
import inspect
import logging
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc

from joulemesh_collector.pipeline.runs.run_registry import UnknownRunError
from joulemesh_collector.service.auth.access import (
    Access,
    Action,
    DeniedError,
    Identity,
    UnauthenticatedError,
)
from joulemesh_collector.service.auth.local_users import LocalUsers, caller
from joulemesh_collector.service.auth.socket_owner import Address
from joulemesh_collector.service.grpc.names import NameTakenError
from joulemesh_collector.service.grpc.stream_rights import StreamRights
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.store.interface import StoreError
from joulemesh_proto import transport
from joulemesh_proto.errors import InputError, JoulemeshError

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
_Check = Callable[[Any], Awaitable[None]]

_STREAM = "/joulemesh.v1.IngestService/Stream"
_DELETE = "/joulemesh.v1.RunService/DeleteRun"
_READS = (
    "GetNodeClock",
    "ListRuns",
    "GetReport",
    "GetUsage",
    "GetBundles",
    "Preflight",
    "Calibrate",
    "GetStoreInfo",
)
_MARKS = ("StartRun", "StopRun", "AddRun", "MarkRun", "AddMarks", "AddLog", "EditRun", "DeleteRun")
METHODS: dict[str, Action | None] = {
    **{f"/joulemesh.v1.RunService/{name}": "read" for name in _READS},
    **{f"/joulemesh.v1.RunService/{name}": "mark" for name in _MARKS},
    **{f"/joulemesh.v1.PeerService/{name}": "read" for name in ("Tie", "Relay")},
    "/joulemesh.v1.LiveService/GetLive": "read",
    _STREAM: None,
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": None,
}
"""What each method takes; None is any identity. A method that is not here is closed to all."""
_OPEN = ("/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch")

_DETAILS_LENGTH = 600
"""Clients drop a status of more than 8 KiB, and a character may take 12 bytes there."""
_WATCH_S = 0.25
_REPEAT_S = 60.0
_LINES_PER_REPEAT = 100


class _RightsChangedError(JoulemeshError):
    """The caller is to come again."""


_CODES = (
    (UnauthenticatedError, grpc.StatusCode.UNAUTHENTICATED),
    (DeniedError, grpc.StatusCode.PERMISSION_DENIED),
    (UnknownRunError, grpc.StatusCode.NOT_FOUND),
    (InputError, grpc.StatusCode.INVALID_ARGUMENT),
    (NameTakenError, grpc.StatusCode.ALREADY_EXISTS),
    (_RightsChangedError, grpc.StatusCode.UNAVAILABLE),
)


@dataclass(eq=False)
class _Call:
    authorization: str | None
    certificate: bytes | None
    limit: asyncio.Timeout
    identity: Identity | None = None
    refusal: JoulemeshError | None = None

    def end(self, refusal: JoulemeshError) -> None:
        if self.refusal is None:
            self.refusal = refusal
            self.limit.reschedule(0)


class Gate(grpc.aio.ServerInterceptor):
    def __init__(
        self, access: Access, thread: StoreThread, users: LocalUsers, *, by_user: bool
    ) -> None:
        """`by_user` tells callers apart as this machine's users."""
        self.address: Address | None = None
        """The server's, once it is bound."""
        self._users, self._by_user = users, by_user
        self._access = access
        self._thread = thread
        self._calls: set[_Call] = set()
        self._logged: set[str] = set()
        self._forget_at = 0.0

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None or method in _OPEN:
            return handler
        sides = handler.request_streaming, handler.response_streaming
        kind = "_".join("stream" if streaming else "unary" for streaming in sides)
        return getattr(grpc, f"{kind}_rpc_method_handler")(
            partial(self._guarded, method, getattr(handler, kind)),
            handler.request_deserializer,
            handler.response_serializer,
        )

    async def watch(self) -> None:
        """End each open call whose credentials no longer give the identity that they gave."""
        seen = self._access.current()
        while self._access.required:
            await asyncio.sleep(_WATCH_S)
            if (now := self._access.current()) is seen:
                continue
            seen = now
            for call in self._calls:
                try:
                    if self._access.identify(call.authorization, call.certificate) != call.identity:
                        call.end(_RightsChangedError("the rights of this identity have changed"))
                except UnauthenticatedError as error:
                    call.end(error)

    async def _guarded(
        self, method: str, behaviour: Callable[..., Any], request: Any, context: Context
    ) -> Any:
        call = _Call(*_shown(context), asyncio.timeout(None))
        try:
            async with call.limit:
                call.identity = self._admit(method, call)
                self._calls.add(call)
                check = self._check_of(method, call.identity, context)
                if check and method == _STREAM:
                    request = _checked(request, check)
                elif check:
                    await check(request)
                return await _answer(behaviour(request, context), context)
        except JoulemeshError as error:
            refusal = error
        except TimeoutError:
            if call.refusal is None:
                raise
            refusal = call.refusal
        finally:
            # Before anything more is awaited, since a finished limit cannot be set again.
            self._calls.discard(call)
        return await self._refuse(method, refusal, context)

    def _check_of(self, method: str, identity: Identity, context: Context) -> _Check | None:
        """What each of the call's messages must pass, if anything."""
        if self._access.required:
            return StreamRights(identity, self._thread).check if method == _STREAM else None
        if self._by_user and method == _STREAM:
            return partial(self._users.admit_streamed, self._caller(context))
        if method == _DELETE or (self._by_user and METHODS.get(method) == "mark"):
            return partial(self._users.admit, self._caller(context))
        return None

    def _caller(self, context: Context) -> int:
        # Such as ipv4:127.0.0.1:5000, or ipv6:%5B::1%5D:5000.
        client = transport.split_address(unquote(context.peer()).partition(":")[2])
        return caller(client, self.address)

    def _admit(self, method: str, call: _Call) -> Identity:
        identity = self._access.identify(call.authorization, call.certificate)
        if self._access.required and method not in METHODS:
            raise DeniedError(f"no role may call {method}")
        if action := METHODS.get(method):
            identity.require(action)
        elif method == _STREAM and not identity.may("import"):
            identity.require("stream")
        return identity

    async def _refuse(self, method: str, error: JoulemeshError, context: Context) -> Any:
        if isinstance(error, UnauthenticatedError | DeniedError):
            self._log(f"refused {context.peer().rpartition(':')[0]}: {error}")
        elif isinstance(error, StoreError) and method == _STREAM:
            log.error("%s", error)
        other = grpc.StatusCode.UNAVAILABLE if method == _STREAM else grpc.StatusCode.INTERNAL
        code = next((code for kind, code in _CODES if isinstance(error, kind)), other)
        await context.abort(code, str(error)[:_DETAILS_LENGTH])

    def _log(self, line: str) -> None:
        """Refused agents try again every few seconds, and must not fill the log."""
        if time.monotonic() >= self._forget_at:
            self._logged, self._forget_at = set(), time.monotonic() + _REPEAT_S
        if line not in self._logged and len(self._logged) < _LINES_PER_REPEAT:
            self._logged.add(line)
            log.warning("%s", line)


def _shown(context: Context) -> tuple[str | None, bytes | None]:
    """The caller's Authorization header, and its certificate as DER."""
    metadata: Any = context.invocation_metadata() or ()
    header = next((value for key, value in metadata if key == "authorization"), None)
    pem = next(iter(context.auth_context().get("x509_pem_cert", ())), None)
    return header, ssl.PEM_cert_to_DER_cert(pem.decode()) if pem else None


async def _answer(result: Any, context: Context) -> Any:
    if not inspect.isasyncgen(result):
        return await result
    try:
        async for reply in result:
            await context.write(reply)
    finally:
        await result.aclose()
    return None


async def _checked(requests: AsyncIterator[Any], check: _Check) -> AsyncIterator[Any]:
    async for request in requests:
        await check(request)
        yield request
