"""Wraps requests in SNMP v2c or v3 messages, and unwraps the answers, by pysnmp."""

from collections.abc import Callable
from typing import Any

from pyasn1.codec.ber import decoder, encoder
from pysnmp.carrier.base import (
    AbstractTransport,
    AbstractTransportAddress,
    AbstractTransportDispatcher,
)
from pysnmp.proto.api import v2c

from joulemesh_agent.sources.base import SourceError
from joulemesh_agent.sources.local_log import log_only
from joulemesh_agent.sources.snmp.config import Secrets, SnmpConfig

Send = Callable[[bytes], None]

_AUTH = {
    "md5": "USM_AUTH_HMAC96_MD5",
    "sha": "USM_AUTH_HMAC96_SHA",
    "sha224": "USM_AUTH_HMAC128_SHA224",
    "sha256": "USM_AUTH_HMAC192_SHA256",
    "sha384": "USM_AUTH_HMAC256_SHA384",
    "sha512": "USM_AUTH_HMAC384_SHA512",
}
# Long AES keys are derived in two ways: Net-SNMP's, and the one that it marks with a C for Cisco.
_PRIVACY = {
    "des": "USM_PRIV_CBC56_DES",
    "3des": "USM_PRIV_CBC168_3DES",
    "aes": "USM_PRIV_CFB128_AES",
    "aes192": "USM_PRIV_CFB192_AES_BLUMENTHAL",
    "aes256": "USM_PRIV_CFB256_AES_BLUMENTHAL",
    "aes192c": "USM_PRIV_CFB192_AES",
    "aes256c": "USM_PRIV_CFB256_AES",
}
_FIXES = {
    "UnknownUserName": "it knows no such user; check username",
    "WrongDigest": "authentication failed; check the auth password and auth_protocol",
    "DecryptionError": "decryption failed; check the privacy password and privacy_protocol",
    "UnsupportedSecurityLevel": (
        "the user has another security level; check which of the auth and privacy passwords it has"
    ),
}
# The engine only files its peer under this address. The client owns the socket.
_UDP, _PEER = (1, 3, 6, 1, 6, 1, 1), ("127.0.0.1", 161)
_TICK_S = 1
_TICKS_TO_EXPIRE = 2


class Community:
    """SNMP v2c, which needs no engine."""

    silence = "a wrong community looks the same, as does a device that does not admit this host"

    def __init__(self, community: bytes, send: Send) -> None:
        self._community = community
        self._send = send
        self._request_id = None

    def request(self, pdu: Any) -> None:
        message = v2c.Message()
        v2c.apiMessage.set_defaults(message)
        v2c.apiMessage.set_community(message, self._community)
        v2c.apiMessage.set_pdu(message, pdu)
        self._request_id = v2c.apiPDU.get_request_id(pdu)
        self._send(encoder.encode(message))

    def answer(self, datagram: bytes) -> Any:
        """The response to the last request, or None if this is another message."""
        pdu = v2c.apiMessage.get_pdu(decoder.decode(datagram, asn1Spec=v2c.Message())[0])
        ours = v2c.apiPDU.get_request_id(pdu) == self._request_id
        return pdu if ours and isinstance(pdu, v2c.ResponsePDU) else None


class _Address(tuple[str, int], AbstractTransportAddress):  # type: ignore[misc]
    pass


class _Transport(AbstractTransport):  # type: ignore[misc]
    """Lets an engine send on the client's blocking socket, so that no event loop is needed."""

    PROTO_TRANSPORT_DISPATCHER = AbstractTransportDispatcher
    ADDRESS_TYPE = _Address

    def __init__(self, send: Send) -> None:
        self._send = send

    def send_message(self, message: bytes, _address: object) -> None:
        self._send(message)


class User:
    """SNMP v3 with the user-based security model."""

    silence = "a wrong privacy password, privacy_protocol or context can look the same"

    def __init__(self, config: SnmpConfig, secrets: Secrets, send: Send) -> None:
        from pysnmp.entity import config as setup
        from pysnmp.entity.engine import SnmpEngine
        from pysnmp.entity.rfc3413.cmdgen import CommandGenerator

        self._config = config
        self._engine = engine = SnmpEngine()
        self._generator = CommandGenerator()
        self._now_s = 0
        self._error = self._response = None
        user = (config.username or "").encode()
        level, auth, privacy = "noAuthNoPriv", setup.USM_AUTH_NONE, setup.USM_PRIV_NONE
        if secrets.auth:
            level, auth = "authNoPriv", getattr(setup, _AUTH[config.auth_protocol])
        if secrets.privacy:
            level, privacy = "authPriv", getattr(setup, _PRIVACY[config.privacy_protocol])
        setup.add_v3_user(engine, user, auth, secrets.auth, privacy, secrets.privacy)
        setup.add_target_parameters(engine, "login", user, level)
        setup.add_transport(engine, _UDP, _Transport(send))
        engine.transport_dispatcher.set_timer_resolution(_TICK_S)
        setup.add_target_address(
            engine, "peer", _UDP, _PEER, "login", 100 * _TICK_S * _TICKS_TO_EXPIRE, retryCount=0
        )

    def request(self, pdu: Any) -> None:
        if self._response is None:
            # The engine must forget a request that was given up.
            for _ in range(_TICKS_TO_EXPIRE + 1):
                self._tick()
        self._error = self._response = None
        context = self._config.context.encode()
        self._generator.send_pdu(self._engine, "peer", None, context, pdu, self._done, None)
        # After sending, since a tick may expire the peer's clock, which its answer sets again.
        self._tick()

    def answer(self, datagram: bytes) -> Any:
        """The response to the last request. None after a step of the handshake."""
        self._engine.message_dispatcher.receive_message(self._engine, _UDP, _PEER, datagram)
        if error := self._error:
            fix = _FIXES.get(type(error).__name__) or (
                f"check the v3 settings ({log_only(self._config.address, error)})"
            )
            raise SourceError(f"{self._config.address} refused the SNMP v3 login: {fix}")
        return self._response

    def _done(self, _engine: Any, _handle: Any, error: Any, pdu: Any, _context: Any) -> None:
        self._error, self._response = error, None if error else pdu

    def _tick(self) -> None:
        """The engine's timers count requests here. They only clear its caches."""
        self._now_s += 2 * _TICK_S
        self._engine.transport_dispatcher.handle_timer_tick(self._now_s)
