"""Bytes that applications read from and wrote to each GPFS file system, from mmpmon."""

import re

from joulemesh_agent.sources.base import (
    AbsentError,
    Sample,
    Seconds,
    Source,
    SourceConfig,
    SourceError,
)
from joulemesh_agent.sources.local_log import log_only
from joulemesh_agent.sources.sysfs import PROC_ADVICE, contents, count
from joulemesh_agent.sources.tool import Tool
from joulemesh_agent.sources.traffic import Stream, Streams, Traffic, unread

_MOUNTED = re.compile(r"^\S+ \S+ gpfs ", re.M)
_ARGUMENTS = ("-s", "-p")
_NONE_MOUNTED = "1"
_LABELS = (("layer", "application"),)


class GpfsConfig(SourceConfig, kw_only=True, frozen=True):
    interval_s: Seconds = 5.0
    """Each read runs mmpmon."""
    mmpmon: str = "/usr/lpp/mmfs/bin/mmpmon"
    sudo: bool = False
    proc_root: str = "/proc"


class GpfsSource(Source[GpfsConfig]):
    """Runs mmpmon for each read: a node allows only a few at once, and others need them too."""

    Config = GpfsConfig

    def __init__(self, config: GpfsConfig, node: str) -> None:
        super().__init__(config, node)
        self._traffic = Traffic(self.device, f"{self.name}/", "filesystem")
        self._mmpmon = Tool(config.timeout_s, sudo=config.sudo)

    def read(self, *, edge: bool) -> Sample:
        mounts = contents(f"{self.config.proc_root}/mounts", PROC_ADVICE)
        streams = self._streams(self._run()) if _MOUNTED.search(mounts or "") else {}
        if not (sample := self._traffic.update(streams)):
            raise AbsentError("no GPFS file system is mounted")
        self.problem = unread(sample, "mmpmon")
        return sample

    def close(self) -> None:
        self._mmpmon.stop()

    def _run(self) -> str:
        config = self.config
        command = [*(("sudo", "-n") if config.sudo else ()), config.mmpmon, *_ARGUMENTS]
        try:
            status, output, errors = self._mmpmon.run("mmpmon", command, "fs_io_s\n")
        except FileNotFoundError:
            advice = "install it" if config.sudo else "give its path as `mmpmon`"
            raise SourceError(f"GPFS is mounted, but there is no {command[0]}; {advice}") from None
        except OSError as error:
            raise SourceError(f"cannot run {command[0]}: {error.strerror}; {self._fix()}") from None
        if status:
            raise SourceError(
                f"mmpmon failed with status {status} ({log_only('mmpmon said', errors or output)}); "
                f"check that GPFS is up, and {self._fix()}"
            )
        return output

    def _fix(self) -> str:
        rule = f"allow this user `NOPASSWD: {self.config.mmpmon} {' '.join(_ARGUMENTS)}` in sudoers"
        return rule if self.config.sudo else f"run the agent as root, or set sudo = true and {rule}"

    def _streams(self, output: str) -> Streams:
        lines = [
            words for line in output.splitlines() if (words := line.split())[:1] == ["_fs_io_s_"]
        ]
        if not lines:
            raise SourceError(f"mmpmon gave no statistics ({log_only('mmpmon said', output)})")
        rows = [dict(zip(words[1::2], words[2::2], strict=False)) for words in lines]
        streams: Streams = {}
        for row in rows:
            if row.get("_rc_") == _NONE_MOUNTED:
                continue
            # `_oc_` follows the bytes, so a line without it may have lost digits.
            if row.get("_rc_") != "0" or not row.keys() >= {"_cl_", "_fs_", "_br_", "_bw_", "_oc_"}:
                raise SourceError(
                    f"mmpmon gave no statistics (_rc_ {row.get('_rc_', 'is missing')})"
                )
            counts = {"read": count(row["_br_"]), "write": count(row["_bw_"])}
            # File systems of two clusters may have one name.
            part = f"{row['_cl_']}:{row['_fs_']}"
            streams[part] = Stream(part, counts, _LABELS, fresh=True)
        return streams
