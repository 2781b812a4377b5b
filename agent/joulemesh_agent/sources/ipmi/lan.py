"""Reaches a BMC over the network, on one kept IPMI 2.0 session.

pyghmi's usual session shares sockets, locks and an I/O thread across the process, and looks up
names while holding those locks. Its `simplesession` shares nothing, but waits for ever and never
resends. So that one does the protocol here, and this module does the socket and the waiting.
"""

import contextlib
import select
import socket
import time
from collections.abc import Callable
from typing import Any

from pyghmi.ipmi.private import simplesession

from joulemesh_agent.sources.backoff import Backoff
from joulemesh_agent.sources.base import SourceError
from joulemesh_agent.sources.ipmi.commands import CommandBmc
from joulemesh_agent.sources.ipmi.config import IpmiConfig
from joulemesh_agent.sources.local_log import log_only

PORT = 623
PRIVILEGES = {None: None, "user": 2, "operator": 3, "admin": 4}
RESEND_S = 1.0
IDLE_S = 25.0
"""A BMC drops an idle session without a word, commonly after 60 s and some after 30 s."""
FIRST_PAUSE_S, LAST_PAUSE_S = 30.0, 900.0
"""Between logins with refused credentials, since BMCs lock an account after a few."""


class _Session(simplesession.Session):  # type: ignore[misc]
    def __init__(self, connection: socket.socket, timeout_s: float) -> None:
        self._connection = connection
        self._timeout_s = timeout_s
        self._poller = select.poll()  # select() fails on descriptors above 1023.
        self._poller.register(connection, select.POLLIN)
        self.logged = 0

    def log_in(self, config: IpmiConfig, password: str) -> None:
        privilege = PRIVILEGES[config.privilege]
        super().__init__(config.host, config.username, password, privlevel=privilege)

    def end(self) -> None:
        """Sends Close Session and waits for no answer."""
        if self.logged:
            self.incommand, self.lastpayload = False, None
            with contextlib.suppress(OSError):
                self.logout()
        self.keepalive_sessions.pop(self, None)
        self._connection.close()

    def _assignsocket(self) -> socket.socket:
        return self._connection

    def _xmit_packet(self, *_: object, **__: object) -> None:
        if self.sequencenumber:
            self.sequencenumber += 1
        self._connection.send(self.netpacket)

    def _get_session_challenge(self) -> None:
        self._mark_broken("it offers only IPMI 1.5, and 2.0 is needed")

    def wait_for_rsp(self) -> None:
        self._wait(lambda: not self.logging)

    def awaitresponse(self, retry: bool) -> None:
        self._wait(lambda: not retry or self.lastresponse is not None or not self.logged)

    def _wait(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._timeout_s
        pause_s = RESEND_S
        while not done():
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError
            if self._poller.poll(min(left, pause_s) * 1000):
                packet = bytearray(self._connection.recv(3000))
                if packet[:1] == b"\x06" and packet[2:4] == b"\xff\x07":
                    self._handle_ipmi_packet(packet)
            elif left > pause_s:
                self.timeout = 0.0  # pyghmi's own limit must not end the wait.
                self._timedout()
                pause_s *= 2


class LanBmc(CommandBmc):
    def __init__(self, config: IpmiConfig, password: str) -> None:
        super().__init__()
        self._config = config
        self._password = password
        self._port = config.port or PORT
        self._bmc = f"the BMC at {config.host} port {self._port}"
        self._session: _Session | None = None
        self._used = 0.0
        self._failures = 0
        self._refused = Backoff(FIRST_PAUSE_S, LAST_PAUSE_S)

    def request(self, netfn: int, command: int, data: bytes, lun: int = 0) -> tuple[int, bytes]:
        self._refused.check()
        if time.monotonic() - self._used > IDLE_S:
            self.close()
        try:
            session = self._session or self._log_in()
            answer: dict[str, Any] = session.raw_command(netfn, command, data=data, rslun=lun)
        except Exception as error:  # pyghmi meets a malformed packet with any built-in error.
            self.close()
            self._failures += 1
            raise SourceError(self._explain(error)) from None
        self._used = time.monotonic()
        return answer["code"], bytes(answer["data"])

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.end()

    def _log_in(self) -> _Session:
        addresses = socket.getaddrinfo(self._config.host, self._port, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = addresses[self._failures % len(addresses)]
        connection = socket.socket(family, kind | socket.SOCK_NONBLOCK)
        session = self._session = _Session(connection, self._config.timeout_s)
        connection.connect(address)
        session.log_in(self._config, self._password)
        self._refused.reset()
        return session

    def _explain(self, error: Exception) -> str:
        advice = "check host and port, and that IPMI over LAN is on"
        if isinstance(error, TimeoutError):
            return f"no answer from {self._bmc} in {self._config.timeout_s:g} s; {advice}"
        if isinstance(error, OSError):
            return f"cannot reach {self._bmc}: {error.strerror}; {advice}"
        if not isinstance(error, simplesession.exc.IpmiException):
            return f"the exchange with {self._bmc} broke down ({type(error).__name__}); {advice}"
        refusal = f"{self._bmc} refused the login ({log_only(self._bmc, error)})"
        if any(word in str(error).lower() for word in ("password", "name", "role", "privel")):
            refusal += "; check username, the password and privilege"
            self._refused.start(refusal)
        return refusal
