"""The gRPC server's certificate and client CA, read again whenever their files change."""

import logging
from datetime import UTC, datetime, timedelta

import grpc

from joulemesh_collector.service.auth.followed import Followed
from joulemesh_collector.service.config import TlsFiles
from joulemesh_proto import certificates, credentials

log = logging.getLogger(__name__)

_WARN_BEFORE = timedelta(days=30)


def server_credentials(files: TlsFiles) -> grpc.ServerCredentials:
    followed = Followed("certificates", files, lambda: _read(files))
    given = followed.current()

    def changed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake. Open connections keep what they began with."""
        nonlocal given
        before, given = given, followed.current()
        return None if given is before else given

    mutual = files.client_ca_file is not None
    return grpc.dynamic_ssl_server_credentials(given, changed, mutual)  # type: ignore[arg-type]


def _read(files: TlsFiles) -> grpc.ServerCertificateConfiguration:
    chain, key = credentials.read_pair(files.cert_file, files.key_file)
    if (end := certificates.validity(chain)[1]) < datetime.now(UTC) + _WARN_BEFORE:
        log.warning(
            "the certificate in %s is valid only until %s; run `joulemesh keys rotate certificates`",
            files.cert_file,
            end.date(),
        )
    clients = credentials.read_ca(files.client_ca_file) if files.client_ca_file else None
    return grpc.ssl_server_certificate_configuration([(key, chain)], clients)
