"""Limits each caller's HTTP requests, so that one flood leaves the server to the others."""

import time
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from joulemesh_collector.service.auth import local_users
from joulemesh_collector.service.auth.access import Access, UnauthenticatedError
from joulemesh_proto import limits

_PROBES = ("/healthz", "/readyz")
_FORGET_EVERY_S = 10.0


@dataclass
class _Allowance:
    """A token bucket that holds `HTTP_BURST_S` of requests, and the count of those under way."""

    per_s: int
    at_once: int
    full_at: float = 0.0
    under_way: int = 0

    def refusal(self, now: float) -> str | None:
        if self.under_way >= self.at_once:
            return f"this caller has {self.at_once} requests under way; wait for their answers"
        if self.full_at - now >= limits.HTTP_BURST_S:
            return f"this caller sent more than {self.per_s:,} requests a second; ask less often"
        return None


class Throttle:
    def __init__(self, app: ASGIApp, access: Access, *, by_user: bool) -> None:
        """`by_user` tells callers apart as this machine's users."""
        self._app, self._access, self._by_user = app, access, by_user
        self._allowances: dict[tuple[object, ...], _Allowance] = {}
        self._forget_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        now = time.monotonic()
        self._forget_idle(now)
        allowances = [] if scope["path"] in _PROBES else self._allowances_of(scope)
        for each in allowances:
            if reason := each.refusal(now):
                await JSONResponse({"error": reason}, 429, {"retry-after": "1"})(
                    scope, receive, send
                )
                return
        for each in allowances:
            each.full_at = max(each.full_at, now) + 1 / each.per_s
            each.under_way += 1
        try:
            await self._app(scope, receive, send)
        finally:
            for each in allowances:
                each.under_way -= 1

    def _allowances_of(self, scope: Scope) -> list[_Allowance]:
        """A proxy's clients get one each. Anyone can claim to be a proxy, so they share a second."""
        headers, times = Headers(scope=scope), limits.HTTP_PROXY_CLIENTS
        caller = self._caller(scope, headers)
        per_s, at_once = limits.HTTP_REQUESTS_PER_S, limits.HTTP_REQUESTS_AT_ONCE
        shared = self._allowances.setdefault(caller, _Allowance(times * per_s, times * at_once))
        # A proxy appends the address that it saw to whatever its client sent.
        client = ",".join(headers.getlist("x-forwarded-for")).rpartition(",")[2].strip()[:64]
        return [self._allowances.setdefault((*caller, client), _Allowance(per_s, at_once)), shared]

    def _caller(self, scope: Scope, headers: Headers) -> tuple[object, object]:
        client = scope.get("client")
        if self._by_user:
            return None, local_users.http_caller(scope)
        name = None
        with suppress(UnauthenticatedError):
            shown = headers.get("authorization"), scope["state"]["certificate"]
            name = self._access.identify(*shown).name
        return client and client[0], name

    def _forget_idle(self, now: float) -> None:
        if now >= self._forget_at:
            self._forget_at = now + _FORGET_EVERY_S
            self._allowances = {
                key: each
                for key, each in self._allowances.items()
                if each.under_way or each.full_at > now
            }
