"""Asks NVML about one GPU: what it is, which readings it offers, and their values."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pynvml

from joulemesh_proto import gpu_lists
from joulemesh_proto.channels import POWER_LIMIT, THROTTLE, UTILIZATION, Kind
from joulemesh_proto.nvidia import SUPERCHIP, throttle_bits

Call = Callable[[Any], float | None]
"""Reads one value of the GPU whose handle it is given."""

_AVERAGE, _INSTANT = 185, 186
_GPU_SCOPE, _MODULE_SCOPE = 0, 1
_AMPERE, _HOPPER, _UNKNOWN_ARCHITECTURE = 7, 9, 0xFFFFFFFF
# The member of nvmlValue_t for each nvmlValueType_t.
_MEMBERS = dict(enumerate(("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")))
# Larger values are error codes in disguise, such as all ones.
_MAX_MILLIWATTS = 1e8
_MAX_MILLIJOULES = 1 << 62
_NEVER_WORKS = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)
_GA100 = re.compile(r"\bA(100|800|30)X?\b")


class PowerCall(NamedTuple):
    """One way to ask for power."""

    field: tuple[int, int] | None
    """A field id and its scope. None stands for nvmlDeviceGetPowerUsage."""
    kind: Kind
    window_s: float = 0.0

    def watts(self, handle: Any) -> float | None:
        if self.field is None:
            milliwatts = pynvml.nvmlDeviceGetPowerUsage(handle)
        else:
            answer = pynvml.nvmlDeviceGetFieldValues(handle, [self.field])[0]
            # The call succeeds even when the field fails.
            if answer.nvmlReturn != pynvml.NVML_SUCCESS:
                raise pynvml.NVMLError(answer.nvmlReturn)
            milliwatts = getattr(answer.value, _MEMBERS.get(answer.valueType, ""), 0)
        return milliwatts / 1000 if 0 < milliwatts < _MAX_MILLIWATTS else None


class Gpu(NamedTuple):
    uuid: str
    position: int
    """NVML's index, which follows the PCI bus and ignores CUDA_VISIBLE_DEVICES."""
    handle: Any
    labels: tuple[tuple[str, str], ...] = ()
    power: PowerCall | None = None
    has_counter: bool = False
    context: Mapping[str, Call] = {}
    """By quantity, the calls for what else it offers."""
    on_module: bool = False
    """It shares a module with a CPU, and its energy counter may cover all of that."""
    module_power: PowerCall | None = None
    module_key: str = ""
    """Equal for the GPUs of one module; empty where that cannot be told."""
    limit_w: float | None = None
    """The highest that its power limit can be set to."""


def joules(handle: Any) -> float | None:
    millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    return millijoules / 1000 if 0 < millijoules < _MAX_MILLIJOULES else None


def _utilization(handle: Any) -> float | None:
    percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    return percent / 100 if percent <= 100 else None


def _power_limit(handle: Any) -> float | None:
    """As set. The enforced one can move with the load."""
    return pynvml.nvmlDeviceGetPowerManagementLimit(handle) / 1000 or None


def _clock_events(handle: Any) -> float:
    return float(throttle_bits(pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)))


def _clock_throttles(handle: Any) -> float:
    """The same mask, under the only name that drivers before 535 know."""
    return float(throttle_bits(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)))


_CONTEXT: dict[str, tuple[Call, ...]] = {
    UTILIZATION: (_utilization,),
    THROTTLE: (_clock_events, _clock_throttles),
    POWER_LIMIT: (_power_limit,),
}


def describe(index: int, known: Mapping[str, Gpu]) -> Gpu:
    """The GPU at `index`. A failure now takes away nothing that is `known` of it."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    old = known.get(uuid) or Gpu(uuid, index, handle)
    labels = dict(old.labels) | _labels(handle)
    model = labels.get("model", "")
    module_power = old.module_power or _module_power(handle)
    on_module = old.on_module or module_power is not None or bool(SUPERCHIP.search(model))
    context = {
        quantity: next((call for call in calls if _offers(call, handle)), old.context.get(quantity))
        for quantity, calls in _CONTEXT.items()
    }
    return Gpu(
        uuid=uuid,
        position=index,
        handle=handle,
        labels=tuple((key, value) for key, value in labels.items() if value),
        power=_gpu_power(handle, model, old.power),
        has_counter=old.has_counter or _offers(joules, handle),
        context={quantity: call for quantity, call in context.items() if call},
        on_module=on_module,
        module_power=module_power,
        module_key=old.module_key or (_module_key(handle, uuid, model) if on_module else ""),
        limit_w=old.limit_w or _limit_w(handle),
    )


def _limit_w(handle: Any) -> float | None:
    limits = _optional(pynvml.nvmlDeviceGetPowerManagementLimitConstraints, handle)
    return limits[1] / 1000 if limits else None


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def _offers(call: Call, handle: Any) -> bool:
    try:
        call(handle)
    except pynvml.NVMLError as error:
        return error.value not in _NEVER_WORKS
    return True


def _labels(handle: Any) -> dict[str, str]:
    labels = {}
    if model := _optional(pynvml.nvmlDeviceGetName, handle):
        labels["model"] = model
    bus = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
    minor = _optional(pynvml.nvmlDeviceGetMinorNumber, handle)
    if names := gpu_lists.aliases(bus and bus.busId, None if minor is None else f"nvidia{minor}"):
        labels[gpu_lists.ALIASES] = names
    # The limit as set. The enforced one can move with the load.
    if limit := _optional(pynvml.nvmlDeviceGetPowerManagementLimit, handle) or _optional(
        pynvml.nvmlDeviceGetEnforcedPowerLimit, handle
    ):
        labels["power_limit_w"] = f"{limit / 1000:g}"
    if mode := _optional(pynvml.nvmlDeviceGetMigMode, handle):
        sizes = _mig_sizes(handle) if mode[0] else {}
        labels[gpu_lists.MIG] = ",".join(sizes)
        labels[gpu_lists.MIG_SIZES] = ",".join(map(str, sizes.values()))
    return labels


def _mig_sizes(handle: Any) -> dict[str, int]:
    """By UUID, how many of the GPU's compute slices each MIG device has."""
    slots = range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    slices = [_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, i) for i in slots]
    sizes = {}
    for part in slices:
        if part is not None and (uuid := _optional(pynvml.nvmlDeviceGetUUID, part)):
            told = _optional(pynvml.nvmlDeviceGetAttributes, part)
            sizes[uuid] = told.computeInstanceSliceCount if told else 1
    return sizes


def _fields(scope: int) -> Sequence[PowerCall]:
    return PowerCall((_INSTANT, scope), "instant"), PowerCall((_AVERAGE, scope), "mean", 1.0)


def _gpu_power(handle: Any, model: str, current: PowerCall | None) -> PowerCall | None:
    if current and _optional(current.watts, handle):
        return current
    calls = [*_fields(_GPU_SCOPE), _power_usage(handle, model)]
    calls.sort(key=lambda call: call.kind != "instant")
    return next((call for call in calls if _optional(call.watts, handle)), current)


def _power_usage(handle: Any, model: str) -> PowerCall:
    """nvmlDeviceGetPowerUsage is instantaneous up to GA100, and a 1 s mean on later chips."""
    architecture = _optional(pynvml.nvmlDeviceGetArchitecture, handle)
    if capability := _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle):
        instant = capability <= (8, 0)
    elif _GA100.search(model):
        instant = True
    elif architecture not in (None, _UNKNOWN_ARCHITECTURE):
        instant = architecture < _AMPERE
    else:
        return PowerCall(None, "mean")
    return PowerCall(None, "instant") if instant else PowerCall(None, "mean", 1.0)


def _module_power(handle: Any) -> PowerCall | None:
    # The energy field cannot find a module: it answers alike for every scope.
    for module, gpu in zip(_fields(_MODULE_SCOPE), _fields(_GPU_SCOPE), strict=True):
        watts = _optional(module.watts, handle)
        # A module draws more than its GPU. Equal values mean that the scope was ignored.
        if watts and not math.isclose(watts, _optional(gpu.watts, handle) or 0, rel_tol=0.01):
            return module
    return None


def _module_key(handle: Any, uuid: str, model: str) -> str:
    """Grace Hopper has one GPU to a module. Later modules have one CPU, which their GPUs share."""
    if "GH200" in model or _optional(pynvml.nvmlDeviceGetArchitecture, handle) == _HOPPER:
        return uuid
    cpus = list(_optional(pynvml.nvmlDeviceGetCpuAffinity, handle, 16) or ())
    return str(cpus) if any(cpus) else ""
