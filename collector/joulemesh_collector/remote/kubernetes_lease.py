"""A Lease in Kubernetes, which one collector holds at a time."""

import secrets
import socket
import time
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from joulemesh_proto.kubernetes.api import Api, ApiError
from joulemesh_proto.kubernetes.pod import Metadata


class _Spec(msgspec.Struct, rename="camel"):
    holder_identity: str = ""
    lease_duration_seconds: int = 0


class _Lease(msgspec.Struct):
    metadata: Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)


class Lease:
    """It has run out when it has not changed for its duration, so no clocks need agree."""

    def __init__(self, api: Api, name: str, duration_s: int) -> None:
        namespace, _, self._name = name.partition("/")
        self._all = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._own = f"{self._all}/{self._name}"
        self._api, self._duration_s = api, duration_s
        self._me = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._version, self._changed_s = "", 0.0
        self._held_until_s = 0.0

    @property
    def held(self) -> bool:
        return time.monotonic() < self._held_until_s

    def renew(self) -> None:
        """Take or keep it, if it is to be had."""
        began_s = time.monotonic()
        try:
            if self._free():
                self._write(self._me)
                # The last third is left for a write that is under way.
                self._held_until_s = began_s + self._duration_s * 2 / 3
                return
        except ApiError as error:
            if error.status != 409:
                raise
        self._held_until_s = 0.0

    def release(self) -> None:
        if self.held:
            self._held_until_s = 0.0
            with suppress(ApiError):
                self._write("")

    def _free(self) -> bool:
        try:
            lease = self._api.call("GET", self._own, _Lease)
        except ApiError as error:
            if error.status != 404:
                raise
            self._version = ""
            return True
        if lease.metadata.resource_version != self._version:
            self._version, self._changed_s = lease.metadata.resource_version, time.monotonic()
        expired = time.monotonic() - self._changed_s > lease.spec.lease_duration_seconds
        return expired or lease.spec.holder_identity in ("", self._me)

    def _write(self, holder: str) -> None:
        """The version makes the API server refuse the second of two who try."""
        spec = {
            "holderIdentity": holder,
            "leaseDurationSeconds": self._duration_s,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        body = {"metadata": {"name": self._name, "resourceVersion": self._version}, "spec": spec}
        method, path = ("PUT", self._own) if self._version else ("POST", self._all)
        self._version = self._api.call(method, path, _Lease, body).metadata.resource_version
