"""The table of power-file formats, which are told apart by their content."""

from pathlib import Path

from joulemesh_collector.formats import text
from joulemesh_collector.formats.mlperf.training import power_log
from joulemesh_collector.formats.power import dcmi, nvidia_smi, prometheus, ptdaemon
from joulemesh_collector.formats.power.table import csv_file, workbook
from joulemesh_collector.formats.power.tools import (
    codecarbon,
    export,
    gpu_monitors,
    ipmi_sensors,
    perf,
    turbostat,
    zeus,
)
from joulemesh_collector.formats.power_file import FileOptions, PowerFile, PowerFormat
from joulemesh_proto.errors import InputError

FORMATS: tuple[PowerFormat, ...] = (
    power_log,
    prometheus,
    dcmi,
    ptdaemon,
    export,
    nvidia_smi,
    gpu_monitors.NVIDIA_DMON,
    gpu_monitors.DCGMI_DMON,
    gpu_monitors.AMD_SMI,
    gpu_monitors.ROCM_SMI,
    gpu_monitors.XPU_SMI,
    turbostat,
    perf,
    ipmi_sensors,
    zeus,
    codecarbon,
    workbook,
    csv_file,
)
"""The first to recognize a file reads it, so the more general ones come last."""


def recognize(head: str) -> PowerFormat | None:
    return next((each for each in FORMATS if each.recognizes(head)), None)


def read(path: Path, options: FileOptions) -> PowerFile:
    # Read once, as it may be a pipe.
    content = text.read_text(path)
    found = recognize(content[: text.HEAD_BYTES])
    if found is None:
        known = ", or ".join(each.NAME for each in FORMATS)
        raise InputError(f"{path} is in no known format of power file; give {known}")
    return found.parse(path, content, options)
