"""Energy, power, utilization and throttling of NVIDIA GPUs, through NVML."""

import _ctypes
import contextlib
import math
import threading
import time
from collections import defaultdict
from functools import cached_property, partial

import pynvml

from joulemesh_agent.sources import pci
from joulemesh_agent.sources.base import (
    AbsentError,
    Sample,
    Seconds,
    Source,
    SourceError,
    UnreadableError,
)
from joulemesh_agent.sources.freshness import Freshness
from joulemesh_agent.sources.local_log import unforeseen
from joulemesh_agent.sources.nvml_gpu import Gpu, describe
from joulemesh_agent.sources.nvml_guard import Guard, HungError
from joulemesh_agent.sources.nvml_layout import Layout, Tap
from joulemesh_agent.sources.sysfs import SysfsConfig
from joulemesh_proto.channels import ENERGY, POWER, Channel

# A read is stamped at its middle, or at its end if it had to open the source. After a longer scan
# than this, the middle is too far from the moment at which the counters would be read.
_MAX_DELAY_S = 0.25
# The driver refreshes its values every 100 ms, and no powered GPU draws nothing.
_FROZEN_S = 0.5
# A GPU that hung is left alone for this many times `hang_s`, which bounds its cost to the others.
_REST = 10

_ABSENT = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver here (libnvidia-ml.so.1 was not found)",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
}
_ADVICE = {
    pynvml.NVML_ERROR_NO_PERMISSION: "give this user or container access to /dev/nvidia*",
    pynvml.NVML_ERROR_GPU_IS_LOST: "look for an Xid error in the kernel log",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "reboot, or reload the NVIDIA kernel modules",
}
_SHOW_THEM = (
    "A container must be given the driver and /dev/nvidia*: in Kubernetes, use the chart's values"
    " file for the GPU Operator or GKE"
)
_LOADING = threading.Lock()


class NvmlConfig(SysfsConfig, kw_only=True, frozen=True):
    counter_interval_s: Seconds = 1.0
    """All but power is read this often, and at a run's edges: a counter costs 3 ms of CPU."""
    hang_s: Seconds = 0.5
    """A GPU that takes longer over a call is set aside, and the others are read without it."""
    rescan_s: Seconds = 30.0
    """How often to look for new GPUs, MIG devices and power limits."""


class NvmlSource(Source[NvmlConfig]):
    Config = NvmlConfig

    def __init__(self, config: NvmlConfig, node: str) -> None:
        super().__init__(config, node)
        self._guard = Guard(rest_s=_REST * config.hang_s)
        self._layout = Layout(self.device)
        self._open = False
        self._gpus: dict[str, Gpu] = {}
        """Every GPU seen so far. One that is gone keeps its channels, so that it is missed."""
        self._blank: dict[Channel, float | None] = {}
        self._cheap: list[Tap] = []
        self._dear: list[Tap] = []
        self._scanned = self._counted = -math.inf
        self._counters: dict[str, Freshness] = defaultdict(lambda: Freshness(_FROZEN_S))
        self._scan_faults: list[str] = []
        self._faults: dict[tuple[str, str], str] = {}

    def read(self, *, edge: bool) -> Sample:
        began = time.monotonic()
        stale = not edge and began - self._scanned >= self.config.rescan_s
        opening = not self._open
        if self._guard.forgive() or stale or opening:
            self._scan()
        prompt = opening or time.monotonic() - began < _MAX_DELAY_S
        counting = prompt and (edge or self._counters_due(began))
        asked = time.monotonic()
        sample = self._collect(self._cheap + self._dear if counting else self._cheap)
        if self._layout.weigh(sample, asked, time.monotonic()):
            self._tap()
        if counting:
            self._counted = began
        faults = "; ".join(dict.fromkeys([*self._scan_faults, *self._faults.values()]))
        if not self._works():
            # Handles do not outlive a driver, so the next read starts afresh.
            self._shut_down()
            raise self._unreadable(faults)
        self.problem = faults
        return sample

    def close(self) -> None:
        self._shut_down()
        self._guard.close()

    def _shut_down(self) -> None:
        self._scanned = -math.inf
        # nvmlShutdown would wait for a hung call, or free what that call is using.
        if self._open and not self._guard.in_flight:
            self._open = False
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _counters_due(self, now: float) -> bool:
        every, tick = self.config.counter_interval_s, self.config.interval_s
        return tick >= every or now - self._counted >= every - tick / 2

    def _works(self) -> bool:
        return any(
            tap.channel.meters_energy and (tap.gpu.uuid, tap.channel.name) not in self._faults
            for tap in (*self._cheap, *self._dear)
        )

    def _start(self) -> None:
        try:
            _initialize()
        except pynvml.NVMLError as error:
            if error.value in _ABSENT:
                raise self._nothing(_ABSENT[error.value]) from None
            raise self._unreadable(f"NVML did not start: {_explain(error)}") from None
        self._open = True
        # The handles of an earlier start must not be used.
        self._gpus = {uuid: gpu._replace(handle=None) for uuid, gpu in self._gpus.items()}

    def _nothing(self, message: str) -> SourceError:
        """Having no GPU is no fault, but seeing none of those that are there is."""
        if self._gpus:
            return self._unreadable(message)
        return (
            self._unreadable(f"{message}. {_SHOW_THEM}") if self._on_bus else AbsentError(message)
        )

    def _unreadable(self, message: str) -> SourceError:
        if self._gpus or self._on_bus:
            return UnreadableError(f"its NVIDIA GPUs can't be read: {message}")
        return SourceError(message)

    @cached_property
    def _on_bus(self) -> bool:
        """The bus shows GPUs with no driver, and also to a container that was given none."""
        return pci.NVIDIA in (pci.accelerators(self.config.sys_root) or {}).values()

    def _scan(self) -> None:
        limit_s = self.config.hang_s
        if not self._open:
            self._start()
            # Without persistence mode, the first call on a GPU has to wake it.
            limit_s = max(limit_s, self.config.timeout_s / 2)
        [count] = self._guard.run([("count", pynvml.nvmlDeviceGetCount)], limit_s)
        if isinstance(count, Exception):
            self._shut_down()
            raise self._unreadable(f"NVML did not list its GPUs: {_explain(count)}")
        if not count:
            self._shut_down()
            raise self._nothing("the NVIDIA driver sees no GPU")
        jobs = [(index, partial(describe, index, self._gpus)) for index in range(count)]
        self._adopt(self._guard.run(jobs, limit_s))
        self._scanned = time.monotonic()

    def _adopt(self, answers: list[Gpu | Exception]) -> None:
        found = {gpu.position: gpu for gpu in answers if isinstance(gpu, Gpu)}
        for uuid, gpu in self._gpus.items():
            if gpu.position in found or gpu.position >= len(answers):
                self._gpus[uuid] = gpu._replace(handle=None, position=-1)
        self._gpus |= {gpu.uuid: gpu for gpu in found.values()}

        self._tap()
        live = (*self._cheap, *self._dear)
        metered = {tap.gpu.uuid for tap in live if tap.channel.meters_energy}
        known = {gpu.position for gpu in self._gpus.values() if gpu.uuid in metered}
        self._scan_faults = [
            f"GPU {index}: {_explain(answer)}"
            for index, answer in enumerate(answers)
            if isinstance(answer, Exception)
            and index not in known
            # A job's cgroup may keep it from the GPUs of other jobs.
            and not (found and isinstance(answer, pynvml.NVMLError_NoPermission))
        ]
        for gpu in self._gpus.values():
            if gpu.uuid not in metered:
                gone = gpu.handle is None
                why = "the driver no longer offers it" if gone else "it reports no power or energy"
                self._scan_faults.append(self._blame(gpu, why))

    def _tap(self) -> None:
        taps = self._layout.taps(list(self._gpus.values()))
        self._blank = dict.fromkeys(tap.channel for tap in taps)
        live = [tap for tap in taps if tap.gpu.handle is not None]
        self._cheap = [tap for tap in live if tap.channel.quantity == POWER]
        self._dear = [tap for tap in live if tap.channel.quantity != POWER]
        keys = {(tap.gpu.uuid, tap.channel.name) for tap in live}
        self._faults = {key: fault for key, fault in self._faults.items() if key in keys}

    def _collect(self, taps: list[Tap]) -> dict[Channel, float | None]:
        hangs = self._guard.hangs
        jobs = [(tap.gpu.position, partial(tap.call, tap.gpu.handle)) for tap in taps]
        answers = self._guard.run(jobs, self.config.hang_s)
        sample = self._blank.copy()
        for tap, answer in zip(taps, answers, strict=True):
            channel = tap.channel
            if fault := self._judge(channel, answer):
                if channel.meters_energy:
                    self._faults[tap.gpu.uuid, channel.name] = self._blame(tap.gpu, fault)
                continue
            self._faults.pop((tap.gpu.uuid, channel.name), None)
            # Waiting for a hung call moves the stamp away from every counter of this read.
            mistimed = channel.quantity == ENERGY and self._guard.hangs != hangs
            if sample[channel] is None and not mistimed:
                sample[channel] = answer
        return sample

    def _judge(self, channel: Channel, answer: float | Exception | None) -> str:
        """What is wrong with an answer, if anything."""
        if isinstance(answer, Exception):
            return _explain(answer)
        if answer is None:
            return f"its {channel.quantity} reads 0 or is out of range"
        if channel.quantity == ENERGY and self._counters[channel.name].is_stale(answer, 0):
            return "its energy counter stands still"
        return ""

    def _blame(self, gpu: Gpu, fault: str) -> str:
        return f"{self._layout.name(gpu)} ({gpu.uuid}): {fault}"


def _initialize() -> None:
    with _LOADING:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError_LibRmVersionMismatch:
            # After a driver upgrade the loaded library is the old one, and pynvml would keep it.
            library, pynvml.nvmlLib = pynvml.nvmlLib, None
            pynvml._nvmlGetFunctionPointer_cache.clear()
            _ctypes.dlclose(library._handle)
            raise


def _explain(error: Exception) -> str:
    if isinstance(error, HungError):
        return "a call to the driver hung (look for an Xid error in the kernel log)"
    if isinstance(error, pynvml.NVMLError) and error.value in _ADVICE:
        return f"{str(error).rstrip('.')} ({_ADVICE[error.value]})"
    return str(error) if isinstance(error, pynvml.NVMLError) else unforeseen("NVML", error)
