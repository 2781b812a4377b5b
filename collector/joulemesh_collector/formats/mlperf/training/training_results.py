"""MLPerf Training results as recordings: a run for each result log, with its power logs."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import tzinfo
from pathlib import Path

from msgspec import structs

from joulemesh_collector.formats import text
from joulemesh_collector.formats.mlperf import submission
from joulemesh_collector.formats.mlperf.training import training_layout as layout
from joulemesh_collector.formats.mlperf.training.power_log import PowerLog, parse_power
from joulemesh_collector.formats.mlperf.training.result_log import (
    ResultLog,
    UnfinishedRunError,
    parse_result,
)
from joulemesh_collector.formats.mlperf.training.training_layout import PowerFolder
from joulemesh_collector.model import progress
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import AttachedLog, Facts, OfficialShare, Run, TrainingFacts
from joulemesh_collector.model.system import DeviceSpec, System
from joulemesh_collector.model.trace import Recording
from joulemesh_proto import limits, nodeset
from joulemesh_proto.channels import Role
from joulemesh_proto.errors import InputError

_PREFIXES: dict[Role, str] = {"node": "node", "switch": "sw"}


@dataclass(frozen=True)
class _Member:
    """One result log of a set, with its power logs."""

    path: Path
    folder: PowerFolder
    digest: str
    unfinished: bool
    result: ResultLog | None
    """None if it is unfinished, or was not asked for."""
    power: dict[str, PowerLog]
    content: str = ""


NAME = "an MLPerf Training result"


def recognizes(path: Path) -> bool:
    """Whether `path` is a result log or has one below it. A file that cannot be read raises."""
    if os.path.isdir(path):
        return any(layout.result_sets(path))
    return layout.is_result_log(path)


def read(path: Path, zone: tzinfo | None = None) -> list[Recording]:
    """The runs of a result log, of a benchmark's folder, or of all such folders below `path`."""
    if not os.path.isdir(path):
        return _read_set(layout.set_of(path), only=path)
    if not (found := list(layout.result_sets(path))):
        raise InputError(f"{path} holds no MLPerf Training result log; name a folder that does")
    sets = progress.steps("Reading results", found)
    # A folder and its copy hold the same runs.
    recordings = {each.run.id: each for logs in sets for each in _read_set(logs)}
    return list(recordings.values())


def _read_set(logs: list[Path], only: Path | None = None) -> list[Recording]:
    members = [
        _member(log) if only in (None, log) else _bystander(log)
        for log in progress.steps("Reading runs", logs)
    ]
    if not any(member.result for member in members):
        first = only or logs[0]
        parse_result(text.read_text(first), first)  # Raises the reason.
    scaling_factor = layout.scaling_factor(logs[0].parent)
    described = layout.described_nodes(logs[0].parent)
    shared = TrainingFacts(
        benchmark=None,
        result_set=_digest([repr(scaling_factor), *(member.digest for member in members)]),
        result_set_size=len(members),
        scaling_factor=scaling_factor,
        unfinished=tuple(member.path.name for member in members if member.unfinished),
    )
    return [
        _recording(member, member.result, members, shared, described)
        for member in members
        if member.result
    ]


def _member(path: Path, parse_power_logs: bool = True) -> _Member:
    content = text.read_text(path)
    parts = [text.stem(path), _digest([content])]
    try:
        result = parse_result(content, path)
    except UnfinishedRunError:
        return _Member(path, PowerFolder(), _digest(parts), True, None, {})
    folder = layout.power_folder(path)
    power = {}
    for device, file in progress.steps("Reading power logs", folder.files.items()):
        readings = text.read_text(file.path)
        parts += [device, _digest([readings])]
        if parse_power_logs:
            power[device] = parse_power(readings, file.path, device, _source(file.path, path))
    return _Member(path, folder, _digest(parts), False, result, power, content)


def _bystander(path: Path) -> _Member:
    """Another log of the set: it gives the set its identity, and its faults stop nothing."""
    try:
        return replace(_member(path, parse_power_logs=False), result=None, content="")
    except InputError:
        return _Member(path, PowerFolder(), text.stem(path), False, None, {})


def _recording(
    member: _Member,
    result: ResultLog,
    members: list[_Member],
    shared: TrainingFacts,
    described: tuple[int, str] | None,
) -> Recording:
    logged = (result.nodes, member.path.name) if result.nodes else None
    stated = max(filter(None, (logged, described)), default=None)
    roles = {device: file.role for device, file in member.folder.files.items()}
    official, findings = _official(member, result)
    findings += _extra_logs(member, stated)
    # With no power log in the whole set, the devices are for other files or for agents to name.
    if any(other.folder.files for other in members):
        for role in _PREFIXES:
            absent, remarks = _absent(member, members, role, stated if role == "node" else None)
            roles |= dict.fromkeys(absent, role)
            findings += remarks

    suite = structs.replace(
        shared,
        benchmark=result.benchmark,
        converged=result.converged,
        official=official,
        nodes=stated[0] if stated else None,
    )
    of_power = [finding for log in member.power.values() for finding in log.findings]
    run = Run(
        id=_digest([member.digest, repr(shared.scaling_factor)]),
        name=text.stem(member.path),
        devices=tuple(roles),
        phases=result.phases,
        system=_system(roles, member.power),
        facts=Facts(
            suite=suite,
            submitted=submission.submitted(member.path.parent),
            findings=(*result.findings, *of_power, *findings),
            log=AttachedLog(name=text.plain_name(member.path), text=member.content),
        ),
    )
    return Recording(run, [log.trace for log in member.power.values() if log.trace], roles)


def _system(roles: dict[str, Role], power: dict[str, PowerLog]) -> System:
    specs = []
    for device, role in roles.items():
        stated = None if role == "node" else role
        log = power.get(device)
        spec = log.spec(device, stated) if log else DeviceSpec(name=device, role=stated)
        if spec != DeviceSpec(name=device):
            specs.append(spec)
    return System(device=tuple(specs))


def _official(member: _Member, result: ResultLog) -> tuple[dict[str, OfficialShare], list[Finding]]:
    def undefined(reason: str, device: str | None = None) -> list[Finding]:
        message = f"MLPerf's arithmetic gives no energy for this run: {reason}."
        return [Finding("mlperf_undefined", "warning", message, device)]

    if member.power and not member.folder.devices("node"):
        return {}, undefined("it has no node's power log")
    shares = {}
    for device, file in member.folder.files.items():
        log, source = member.power[device], _source(file.path, member.path)
        if not file.conventional:
            return {}, undefined(f"{source} is not named node_*.txt or sw_*.txt", device)
        share = log.official(file.role, result.phases[0].windows[0])
        if share is None:
            return {}, undefined(f"{source} {log.measurement}", device)
        shares[device] = share
    return shares, []


def _extra_logs(member: _Member, stated: tuple[int, str] | None) -> Iterator[Finding]:
    for path in member.folder.skipped:
        message = (
            f"{_source(path, member.path)} holds power readings but was not counted. "
            "If it is another device's, name it node_<j>.txt or sw_<k>.txt."
        )
        yield Finding("mlperf_skipped_log", "warning", message)
    if stated and (count := len(member.folder.devices("node"))) > stated[0]:
        message = (
            f"This run has {count} node logs, but {stated[1]} gives the number of nodes as "
            f"{stated[0]}. All were counted; remove any that is a copy or a total."
        )
        yield Finding("mlperf_extra_log", "warning", message)


def _absent(
    member: _Member, members: list[_Member], role: Role, stated: tuple[int, str] | None
) -> tuple[list[str], list[Finding]]:
    """Names for the devices that took part but have no log."""
    own = member.folder.devices(role)
    fullest = max(members, key=lambda other: len(other.folder.devices(role)))
    known = fullest.folder.devices(role)
    wanted, witness = len(known), f"{text.stem(fullest.path)} has {len(known)}"
    if stated and stated[0] >= wanted:
        wanted, witness = stated[0], f"{stated[1]} gives the number of nodes as {stated[0]}"
    if len(own) >= wanted:
        return [], []
    if wanted > limits.NODES_PER_SET:
        raise InputError(f"{member.path}: {witness}, which is too many; correct that number")

    prefix = _PREFIXES[role]
    first = 1 if f"{prefix}_1" in known and f"{prefix}_0" not in known else 0
    taken = {*own, *known}
    invented = (name for i in itertools.count(first) if (name := f"{prefix}_{i}") not in taken)
    candidates = itertools.chain((name for name in known if name not in own), invented)
    absent = list(itertools.islice(candidates, wanted - len(own)))
    message = (
        f"power/{text.stem(member.path)} has logs for {len(own)} of {wanted} "
        f"{'nodes' if role == 'node' else 'switches'} ({witness}), so the energy leaves out "
        f"{nodeset.fold(absent)}. Add what is missing."
    )
    device = absent[0] if len(absent) == 1 else None
    return absent, [Finding("mlperf_missing_log", "error", message, device)]


def _source(path: Path, result_log: Path) -> str:
    return path.relative_to(result_log.parent).as_posix()


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:16]
