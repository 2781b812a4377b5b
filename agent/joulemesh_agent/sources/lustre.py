"""Bytes that this Lustre client read from and wrote to each file system."""

import re
from glob import glob

from joulemesh_agent.sources.base import AbsentError, Sample, Seconds, Source, SourceError
from joulemesh_agent.sources.sysfs import SysfsConfig, contents, count
from joulemesh_agent.sources.traffic import UNREAD, Counts, Stream, Streams, Traffic

# A client's devices end in its mount's id, in hex. A server's end in the name of a target.
_MOUNT = re.compile(r"(.+)-([0-9a-f]{8,})")
_TARGET = re.compile(r"(.+)-(?:OST|MDT)[0-9a-f]{4}-(?:osc|mdc)-([0-9a-f]{8,})")
_ROW = re.compile(r"^(read|write)_bytes\b(.*)", re.M)
# After the row's name: N samples [bytes] min max sum, and perhaps the sum of squares.
_SUM = 5
_ADVICE = "run the agent as root, or with CAP_DAC_READ_SEARCH"
_WIRE, _APPLICATION = (("layer", "wire"),), (("layer", "application"),)


class LustreConfig(SysfsConfig, kw_only=True, frozen=True):
    interval_s: Seconds = 5.0
    """A read opens a file for each target, and there may be hundreds."""
    proc_root: str = "/proc"


class LustreSource(Source[LustreConfig]):
    """Prefers the targets' counts (osc, and mdc for data on MDT) to llite's, with its cache hits."""

    Config = LustreConfig

    def __init__(self, config: LustreConfig, node: str) -> None:
        super().__init__(config, node)
        # Lustre 2.12 moved most `stats` files from procfs to debugfs.
        self._roots = (
            f"{config.proc_root}/fs/lustre",
            f"{config.sys_root}/fs/lustre",
            f"{config.sys_root}/kernel/debug/lustre",
        )
        self._traffic = Traffic(self.device, f"{self.name}/", "filesystem")
        self._layers: dict[str, object] = {}

    def read(self, *, edge: bool) -> Sample:
        mounts = self._devices("llite", _MOUNT)
        objects = self._devices("osc", _TARGET) if mounts else {}
        metadata = self._devices("mdc", _TARGET) if mounts else {}
        streams: Streams = {}
        problems = []
        for system, own in mounts.items():
            targets = objects[system] + metadata.get(system, []) if system in objects else []
            labels, (counts, problem) = _WIRE, self._read_all(targets)
            if not counts:
                labels, (counts, problem) = _APPLICATION, self._read_all(own)
            if counts:
                # The other layer's history was counted already.
                fresh = self._layers.get(system, labels) == labels
                self._layers[system] = labels
                streams |= {
                    key: Stream(system, each, labels, fresh) for key, each in counts.items()
                }
            else:
                # Under the keys that it had, so that it goes on from where it was.
                wire = self._layers.get(system) == _WIRE and targets
                labels = _WIRE if wire else _APPLICATION
                streams |= dict.fromkeys(wire or own, Stream(system, UNREAD, labels))
            problems += [problem] if problem else []
        if not (sample := self._traffic.update(streams)):
            raise AbsentError("no Lustre file system is mounted")
        if all(value is None for value in sample.values()):
            raise SourceError(problems[0] if problems else "Lustre gives no byte counts")
        self.problem = "; ".join(problems)
        return sample

    def _devices(self, kind: str, pattern: re.Pattern[str]) -> dict[str, list[str]]:
        """By file system: the folders of its devices, from wherever this user can see them."""
        names = {name for root in self._roots for name in glob("*", root_dir=f"{root}/{kind}")}
        devices: dict[str, list[str]] = {}
        for name in sorted(names):
            if found := pattern.fullmatch(name):
                devices.setdefault(found[1], []).append(f"{kind}/{name}")
        return devices

    def _read_all(self, devices: list[str]) -> tuple[dict[str, Counts], str]:
        """Their counts and what is wrong. If one cannot be opened there are none."""
        counts, problem = {}, ""
        for device in devices:
            try:
                path, text = self._stats(device)
            except SourceError as error:
                return {}, str(error)
            counts[device] = _counts(text)
            if None in counts[device].values():
                problem = f"{path} holds no byte counts"
        return counts, problem

    def _stats(self, device: str) -> tuple[str, str]:
        failure = f"Lustre's {device} has no stats file; mount debugfs at /sys/kernel/debug"
        for root in self._roots:
            path = f"{root}/{device}/stats"
            try:
                if (text := contents(path, _ADVICE)) is not None:
                    return path, text
            except SourceError as error:
                failure = str(error)
        raise SourceError(failure)


def _counts(text: str) -> Counts:
    if not text.startswith("snapshot_time"):
        return UNREAD
    # A row is left out until its first use, and again after the counters are cleared.
    sums: dict[str, int | None] = {"read": 0, "write": 0}
    for direction, rest in _ROW.findall(text):
        words = rest.split()
        sums[direction] = count(words[_SUM]) if len(words) > _SUM else None
    return sums
