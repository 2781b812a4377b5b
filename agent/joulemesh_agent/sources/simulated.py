"""A made-up device with a known power curve, for the demo and for trying a set-up."""

import math
import time
from typing import Annotated

import msgspec

from joulemesh_agent.sources.base import Sample, Source, SourceConfig
from joulemesh_agent.sources.traffic import byte_counter
from joulemesh_proto.channels import ENERGY, POWER, Channel

_GPU_SHARE = 0.7


class SimulatedConfig(SourceConfig, kw_only=True, frozen=True):
    """Power is `watts * (1 + swing * sin(2 pi (t / period_s + phase)))`, with t in Unix seconds."""

    watts: Annotated[float, msgspec.Meta(gt=0, le=1e9)] = 1000.0
    swing: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    period_s: Annotated[float, msgspec.Meta(ge=0.01, le=1e9)] = 10.0
    phase: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    gpus: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    read_bytes_per_s: Annotated[float, msgspec.Meta(ge=0, le=1e13)] = 0.0

    def power_w(self, unix_s: float) -> float:
        return self.watts * (1 + self.swing * math.sin(self._angle(unix_s)))

    def energy_j(self, start_s: float, end_s: float) -> float:
        """The exact integral of `power_w`."""
        wave = math.cos(self._angle(start_s)) - math.cos(self._angle(end_s))
        return self.watts * (end_s - start_s + self.swing * wave * self.period_s / math.tau)

    def _angle(self, unix_s: float) -> float:
        return math.tau * (unix_s % self.period_s / self.period_s + self.phase)


class SimulatedSource(Source[SimulatedConfig]):
    Config = SimulatedConfig
    simulated = True

    def __init__(self, config: SimulatedConfig, node: str) -> None:
        super().__init__(config, node)
        self._since_s = time.time()
        self._wall = Channel(
            device=self.device,
            name=self.name,
            quantity=POWER,
            kind="instant",
            boundary="wall",
            meter=self.name,
        )
        self._gpus = [
            Channel(
                device=self.device,
                name=f"gpu{index}",
                quantity=ENERGY,
                kind="counter",
                boundary="gpu",
                part=f"GPU-simulated-{self.device}-{index}",
                meter=self.name,
                labels=(("index", str(index)),),
            )
            for index in range(config.gpus)
        ]
        self._drive = byte_counter(self.device, "", "drive", "drive0", "read")

    def read(self, *, edge: bool) -> Sample:
        now_s = time.time()
        sample = {self._wall: self.config.power_w(now_s)}
        gpus_j = _GPU_SHARE * self.config.energy_j(self._since_s, now_s)
        sample |= {gpu: gpus_j / len(self._gpus) for gpu in self._gpus}
        if self.config.read_bytes_per_s:
            sample[self._drive] = self.config.read_bytes_per_s * (now_s - self._since_s)
        return sample
