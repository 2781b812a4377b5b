"""Turns AMD GPUs into channels in one way, whether hwmon or amdsmi reads them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

from joulemesh_agent.sources import pci
from joulemesh_agent.sources.base import Sample, SourceError, limit_label
from joulemesh_agent.sources.sysfs import entries, peek
from joulemesh_proto import gpu_lists
from joulemesh_proto.channels import ENERGY, POWER, POWER_LIMIT, Channel, Kind

# MI250 and MI250X: the first die reports the whole card, and the second reports 0.
_TWO_DIES = ("0x7408", "0x740c")
# The MI300A is the one APU without a northbridge voltage.
_MI300A = "0x74a0"
_MAX_W = 10_000
_MAX_J = 1e13
_LEAST_W = 5.0
# Sampled power can overstate a bursty load severalfold. An MI100's counter is off by far more.
_LEAST_SHARE = 0.2
_VERDICT_S = 0.5
_DRIVER_AGE_S = 10.0


class Gpu(NamedTuple):
    address: str
    ordinal: int | None
    boundary: str
    two_dies: bool
    integrated: bool
    """The graphics of a desktop's or laptop's processor."""
    aliases: str = ""


class Probe(NamedTuple):
    """How one source reads one GPU. Each call may raise `SourceError`."""

    gpu: Gpu
    kind: Kind
    watts: Callable[[], float] | None
    joules: Callable[[], float] | None
    limit_w: float | None = None
    """The highest that its power limit can be set to."""
    cap_w: Callable[[], float] | None = None
    """The limit as it is set."""


def describe(sys_root: str, folders: Mapping[str, str]) -> list[Gpu]:
    """The GPUs whose devices are in `folders`, by PCI address."""
    models = {address: peek(f"{folder}/device") for address, folder in folders.items()}
    integrated = {address for address, folder in folders.items() if _has_northbridge(folder)}
    apus = integrated | {address for address, model in models.items() if model == _MI300A}
    cards = pci.accelerators(sys_root) or {}
    # A report takes every GPU to lie in a module, so beside a card an APU is just the CPU.
    apu_boundary = "cpu" if {*cards, *folders} - apus else "module"
    runtime = runtime_gpus(sys_root)
    order = [each.address for each in runtime]
    order += sorted(set(folders).difference(order))
    # Beside NVIDIA GPUs, a run's indices are CUDA's.
    indexed = pci.NVIDIA not in cards.values()
    return [
        Gpu(
            address,
            order.index(address) if indexed else None,
            apu_boundary if address in apus else "gpu",
            models[address] in _TWO_DIES,
            address in integrated,
            gpu_lists.aliases(
                f"pci{sorted(folders).index(address)}" if indexed else None,
                *filter(gpu_lists.ONE_GPU.fullmatch, entries(f"{folders[address]}/drm")),
                *(n for each in runtime if each.address == address for n in (each.file, each.uuid)),
            ),
        )
        for address in sorted(folders, key=order.index)
    ]


def _has_northbridge(folder: str) -> bool:
    chips = entries(f"{folder}/hwmon")
    return any(peek(f"{folder}/hwmon/{chip}/in1_label") == "vddnb" for chip in chips)


class RuntimeGpu(NamedTuple):
    """A GPU, or a partition of one, as ROCm knows it. A name that it lacks is empty."""

    address: str
    file: str
    uuid: str


def runtime_gpus(sys_root: str) -> list[RuntimeGpu]:
    """In ROCm's order, which need not be that of the bus."""
    folder, found = f"{sys_root}/class/kfd/kfd/topology/nodes", []
    for node in entries(folder):
        text = peek(f"{folder}/{node}/properties")
        facts = {key: int(n) for key, n in re.findall(r"^(\w+) (\d{1,20})$", text, re.MULTILINE)}
        if facts.get("simd_count"):
            bus, slot = divmod(facts.get("location_id", 0) >> 3, 32)
            minor, unique = facts.get("drm_render_minor"), facts.get("unique_id")
            found.append(
                RuntimeGpu(
                    f"{facts.get('domain', 0):04x}:{bus:02x}:{slot:02x}.0",
                    f"renderD{minor}" if minor else "",
                    f"GPU-{unique:016x}" if unique else "",
                )
            )
    return found


class CounterCheck:
    """Lets through only those readings of an energy counter that the GPU's power bears out."""

    def __init__(self) -> None:
        self._passed: tuple[float, float, float] | None = None
        """The time, joules and watts of the reading that the next is compared with."""
        self._broken = False

    def read(self, counter: Callable[[], float], watts: float | None) -> float | None:
        # A read that fails, as on a sleeping GPU, leaves nothing to compare the next with.
        passed, self._passed = self._passed, None
        began, watts = monotonic(), watts or _LEAST_W
        joules = _plausible(counter(), _MAX_J, ENERGY)
        if not self._broken:
            self._passed = monotonic(), joules, watts
            if passed is None or joules < passed[1]:
                return joules if joules >= watts * _DRIVER_AGE_S else None
            then, joules_then, watts_then = passed
            if joules - joules_then > _LEAST_SHARE * min(watts, watts_then) * (began - then):
                return joules
            self._passed = passed
            if began - then < _VERDICT_S:
                return None
        # For good: were it to resume, what it missed would pass as a measured lull.
        self._broken = True
        raise SourceError("its energy counter stands still or counts far too little")


class GpuMeters:
    """Gives out names for good, so that no counter continues under another GPU's name."""

    def __init__(self, device: str, prefix: str, meter: str) -> None:
        self._prefix = prefix
        self._channel = partial(Channel, device=device, meter=meter)
        self._numbers: dict[str, int] = {}
        self._checks: dict[str, CounterCheck] = defaultdict(CounterCheck)
        self._answered: set[str] = set()
        self._taps: list[tuple[Probe, Channel, Channel, Channel]] = []

    def adopt(self, probes: Sequence[Probe]) -> None:
        self._taps = [(probe, *self._channels(probe, n)) for n, probe in enumerate(probes)]

    def sample(self, faults: list[str]) -> Sample:
        sample: dict[Channel, float | None] = {}
        quiet: list[str] = []
        cards = 0
        for probe, counter, power, cap in self._taps:
            gpu = probe.gpu
            joules, watts, troubles = self._read(probe)
            blamed = [f"{counter.name} ({gpu.address}): {trouble}" for trouble in troubles]
            if gpu.two_dies and gpu.address not in self._answered:
                quiet += blamed[:1]
                continue
            cards += gpu.two_dies
            faults += blamed
            if probe.joules:
                sample[counter] = joules
            if probe.watts:
                sample[power] = watts
            if probe.cap_w:
                sample[cap] = None
                # It is only context: no fault of its own, and no sign that the GPU is metered.
                with suppress(SourceError):
                    if watts or joules:
                        sample[cap] = _plausible(probe.cap_w(), _MAX_W, POWER)
        # Each card that answers accounts for one die that does not.
        if len(quiet) > cards:
            faults += quiet
        return sample

    def _read(self, probe: Probe) -> tuple[float | None, float | None, list[str]]:
        address, joules, watts, troubles = probe.gpu.address, None, None, []
        try:
            watts = _plausible(probe.watts(), _MAX_W, POWER) if probe.watts else None
        except SourceError as error:
            troubles.append(str(error))
        try:
            if probe.joules:
                joules = self._checks[address].read(probe.joules, watts)
        except SourceError as error:
            troubles.append(str(error))
        if watts or joules:
            self._answered.add(address)
        elif not troubles:
            troubles.append("it gives no power or energy")
        return joules, watts, troubles

    def _channels(self, probe: Probe, position: int) -> tuple[Channel, Channel, Channel]:
        gpu = probe.gpu
        if gpu.address not in self._numbers:
            free = itertools.count(gpu.ordinal or position)
            self._numbers[gpu.address] = next(n for n in free if n not in self._numbers.values())
        name = f"{self._prefix}{self._numbers[gpu.address]}"
        index = "" if gpu.ordinal is None else str(gpu.ordinal)
        names = {"index": index, "uuid": gpu.address, gpu_lists.ALIASES: gpu.aliases}
        labels = tuple((key, value) for key, value in names.items() if value)
        # An integrated GPU's sensor covers the whole processor, which its limit does not.
        limit = limit_label(None if gpu.integrated else probe.limit_w)
        channel = partial(self._channel, boundary=gpu.boundary, part=gpu.address, labels=labels)
        power_name = f"{name}.power" if probe.joules else name
        return (
            channel(name=name, quantity=ENERGY, kind="counter"),
            channel(name=power_name, quantity=POWER, kind=probe.kind, labels=(*labels, *limit)),
            channel(name=f"{name}.power_limit", quantity=POWER_LIMIT, kind="instant"),
        )


def _plausible(value: float, limit: float, quantity: str) -> float:
    if not 0 < value < limit:
        raise SourceError(f"its {quantity} reads {value:g}, which is no reading")
    return value
