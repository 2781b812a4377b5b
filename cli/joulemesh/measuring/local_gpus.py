"""The GPUs that this process may use, which are all that its job's indices count."""

import os
import signal
import threading
from contextlib import suppress
from functools import cache
from typing import NamedTuple

_NVML_S = 5.0
"""A sick GPU can hold a call to its driver for ever."""


class LocalGpus(NamedTuple):
    names: tuple[str, ...] = ()
    """UUIDs or PCI addresses, in the driver's order."""
    nvidia: bool = False
    mixed: bool = False
    """They are of several models, so CUDA puts the fastest first unless it is told not to."""


@cache
def find() -> LocalGpus:
    found: list[LocalGpus] = []
    thread = threading.Thread(target=_ask_nvml, args=(found,), name="own GPUs", daemon=True)
    thread.start()
    thread.join(_NVML_S)
    if thread.is_alive():
        return LocalGpus(nvidia=True)
    return found[0] if found else of_amd("/sys", "/dev")


def of_amd(sys_root: str, dev_root: str) -> LocalGpus:
    """ROCm skips a GPU whose device file it cannot open."""
    from joulemesh_agent.sources.amd_gpus import runtime_gpus
    from joulemesh_agent.sources.base import SourceError

    with suppress(SourceError):
        gpus = runtime_gpus(sys_root)
        usable = (g for g in gpus if os.access(f"{dev_root}/dri/{g.file}", os.R_OK | os.W_OK))
        return LocalGpus(tuple(gpu.address for gpu in usable))
    return LocalGpus()


def _ask_nvml(found: list[LocalGpus]) -> None:
    import pynvml

    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return
    uuids, models = [], set()
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError_NoPermission):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuids.append(pynvml.nvmlDeviceGetUUID(handle))
                models.add(pynvml.nvmlDeviceGetName(handle))
        found += [LocalGpus(tuple(uuids), True, len(models) > 1)] if uuids else []
    except (pynvml.NVMLError, UnicodeDecodeError):
        found.append(LocalGpus(nvidia=True))
    with suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()
