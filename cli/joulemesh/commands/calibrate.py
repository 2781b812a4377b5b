"""`joulemesh calibrate`."""

import math
from datetime import tzinfo
from pathlib import Path

import click
import msgspec

from joulemesh.backend import Place
from joulemesh.options import common, parsing
from joulemesh.options.declaring import Command, option, path
from joulemesh.terminal.output import Output
from joulemesh_collector.model.run import Window
from joulemesh_collector.render.calibration import print_comparison
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import runs_pb2


@click.command("calibrate", cls=Command)
def command(
    runs: tuple[str, ...] = common.runs,
    device: str | None = option("NAME", "The device that both read."),
    meter: str | None = option("NAME", "The meter to test."),
    reference: str = option(
        "NAME|FILE", "The certified meter or, with --power, its log.", required=True
    ),
    reference_accuracy: str = option("PERCENT", "From the reference's certificate.", default="1%"),
    power: Path | None = path("FILE", "The tested meter's log."),
    load: tuple[str, ...] = option(
        "NAME=START/END",
        "With --power, the time of one load, in ISO 8601. Default: all that both logs cover.",
        multiple=True,
    ),
    timezone: tuple[str, ...] = option(
        "[meter=|reference=]Z", "The zone of times that have none.", multiple=True
    ),
    offset: tuple[str, ...] = option(
        "meter|reference=+5h", "Add this to a log's stamps.", multiple=True
    ),
    column: str | None = option("NAME", "The column to read, in logs that have several."),
    wait: float = common.wait,
    place: Place = common.stored_place,
    output: Output = common.calibration_output,
) -> int:
    """Compare a meter with a certified one, and fit a gain that reports correct it by.

    Give two logs, or a stored RUN for each load. MLPerf Training's verdict takes several loads of
    five minutes or more. With RUNs or --load it exits with 1 unless the meter passes; with two logs
    alone, unless a gain is fitted.
    """
    accuracy = _share(reference_accuracy)
    if power is not None:
        from joulemesh_collector.pipeline.offline import files
        from joulemesh_collector.pipeline.runs import calibration

        if runs or device:
            raise InputError("--power compares two logs; leave out RUN and --device")
        zones = dict(parsing.per_device(timezone, parsing.zone))
        logs = files.FileRequest(
            power=[(calibration.METER, power), (calibration.REFERENCE, Path(reference))],
            offsets_ns=parsing.offsets_ns(offset),
            zones=zones,
            column=column,
        )
        windows = _loads(load, zones.get(files.EVERY_DEVICE))
        result = calibration.of_files(logs, windows, accuracy, meter)
    elif not (runs and device and meter):
        raise InputError(
            "name a RUN for each load with --device and --meter, or a log with --power"
        )
    elif load or timezone or offset or column:
        raise InputError("--load, --timezone, --offset and --column are for logs, not stored runs")
    else:
        request = runs_pb2.CalibrateRequest(
            runs=runs,
            device=device,
            meter=meter,
            reference=reference,
            reference_accuracy=accuracy,
            wait_s=wait,
        )
        with place.open(existing=True) as backend:
            result = backend.calibrate(request)
    output.result(msgspec.json.encode(result), lambda file: print_comparison(result, file))
    return int(result.verdict != "pass" if runs or load else result.fit is None)


def _share(text: str) -> float:
    """A bare 0.5 may be meant as 0.5%, so a fraction counts only where it is plausible."""
    number, percent = text.strip().removesuffix("%"), text.strip().endswith("%")
    try:
        share = float(number) / (100 if percent else 1)
    except ValueError:
        share = math.nan
    if not 0 < share < (1 if percent else 0.1):
        raise InputError(f"--reference-accuracy: {text!r} is no accuracy; write 0.5% or 1%")
    return share


def _loads(texts: tuple[str, ...], zone: tzinfo | None) -> dict[str, Window]:
    windows: dict[str, Window] = {}
    for text in texts:
        name, _, times = text.partition("=")
        if not name or times.count("/") != 1:
            raise InputError(
                f"--load: {text!r} is not NAME=START/END; write"
                " idle=2026-01-05T10:00Z/2026-01-05T10:05Z"
            )
        if name in windows:
            raise InputError(f"--load: {name} is given twice")
        windows[name] = parsing.interval_ns(times, "--load", zone)
    return windows
