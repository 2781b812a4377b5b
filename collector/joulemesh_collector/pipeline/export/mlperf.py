"""Runs as an MLPerf Training result, whose official arithmetic gives what the analysis counted."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from joulemesh_collector.analysis.accounting import counted_power
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.report.accumulate import Tally
from joulemesh_collector.analysis.report.build import report_tally
from joulemesh_collector.analysis.uncertainty.accuracy import accuracy_of
from joulemesh_collector.formats import text
from joulemesh_collector.formats.mlperf.training import power_log_writer as writer
from joulemesh_collector.model.export import ExportedDevice, ExportedRun, Submitted
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.report import RunReport
from joulemesh_collector.model.run import PERFORMANCE, Window
from joulemesh_collector.model.streamed import Streamed
from joulemesh_collector.pipeline.export.folder import Staging
from joulemesh_collector.pipeline.export.result_log import Logged, logged
from joulemesh_collector.render.disclosure import disclosure
from joulemesh_proto import nodeset
from joulemesh_proto.channels import Role
from joulemesh_proto.errors import InputError

# The summarizer takes result_*.txt, and cuts the name at its first dot to find the power logs.
_RESULT_NAME = re.compile(r"(result_[A-Za-z0-9_-]{1,80})\.txt")
_LONGEST_STEP_S = 1.0
_LEAST_READINGS = 60
_MOST_STRETCH = 0.005
"""Values are joules per second of the log's clock, which are watts only if it keeps time."""


@dataclass(frozen=True)
class TrainingExport:
    force: bool = False
    logs: Sequence[Path] = ()
    """None at all, or one for each run in turn."""
    log_node: str | None = None

    def __call__(self, recordings: Iterable[Streamed], staging: Staging) -> Iterator[ExportedRun]:
        stems: list[str] = []
        owners: dict[bytes, str] = {}
        first: tuple[str | None, Counter[str]] | None = None
        for streamed, file in itertools.zip_longest(recordings, self.logs):
            if streamed is None or (self.logs and file is None):
                raise InputError("give --log once for each run, in the same order")
            run = logged(streamed.about(), file, self.log_node)
            name = run.recording.run.name
            digest = hashlib.sha256(run.log.text.encode(errors="replace")).digest()
            if digest in owners:
                raise InputError(
                    f"the runs {owners[digest]!r} and {name!r} have one result log; export only one"
                )
            owners[digest] = name
            stems.append(_stem(run.log.name, stems))
            exported, submitted = self._one(run, streamed, stems[-1], staging)
            kinds = Counter(d.file.partition("_")[0] for d in submitted.devices if d.file)
            first = first or (run.result.benchmark, kinds)
            if run.result.benchmark != first[0]:
                raise InputError(
                    f"the run {name!r} is of {run.result.benchmark}, and an earlier one of"
                    f" {first[0]}; give each benchmark an --out of its own"
                )
            if kinds != first[1]:
                submitted.notes.append(
                    f"It has another number of power logs than {stems[0]}, which MLPerf's power"
                    " checker objects to."
                )
            yield exported

    def _one(
        self, run: Logged, streamed: Streamed, stem: str, staging: Staging
    ) -> tuple[ExportedRun, Submitted]:
        recording = run.recording
        folder = staging.claim(f"power/{stem}")
        folder.mkdir()
        logs = _PowerLogs(run, folder, simulated=streamed.simulated)
        tally = Tally(recording, streamed.traces_of, watcher=logs.write)
        report = report_tally(replace(streamed.about(), run=recording.run), tally)
        devices = logs.devices
        if not any(device.meters for device in _nodes(devices)):
            raise InputError(
                f"no node of the run {report.name!r} was metered, so there is nothing to export;"
                f" `joulemesh report {report.id}` says why"
            )
        objections = _objections(run, report, tally.phases[PERFORMANCE].accounts.values(), devices)
        if objections and not self.force:
            raise InputError(
                f"the run {report.name!r} is not fit to submit: {'; '.join(objections)}. See"
                f" `joulemesh report {report.id}`, or export it anyway with --force"
            )
        copy = run.log.text.encode(errors="replace")
        if not _is_there(staging.out / f"{stem}.txt", run.log.text):
            staging.claim(f"{stem}.txt", _is_copy).write_bytes(copy)
        submitted = Submitted(
            log=f"{stem}.txt",
            log_sha256=hashlib.sha256(copy).hexdigest(),
            original_log=run.log.name,
            start=report.start,
            end=report.end,
            duration_s=report.duration_s,
            log_clock_offset_s=-(run.log.shift_ns + recording.wall_shift_ns) / 1e9,
            energy_j=sum(device.energy_j for device in devices if device.file),
            left_out_j=sum((device.energy_j for device in devices if not device.file), 0.0),
            devices=devices,
            forced=objections,
            notes=list(_notes(devices, report.duration_s)),
        )
        power_logs = [f"power/{stem}/{device.file}" for device in devices if device.file]
        exported = ExportedRun(
            id=report.id,
            name=report.name,
            simulated=report.simulated,
            complete=report.complete,
            files=[submitted.log, *power_logs, f"power/{stem}.md"],
            mlperf=submitted,
        )
        staging.claim(f"power/{stem}.md").write_text(disclosure(submitted, report), "utf-8")
        return exported, submitted


class _PowerLogs:
    """Writes the log of each device that counts, while the analysis still has its readings."""

    def __init__(self, run: Logged, folder: Path, *, simulated: bool) -> None:
        self.devices: list[ExportedDevice] = []
        self._run, self._folder = run, folder
        self._members = run.recording.run.members()
        self._inside = grouped(self._members, lambda name: self._members[name].within)
        self._numbers = {"node": itertools.count(), "sw": itertools.count()}
        self._about: dict[str, object] = {"disclosure": f"../{folder.name}.md"}
        self._about |= {"simulated": True} if simulated else {}

    def write(self, corrected: Account) -> None:
        account, name = corrected.as_metered(), corrected.device.name
        if not (account.counts and account.metered):
            return
        run = self._run.recording.run
        (span,), holds = counted_power.spans_of(run.performance, run), self._below(name)
        # A rack goes by what it holds. One that says nothing of that is taken to hold nodes.
        roles = set(map(self._role, (name, *holds))) - {"rack"} or {"node"}
        kind = "node" if "node" in roles else "sw" if "switch" in roles else None
        file = f"{kind}_{next(self._numbers[kind])}.txt" if kind else None
        self.devices.append(device := _described(account, holds, file, span))
        if file:
            lines, about = _node_log if kind == "node" else _switch_log, {"device": name}
            with (self._folder / file).open("w", encoding="ascii") as log:
                log.writelines(lines(account, device, span, self._run.window, about | self._about))

    def _below(self, outer: str) -> list[str]:
        return [each for inner in self._inside[outer] for each in (inner, *self._below(inner))]

    def _role(self, name: str) -> Role:
        return self._members[name].spec.role or self._run.recording.roles.get(name) or "node"


def _nodes(devices: Sequence[ExportedDevice]) -> list[ExportedDevice]:
    """Those that have a node's log."""
    return [device for device in devices if device.file and device.file.startswith("node")]


def _objections(
    run: Logged, report: RunReport, accounts: Collection[Account], devices: Sequence[ExportedDevice]
) -> list[str]:
    found = []
    nodes = sum(account.device.role == "node" for account in accounts)
    unlisted = any(device.role == "rack" and not device.holds for device in devices)
    if in_part := [a.device.name for a in accounts if a.counts and not a.whole]:
        found.append(f"it is partial, since no meter encloses {nodeset.fold(in_part)}")
    elif (stated := run.result.nodes or 0) > nodes and not unlisted:
        found.append(f"it is partial, with {nodes} of the {stated} nodes that its log states")
    elif report.energy is None or report.energy.boundary != "system":
        found.append("it is partial")
    if rated := [device.name for device in _nodes(devices) if device.declared]:
        found.append(f"the power of {nodeset.fold(rated)} is declared, and nodes must be measured")
    if unseen := [each.name for each in _nodes(devices) if each.meters and not each.coverage]:
        found.append(f"the readings of {nodeset.fold(unseen)} miss the run")
    logged_s = (run.window[1] - run.window[0]) / 1e9
    if abs(logged_s - report.duration_s) > _MOST_STRETCH * report.duration_s:
        found.append(
            f"its log times it at {logged_s:.3f} s but it took {report.duration_s:.3f} s, so that"
            " node's clock was set during it"
        )
    if not report.complete:
        found.append("it is incomplete, being still open or short of readings")
    if report.simulated:
        found.append("it is simulated")
    return found


def _stem(log_name: str, taken: Sequence[str]) -> str:
    own = _RESULT_NAME.fullmatch(log_name)
    numbered = (f"result_{number}" for number in itertools.count())
    choices = itertools.chain([own[1]] if own else [], numbered)
    return next(stem for stem in choices if stem.lower() not in map(str.lower, taken))


def _is_there(path: Path, content: str) -> bool:
    """The export may go into the folder that the benchmark wrote its log to."""
    with suppress(InputError):
        return path.is_file() and text.read_text(path) == content
    return False


def _is_copy(log: Path) -> bool:
    """Whether it is the log of an earlier export, and not one that a benchmark left there."""
    disclosed = log.parent / "power" / f"{log.stem}.md"
    if not (log.is_file() and disclosed.is_file()):
        return False
    return hashlib.sha256(log.read_bytes()).hexdigest().encode() in disclosed.read_bytes()


def _described(account: Account, holds: list[str], file: str | None, span: Span) -> ExportedDevice:
    device, series, dc_j = account.device, counted_power.series_of(account), account.dc_j
    accuracy = max((accuracy_of(meter, device.spec) for meter in account.counted), default=None)
    converted = dc_j is not None and dc_j != account.energy_j
    efficiency = device.spec.conversion_eff if converted else None
    return ExportedDevice(
        name=device.name,
        role=device.role,
        file=file,
        holds=holds,
        boundary=account.boundary,
        meters=[
            f"{each.trace.source or 'a file'}: {each.channel.name} ({each.channel.kind}"
            + (f" over {each.channel.window_s:g} s)" if each.channel.window_s else ")")
            for each in series
        ],
        refresh_s=counted_power.refresh_s(account, [span]),
        readings=min((each.readings([span]) for each in series), default=0),
        coverage=account.coverage,
        longest_gap_s=max((b - a for a, b in counted_power.gaps(account, span)), default=0.0),
        accuracy=accuracy[0] if accuracy else None,
        accuracy_basis=accuracy[1] if accuracy else None,
        clock_bound_s=device.clock_bound_s,
        share=device.share,
        conversion_eff=efficiency,
        energy_j=account.energy_j * (efficiency or 1.0),
        estimated_j=account.estimated_j * (efficiency or 1.0),
        declared=bool(account.declared_j),
    )


def _node_log(
    account: Account, device: ExportedDevice, span: Span, window: Window, about: dict[str, object]
) -> Iterator[str]:
    length_ns = window[1] - window[0]
    length_s = length_ns / 1e9
    # As dense as MLPerf asks, but never denser than the meter's own new readings.
    wanted_s = min(_LONGEST_STEP_S, length_s / _LEAST_READINGS)
    step_s = max(wanted_s, _rounded(device.refresh_s) or length_s, 0.002)
    count = max(1, math.ceil(length_s / step_s - 1e-9))
    offsets_ns = np.rint(np.linspace(0, length_ns / 1e6, count + 1)).astype(np.int64) * 10**6
    offsets_ns[-1] = length_ns
    stretch = (span[1] - span[0]) / length_s
    edges = span[0] + stretch * offsets_ns / 1e9
    edges[-1] = span[1]
    device.step_s = length_s / count
    plain, filled = ({"basis": "declared"} if device.declared else {}), {"basis": "estimated"}
    gaps = counted_power.gaps(account, span)
    readings = zip(
        (window[0] + offsets_ns[1:]).tolist(),
        (stretch * counted_power.mean_power_w(account, edges)).tolist(),
        (filled if gap else plain for gap in counted_power.touched(edges, gaps)),
        strict=True,
    )
    about = about | {"meter_refresh_s": device.refresh_s}
    return writer.node_log(window, readings, device.conversion_eff, about)


def _switch_log(
    account: Account, device: ExportedDevice, span: Span, window: Window, about: dict[str, object]
) -> Iterator[str]:
    about = about | {"basis": "declared" if device.declared else "mean of readings"}
    watts = account.energy_j / ((window[1] - window[0]) / 1e9)
    return writer.switch_log(window[0], watts, device.conversion_eff, about)


def _rounded(refresh_s: float | None) -> float | None:
    """A meter that is read once a second shows 1.0002 s or 0.9998 s."""
    return refresh_s and float(f"{refresh_s:.3g}")


def _notes(devices: Sequence[ExportedDevice], duration_s: float) -> Iterator[str]:
    written = [device for device in devices if device.file]
    nodes = [device for device in _nodes(devices) if not device.declared]
    remarks = {
        "{} gave less than the one new reading a second that MLPerf asks for.": [
            d for d in nodes if (_rounded(d.refresh_s) or math.inf) > _LONGEST_STEP_S
        ],
        "{} gave fewer than the 60 readings that MLPerf asks for.": [
            d for d in nodes if round(duration_s / (d.step_s or duration_s)) < _LEAST_READINGS
        ],
        "The power of {} is estimated where readings are missing.": [
            d for d in written if d.longest_gap_s
        ],
        "No conversion_eff is stated for {}, so the energy may include the supplies' losses.": [
            d for d in written if d.boundary in ("wall", "whole") and d.conversion_eff is None
        ],
        "One log of {} stands for all that it holds, so logs and nodes differ in number.": [
            d for d in written if d.holds
        ],
        "{} is left out, since MLPerf counts neither remote storage nor cooling.": [
            d for d in devices if not d.file
        ],
    }
    for remark, concerned in remarks.items():
        if concerned:
            yield remark.format(nodeset.fold([device.name for device in concerned]))
