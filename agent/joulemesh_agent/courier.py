"""Carries the outbox's marks into the agent's batches, and clears them once they are stored."""

import logging
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from joulemesh_agent.outbox import SUFFIX
from joulemesh_agent.recorder import Recorder
from joulemesh_agent.spool_folder import SpoolFolder
from joulemesh_proto import limits, mark_checks
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import InputError, JoulemeshError
from joulemesh_proto.layouts import STAMP_LIMIT_NS
from joulemesh_proto.v1 import ingest_pb2, marks_pb2, readings_pb2

log = logging.getLogger(__name__)

_POLL_S = 0.5
_LETTER_BYTES = 4 << 20
_ENVELOPE_BYTES = 16
_BATCH_BYTES = 2 << 20
"""With one more letter, marks still leave most of a message to the readings."""


class _Opened(msgspec.Struct, tag="opened"):
    name: str
    devices: Annotated[list[str], msgspec.Meta(min_length=1)]
    gpus: list[str]
    labels: dict[str, str] = {}
    cpus: dict[str, float] = {}
    scheduled: bool = False


class _Phase(msgspec.Struct, tag="phase"):
    name: str
    begins: bool


class _Work(msgspec.Struct, tag="work"):
    amounts: dict[str, float]
    phase: Annotated[str, msgspec.Meta(max_length=limits.NAME_LENGTH)]


class _Closed(msgspec.Struct, tag="closed"):
    exit_status: Annotated[int, msgspec.Meta(ge=-255, le=255)] | None = None
    last_seen: bool = False


class _Nodes(msgspec.Struct, tag="nodes"):
    nodes: list[str]
    held: bool


class Letter(msgspec.Struct):
    format: Literal[1]
    id: Annotated[str, msgspec.Meta(min_length=1, max_length=limits.NAME_LENGTH)]
    run_id: str
    boot_id: str
    at_ns: Annotated[int, msgspec.Meta(gt=-STAMP_LIMIT_NS, lt=STAMP_LIMIT_NS)]
    wall_ns: Annotated[int, msgspec.Meta(ge=0, lt=STAMP_LIMIT_NS)]
    event: _Opened | _Phase | _Work | _Closed | _Nodes

    def mark(self, clock: Clock) -> marks_pb2.Mark:
        event = {self.event.__struct_config__.tag: msgspec.structs.asdict(self.event)}
        mark = marks_pb2.Mark(id=self.id, run_id=self.run_id, at_ns=self.at_ns, **event)  # type: ignore[arg-type]
        # The collector refuses a whole batch for one bad mark, readings and all.
        mark_checks.check_fields(mark)
        if not self.boot_id or self.boot_id != clock.boot_id():
            now_ns, wall_ns = clock.pair()
            mark.at_ns, mark.by_wall = self.wall_ns + now_ns - wall_ns, True
        return mark


class Courier:
    """The recorder's sink, in front of the spool, so that it sees which batch took each mark.

    A file goes only when the collector has its batch. A restart before that sends the mark again,
    and its id makes it count once.
    """

    def __init__(self, folder: Path, spools: SpoolFolder, clock: Clock) -> None:
        self._folder = folder
        self._spools = spools
        self._clock = clock
        self._taken: dict[str, str] = {}
        """Each file's mark, by id. Empty for one that is no mark."""
        self._sequences: dict[str, int] = {}
        self._trouble: str | None = None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.listdir(folder)
        except OSError as error:
            raise JoulemeshError(
                f"cannot use the outbox {folder}: {error.strerror}; check outbox_dir"
            ) from None

    def add_layout(self, layout: readings_pb2.Layout) -> None:
        self._spools.add_layout(layout)

    def append(self, batch: ingest_pb2.Batch) -> None:
        self._spools.append(batch)
        for mark in batch.marks:
            if mark.id:
                self._sequences[mark.id] = batch.sequence

    @contextmanager
    def carrying(self, recorder: Recorder) -> Iterator[None]:
        stop = threading.Event()

        def carry() -> None:
            while not stop.wait(_POLL_S):
                self._round(recorder)

        self._round(recorder)
        thread = threading.Thread(target=carry, name="courier", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(1.0)
            if not thread.is_alive():
                self._round(recorder)

    def clear_stored(self) -> None:
        stored = self._spools.current.stored
        for name, mark_id in list(self._taken.items()):
            if self._sequences.get(mark_id, stored + 1) <= stored:
                try:
                    (self._folder / name).unlink(missing_ok=True)
                except OSError as error:
                    log.warning("cannot remove %s from the outbox: %s", name, error.strerror)
                    self._taken[name] = ""
                else:
                    del self._taken[name]
        for mark_id in self._sequences.copy().keys() - self._taken.values():
            del self._sequences[mark_id]

    def _round(self, recorder: Recorder) -> None:
        trouble = None
        try:
            self.clear_stored()
            if all(not each or each in self._sequences for each in self._taken.values()):
                self._collect(recorder)
        except OSError as error:
            trouble = error.strerror
        if trouble and trouble != self._trouble:
            log.error("cannot read the outbox %s: %s", self._folder, trouble)
        self._trouble = trouble

    def _collect(self, recorder: Recorder) -> None:
        size = 0
        for name in sorted(os.listdir(self._folder)):
            if name.endswith(SUFFIX) and name not in self._taken and size < _BATCH_BYTES:
                mark = self._read(self._folder / name)
                self._taken[name] = mark.id if mark else ""
                if mark:
                    recorder.add_marks([mark])
                    size += mark.ByteSize() + _ENVELOPE_BYTES
        if size:
            recorder.flush()

    def _read(self, path: Path) -> marks_pb2.Mark | None:
        try:
            if not stat.S_ISREG(path.lstat().st_mode):
                raise ValueError("it is no plain file")
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                data = file.read(_LETTER_BYTES + 1)
            if len(data) > _LETTER_BYTES:
                raise ValueError(f"it has more than {_LETTER_BYTES >> 20} MiB")
            return msgspec.json.decode(data, type=Letter).mark(self._clock)
        except (
            msgspec.DecodeError,
            ValueError,
            RecursionError,
            PermissionError,
            InputError,
        ) as error:
            log.error("%s is no mark, and is set aside: %s", path, error)
            with suppress(OSError):
                path.rename(path.with_suffix(".refused"))
            return None
