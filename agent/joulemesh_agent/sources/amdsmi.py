"""Energy and power of AMD GPUs, through the amdsmi package."""

import contextlib
import importlib
import re
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from joulemesh_agent.sources.amd_gpus import Gpu, GpuMeters, Probe, describe
from joulemesh_agent.sources.backoff import Backoff
from joulemesh_agent.sources.base import AbsentError, Sample, SourceError
from joulemesh_agent.sources.local_log import unforeseen
from joulemesh_agent.sources.sysfs import SysfsConfig, SysfsSource, entries
from joulemesh_proto.channels import Kind

_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_NOT_SUPPORTED = 2
_NO_PERMISSION = 10
_ALL_ONES = (2**16 - 1, 2**32 - 1, 2**64 - 1)
_POWER_KEYS: dict[str, Kind] = {"current_socket_power": "instant", "average_socket_power": "mean"}
_IMPORT_AGAIN_S = 30.0


class _UnsupportedError(SourceError):
    """The GPU, or the virtual machine, does not offer this value."""


class AmdsmiSource(SysfsSource):
    def __init__(self, config: SysfsConfig, node: str) -> None:
        super().__init__(config, node)
        self._gpus = GpuMeters(self.device, "amdgpu", "amdsmi")
        self._smi: Any = None
        """The package, while its library is initialized."""
        self._no_package = Backoff(_IMPORT_AGAIN_S, _IMPORT_AGAIN_S)

    def close(self) -> None:
        super().close()
        smi, self._smi = self._smi, None
        if smi is not None:
            with contextlib.suppress(SourceError):
                _call(smi.amdsmi_shut_down)

    def _scan_if_due(self, edge: bool) -> None:
        # The library lists its GPUs once, and is too slow to restart while it works.
        if self._smi is None:
            self._scan()

    def _scan(self) -> None:
        driver = f"{self.config.sys_root}/bus/pci/drivers/amdgpu"
        folders = {name: f"{driver}/{name}" for name in entries(driver) if _ADDRESS.fullmatch(name)}
        if not folders:
            raise AbsentError("no GPU uses the amdgpu driver")
        gpus = describe(self.config.sys_root, folders)
        smi = self._package(needed=not all(gpu.integrated for gpu in gpus))
        _call(smi.amdsmi_init)
        self._smi = smi
        handles: dict[str, Any] = {}
        # The partitions of a GPU repeat its address, or have one that is not on the bus.
        for handle in _call(smi.amdsmi_get_processor_handles):
            handles.setdefault(_call(smi.amdsmi_get_gpu_device_bdf, handle), handle)
        probes = [self._probe(gpu, handles[gpu.address]) for gpu in gpus if gpu.address in handles]
        if not probes:
            raise SourceError("amdsmi sees none of the AMD GPUs; allow access to /dev/dri/render*")
        self._gpus.adopt(probes)

    def _sample(self) -> Sample:
        return self._gpus.sample(self._faults)

    def _package(self, *, needed: bool) -> Any:
        if not self._no_package.waiting:
            try:
                with contextlib.redirect_stdout(_OtherThreadsOutput()):
                    return importlib.import_module("amdsmi")
            except ModuleNotFoundError:
                message = "AMD GPUs need the amdsmi package: pip install 'joulemesh[amdsmi]'"
            except Exception as error:
                message = (
                    f"amdsmi cannot load ROCm's libamd_smi.so: {unforeseen('amdsmi', error)};"
                    " set ROCM_PATH, or install the amdsmi of this ROCm version"
                )
            self._no_package.start(message)
        raise (SourceError if needed else AbsentError)(self._no_package.reason)

    def _probe(self, gpu: Gpu, handle: Any) -> Probe:
        """Any failure but "not supported" may pass, so such a value keeps its channel."""
        joules: Callable[[], float] | None = partial(self._joules, handle)
        try:
            self._joules(handle)
        except SourceError as error:
            joules = None if isinstance(error, _UnsupportedError) else joules
        try:
            info = _call(self._smi.amdsmi_get_power_info, handle)
        except _UnsupportedError:
            return Probe(gpu, "mean", None, joules)
        except SourceError:
            info = {}
        key = next((key for key in _POWER_KEYS if _number(info.get(key))), None)
        keys = [key] if key else [*_POWER_KEYS]
        cap_w = partial(self._cap_w, handle, "power_cap")
        return Probe(
            gpu,
            _POWER_KEYS[keys[-1]],
            partial(self._watts, handle, keys),
            joules,
            self._cap_w(handle, "max_power_cap"),
            cap_w if cap_w() else None,
        )

    def _cap_w(self, handle: Any, key: str) -> float:
        """0 if it is not known."""
        try:
            caps = _call(self._smi.amdsmi_get_power_cap_info, handle)
        except (SourceError, AttributeError):
            return 0
        return _number(caps.get(key)) / 1e6

    def _watts(self, handle: Any, keys: list[str]) -> float:
        info = _call(self._smi.amdsmi_get_power_info, handle)
        for key in keys:
            if watts := _number(info.get(key)):
                return watts
        raise SourceError(f"its power reads {info.get(keys[-1])}")

    def _joules(self, handle: Any) -> float:
        count = _call(self._smi.amdsmi_get_energy_count, handle)
        # Before ROCm 6.2.1 the accumulator's key was `power`.
        steps = count.get("energy_accumulator", count.get("power"))
        if steps == "N/A" or steps in _ALL_ONES[1:]:
            raise _UnsupportedError("its energy reads N/A")
        return float(steps) * _number(count.get("counter_resolution")) / 1e6


def _number(value: object) -> float:
    """0 for "N/A", and for the all-ones values that the package fails to turn into it."""
    return value if isinstance(value, int | float) and value not in _ALL_ONES else 0


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        code = getattr(error, "err_code", None)
        status = getattr(error, "err_info", None) or unforeseen("amdsmi", error)
        message = f"amdsmi: {' '.join(str(status).split())}"
        if code == _NO_PERMISSION:
            message += "; add this user to the render and video groups"
        raise (_UnsupportedError if code == _NOT_SUPPORTED else SourceError)(message) from None


class _OtherThreadsOutput:
    """Standard output, less what this thread prints. amdsmi complains there, amid our JSON."""

    def __init__(self) -> None:
        self._stream, self._muted = sys.stdout, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._muted else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
