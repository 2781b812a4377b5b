"""Turns a node's NVIDIA GPUs into channels, each with the calls that read it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from joulemesh_agent.sources.base import limit_label
from joulemesh_agent.sources.nvml_gpu import Call, Gpu, PowerCall, joules
from joulemesh_proto.channels import ENERGY, POWER, POWER_LIMIT, THROTTLE, UTILIZATION, Channel
from joulemesh_proto.nvidia import REFRESH_LABEL, CounterScope

_MAX_GPUS_PER_MODULE = 2
_RESOLUTIONS = {UTILIZATION: 0.01, THROTTLE: 1, POWER_LIMIT: 1}
_REFRESH_S = float(REFRESH_LABEL[1])


class Tap(NamedTuple):
    """One way to read a channel. Where a channel has several, the first with a value counts."""

    channel: Channel
    gpu: Gpu
    call: Call


class Layout:
    """Gives out names for good, so that no counter continues under another GPU's name."""

    def __init__(self, device: str) -> None:
        self._channel = partial(Channel, device=device, meter="nvml")
        self._numbers: dict[str, int] = {}
        self._modules: dict[str, str] = {}
        self._scopes: dict[str, CounterScope] = defaultdict(CounterScope)
        self._on_trial: dict[Channel, CounterScope] = {}
        """The counters of which it is not yet known what they cover."""

    def name(self, gpu: Gpu) -> str:
        if gpu.uuid not in self._numbers:
            free = (n for n in itertools.count(gpu.position) if n not in self._numbers.values())
            self._numbers[gpu.uuid] = next(free)
        return f"gpu{self._numbers[gpu.uuid]}"

    def taps(self, gpus: Sequence[Gpu]) -> list[Tap]:
        """The taps of `gpus`, which come in the order in which they were first seen."""
        modules, self._on_trial = self._group(gpus), {}
        within = {gpu.uuid: name for name, members in modules.items() for gpu in members}
        taps = [tap for gpu in gpus for tap in self._gpu(gpu, within.get(gpu.uuid, ""))]
        for name, members in modules.items():
            taps += self._module(name, members)
        return taps

    def weigh(self, sample: dict[Channel, float | None], began_s: float, ended_s: float) -> bool:
        """Takes the counters on trial out of a sample. True if one is decided, so taps change."""
        if not self._on_trial:
            return False
        watts = {c.part: value for c, value in sample.items() if c.quantity == POWER}
        at_s, age_s = (began_s + ended_s) / 2, _REFRESH_S + ended_s - began_s
        for counter, scope in self._on_trial.items():
            joules = sample.pop(counter, None)
            scope.add(at_s, joules, watts.get(counter.part), watts.get(counter.within), age_s)
        return any(scope.verdict for scope in self._on_trial.values())

    def _covers(self, gpu: Gpu) -> str:
        """The boundary of its counter; empty while that is on trial."""
        return self._scopes[gpu.uuid].verdict if gpu.on_module else "gpu"

    def _counts_module(self, gpu: Gpu) -> bool:
        """Where nothing else meters a GH200's module, its counter does. At worst that is the GPU's."""
        likely = not gpu.power or "GH200" in dict(gpu.labels).get("model", "")
        return self._covers(gpu) == "module" or (likely and not gpu.module_power)

    def _group(self, gpus: Sequence[Gpu]) -> dict[str, list[Gpu]]:
        groups: dict[str, list[Gpu]] = {}
        for gpu in gpus:
            if gpu.module_key and (gpu.module_power or gpu.has_counter):
                groups.setdefault(gpu.module_key, []).append(gpu)
        # A larger group means that a virtual machine hides the topology. Rather than guess,
        # leave the module out: its GPUs still have their own power.
        return {
            self._modules.setdefault(key, f"module{len(self._modules)}"): members
            for key, members in groups.items()
            if len(members) <= _MAX_GPUS_PER_MODULE
        }

    def _gpu(self, gpu: Gpu, within: str) -> Iterator[Tap]:
        name = self.name(gpu)
        index = (("index", str(gpu.position)),) if gpu.position >= 0 else ()
        labels = (*index, ("uuid", gpu.uuid), *gpu.labels)
        place = {"boundary": "gpu", "part": gpu.uuid, "within": within, "labels": labels}
        metered = place | {"labels": (*labels, REFRESH_LABEL)}
        if gpu.has_counter and self._covers(gpu) != "module":
            yield Tap(counter := self._counter(name, metered), gpu, joules)
            if not self._covers(gpu):
                self._on_trial[counter] = self._scopes[gpu.uuid]
        if gpu.power:
            limited = place | {"labels": (*labels, REFRESH_LABEL, *limit_label(gpu.limit_w))}
            yield Tap(self._power(name, gpu.power, limited), gpu, gpu.power.watts)
        for quantity, call in gpu.context.items():
            yield Tap(self._context(name, quantity, place), gpu, call)

    def _module(self, name: str, members: Sequence[Gpu]) -> Iterator[Tap]:
        place = {"boundary": "module", "part": name, "labels": (REFRESH_LABEL,)}
        # Any member can give the power. Their counters may start from different zeros.
        if members[0].has_counter and self._counts_module(members[0]):
            yield Tap(self._counter(name, place), members[0], joules)
        if call := next((gpu.module_power for gpu in members if gpu.module_power), None):
            channel = self._power(name, call, place)
            yield from (Tap(channel, gpu, call.watts) for gpu in members)

    def _counter(self, name: str, place: dict[str, Any]) -> Channel:
        return self._channel(name=name, quantity=ENERGY, kind="counter", **place)

    def _power(self, name: str, call: PowerCall, place: dict[str, Any]) -> Channel:
        return self._channel(
            name=f"{name}.power", quantity=POWER, kind=call.kind, window_s=call.window_s, **place
        )

    def _context(self, name: str, quantity: str, place: dict[str, Any]) -> Channel:
        step = _RESOLUTIONS[quantity]
        return self._channel(
            name=f"{name}.{quantity}", quantity=quantity, kind="instant", resolution=step, **place
        )
