"""Reads a BMC with IPMI commands: DCMI Get Power Reading, and the sensor records."""

import struct
from abc import abstractmethod
from collections.abc import Sequence

from joulemesh_agent.sources.base import SourceError
from joulemesh_agent.sources.ipmi import records
from joulemesh_agent.sources.ipmi.bmc import (
    LASTING_CODES,
    Bmc,
    BusyError,
    DcmiReading,
    dcmi_failure,
)
from joulemesh_proto.power_sensors import Sensor, numbered

GET_POWER_READING = (0x2C, 0x02)
GET_SENSOR_READING = (0x04, 0x2D)
RESERVE_RECORDS = (0x0A, 0x22)
GET_RECORD = (0x0A, 0x23)

DCMI = 0xDC
# Minimum, maximum and mean are skipped: they span a period that the BMC picks, often weeks.
POWER_READING = struct.Struct("<BH6xI4xB")
ACTIVE = 0x40

LAST_RECORD = 0xFFFF
MAX_RECORDS = 4096
HEADER_BYTES = 5
PIECE_BYTES = 16  # The most that fits a 32-byte IPMB message, so every BMC can give it.
RESERVATION_LOST = 0xC5
NOT_IN_THIS_STATE = 0xD5
SCANNING, UNAVAILABLE = 0x40, 0x20


class CommandBmc(Bmc):
    def __init__(self) -> None:
        self._reservation = bytes(2)
        self._found: dict[int, records.WattRecord | None] = {}
        self._next = 0
        self._records: dict[Sensor, records.WattRecord] = {}

    @abstractmethod
    def request(self, netfn: int, command: int, data: bytes, lun: int = 0) -> tuple[int, bytes]:
        """The completion code and the data of the BMC's answer."""

    def read_dcmi(self) -> DcmiReading:
        code, data = self.request(*GET_POWER_READING, bytes([DCMI, 1, 0, 0]))
        if code:
            raise dcmi_failure(code)
        if len(data) < POWER_READING.size or data[0] != DCMI:
            raise BusyError(f"the BMC's answer is no DCMI power reading ({data.hex(' ')})")
        _, watts, stamp, state = POWER_READING.unpack_from(data)
        return DcmiReading(float(watts), bool(state & ACTIVE), stamp)

    def sensors(self) -> list[Sensor]:
        """Walks the records once. That takes hundreds of requests, so it resumes after a fault."""
        while self._next != LAST_RECORD and self._next not in self._found:
            if len(self._found) >= MAX_RECORDS:
                raise SourceError(f"the BMC's sensor records do not end after {MAX_RECORDS}")
            self._found[self._next], self._next = self._record(self._next)
        self._records = numbered((it.name, it.entity, it) for it in self._found.values() if it)
        if not self._records:
            # A BMC that is still starting lists nothing yet.
            self._found, self._next = {}, 0
        return list(self._records)

    def read_sensors(self, sensors: Sequence[Sensor]) -> dict[Sensor, float | None]:
        return {sensor: self._read_sensor(self._records[sensor]) for sensor in sensors}

    def _read_sensor(self, record: records.WattRecord) -> float | None:
        if not record.readable:
            return None
        code, data = self.request(*GET_SENSOR_READING, bytes([record.number]), record.lun)
        if code in LASTING_CODES or code == NOT_IN_THIS_STATE:
            return None
        if code or len(data) < 2:
            raise BusyError(f"the BMC could not read {record.name!r} (completion code {code:#04x})")
        return record.watts(data[0]) if data[1] & (SCANNING | UNAVAILABLE) == SCANNING else None

    def _record(self, record_id: int) -> tuple[records.WattRecord | None, int]:
        """The record if it is of a sensor in watts, and the id of the next."""
        following, record = self._piece(record_id, 0, HEADER_BYTES)
        if len(record) < HEADER_BYTES or record[3] != records.FULL_SENSOR:
            return None, following
        size = min(HEADER_BYTES + record[4], records.MAX_BYTES)
        while len(record) < size and records.may_be_watts(record):
            _, piece = self._piece(record_id, len(record), min(PIECE_BYTES, size - len(record)))
            if not piece:
                raise BusyError(f"the BMC's sensor record {record_id:#x} ends early")
            record += piece
        return records.parse(record), following

    def _piece(self, record_id: int, offset: int, count: int) -> tuple[int, bytes]:
        where = struct.pack("<HBB", record_id, offset, count)
        code, data = self.request(*GET_RECORD, self._reservation + where)
        # Any other client's reservation cancels ours. Some BMCs refuse an unset one as invalid.
        if code == RESERVATION_LOST or (code and not any(self._reservation)):
            refused, reservation = self.request(*RESERVE_RECORDS, b"")
            if not refused:
                self._reservation = reservation[:2]
                code, data = self.request(*GET_RECORD, self._reservation + where)
        if code in LASTING_CODES and not (record_id or offset):
            return LAST_RECORD, b""
        if code or len(data) < 2:
            if code in LASTING_CODES:
                # The list changed under the walk.
                self._found, self._next = {}, 0
            raise BusyError(f"the BMC could not list its sensors (completion code {code:#04x})")
        return int.from_bytes(data[:2], "little"), data[2:]
