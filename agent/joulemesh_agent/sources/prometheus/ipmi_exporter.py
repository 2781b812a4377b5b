"""A device's power as ipmi_exporter shows it, chosen by the rules of the ipmi source."""

from joulemesh_agent.sources.prometheus.page import LabelSet, Page, Row
from joulemesh_agent.sources.prometheus.reader import Preset, Readings
from joulemesh_proto.channels import POWER, VIA_BMC, Channel
from joulemesh_proto.power_sensors import UNKNOWN_W, Sensor, candidates, is_supply_input, numbered

_DCMI = "ipmi_dcmi_power_consumption_watts"
_SENSORS = "ipmi_power_watts"
_DCMI_SENSOR = Sensor("DCMI")
_EMPTY_BAY = (
    "A supply had no reading at first, which was taken for an empty bay; "
    "if a supply is there, the total is too low until it reads."
)


class IpmiExporter(Preset):
    """Keeps the first meter that gives a reading, since two meters of one BMC may disagree."""

    prefix = "ipmi_"
    names = (_DCMI, _SENSORS)
    advice = (
        "the BMC gave neither DCMI power nor a sensor for the whole device; see the exporter's log, "
        f"or name a row of {_SENSORS} under metrics"
    )

    def __init__(self, source: str, device: str) -> None:
        super().__init__(source, device)
        self._chosen: dict[Sensor, Channel] = {}
        self._of_supplies = False
        self._labels: LabelSet = ()

    def read(self, page: Page) -> Readings:
        # Ids are in the order of the BMC's records. The page sorts them as text.
        rows = sorted(page.get(_SENSORS, ()), key=lambda row: row.labels.get("id", "").zfill(8))
        watts = numbered((row.labels.get("name", ""), 0, _watts(row)) for row in rows)
        watts[_DCMI_SENSOR] = next(map(_watts, page.get(_DCMI, ())), None)
        if not self._chosen:
            self._choose(watts)
        # A supply may be fitted, or begin to answer, at any time.
        for sensor in _supply_inputs([*watts]) if self._of_supplies else ():
            if watts[sensor] is not None and sensor not in self._chosen:
                self._chosen[sensor] = self._channel("wall", sensor.key)
        # A supply on standby may read 0 W, but a device whose BMC answers draws something.
        alive = any(watts.get(each) for each in self._chosen)
        for each, channel in self._chosen.items():
            value = watts.get(each) if alive else None
            if value is None:
                self.problems.append(f"the BMC has no reading for {each.key}")
            yield channel, value

    def _choose(self, watts: dict[Sensor, float | None]) -> None:
        for found in [_DCMI_SENSOR], *candidates([*watts]):
            if any(watts[sensor] for sensor in found):
                self._of_supplies = all(map(is_supply_input, found))
                if not self._of_supplies:
                    self._chosen = {found[0]: self._channel("whole")}
                elif any(watts[sensor] is None for sensor in found):
                    self._labels = (("caveat", _EMPTY_BAY),)
                return

    def _channel(self, boundary: str, feed: str = "") -> Channel:
        return self.channel(
            f"ipmi/{feed}" if feed else "ipmi",
            quantity=POWER,
            kind="instant",
            boundary=boundary,
            meter=f"{self.source}/ipmi",
            feed=feed,
            labels=(*self._labels, VIA_BMC),
        )


def _supply_inputs(sensors: list[Sensor]) -> list[Sensor]:
    return next((it for it in candidates(sensors) if all(map(is_supply_input, it))), [])


def _watts(row: Row) -> float | None:
    return row.value if row.value is not None and 0 <= row.value < UNKNOWN_W else None
