"""MLPerf Training's own arithmetic over runs, and why it differs from the aligned energy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import DeviceReport, RunReport, SuiteFigures
from joulemesh_collector.model.run import OfficialShare, Run, TrainingFacts
from joulemesh_proto import nodeset

_TOLERANCE = 0.01
# Causes below this share of the figure go into the remainder.
_NOTICEABLE = 0.0005

RUNS_WANTED = {
    **dict.fromkeys(("gpt3", "llama31_405b", "deepseekv3_671b", "qwen35_397b_grpo"), 3),
    **dict.fromkeys(("resnet", "ssd", "retinanet", "maskrcnn", "dlrm", "deepcam", "oc20"), 5),
    **dict.fromkeys(("bert", "dlrm_dcnv2", "dlrmv4", "gnn", "rgat", "rnnt", "minigo"), 10),
    **dict.fromkeys(("llama2_70b_lora", "llama31_8b", "gpt_oss_20b", "stable_diffusion"), 10),
    **dict.fromkeys(("flux1", "gnmt", "transformer", "ncf", "cosmoflow", "openfold"), 10),
    "unet3d": 40,
}

_CAUSES = {
    "span": "MLPerf takes each log's mean power for the run's, and the logs of {devices} {spans}",
    "switch": "MLPerf counts measured switch logs ({devices}) as 0 J",
    "readings": "MLPerf sums the readings of {devices} as they stand, out of order or not positive",
    "elsewhere": "the stamps of {devices} lie outside the run",
    "conversion": "MLPerf applies another conversion_eff to {devices}, or none",
    "calibration": "MLPerf takes the readings of {devices} without their calibration",
    "share": "only a share of {devices} is provisioned to the run",
    "declared": "the aligned energy has another power for {devices} than the log declares",
    "added": "MLPerf's sum has no log of {devices}",
    "unmetered": "the aligned energy has nothing for {devices}",
}


def run_figures(run: Run) -> SuiteFigures:
    """One run's figures before scaling. The energy is None where the arithmetic gives none."""
    return {"energy_j": _energy_j(run), "time_to_train_min": run.performance.duration_s / 60}


def explain(run: Run, report: RunReport) -> list[Finding]:
    """Why the aligned energy differs from MLPerf's arithmetic, if it does by more than 1%."""
    official_j = _energy_j(run)
    if run.facts.suite is None or official_j is None or official_j <= 0 or report.energy is None:
        return []
    dc_j = report.energy.dc_j
    aligned_j = report.energy.total_j if dc_j is None else dc_j
    difference = aligned_j - official_j
    if abs(difference) <= _TOLERANCE * official_j:
        return []

    shares = run.facts.suite.official
    devices = {device.name: device for device in report.devices}
    causes: dict[str, dict[str, float]] = defaultdict(dict)
    for name in devices | shares:
        for cause, joules in _differences(devices.get(name), shares.get(name), dc_j is not None):
            if abs(joules) > 1e-9 * official_j:
                causes[cause][name] = joules

    def size(joules: float) -> str:
        return f"{joules:+,.0f} J ({joules / official_j:+.1%})"

    clauses, remainder = [], difference
    for cause, parts in sorted(causes.items(), key=lambda item: -abs(sum(item[1].values()))):
        if abs(joules := sum(parts.values())) >= _NOTICEABLE * official_j:
            spans = _spans(run, [shares[name] for name in parts]) if cause == "span" else ""
            reason = _CAUSES[cause].format(devices=nodeset.fold(parts), spans=spans)
            clauses.append(f"{size(joules)} because {reason}")
            remainder -= joules
    clauses.append(f"{size(remainder)} remains, from how readings are aligned and interpolated")
    side = "" if dc_j is None else " on the DC side"
    message = (
        f"The energy within the run, {aligned_j:,.0f} J{side}, "
        f"is {abs(difference) / official_j:.1%} {'above' if difference > 0 else 'below'} the "
        f"{official_j:,.0f} J of MLPerf's arithmetic: {'; '.join(clauses)}. "
        "Say which of the two you quote."
    )
    return [Finding("mlperf_difference", "info", message)]


def kept(runs: Sequence[Run]) -> list[Run] | None:
    """The runs that the olympic rule leaves, in the order given; None if it does not apply."""
    suites = _suites(runs)
    if not suites or _obstacle(runs, suites):
        return None
    dropped = _dropped(suites[0])
    converged = [run for run in runs if run.facts.suite and run.facts.suite.converged]
    ranked = sorted(converged, key=lambda run: (run.performance.duration_s, run.name))
    # The runs that did not converge would follow these, so they take the slowest places.
    ids = {run.id for run in ranked[dropped : suites[0].result_set_size - dropped]}
    return [run for run in runs if run.id in ids]


def score(runs: Sequence[Run]) -> tuple[SuiteFigures | None, list[Finding]]:
    """The figures of a whole result set, after scaling."""
    suites = _suites(runs)
    findings = _unfinished(suites)
    scored = kept(runs)
    if scored is None:
        message = f"There is no score by MLPerf's arithmetic: {_obstacle(runs, suites)}."
        return None, [*findings, Finding("mlperf_no_score", "info", message)]

    suite = suites[0]
    wanted = RUNS_WANTED.get(suite.benchmark or "", 0)
    if suite.result_set_size < wanted:
        message = (
            f"MLPerf's rules want {wanted} runs of {suite.benchmark}, and this set has "
            f"{suite.result_set_size}. Add the others before you compare its score."
        )
        findings.append(Finding("mlperf_few_runs", "warning", message))
    energies = [joules for run in scored if (joules := _energy_j(run)) is not None]
    energy_j = fmean(energies) * suite.scaling_factor if len(energies) == len(scored) else None
    minutes = fmean(run.performance.duration_s / 60 for run in scored)
    figures: SuiteFigures = {
        "suite": "training",
        "benchmark": suite.benchmark,
        "energy_j": energy_j,
        "time_to_train_min": minutes * suite.scaling_factor,
        "scaling_factor": suite.scaling_factor,
        "runs_scored": [run.name for run in scored],
    }
    return figures, findings + _energy_gaps(scored)


def _suites(runs: Sequence[Run]) -> list[TrainingFacts]:
    """The fullest first: a live run knows only the logs that its set had when it ended."""
    suites = [run.facts.suite for run in runs if run.facts.suite is not None]
    return sorted(suites, key=lambda suite: (-suite.result_set_size, len(suite.unfinished)))


def _energy_j(run: Run) -> float | None:
    if run.facts.suite is None or not run.facts.suite.official:
        return None
    return sum(share.energy_j for share in run.facts.suite.official.values())


def _dropped(suite: TrainingFacts) -> int:
    """How many runs go at each end."""
    return 4 if suite.benchmark == "unet3d" else 1


def _obstacle(runs: Sequence[Run], suites: list[TrainingFacts]) -> str | None:
    """Why the olympic rule does not apply to these runs."""
    if len(suites) < len(runs) or len({(s.result_set, s.benchmark) for s in suites}) > 1:
        return "the runs are not all of one benchmark's result set; give one set at a time"
    suite = suites[0]
    size, unfinished, dropped = suite.result_set_size, len(suite.unfinished), _dropped(suite)
    if len({run.id for run in runs}) < len(runs):
        return "a run is given twice; give each once"
    if len(runs) != size - unfinished:
        return f"it takes all {size - unfinished} runs of the set, not {len(runs)}; give them all"
    if size <= 2 * dropped:
        return f"it takes at least {2 * dropped + 1} runs, and the set has {size}"
    if (failed := unfinished + sum(not each.converged for each in suites)) > dropped:
        return f"{failed} runs did not converge, and only {dropped} can be dropped as the slowest"
    return None


def _unfinished(suites: list[TrainingFacts]) -> list[Finding]:
    return [
        Finding(
            "mlperf_unfinished",
            "warning",
            f"{name} ({suite.benchmark or 'unnamed benchmark'}) has no run_stop, so it is not "
            "reported, and counts as a run that did not converge. If the run did finish, copy "
            "its log again.",
        )
        for suite in {suite.result_set: suite for suite in suites}.values()
        for name in suite.unfinished
    ]


def _energy_gaps(scored: list[Run]) -> list[Finding]:
    """What the score's energy lacks, unless the set has no power logs at all."""
    lacking = [run.name for run in scored if _energy_j(run) is None]
    if lacking and any(run.devices for run in scored):
        message = (
            f"The score has no energy, since MLPerf's arithmetic gives none for "
            f"{', '.join(lacking)}. See the findings there. Runs that agents measured have no "
            "power logs until `joulemesh export --format mlperf-training`; analyze what that writes."
        )
        return [Finding("mlperf_no_score", "warning", message)]
    partial = [
        run.name
        for run in scored
        if run.facts.suite and set(run.devices) - set(run.facts.suite.official)
    ]
    if partial:
        message = (
            f"The score's energy is too low: power logs are missing from {', '.join(partial)}. "
            "Add them before you quote it."
        )
        return [Finding("mlperf_missing_log", "error", message)]
    return []


def _differences(
    device: DeviceReport | None, share: OfficialShare | None, dc_side: bool
) -> Iterator[tuple[str, float]]:
    """The steps, each with its cause, from a device's official joules toward its aligned ones."""
    if device is None or device.energy_j is None:
        yield "unmetered", -share.energy_j if share else 0.0
        return
    aligned_j = device.dc_j if dc_side and device.dc_j is not None else device.energy_j
    if share is None or share.readings_ignored:
        yield "added" if share is None else "switch", aligned_j
        return
    converted_j = device.energy_j * share.conversion_eff
    metered_j = (device.metered_j or device.energy_j) * share.conversion_eff
    unshared_j = metered_j / device.share
    yield "conversion", aligned_j - converted_j
    yield "calibration", converted_j - metered_j
    yield "share", metered_j - unshared_j
    if share.cleaned_j is None:
        yield "declared", unshared_j - share.energy_j
        return
    yield "readings", share.cleaned_j - share.energy_j
    if share.in_run_j is None:
        yield "elsewhere", unshared_j - share.cleaned_j
    else:
        yield "span", share.in_run_j - share.cleaned_j


def _spans(run: Run, shares: list[OfficialShare]) -> str:
    """Where the logs lie against the run, on average."""
    start, end = run.performance.windows[0]
    lead = fmean((start - (share.start_ns or start)) / 1e9 for share in shares)
    tail = fmean(((share.end_ns or end) - end) / 1e9 for share in shares)
    return (
        f"begin {abs(lead):,.1f} s {'before' if lead >= 0 else 'after'} its start and stop "
        f"{abs(tail):,.1f} s {'after' if tail >= 0 else 'before'} its end"
        f"{' on average' if len(shares) > 1 else ''}"
    )
