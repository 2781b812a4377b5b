"""A logged loop of `ipmitool dcmi power reading` or ipmi-dcmi, as whole devices' power."""

from array import array
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from joulemesh_collector.formats.power import polls, printed_times
from joulemesh_collector.formats.power.contents import Contents, channel
from joulemesh_collector.formats.power.dcmi import log_lines
from joulemesh_collector.formats.power.dcmi.log_lines import Lines, Readings, Timed
from joulemesh_collector.formats.power.log_clock import LogClock, of_dated_lines
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.trace import Stamps
from joulemesh_proto.channels import VIA_BMC
from joulemesh_proto.power_sensors import UNKNOWN_W

NAME = "a logged loop of `ipmitool dcmi power reading` or ipmi-dcmi"

_DEACTIVATED = (
    "The BMC gave a power reading but called its own measurement deactivated, so the value may be"
    " stale."
)
_STAMP_IT = "run `date +%s` before each reading"


def recognizes(head: str) -> bool:
    return bool(log_lines.CURRENT.search(head)) or "DCMI request failed" in head


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    lines = log_lines.sort(content, path)
    log = _Log(path, options)
    _check_hosts(lines, log)
    for host, readings in lines.readings.items():
        times = lines.times.get(host) or lines.times.get("")
        log.add(host or options.device, readings, times)
    if not any(len(trace.values) for trace in log.traces):
        raise log.error(
            "has no power reading, only errors or values that mean none (0 or 65535 W);"
            " check that the BMC meters power"
        )
    if lines.first_other:
        number, line = lines.first_other
        message = (
            f"has lines that are no reading or time ({lines.others:,}; the first is line"
            f" {number}, {line[:80]!r}). They are left out."
        )
        log.warn("log_garbled", message)
    return log.power_file(zoneless=log.zoneless)


def _check_hosts(lines: Lines, log: Contents) -> None:
    """Several hosts' readings would pass as one host's, and be averaged."""
    if "" not in lines.readings:
        return
    repeated = [n for n in lines.headings.values() if n > 1]
    if len(lines.readings) > 1 or (
        len(repeated) > 1 and sum(repeated) >= len(lines.readings[""].lines) / 2
    ):
        raise log.error(
            "seems to hold several hosts, but the reading in line"
            f" {lines.readings[''].lines[0]} names none; begin each line with `HOST: `, as pdsh does"
        )


class _Log(Contents):
    def __init__(self, path: Path, options: FileOptions) -> None:
        super().__init__(path)
        self._path, self._options = path, options
        self.zoneless = False

    def add(self, device: str, readings: Readings, dated: Timed | None) -> None:
        watts = np.frombuffer(readings.watts)
        usable = np.flatnonzero((watts > 0) & (watts < UNKNOWN_W))
        timed, stamps_ns = usable, np.zeros(0, np.int64)
        if len(usable):
            time = self._time_of(readings, dated)
            if 2 * len(timed := _where(usable, time)) > len(usable):
                texts = (
                    printed_times.with_year(time(row), readings.clocks[row], self._path)
                    for row in map(int, timed)
                )
                stamps_ns = self._placed(device, texts)
            else:
                timed, stamps_ns = self._by_bmc(device, readings, usable)
        if len(timed) < len(watts):
            message = (
                f"has no usable value or time for {device} in {len(watts) - len(timed):,} of"
                f" {len(watts):,} readings. They are left out."
            )
            self.warn("bad_readings", message, device)
        deactivated = np.frombuffer(readings.deactivated, bool)[timed].any()
        labels = (("caveat", _DEACTIVATED), VIA_BMC) if deactivated else (VIA_BMC,)
        whole = channel(device, "ipmi", boundary="whole", labels=labels)
        self.add_trace(whole, stamps_ns, watts[timed])
        polls.check_one_meter(self, self._options, self.traces[-1])

    def _time_of(self, readings: Readings, dated: Timed | None) -> Callable[[int], str]:
        """A reading's own time, or else that of the `date` line that was written for it."""
        if dated is None or 2 * readings.times.filled > len(readings.lines):
            return readings.times.__getitem__
        nearest = of_dated_lines(readings.lines, dated.lines)
        shared = np.flatnonzero((nearest < 0) & (np.r_[-1, nearest[:-1]] >= 0))
        if len(shared) > max(1, (nearest >= 0).sum() / 2):
            raise self.error(
                f"line {readings.lines[shared[0]]}: several readings have one time. If"
                f" they are of several hosts, begin each line with `HOST: `; else {_STAMP_IT}"
            )
        return lambda row: dated.times[nearest[row]] if nearest[row] >= 0 else readings.times[row]

    def _by_bmc(self, device: str, readings: Readings, rows: Stamps) -> tuple[Stamps, Stamps]:
        def unset_ns(row: int) -> int | None:
            return printed_times.unset_ns(readings.clocks[row])

        if 2 * len(timed := _where(rows, lambda row: unset_ns(row) is not None)) > len(rows):
            stamps_ns = np.fromiter(map(unset_ns, timed), np.int64)
            doubt = "That clock was never set, so the times are since the BMC's start"
        else:
            rows = np.setdiff1d(rows, timed)
            timed = _where(rows, lambda row: printed_times.is_time(readings.clocks[row]))
            stamps_ns = self._placed(
                device, (readings.clocks[row] for row in timed), by_locale=True
            )
            doubt = "Such clocks are often minutes off, or in another zone"
        if not len(timed) or (len(timed) > 1 and not np.ptp(stamps_ns)):
            raise self.error(
                f"has no times for {device}, and its BMC's clock"
                f" {'stands still' if len(timed) else 'is not shown'}; {_STAMP_IT}"
            )
        if (np.diff(stamps_ns) < -2 * 10**9).any():
            line = readings.lines[timed[np.diff(stamps_ns).argmin() + 1]]
            raise self.error(
                f"line {line}: the BMC's clock goes back, and the log has no other"
                f" times; split the log there, or {_STAMP_IT}"
            )
        message = (
            f"has no times for {device} but its BMC's own. {doubt}; correct it with --offset"
            f" {device}=..., and next time {_STAMP_IT}."
        )
        self.warn("bmc_clock", message, device)
        return timed, stamps_ns

    def _placed(self, device: str, texts: Iterable[str], *, by_locale: bool = False) -> Stamps:
        clock, places = LogClock(self._path, self._options, by_locale=by_locale), array("i")
        for text in texts:
            if (place := clock.add(text)) is None:
                raise self.error(f"has the time {text!r}, which is no date; mend it")
            places.append(place)
        stamps_ns = clock.unix_ns(places, device)
        self.zoneless |= clock.zoneless
        return stamps_ns


def _where(rows: Stamps, holds: Callable[[int], object]) -> Stamps:
    return np.fromiter(filter(holds, rows), np.int64)
