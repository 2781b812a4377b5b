"""The folder of an agent's spools: one owner at a time, and a cap on their size together."""

import errno
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from joulemesh_agent.spool import Spool
from joulemesh_proto.errors import JoulemeshError
from joulemesh_proto.v1 import ingest_pb2, readings_pb2

log = logging.getLogger(__name__)

_NAME = re.compile(r"spool-([0-9]{8})(-\w+)?")
_MOST_SPOOLS = 1000
_FULL = (errno.ENOSPC, errno.EDQUOT)


def _cause(error: OSError) -> str | None:
    return "another agent is using it" if isinstance(error, BlockingIOError) else error.strerror


class SpoolFolder:
    """The recorder's sink. Delivered batches stay until the cap, to refill a restored store."""

    def __init__(self, path: Path, origin: ingest_pb2.Origin, max_bytes: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._segment_bytes = min(1 << 20, max_bytes // 8)
        self.trouble: str | None = None
        self.welcomed = False
        """A collector has said what it holds, now or earlier."""
        try:
            self._lock = self._take_lock()
            found = sorted(filter(None, map(_NAME.fullmatch, os.listdir(path))), key=lambda m: m[0])
        except OSError as error:
            raise JoulemeshError(
                f"cannot use the spool folder {path}: {_cause(error)}; set spool_dir"
            ) from None
        self.earlier = [spool for name in found if (spool := self._load(path / name[0]))]
        origin.generation = int(found[-1][1]) + 1 if found else 1
        # After a wipe, another start may reach the same generation.
        name = f"spool-{origin.generation:08d}-{origin.spool_id[:8]}"
        self.current = Spool(path / name, origin, finished=False)
        self._write()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.trouble:
            self._write()
        if self.trouble and self.current.stored < self.current.last_sequence:
            log.error("the readings that waited in memory are lost")
        self._lock.close()

    def add_layout(self, layout: readings_pb2.Layout) -> None:
        self.current.add_layout(layout)

    def append(self, batch: ingest_pb2.Batch) -> None:
        self.current.hold(batch)
        self._write()
        self.current.publish(batch)
        while self._over_cap() and self._drop_oldest():
            pass
        if len(self.earlier) > _MOST_SPOOLS:
            self._forget_one()

    def note_stored(self, cursors: Mapping[str, int]) -> None:
        """What the collector has, by spool id. A full disk takes only that."""
        for spool in (*self.earlier, self.current):
            spool.stored = cursors.get(spool.origin.spool_id, spool.stored)
        self.welcomed = True

    def _take_lock(self) -> IO[str]:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (self._path / "lock").open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            lock.close()
            raise
        return lock

    def _keep_lock(self) -> None:
        """A lock on a deleted file keeps nobody out."""
        with suppress(FileNotFoundError):
            if os.path.samestat((self._path / "lock").stat(), os.fstat(self._lock.fileno())):
                return
        stale, self._lock = self._lock, self._take_lock()
        stale.close()

    def _write(self) -> None:
        trouble = None
        while True:
            try:
                self._keep_lock()
                self.current.write(self._segment_bytes)
            except OSError as error:
                if error.errno in _FULL and self._drop_oldest(only_stored=True):
                    continue
                trouble = _cause(error)
            break
        if trouble and trouble != self.trouble:
            log.warning(
                "cannot write to the spool folder %s: %s; readings wait in memory, and are sent"
                " from there",
                self._path,
                trouble,
            )
        elif self.trouble and not trouble:
            log.info("the spool folder %s works again", self._path)
        self.trouble = trouble

    def _over_cap(self) -> bool:
        return self.current.size + sum(spool.size for spool in self.earlier) > self._max_bytes

    def _drop_oldest(self, *, only_stored: bool = False) -> bool:
        for spool in (*self.earlier, self.current):
            with suppress(OSError):
                if spool.drop_oldest(only_stored=only_stored):
                    return True
        return False

    def _forget_one(self) -> None:
        """An agent that restarts in a loop leaves many spools; those without readings go first."""
        spool = next((spool for spool in self.earlier if not spool.size), self.earlier[0])
        self.earlier = [other for other in self.earlier if other is not spool]
        shutil.rmtree(spool.path, ignore_errors=True)

    @staticmethod
    def _load(folder: Path) -> Spool | None:
        try:
            return Spool.load(folder)
        except OSError as error:
            log.error("cannot read %s: %s; it is left for the next start", folder, error.strerror)
        except JoulemeshError as error:
            log.error("%s; it is left as it is", error)
        return None
