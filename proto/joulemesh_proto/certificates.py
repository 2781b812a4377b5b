"""Says why TLS to a collector fails, since gRPC often reports only a closed socket."""

import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime

from joulemesh_proto.credentials import Secrets

_PROBE_S = 2.0
_RENEW = "`joulemesh keys rotate certificates` makes a new one"
# OpenSSL's X509_V_ERR codes.
_NOT_YET_VALID, _EXPIRED, _WRONG_NAME = 9, 10, (62, 64)


def validity(pem: bytes) -> tuple[datetime, datetime]:
    from cryptography import x509

    certificate = x509.load_pem_x509_certificate(pem)
    return certificate.not_valid_before_utc, certificate.not_valid_after_utc


def diagnose(host: str, port: int, secrets: Secrets) -> str | None:
    """Shakes hands once more, sending nothing secret. None if TLS is not to blame."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    try:
        if secrets.ca:
            context.load_verify_locations(cadata=secrets.ca.decode("ascii", "ignore"))
        with (
            socket.create_connection((host, port), _PROBE_S) as plain,
            context.wrap_socket(plain, server_hostname=host) as secured,
        ):
            return _after_handshake(secured, secrets)
    except ssl.SSLCertVerificationError as error:
        if not secrets.tls:
            return "it speaks TLS; give --credentials, or `credentials` in an agent's settings"
        return _distrust(error, host)
    except ssl.SSLError as error:
        if secrets.tls and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return "it does not speak TLS; start it with --credentials, or give none here"
        return None
    except (OSError, UnicodeError):
        return None


def _distrust(error: ssl.SSLCertVerificationError, host: str) -> str:
    if error.verify_code == _EXPIRED:
        return f"its certificate has expired; {_RENEW}"
    if error.verify_code == _NOT_YET_VALID:
        return "its certificate is not valid yet; check this machine's clock"
    if error.verify_code in _WRONG_NAME:
        return f"its certificate is not for the name {host}; use a name given to --host"
    return "its certificate is not from the CA given here; use this cluster's current ca.pem"


def _after_handshake(secured: ssl.SSLSocket, secrets: Secrets) -> str | None:
    """A gRPC server speaks first, unless it wanted a client certificate, of which this has none."""
    with suppress(ssl.SSLError, ConnectionError):
        if secured.recv(1):
            return None
    if secrets.certificate is None:
        return "it wants a client certificate, and none was given"
    start, end = validity(secrets.certificate)
    if not start <= datetime.now(UTC) <= end:
        state = f"expired on {end.date()}" if end < datetime.now(UTC) else "is not valid yet"
        return f"the client certificate {state}; {_RENEW}"
    return "it did not accept the client certificate; check that it is from the collector's CA"
