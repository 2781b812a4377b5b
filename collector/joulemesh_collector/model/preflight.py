"""The result of `joulemesh preflight`, field for field as its JSON has it."""

from typing import Final

import msgspec

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.rules import Verdict

SCHEMA: Final = "joulemesh.preflight/1"


class Check(msgspec.Struct, frozen=True):
    verdict: Verdict
    detail: str
    remedy: str | None = None


class DeviceChecks(msgspec.Struct, kw_only=True):
    """A check is None where it does not apply, as a clock does not to a declared switch."""

    name: str
    role: str
    present: Check | None = None
    whole: Check | None = None
    aligned: Check | None = None
    fast: Check | None = None
    mlperf_rate: Check | None = None
    """MLPerf Training's 1 Hz and 60 readings. It has no part in the verdict."""
    clock_bound_s: float | None = None
    refresh_s: float | None = None

    def checks(self) -> list[Check | None]:
        return [self.present, self.whole, self.aligned, self.fast]


class Preflight(msgspec.Struct, kw_only=True):
    schema: str = SCHEMA
    verdict: Verdict
    duration_s: float
    simulated: bool
    mlperf_rate: Verdict
    devices: list[DeviceChecks]
    findings: list[Finding]
    """Failed cross-checks and whatever else would spoil the run. Each fails the preflight."""
