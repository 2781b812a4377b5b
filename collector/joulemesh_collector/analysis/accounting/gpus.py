"""Which GPUs are a run's own, and what the others on its nodes were doing."""

import re
from collections.abc import Collection, Iterator, Sequence

from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.meters import Meter, part_name
from joulemesh_collector.model.finding import Finding
from joulemesh_proto.channels import POWER_LIMIT, UTILIZATION, Channel
from joulemesh_proto.gpu_lists import MIG, MIG_SIZES, UNKNOWN, by_node, index_meant, is_named

_BUSY_UTILIZATION = 0.1
_BUSY_SHARE_OF_LIMIT = 0.4
_BUSY_W = 150.0
"""For a GPU that tells neither its utilization nor its limit. No idle GPU draws as much."""
_NOTABLE_USE = 0.05
"""Of the time in which the run's own GPUs were in use."""
_NOTABLE_ENERGY = 0.5
"""Of the energy of the run's busiest GPU, where nothing tells the utilization."""
_MOST_SLICES = 8
_PROFILE = re.compile(r"/(?:(\d)g.*|\d+-\d-(\d))")
"""DRA's names tell the size, as `3g40gb-9-0` or, in the driver's 25.8, last in `9-0-4`."""


def _gpus(account: Account) -> list[Meter]:
    return [meter for meter in account.parts.values() if meter.channel.boundary == "gpu"]


def slices_named(gpu: Channel, wanted: Sequence[str]) -> float:
    """1 if they name the GPU, or else a fraction by the sizes of the MIG slices that they name."""
    named = {each.lower() for each in wanted if is_named(gpu, each)}
    if not all(each.startswith("mig-") for each in named):
        return 1.0
    return min(1.0, sum(_slice_size(gpu, each) for each in named) / _MOST_SLICES)


def _slice_size(gpu: Channel, name: str) -> int:
    """1 where nothing tells, as on GKE, whose slices of one node are all alike."""
    if profile := _PROFILE.search(name):
        return int(profile[1] or profile[2]) or 1
    uuids, sizes = ((gpu.label(key) or "").lower().split(",") for key in (MIG, MIG_SIZES))
    told = (size for uuid, size in zip(uuids, sizes, strict=False) if uuid.startswith(name))
    return next((int(size) for size in told if re.fullmatch("[1-8]", size)), 1)


def own(account: Account, wanted: Sequence[str]) -> list[Meter]:
    """As parts of the account, and so over all of its time."""
    return [account.parts[meter.part] for meter in while_held(account, wanted)]


def while_held(account: Account, wanted: Sequence[str]) -> list[Meter]:
    """The run's own GPUs, each over the time in which it had them."""
    return account.held.own if account.held else named(account, wanted)


def on(account: Account, wanted: Sequence[str]) -> list[str]:
    by_device = by_node(tuple(wanted))
    return [*by_device.get("", ()), *by_device.get(account.device.name, ())]


def named(account: Account, wanted: Sequence[str]) -> list[Meter]:
    wanted = on(account, wanted)
    read = _gpus(account) if wanted else []
    return [gpu for gpu in read if any(is_named(gpu.channel, w) for w in wanted)]


def sighted(account: Account, wanted: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each of the wanted that names a GPU of the device, and whether that GPU was read."""
    known = [channel for channel in account.device.channels if channel.boundary == "gpu"]
    read = [gpu.channel for gpu in _gpus(account)]
    for device in "", account.device.name:
        for gpu in by_node(tuple(wanted)).get(device, ()):
            if (was_read := _among(read, gpu)) or _among(known, gpu):
                yield f"{gpu}@{device}" if device else gpu, was_read


def _unmatched(accounts: Sequence[Account], wanted: Sequence[str]) -> list[str]:
    """Those that name no GPU that was read, or on any one node a GPU that was not."""
    seen = {each for account in accounts if wanted for each in sighted(account, wanted)}
    return [gpu for gpu in wanted if (gpu, True) not in seen or (gpu, False) in seen]


def _among(channels: Sequence[Channel], wanted: str) -> bool:
    return any(is_named(channel, wanted) for channel in channels)


def own_j(accounts: Sequence[Account], wanted: Sequence[str]) -> float | None:
    """None if the run names no GPU, or one that was not read."""
    held = [account.held for account in accounts if account.held]
    unknown = any(each.unknown for each in held) if held else _unmatched(accounts, wanted)
    joules = [gpu.energy_j for account in accounts for gpu in while_held(account, wanted)]
    return sum(joules) if joules and not unknown else None


def of_run(accounts: Sequence[Account], wanted: Sequence[str]) -> Iterator[Finding]:
    if UNKNOWN in wanted:
        message = (
            "It is not known which GPUs the job held, so their energy is not attributed to it. It"
            " ended before Slurm was asked, had MIG slices or shards, or cgroups hid them."
        )
        yield Finding("unknown_gpu", "warning", message)
    elif missing := _unmatched(accounts, wanted):
        message = (
            f"No readings of the run's GPU {', '.join(missing)}, so its own GPUs' energy is unknown."
            " `joulemesh sensors` lists the GPUs; --gpus names the run's."
        )
        yield Finding("unknown_gpu", "warning", message)


def of_device(account: Account, wanted: Sequence[str]) -> Iterator[Finding]:
    held = account.held
    if UNKNOWN in wanted or (not wanted and (held is None or held.unknown)):
        return
    mine, name = own(account, wanted), account.device.name
    others = [gpu for gpu in _gpus(account) if gpu not in mine]
    if held and held.neighbours:
        others = []  # The finding on those pods says it.
    if busy := [gpu for gpu in others if _busy(gpu, account)]:
        message = (
            f"Other GPUs of {name} were busy ({', '.join(part_name(g.channel) for g in busy)}:"
            f" {sum(gpu.energy_j for gpu in busy):,.0f} J), so the total holds other people's"
            " work. Use the run's attributed energy, or that of its own GPUs."
        )
        yield Finding("shared_node", "warning", message, name)
    if any(gpu.channel.label(MIG) for gpu in mine):
        message = "A GPU's MIG slices share one meter, so the run is given the whole GPU's energy."
        yield Finding("mig_slice", "warning", message, name)
    if mine and others and (doubt := _order_in_doubt(_gpus(account), on(account, wanted))):
        yield Finding("gpu_order", "warning", f"{name} {doubt}", name)


def _order_in_doubt(read: Sequence[Meter], wanted: Sequence[str]) -> str:
    channels = [gpu.channel for gpu in read]
    if len({each.label("model") for each in channels}) > 1 and any(map(str.isdecimal, wanted)):
        return (
            "has GPUs of several models, which CUDA may number otherwise than the driver does."
            " Set CUDA_DEVICE_ORDER=PCI_BUS_ID for `joulemesh run`, or name the GPUs by UUID."
        )
    files = [name for name in wanted if "nvidia" in name]
    if any(index_meant(f, c) for f in files for c in channels if c.part.startswith("GPU-")):
        return (
            f"does not tell which GPU is {files[0]}, so that number was taken for an index, which"
            " may be another GPU's. Read its GPUs with the nvml source, or name them by UUID."
        )
    return ""


def worked_by_others(account: Account, wanted: Sequence[str]) -> list[str]:
    """The parts of the GPUs that are not the run's, and may have done a notable part of the work."""
    mine = own(account, wanted)
    read = {gpu.part: gpu for gpu in _gpus(account)}
    known = {c.part for c in account.device.channels if c.boundary == "gpu" and c.meters_energy}
    others = [gpu for gpu in read.values() if gpu not in mine]
    return sorted(known - read.keys() - account.parts.keys()) + [
        gpu.part for gpu in others if _busy(gpu, account) or _rivals(gpu, mine, account)
    ]


def _rivals(gpu: Meter, mine: Collection[Meter], account: Account) -> bool:
    """Where the run's own GPUs had little to do, one that is not busy may still have done as much."""
    used_s = _used_s(gpu, account)
    own_s = [s for each in mine if (s := _used_s(each, account)) is not None]
    if used_s is not None and own_s:
        return used_s > _NOTABLE_USE * sum(own_s)
    return bool(mine) and gpu.energy_j > _NOTABLE_ENERGY * max(each.energy_j for each in mine)


def _used_s(gpu: Meter, account: Account) -> float | None:
    for series in account.device.series:
        about_it = series.channel.quantity == UTILIZATION and series.channel.part == gpu.part
        if about_it and (used := series.integrate(account.spans)):
            return used.amount
    return None


def covered(account: Account, listed: Sequence[str]) -> set[str] | None:
    """The parts of those GPUs. None if one of them was not read."""
    each = [named(account, [gpu]) for gpu in listed]
    return {gpu.part for found in each for gpu in found} if all(each) else None


def power_limits_w(account: Account) -> dict[str, float]:
    """Each GPU's mean, by part. A channel's label may be of another time than the run's."""
    limits = (each for each in account.device.series if each.channel.quantity == POWER_LIMIT)
    return {
        series.channel.part: float(round(integral.measured / integral.measured_s))
        for series in limits
        if (integral := series.integrate(account.spans)) and integral.measured_s
    }


def _busy(gpu: Meter, account: Account) -> bool:
    if not gpu.duration_s:
        return False
    mean_w = gpu.energy_j / gpu.duration_s
    limit = gpu.channel.label("power_limit_w")
    if (used_s := _used_s(gpu, account)) is not None:
        if used_s > _BUSY_UTILIZATION * gpu.duration_s:
            return True
        if limit is None:
            return False
    return mean_w > (_BUSY_SHARE_OF_LIMIT * float(limit) if limit else _BUSY_W)
