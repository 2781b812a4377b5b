"""Facts about Prometheus exporters' metrics that hold alike for a live page and for a saved query."""

import re
from collections.abc import Mapping
from typing import Final

GPU_WATTS: Final = "DCGM_FI_DEV_POWER_USAGE"
GPU_MILLIJOULES: Final = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
HIGHEST_GPU_W: Final = 10_000
# DCGM's blank values begin at 0x7ffffff0 for 32 bits, at 2^47 for floats, and higher for 64 bits.
BLANK_32: Final = range(0x7FFFFFF0, 0x80000000)
BLANK: Final = 2**47
DCGM_LAG: Final = (
    "GPUs were read through dcgm-exporter, whose values can be as old as its collect interval (30 s"
    " unless set), so the run's edges are uncertain by that much."
)

HWMON: Final = "node_hwmon_power_average_watt"
HWMON_WINDOW: Final = "node_hwmon_power_average_interval_seconds"
HWMON_CHIPS: Final = "node_hwmon_chip_names"
UNAME: Final = "node_uname_info"

RAPL: Final = re.compile("node_rapl_(?:(.+)_)?joules_total")
RAPL_DIE: Final = re.compile(r"package_(\d+)_die")
MIRROR_J: Final = 50
"""Two reads of one counter in one scrape differ by less. Counters run to about 262,000 J."""


def rapl_zone(metric: str, labels: Mapping[str, str]) -> tuple[str, str]:
    """Its kind, such as package or dram, and its number."""
    named = RAPL.fullmatch(metric)
    kind = ((named and named[1]) or labels.get("rapl_zone", "")).replace("-", "_")
    # The last digit of a zone's name is taken for its index only if it stands alone.
    if numbered := re.fullmatch(r"(package(?:_\d+_die)?)_(\d+)", kind):
        return numbered[1], numbered[2]
    return kind, labels.get("index", "0")
