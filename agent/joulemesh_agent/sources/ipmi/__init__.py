"""A device's power from its BMC, by DCMI or else from its sensors in watts."""

from collections.abc import Mapping

from joulemesh_agent.sources.backoff import Backoff
from joulemesh_agent.sources.base import Sample, Source, SourceError
from joulemesh_agent.sources.freshness import STALE, Freshness
from joulemesh_agent.sources.ipmi.bmc import Bmc, BusyError, NoDcmiError
from joulemesh_agent.sources.ipmi.config import IpmiConfig
from joulemesh_agent.sources.ipmi.device import DeviceBmc
from joulemesh_proto import power_sensors
from joulemesh_proto.channels import POWER, VIA_BMC, Channel
from joulemesh_proto.power_sensors import Sensor
from joulemesh_proto.settings import suggest

BUSY_READS = 3
"""DCMI that has never answered is taken for dead after this many passing failures."""
SEARCH_AGAIN_S = 60.0
DEACTIVATED = (
    "The BMC gave a power reading but called its own measurement deactivated, "
    "so the value may be stale."
)


class IpmiSource(Source[IpmiConfig]):
    """Keeps the first meter that gives a reading, since two meters of one BMC may disagree."""

    Config = IpmiConfig

    def __init__(self, config: IpmiConfig, node: str) -> None:
        super().__init__(config, node)
        self._password = config.read_password()
        self._bmc: Bmc | None = None
        self._dcmi: Channel | None = None
        self._freshness = Freshness()
        self._busy_reads = 0
        self._sensors: list[Sensor] = []
        self._channels: dict[Sensor, Channel] = {}
        self._caveat = ""
        self._searched = Backoff(SEARCH_AGAIN_S, SEARCH_AGAIN_S)

    def read(self, *, edge: bool) -> Sample:
        self.problem = ""
        bmc = self._bmc = self._bmc or self._open()
        if self.config.sensor_names and not self._sensors:
            self._choose_named(bmc)
        if self._sensors:
            return self._sample(bmc.read_sensors(self._sensors))
        try:
            return self._read_dcmi(bmc)
        except (BusyError, NoDcmiError) as error:
            self._busy_reads += 1
            if self._dcmi or (isinstance(error, BusyError) and self._busy_reads < BUSY_READS):
                raise
            return self._start_ranked(bmc, str(error))

    def close(self) -> None:
        if self._bmc:
            self._bmc.close()

    def _open(self) -> Bmc:
        config = self.config
        if config.tool:
            from joulemesh_agent.sources.ipmi.tools import TOOLS

            return TOOLS[config.tool](config, self._password)
        if config.host:
            from joulemesh_agent.sources.ipmi.lan import LanBmc

            return LanBmc(config, self._password)
        return DeviceBmc(config.path, config.timeout_s)

    def _read_dcmi(self, bmc: Bmc) -> Sample:
        watts, active, stamp = bmc.read_dcmi()
        if watts in (0, power_sensors.UNKNOWN_W):
            seen = f"DCMI gives {watts:.0f} W, which means no reading"
            if not self._dcmi:
                raise NoDcmiError(seen)
            self.problem = seen
            return {self._dcmi: None}
        # The caveat stays once it is set, so that a state bit that flickers makes no new channels.
        if not self._dcmi or not (active or self._dcmi.label("caveat")):
            labels = {} if active else {"caveat": DEACTIVATED}
            self._dcmi = self._channel("whole", labels, resolution=1.0)
        if self._freshness.is_stale(stamp, None, watts):
            self.problem = f"DCMI gives no reading: {STALE}"
            return {self._dcmi: None}
        return {self._dcmi: watts}

    def _choose_named(self, bmc: Bmc) -> None:
        known = {sensor.key: sensor for sensor in bmc.sensors()}
        for name in self.config.sensor_names:
            if name not in known:
                hint = suggest(name, [*known]) if known else "it has none"
                raise SourceError(f"the BMC has no sensor in watts named {name!r}; {hint}")
        self._sensors = [known[name] for name in self.config.sensor_names]
        self._channels = {sensor: self._sensor_channel(sensor) for sensor in self._sensors}

    def _start_ranked(self, bmc: Bmc, dcmi_failure: str) -> Sample:
        if not self._searched.waiting:
            sensors = bmc.sensors()
            for chosen in power_sensors.candidates(sensors):
                values = bmc.read_sensors(chosen)
                if any(values.values()):
                    self._sensors, self._caveat = chosen, _empty_bays(values)
                    return self._sample(values)
            names = ", ".join(repr(sensor.key) for sensor in sensors)
            self._searched.start(
                f"none of the sensors in watts ({names}) gives the whole device's power; "
                "if one does, name it with `sensor`"
                if sensors
                else "the BMC has no sensor in watts; try its Redfish service"
            )
        raise SourceError(f"{dcmi_failure}, and {self._searched.reason}")

    def _sample(self, values: Mapping[Sensor, float | None]) -> Sample:
        # A supply on standby may read 0 W, but a device whose BMC answers draws something.
        if not any(values.values()):
            values = dict.fromkeys(values)
        for sensor, value in values.items():
            if value is not None and sensor not in self._channels:
                self._channels[sensor] = self._sensor_channel(sensor)
        if silent := [sensor.key for sensor in self._channels if values[sensor] is None]:
            self.problem = f"the BMC has no reading for {', '.join(map(repr, silent))}"
        return {channel: values[sensor] for sensor, channel in self._channels.items()}

    def _sensor_channel(self, sensor: Sensor) -> Channel:
        inputs = all(map(power_sensors.is_supply_input, self._sensors))
        labels = {"sensor": sensor.key} | ({"caveat": self._caveat} if self._caveat else {})
        feed = sensor.key if len(self._sensors) > 1 else ""
        return self._channel("wall" if inputs else "whole", labels, feed=feed)

    def _channel(
        self, boundary: str, labels: dict[str, str], feed: str = "", resolution: float = 0.001
    ) -> Channel:
        return Channel(
            device=self.device,
            name=f"{self.name}/{feed}" if feed else self.name,
            quantity=POWER,
            kind="instant",
            boundary=self.config.boundary or boundary,
            meter=self.name,
            feed=feed,
            resolution=resolution,
            labels=(*labels.items(), VIA_BMC),
        )


def _empty_bays(values: Mapping[Sensor, float | None]) -> str:
    """A BMC lists a sensor for every supply bay, and an empty bay looks like a failed sensor."""
    silent = ", ".join(repr(sensor.key) for sensor, value in values.items() if value is None)
    return silent and (
        f"The BMC had no reading for {silent} at first, which was taken for an empty supply bay; "
        "if a supply is there, the total is too low until it reads."
    )
