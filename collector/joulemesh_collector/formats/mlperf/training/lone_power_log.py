"""An MLPerf Training power log that is given as a power file, outside its result folder."""

from pathlib import Path

from joulemesh_collector.formats.mlperf.training import power_log
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.system import DeviceSpec

NAME = "an MLPerf Training power log (`:::MLLOG` power readings)"

recognizes = power_log.recognizes


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    log = power_log.parse_power(content, path, options.device, str(path))
    spec = DeviceSpec(
        name=options.device,
        role="switch" if log.declared_w else None,
        conversion_eff=log.conversion_eff,
        declared_w=log.declared_w,
    )
    return PowerFile([log.trace] if log.trace else [], [spec], log.findings, scored=log)
