"""Applies a calibration's gain and offset to the meter that counts for a device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from joulemesh_collector.analysis.accounting.meters import Meter, enclosed
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.analysis.uncertainty.accuracy import calibration_of
from joulemesh_collector.model.calibration import Fit
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.system import Calibration, DeviceSpec

_SLOPE_ERROR = 0.10
"""Beyond the calibrated range, how far the gain may be off, on top of all that it corrects."""
_NOTABLE = 0.01
_MOST_STEPS = 1000


@dataclass(frozen=True)
class Correction:
    """A fit, as it applies to one meter over one phase."""

    fit: Fit
    offset_w: float
    extrapolation_j: float
    """The 95% half-width that readings outside the calibrated range add."""


def correction_for(
    spec: DeviceSpec, counted: Sequence[Meter], series: Sequence[Series]
) -> tuple[Correction | None, list[Finding]]:
    """`series` are all of the device's."""
    calibration = spec.calibration
    if not counted or calibration is None or (fit := calibration.fit) is None or not fit.side:
        return None, []
    meter, names = counted[0], _outer_meters(series)
    if why := _unusable(calibration, meter, names):
        message = f"The calibration of {spec.name} corrects nothing: {why}."
        return None, [Finding("calibration_unused", "warning", message, spec.name)]
    if not calibration_of(meter, spec):
        return None, []
    mean_w = meter.energy_j / (meter.duration_s or 1.0)
    extrapolation_j = (_SLOPE_ERROR + abs(fit.gain - 1)) * _beyond_range_j(meter, fit)
    # Far below the range, a negative offset could exceed what was read.
    correction = Correction(fit, max(fit.offset_w, -fit.gain * mean_w), extrapolation_j)
    if extrapolation_j <= _NOTABLE * meter.energy_j:
        return correction, []
    message = (
        f"{meter.name} of {spec.name} was calibrated from {fit.low_w:,.0f} to {fit.high_w:,.0f} W"
        f" and read outside that range, at a mean of {mean_w:,.0f} W, so the interval is wider."
        " Calibrate it at this load too."
    )
    return correction, [Finding("outside_calibration", "warning", message, spec.name)]


def _outer_meters(series: Sequence[Series]) -> list[str]:
    """The name of each meter that is around no part. Two files may give theirs the same."""
    outer = (s for s in series if s.channel.meters_energy and not enclosed(s.channel))
    return [
        name for _, name in {(s.trace.source, s.channel.meter or s.channel.name) for s in outer}
    ]


def _unusable(calibration: Calibration, counted: Meter, names: Sequence[str]) -> str | None:
    if counted.part:
        return "only its parts are counted, and those stay as read"
    if calibration.meter is None:
        # Correcting a sound PDU by a BMC's gain would be worse than correcting nothing.
        if counted.channel.meter == "pdu" or len(names) > 1:
            return (
                f"it names no meter, and may be of another than {counted.name}. Name it with"
                " `joulemesh calibrate --meter`"
            )
    elif calibration.meter not in names:
        return (
            f"it is of the meter {calibration.meter}, and only {', '.join(sorted(names))} was read"
        )
    return None


def _beyond_range_j(meter: Meter, fit: Fit) -> float:
    """The integral of its distance from the range, in means as long as those that were fitted."""
    step_s, joules = max(fit.step_s, meter.duration_s / _MOST_STEPS), 0.0
    for start, end in meter.spans:
        edges = np.linspace(start, end, 1 + max(1, int((end - start) / step_s)))
        seconds = np.diff(edges)
        read_j = meter.scale * sum(np.diff(curve.total_at(edges)) for curve in meter.curves)
        nearest_j = np.clip(read_j, fit.low_w * seconds, fit.high_w * seconds)
        joules += float(np.abs(read_j - nearest_j).sum())
    return joules
