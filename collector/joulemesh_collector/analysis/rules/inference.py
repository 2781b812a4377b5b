"""MLPerf Inference's power rules."""

from collections.abc import Iterator

from joulemesh_collector.analysis.rules.evidence import (
    NO_READINGS,
    Evidence,
    Found,
    Ruling,
    verdict,
)

_LEAST_S = 600
_RANGING_SHARE = 0.95


def audit(evidence: Evidence) -> Iterator[Ruling]:
    duration_s = evidence.report.duration_s
    yield "I1", "Wall power, from an approved analyzer through PTDaemon", _analyzer(evidence)
    yield "I2", "Power and performance are of one valid run", _one_run(evidence)
    yield "I3", "A reading a second", evidence.once_a_second()
    # The window's stamps are in whole milliseconds.
    yield "I4", "At least 600 s", (verdict(duration_s > _LEAST_S - 0.002), f"{duration_s:,.1f} s")
    yield "I5", "Clocks are within 400 ms by NTP", _under(evidence, "ntp_offset_ms", 400)
    yield "I6", "Both sides' phase stamps are within 800 ms", _under(evidence, "phase_skew_ms", 800)
    yield "I7", "Mean power is less than 5% below the ranging run's", _ranging(evidence)


def _analyzer(evidence: Evidence) -> Found:
    if not evidence.series:
        return NO_READINGS
    if any(series.channel.meter != "ptdaemon" for series in evidence.series):
        return "fail", "the readings are not PTDaemon's, so they are informative only"
    if analyzer := evidence.run.facts.figures.get("analyzer"):
        return "pass", f"{analyzer}, through PTDaemon"
    return "unknown", "PTDaemon's readings, but no log names the analyzer"


def _one_run(evidence: Evidence) -> Found:
    if not any(account.coverage for account in evidence.metered):
        return NO_READINGS
    valid = evidence.run.facts.figures.get("result_valid")
    if valid is None:
        return "unknown", "no LoadGen log gives the run's validity"
    return verdict(bool(valid)), f"LoadGen calls the run {'valid' if valid else 'invalid'}"


def _under(evidence: Evidence, key: str, limit_ms: float) -> Found:
    value = evidence.run.facts.figures.get(key)
    if not isinstance(value, int | float):
        return "unknown", "the power workflow's logs do not tell"
    return verdict(abs(value) < limit_ms), f"{abs(value):,.0f} ms"


def _ranging(evidence: Evidence) -> Found:
    ranging_w, testing_w = (
        evidence.run.facts.figures.get(f"{run}_mean_w") for run in ("ranging", "testing")
    )
    if not (isinstance(ranging_w, int | float) and isinstance(testing_w, int | float)):
        return "unknown", "there is no ranging run"
    said = f"{testing_w:,.1f} W against {ranging_w:,.1f} W"
    return verdict(testing_w > _RANGING_SHARE * ranging_w), said
