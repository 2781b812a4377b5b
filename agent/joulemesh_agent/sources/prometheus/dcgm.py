"""NVIDIA GPUs as dcgm-exporter shows them."""

import glob
import re
import time
from collections import defaultdict

from joulemesh_agent.sources.prometheus.page import Labels, Page
from joulemesh_agent.sources.prometheus.reader import Preset, Readings
from joulemesh_agent.sources.sysfs import peek
from joulemesh_proto import exporters, gpu_lists
from joulemesh_proto.channels import ENERGY, POWER, UTILIZATION, Channel
from joulemesh_proto.exporters import BLANK, BLANK_32, GPU_MILLIJOULES, GPU_WATTS
from joulemesh_proto.nvidia import SUPERCHIP, CounterScope

_PERCENT = "DCGM_FI_DEV_GPU_UTIL"
_QUANTITIES = {GPU_WATTS: POWER, GPU_MILLIJOULES: ENERGY, _PERCENT: UTILIZATION}
_LEAST_AGE_S = 1.0
_DRIVER = "/proc/driver/nvidia/gpus"
CAVEAT = f"{exporters.DCGM_LAG} The nvml source has no such lag."


class DcgmExporter(Preset):
    """The exporter repeats its values until it collects again. A repeat is no new reading."""

    prefix = "DCGM_"
    names = tuple(_QUANTITIES)
    advice = f"add {GPU_WATTS} to the exporter's counters file"

    def __init__(self, source: str, device: str) -> None:
        super().__init__(source, device)
        self._names: dict[str, str] = {}
        self._channels: dict[str, dict[str, Channel]] = defaultdict(dict)
        """By UUID and metric. A GPU that is gone keeps its channels, so that it is missed."""
        self._last: dict[str, dict[str, float]] = {}
        self._scopes: dict[str, CounterScope] = {}
        """Of superchips, whose counters are used only once they prove to be the GPU's own."""
        self._read_s = time.monotonic()

    def read(self, page: Page) -> Readings:
        values: dict[str, dict[str, float]] = defaultdict(dict)
        for metric in self.names:
            for row in page.get(metric, ()):
                uuid = row.labels.get("UUID") or row.labels.get("uuid")
                if uuid is None:
                    continue
                if SUPERCHIP.search(row.labels.get("modelName", "")):
                    self._scopes.setdefault(uuid, CounterScope())
                if metric not in self._channels[uuid]:
                    self._channels[uuid][metric] = self._channel(metric, uuid, row.labels)
                # Each MIG slice and each pod repeats the whole GPU, read moments apart.
                if (value := _si(metric, row.value)) is not None:
                    kept = values[uuid].setdefault(metric, value)
                    values[uuid][metric] = max(kept, value) if metric == GPU_MILLIJOULES else kept
        before_s, self._read_s = self._read_s, time.monotonic()
        for uuid, channels in self._channels.items():
            if not values[uuid].keys() - {_PERCENT}:
                self.problems.append(f"no power or energy for {self._names[uuid]} ({uuid})")
            fresh = self._fresh(uuid, values[uuid])
            used = list(channels)
            if (scope := self._scopes.get(uuid)) and scope.verdict != "gpu":
                used = [metric for metric in used if metric != GPU_MILLIJOULES]
                age_s = max(_LEAST_AGE_S, self._read_s - before_s)
                scope.add(
                    self._read_s, fresh.get(GPU_MILLIJOULES), fresh.get(GPU_WATTS), None, age_s
                )
            yield from ((channels[metric], fresh.get(metric)) for metric in used)

    def _fresh(self, uuid: str, now: dict[str, float]) -> dict[str, float]:
        before, self._last[uuid] = self._last.get(uuid, {}), now
        fresh = {} if now == before else dict(now)
        # A count is placed in time only by seeing it move. The first may be a whole interval old.
        if before.get(GPU_MILLIJOULES) in (None, now.get(GPU_MILLIJOULES)):
            fresh.pop(GPU_MILLIJOULES, None)
        return fresh

    def _channel(self, metric: str, uuid: str, said: Labels) -> Channel:
        if uuid not in self._names:
            name = f"gpu{said.get('gpu', '')}"
            usable = "gpu" in said and name not in self._names.values()
            self._names[uuid] = name if usable else uuid
        labels = {
            "index": said.get("gpu"),
            "uuid": uuid,
            gpu_lists.ALIASES: gpu_lists.aliases(said.get("pci_bus_id"), _device_file(uuid)),
            "model": said.get("modelName"),
            "mig": "GPU_I_ID" in said and "on",
            "caveat": CAVEAT,
        }
        name, quantity = self._names[uuid], _QUANTITIES[metric]
        return self.channel(
            name if quantity == ENERGY else f"{name}.{quantity}",
            quantity=quantity,
            kind="counter" if quantity == ENERGY else "instant",
            boundary="gpu",
            part=uuid,
            meter=f"{self.source}/dcgm",
            labels=tuple((key, value) for key, value in labels.items() if value),
        )


def _device_file(uuid: str) -> str | None:
    """Where the GPU is this machine's. The exporter's label `device` only repeats the index."""
    for text in map(peek, glob.glob(f"{_DRIVER}/*/information")):
        if uuid in text.split() and (minor := re.search(r"Device Minor:\s*(\d+)", text)):
            return f"nvidia{minor[1]}"
    return None


def _si(metric: str, value: float | None) -> float | None:
    if value is None:
        return None
    if metric == GPU_WATTS:
        return value if 0 < value < exporters.HIGHEST_GPU_W else None
    if metric == _PERCENT:
        return value / 100 if 0 <= value <= 100 else None
    return value / 1000 if 0 < value < BLANK and int(value) not in BLANK_32 else None
