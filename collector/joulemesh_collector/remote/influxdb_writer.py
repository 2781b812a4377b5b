"""Gets lines into InfluxDB, all but those that it rejects."""

import time
from collections.abc import Mapping

from joulemesh_collector.remote import influxdb, line_protocol
from joulemesh_collector.remote.http import Answer, Client

BODY_BYTES = 1 << 20
_TEXT = {"Content-Type": "text/plain; charset=utf-8"}
_TOO_LARGE = 413
_BAD_POINTS = (400, 422)


class Writer:
    def __init__(self, client: Client, path: str, parameters: Mapping[str, str]) -> None:
        self.client = client
        self.rejections: list[str] = []
        """What the server said of points that it will never take. The caller empties it."""
        self._path, self._parameters = path, parameters
        self._body_bytes = BODY_BYTES
        self._bodies: list[bytes] = []

    def add(self, lines: bytes) -> None:
        if lines:
            self._bodies.insert(0, lines)

    def flush(self) -> None:
        """After an `UnavailableError`, the next call goes on where this one stopped."""
        while self._bodies:
            body = self._bodies[-1]
            halves = _halves(body) if len(body) > self._body_bytes else []
            self._bodies[-1:] = halves or self._left_of(body)

    def _left_of(self, body: bytes) -> list[bytes]:
        answer = self._post(body)
        if answer.status < 300:
            return []
        if answer.status not in (*_BAD_POINTS, _TOO_LARGE):
            raise influxdb.refusal(self.client.endpoint, answer)
        if b"partial write" not in answer.body:
            if halves := _halves(body):
                if answer.status == _TOO_LARGE:
                    self._body_bytes = len(body) // 2
                return halves
            # A wrong setting or a proxy may refuse everything alike, and then no point is to blame.
            note = line_protocol.point(b"joulemesh_mirror ", {"rejected": True}, time.time_ns())
            if (probe := self._post(note)).status >= 300:
                raise influxdb.refusal(self.client.endpoint, probe)
        self.rejections.append(influxdb.said(self.client.endpoint, answer))
        return []

    def _post(self, body: bytes) -> Answer:
        return self.client.ask(self._path, self._parameters, body, _TEXT)


def _halves(body: bytes) -> list[bytes]:
    """The later one first; none of a single line."""
    cut = body.rfind(b"\n", 0, len(body) // 2) + 1 or body.find(b"\n") + 1
    return [body[cut:], body[:cut]] if 0 < cut < len(body) else []
