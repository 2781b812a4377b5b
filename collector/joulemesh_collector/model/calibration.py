"""The result of `joulemesh calibrate`, field for field as its JSON has it."""

from typing import Annotated, Final, Literal

import msgspec

from joulemesh_collector.model.rules import Verdict

SCHEMA: Final = "joulemesh.calibration/1"

ReferenceSide = Literal["wall", "dc"]
_Watts = Annotated[float, msgspec.Meta(ge=0, le=1e10)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e15)]


class Fit(msgspec.Struct, frozen=True, kw_only=True):
    """The reference's power is `gain` times the meter's, plus `offset_w`."""

    gain: _Positive
    offset_w: Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]
    """0 unless the loads differ enough to tell it from the gain."""
    accuracy: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    """Of corrected power inside the range: the reference's, plus the scatter around the line."""
    uncorrected_accuracy: _Positive
    low_w: _Watts
    high_w: _Watts
    """The calibrated range, as the meter reads it."""
    side: ReferenceSide | None
    """The reference's side of the supply. None for the meter of a part, which is not corrected."""
    duration_s: _Positive
    """The time that both meters measured."""
    step_s: _Positive
    """The line goes through means about this long."""


class WindowComparison(msgspec.Struct, kw_only=True):
    start: str
    end: str
    meter_w: float | None
    reference_w: float | None
    meter_readings: int
    reference_readings: int
    problem: str | None = None
    """Why the window does not count."""


class LoadComparison(msgspec.Struct, kw_only=True):
    name: str
    verdict: Verdict
    windows: list[WindowComparison]
    meter_w: float | None = None
    """The olympic mean of the windows."""
    reference_w: float | None = None
    deviation: float | None = None
    """The meter over the reference, less 1."""
    problem: str | None = None


class Comparison(msgspec.Struct, kw_only=True):
    schema: str
    verdict: Verdict
    accuracy: float | None
    """By MLPerf's loads, how far the truth may lie from a reading, as a share of that reading."""
    device: str | None
    meter: str | None
    """The meter that a citation covers; None for a file that names none."""
    reference: str
    reference_accuracy: float
    tolerance: float
    simulated: bool
    loads: list[LoadComparison]
    notes: list[str]
    fit: Fit | None = None
