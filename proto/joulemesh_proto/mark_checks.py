"""What a mark's plain fields may hold. Agents and collectors hold to the same rule."""

from collections.abc import Mapping

from joulemesh_proto import labels, limits
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1.marks_pb2 import Mark, RunOpened


def check_fields(mark: Mark) -> None:
    if max(len(mark.nodes.nodes), len(mark.more_gpus.gpus)) > limits.NODES_PER_SET:
        raise InputError(f"a mark may name up to {limits.NODES_PER_SET:,} nodes or GPUs")
    if not 0 <= mark.alive.next_s <= 86400:
        raise InputError("the next sign of life must be due within a day")
    if mark.HasField("opened"):
        _check_opening(mark.opened)
    names = [mark.run_id, *mark.nodes.nodes, *mark.more_gpus.gpus]
    names += [mark.phase.name] if mark.HasField("phase") else []
    names += [mark.relay.id, mark.relay.node] if mark.HasField("relay") else []
    names += [mark.lost.reason] if mark.HasField("lost") else []
    names += [mark.pod.uid, mark.pod.node] if mark.HasField("pod") else []
    names += [mark.closed.exception] if mark.closed.exception else []
    check_names(*names)
    check_work(mark.work.amounts)
    check_work(mark.work.withdrawn)


def check_names(*names: str) -> None:
    for name in names:
        if not 0 < len(name) <= limits.NAME_LENGTH:
            raise InputError(
                f"a name must have 1 to {limits.NAME_LENGTH} characters: {name[:60]!r}"
            )


def check_work(amounts: Mapping[str, float]) -> None:
    check_names(*amounts)
    for unit, amount in amounts.items():
        if not limits.in_range(amount):
            raise InputError(
                f"the work {unit}={amount} is not an amount of zero or more, or is out of range"
            )


def _check_opening(opened: RunOpened) -> None:
    if max(len(opened.devices), len(opened.gpus)) > limits.NODES_PER_SET:
        raise InputError(f"a run may have up to {limits.NODES_PER_SET:,} devices or GPUs")
    labels.check(opened.labels)
    check_names(opened.name, *opened.devices, *opened.gpus)
    devices = set(opened.devices)
    for node, fraction in opened.cpus.items():
        if node not in devices or not 0 < fraction <= 1:
            raise InputError(
                f"a run holds more than 0 and up to 1 of the CPUs of its own nodes, not {fraction}"
                f" of {node[:60]!r}"
            )
