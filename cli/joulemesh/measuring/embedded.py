"""Measures with no collector: this process reads the sensors and writes to the store."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from joulemesh.backend import Place
from joulemesh.marks.journal import State
from joulemesh.marks.progress import Figures
from joulemesh.marks.sender import Sender
from joulemesh.measuring import rescue
from joulemesh.measuring.benchmark_log import BenchmarkLog
from joulemesh.measuring.measurement import Measurement
from joulemesh.measuring.own_total import OwnTotal
from joulemesh.terminal.output import say
from joulemesh_agent.config import AgentConfig, origin
from joulemesh_agent.recorder import Recorder, new_origin
from joulemesh_collector.model import marks
from joulemesh_collector.pipeline.storage.sink import StoreSink
from joulemesh_collector.store import open_store
from joulemesh_collector.store.interface import Store, StoreError
from joulemesh_collector.store.sqlite.store import SqliteStore
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import JoulemeshError
from joulemesh_proto.v1 import marks_pb2, runs_pb2

if TYPE_CHECKING:
    from joulemesh_collector.model.report import Report

_INTERVAL_S = 0.1
_FIRST_READ_S = 0.3
_CONFIGURED_FIRST_READ_S = 3.0
_LAST_READ_S = 0.2
_CONFIGURED_LAST_READ_S = 1.0
_STORED_S = 10.0


class Embedded(Measurement):
    """The readings are the run's alone. Its marks go in their batches."""

    def __init__(
        self, opened: marks_pb2.RunOpened, config: AgentConfig, file: Path | None, folder: Path
    ) -> None:
        """The settings came from `file`. The devices that they read are added to `opened`."""
        super().__init__(opened, Sender(self, config.node))
        self._config = config
        self._sources = config.build_sources(origin(file), interval_s=_INTERVAL_S)
        read = (device for source in self._sources for device in source.devices)
        opened.devices.extend(dict.fromkeys([config.node, *read]))
        self._home = folder
        self._folder = folder
        """A temporary one, if its home cannot be used."""
        self._refusal: StoreError | None = None
        self._rescued: Store | None = None
        """In memory, the whole of a run that its store did not take."""
        self.run_id = marks.new_run_id()
        self._clock = Clock()
        self._stack = ExitStack()
        self.total = OwnTotal(opened)

    def start(self) -> None:
        config = self._config
        self._store = self._open_store()
        self._sink = StoreSink(self._store, new_origin(config.node, self._clock, self.run_id))
        self._recorder = Recorder(
            config.node,
            self._sources,
            self._sink,
            self._clock,
            batch_s=config.batch_s,
            optional=not config.source,
        )
        for sampler in self._recorder.samplers:
            sampler.tap = self.total.note
        self._stack.enter_context(self._recorder)
        # A source that the user asked for is worth waiting for while it logs in.
        self._recorder.await_edge(_CONFIGURED_FIRST_READ_S if config.source else _FIRST_READ_S)
        self.total.start_ns = self._clock.now_ns()
        self.sender.send([marks_pb2.Mark(at_ns=self.total.start_ns, opened=self._opened)])
        self.started = True
        self._keep_alive()

    def state(self) -> State:
        return {"id": self.run_id, "place": [f"--data-dir={self._folder.absolute()}"]}

    def carry(self, marks: Sequence[marks_pb2.Mark], *, read: bool) -> None:
        for mark in marks:
            mark.run_id = self.run_id
            self.total.more_gpus += mark.more_gpus.gpus
        self._recorder.add_marks(marks)
        if read:
            self._recorder.read_edge()
        # Only once these are stored can a report tell that later marks were lost.
        if any(mark.HasField("opened") or mark.relay.begins for mark in marks):
            self._recorder.flush()

    def settle(self) -> None:
        self._read_edge()
        # The first batch may have been cut already.
        for _ in range(2):
            self._sink.tried.clear()
            self._recorder.flush()
            self._sink.tried.wait(_STORED_S)

    def so_far(self, work: dict[str, float], *, asked: bool) -> Figures:
        return self.total.until(self._clock.now_ns(), work)

    def report(self, log: BenchmarkLog | None, asked: runs_pb2.GetReportRequest) -> "Report":
        from joulemesh.backend.local import LocalBackend

        asked.wait_s = 0
        try:
            if self._rescued is None:
                try:
                    with closing(LocalBackend(self._folder)) as backend:
                        return self._report(backend, log, asked)
                except StoreError as error:
                    # A report writes a little too, and the last batch may have taken the last room.
                    say(f"warning: {error}; the report is made in memory")
                    with closing(open_store(self._folder)) as store:
                        self._sink.copy(store, rescued := SqliteStore(None))
                    self._rescued = rescued
            with closing(LocalBackend(self._home, self._rescued)) as backend:
                return self._report(backend, log, asked)
        finally:
            if self._folder != self._home:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _give_sign(self, next_s: float) -> None:
        """Batches are its signs of life, and those of a young run come sooner than `batch_s`."""
        self._recorder.flush()
        if self.total.crowded:
            with suppress(Exception):
                self.total.until(self._clock.now_ns())

    def _close(self, work: Mapping[str, float], closed: marks_pb2.RunClosed, ended_ns: int) -> bool:
        with closing(self._store):
            with self._stack:
                self.sender.send(marks.closing_marks(self.run_id, ended_ns, work, closed))
                self._read_edge()
            if self._sink.trouble or self._refusal:
                self._rescue()
        return True

    def _rescue(self) -> None:
        """Keeps the run in its own store if that has room by now, or else as a bundle."""
        from joulemesh.backend.local import LocalBackend
        from joulemesh_collector.formats import bundle

        self._sink.copy(self._store, rescued := SqliteStore(None))
        self._rescued = rescued
        if self._refusal:
            with suppress(StoreError), closing(open_store(self._home)) as home:
                self._sink.copy(self._store, home)
                say(f"{self._home} can be written again, and has the run after all")
                return
            # Where the folder is out of reach for good, each run would leave a file behind.
            nearest = next(filter(os.path.exists, (self._home, *self._home.absolute().parents)))
            if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
                return
        trouble = self._refusal or self._sink.trouble
        asked = runs_pb2.GetReportRequest(runs=[self.run_id])
        advice = "this run is measured, but not kept"
        with suppress(JoulemeshError):
            [recording] = LocalBackend(self._home, rescued).recordings(asked)
            if path := rescue.save(self.run_id, bundle.encode(recording.whole())):
                words = f"{shlex.quote(str(path))}{Place(data_dir=self._home).option()}"
                advice = f"once that is mended, this keeps the run: joulemesh import {words}"
        say(f"warning: {trouble}; {advice}")

    def _read_edge(self) -> None:
        self._recorder.read_edge()
        self._recorder.await_edge(_CONFIGURED_LAST_READ_S if self._config.source else _LAST_READ_S)

    def _open_store(self) -> Store:
        try:
            return open_store(self._folder)
        except StoreError as error:
            say(f"warning: {error}; this run is measured, but not kept")
            self._refusal = error
        # Not in memory, if it can be helped: a long run is large, and a Python job reads it too.
        for parent in rescue.spare_folders():
            with suppress(OSError):
                folder = Path(tempfile.mkdtemp(prefix="joulemesh-", dir=parent))
                try:
                    store, self._folder = open_store(folder), folder
                    return store
                except StoreError:
                    shutil.rmtree(folder)
        return SqliteStore(None)
