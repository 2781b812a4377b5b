"""Reaches the local BMC through the Linux IPMI driver (linux/ipmi.h)."""

import fcntl
import os
import select
import struct
import time
from array import array

from joulemesh_agent.sources.base import AbsentError, SourceError
from joulemesh_agent.sources.ipmi.commands import CommandBmc

PATHS = ("/dev/ipmi0", "/dev/ipmi/0", "/dev/ipmidev/0")

ADDRESS = struct.Struct("@ihBx")  # struct ipmi_system_interface_addr
REQUEST = struct.Struct("@PIlBBHP")  # struct ipmi_req
RECEIVED = struct.Struct("@iPIlBBHP")  # struct ipmi_recv
SYSTEM_INTERFACE, BMC_CHANNEL, RESPONSE = 0x0C, 0x0F, 1
MAX_ADDRESS_BYTES, MAX_MESSAGE_BYTES = 40, 272

# These architectures keep an ioctl's direction in other bits.
_READ = 1 << 30 if os.uname().machine.startswith(("ppc", "mips", "sparc")) else 1 << 31
SEND_COMMAND = _READ | REQUEST.size << 16 | ord("i") << 8 | 13
RECEIVE_MSG_TRUNC = 3 << 30 | RECEIVED.size << 16 | ord("i") << 8 | 11


class DeviceBmc(CommandBmc):
    def __init__(self, path: str | None, timeout_s: float) -> None:
        super().__init__()
        self._paths = PATHS if path is None else (path,)
        self._timeout_s = timeout_s
        self._path = ""
        self._fd: int | None = None
        self._message_id = 0

    def request(self, netfn: int, command: int, data: bytes, lun: int = 0) -> tuple[int, bytes]:
        if self._fd is None:
            self._fd = self._open()
        self._message_id = (self._message_id + 1) % 2**31
        try:
            self._send(self._fd, netfn, command, data, lun)
            answer = self._await_answer(self._fd)
        except OSError as error:
            self.close()
            raise SourceError(
                f"{self._path} took no IPMI request ({error.strerror}); "
                "check that it is the IPMI driver's device"
            ) from None
        return answer[0], answer[1:]

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _open(self) -> int:
        for path in self._paths:
            self._path = path
            try:
                return os.open(self._path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:
                raise SourceError(
                    f"no permission to open {self._path}; give this user's group read and write "
                    'access with a udev rule, or set tool = "ipmitool" and sudo = true'
                ) from None
            except OSError as error:
                raise SourceError(f"cannot open {self._path}: {error.strerror}") from None
        raise AbsentError(
            f"no IPMI device at {self._paths[0]}; if this machine has a BMC, "
            "run `modprobe -a ipmi_devintf ipmi_si` (ipmi_ssif on Arm), or give the BMC's host"
        )

    def _send(self, fd: int, netfn: int, command: int, data: bytes, lun: int) -> None:
        address = array("B", ADDRESS.pack(SYSTEM_INTERFACE, BMC_CHANNEL, lun))
        body = array("B", data)
        head = (*address.buffer_info(), self._message_id)
        request = REQUEST.pack(*head, netfn, command, len(body), body.buffer_info()[0])
        fcntl.ioctl(fd, SEND_COMMAND, request)

    def _await_answer(self, fd: int) -> bytes:
        deadline = time.monotonic() + self._timeout_s
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        address, body = array("B", bytes(MAX_ADDRESS_BYTES)), array("B", bytes(MAX_MESSAGE_BYTES))
        room = RECEIVED.pack(0, *address.buffer_info(), 0, 0, 0, len(body), body.buffer_info()[0])
        while (left := deadline - time.monotonic()) > 0 and poller.poll(left * 1000):
            try:
                received = fcntl.ioctl(fd, RECEIVE_MSG_TRUNC, room)
            except BlockingIOError:
                continue
            kind, _, _, message_id, _, _, length, _ = RECEIVED.unpack(received)
            # The queue may still hold the late answer to a request that timed out.
            if kind == RESPONSE and message_id == self._message_id and length:
                return body.tobytes()[:length]
        raise SourceError(f"no answer from the BMC at {self._path} in {self._timeout_s:g} s")
