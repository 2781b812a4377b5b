"""Decodes Full Sensor Records in watts (IPMI 2.0, sections 43.1 and 36.3)."""

FULL_SENSOR = 0x01
MAX_BYTES = 64
BMC_ADDRESS = 0x20
WATTS = 6
UNSIGNED, ONES_COMPLEMENT, TWOS_COMPLEMENT, NOT_ANALOG = range(4)
PACKED_ASCII = 2
OWNER, LUN, NUMBER, ENTITY, FORMAT, UNIT, CURVE, FACTORS, NAME = 5, 6, 7, 8, 20, 21, 23, 24, 47


class WattRecord:
    def __init__(self, record: bytes) -> None:
        self.name = _name(record[NAME], record[NAME + 1 :]) or f"sensor {record[NUMBER]}"
        self.entity, self.number, self.lun = record[ENTITY], record[NUMBER], record[LUN] & 3
        self.readable = record[OWNER] == BMC_ADDRESS and record[CURVE] & 0x7F == 0
        """False for a sensor behind another controller, or with a scale that is not linear."""
        self._encoding = record[FORMAT] >> 6
        m_low, m_high, b_low, b_high, _, exponents = record[FACTORS : FACTORS + 6]
        scale, b_scale = 10.0 ** _signed(exponents >> 4, 4), 10.0 ** _signed(exponents & 15, 4)
        self._step = _signed(m_low | m_high >> 6 << 8, 10) * scale
        self._offset = _signed(b_low | b_high >> 6 << 8, 10) * b_scale * scale

    def watts(self, raw: int) -> float | None:
        """None at the top of the scale, where a sensor is saturated or has no reading."""
        if raw == (0xFF if self._encoding == UNSIGNED else 0x7F):
            return None
        if self._encoding != UNSIGNED and raw & 0x80:
            raw -= 0xFF if self._encoding == ONES_COMPLEMENT else 0x100
        watts = round(self._step * raw + self._offset, 6)
        return watts if watts >= 0 else None


def may_be_watts(start: bytes) -> bool:
    """Whether the rest of a record is worth fetching. The type is no guide: many say Current."""
    return len(start) <= UNIT or start[UNIT] == WATTS


def parse(record: bytes) -> WattRecord | None:
    if len(record) <= NAME or record[UNIT] != WATTS:
        return None
    # The low bits make it a rate, a product, a ratio or a percentage, such as watt-hours.
    encoding, qualifiers = divmod(record[FORMAT], 64)
    return None if encoding == NOT_ANALOG or qualifiers else WattRecord(record)


def _signed(value: int, bits: int) -> int:
    return value - (1 << bits) if value >> (bits - 1) else value


def _name(code: int, rest: bytes) -> str:
    data = rest[: code & 0x1F]
    if code >> 6 == PACKED_ASCII:
        packed = int.from_bytes(data, "little")
        data = bytes(0x20 + (packed >> 6 * i & 0x3F) for i in range(len(data) * 8 // 6))
    text = data.partition(b"\0")[0].decode("latin-1")
    return "".join(filter(str.isprintable, text)).strip()
