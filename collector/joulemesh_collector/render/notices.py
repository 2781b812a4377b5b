"""What a reader must know before believing a figure."""

from collections.abc import Iterator
from typing import NamedTuple

from joulemesh_collector.model.comparison import NOTABLY_ESTIMATED
from joulemesh_collector.model.report import Report, RunReport
from joulemesh_collector.render.phrases import PLURALS, barely_measured
from joulemesh_proto.channels import UNSTATED


class Notice(NamedTuple):
    tone: str
    title: str
    text: str


def notices(of: Report | RunReport) -> Iterator[Notice]:
    runs = of.runs if isinstance(of, Report) else [of]

    def among(count: int) -> str:
        return f" ({count} of {len(runs)} runs)" if len(runs) > 1 else ""

    energies = [run.energy for run in runs if run.energy]
    if count := sum(run.simulated for run in runs):
        text = "Readings are made up. These are not the figures of real hardware"
        yield Notice("simulated", "SIMULATED", f"{text}{among(count)}.")
    if count := sum(not run.complete for run in runs):
        text = "The run is still open or readings are missing, so its figures may change"
        yield Notice("error", "INCOMPLETE", f"{text}{among(count)}.")
    if barely := sum(map(barely_measured, runs)):
        text = "Almost none of the time has readings, so the energy is unknown. It is not zero"
        yield Notice("error", "UNMEASURED", f"{text}{among(barely)}.")
    if count := len(runs) - len(energies) - barely:
        text = "No power meter was read, so the energy is unknown. It is not zero"
        yield Notice("error", "NO METER", f"{text}{among(count)}.")
    if partial := [each for each in energies if each.boundary == "partial"]:
        parts = dict.fromkeys(part for each in partial for part in each.includes)
        text = "This is not the whole system's energy"
        if parts.keys() == {UNSTATED}:
            text = "Nothing says what the meters enclose, so this may not be the whole system"
        else:
            text += f". It counts only the metered {', '.join(PLURALS.get(p, p) for p in parts)}"
        yield Notice("warning", "PARTIAL", f"{text}{among(len(partial))}.")
    shares = [each.estimated_j / each.total_j for each in energies if each.total_j]
    if shares := [share for share in shares if share >= NOTABLY_ESTIMATED]:
        amount = f"{'Up to ' * (len(shares) > 1)}{max(shares):.0%}"
        text = f"{amount} of the energy is modelled, or filled in where there were no readings"
        yield Notice("warning", "ESTIMATED", f"{text}{among(len(shares))}.")
    errors = (f.code for each in (*runs, of) for f in each.findings if f.severity == "error")
    if codes := dict.fromkeys(code for code in errors if code != "no_meter"):
        text = f"See the findings before using these figures: {', '.join(codes)}."
        yield Notice("error", "ERRORS", text)
