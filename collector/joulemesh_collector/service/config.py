"""The collector's settings."""

from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from joulemesh_collector.pipeline.mirror.settings import MirrorConfig
from joulemesh_collector.pipeline.pods.settings import KubernetesConfig
from joulemesh_proto import credentials as files
from joulemesh_proto import transport, variables
from joulemesh_proto.errors import InputError

RETAIN_OPEN_DAYS = 30.0


class TlsFiles(NamedTuple):
    cert_file: str
    key_file: str
    client_ca_file: str | None
    """If set, every client must show a certificate from this CA."""


class CollectorConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    data_dir: str | None = None
    store: str | None = None
    """The URL of a store in ClickHouse, in place of `data_dir`."""
    listen: str = f"127.0.0.1:{transport.DEFAULT_PORT}"
    http: str | None = None
    """The address of the HTTP server; None for none."""
    http_hosts: tuple[str, ...] = ()
    """More names under which it answers while it has no authentication."""
    system: str | None = None
    """The file of the system description that each new run gets."""
    upkeep_s: Annotated[float, msgspec.Meta(ge=0.05, le=3600)] = 5.0
    chunk_ticks: Annotated[int, msgspec.Meta(ge=2, le=100_000)] = 750
    retain_days: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    retain_gb: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    retain_open_days: Annotated[float, msgspec.Meta(gt=0, le=1e4)] = RETAIN_OPEN_DAYS
    """How much of an open run that is kept is safe from thinning."""
    reserve_gb: Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None = None
    """What is to stay free of the store's disk. By default it follows from their sizes."""
    insecure: bool = False
    """Listen beyond loopback without TLS or without authentication."""
    credentials: str | None = None
    """The collector's folder from `joulemesh keys`. The four files below go before its own."""
    cert_file: str | None = None
    key_file: str | None = None
    client_ca_file: str | None = None
    identities_file: str | None = None
    influxdb: MirrorConfig | None = None
    kubernetes: KubernetesConfig | None = None
    peers: tuple[str, ...] = ()
    """The addresses of the collectors of this store. Its own may be among them."""
    peer_credentials: str | None = None
    """The folder of the viewer as whom it calls them."""

    @property
    def tls(self) -> TlsFiles | None:
        cert = self._file(self.cert_file, files.SERVER)
        client_ca = files.locate(self.client_ca_file, self.credentials, files.CLIENT_CA)
        if cert is None and (self.key_file or client_ca):
            raise InputError("key_file and client_ca_file need TLS; give cert_file too")
        return TlsFiles(cert, files.locate(self.key_file) or cert, client_ca) if cert else None

    @property
    def identities_path(self) -> str | None:
        return self._file(self.identities_file, files.IDENTITIES)

    def _file(self, given: str | None, name: str) -> str | None:
        found = files.locate(given, self.credentials, name)
        # A file that went missing must not turn TLS or authentication off.
        if found is None and self.credentials:
            raise InputError(
                f"{self.credentials} holds no {name}; name the folder `collector` that"
                " `joulemesh keys init` made"
            )
        return found


def load_config(path: Path | None) -> CollectorConfig:
    """The file, with the variables laid over it."""
    return variables.load(path, CollectorConfig, variables.COLLECTOR)
