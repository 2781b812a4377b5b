"""`joulemesh.measure`: the part that runs in the job's own process."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat

from joulemesh import polling
from joulemesh.api import calling, launchers
from joulemesh.marks import journal, meeting
from joulemesh.marks.journal import Journal
from joulemesh.marks.progress import SoFar
from joulemesh.measuring import gpu_choice
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import InputError, JoulemeshError

if TYPE_CHECKING:
    from joulemesh.api.results import RunReport

File = str | os.PathLike[str]

_wait = partial(polling.until, every_s=0.005)
_START_S = 30.0
_CLOSE_S = 30.0
_REPORT_S = 60.0

_under_way: "list[Run]" = []


def under_way() -> "Run | None":
    """The innermost block that this process is in."""
    return next((run for run in reversed(_under_way) if run._pid == os.getpid()), None)


def measure(
    name: str,
    *,
    sync: Callable[[], object] | Literal["torch"] | None = None,
    gpus: str | Sequence[int | str] | None = None,
    system: File | None = None,
    config: File | None = None,
    data_dir: File | None = None,
    collector: str | None = None,
    credentials: File | None = None,
    nodes: str | None = None,
    labels: Mapping[str, object] | None = None,
) -> "Run":
    """Measures a `with` block. `sync` is called before each edge; the rest is as in `joulemesh run`."""
    try:
        journal.checked_name(name)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not (sync is None or sync == "torch" or callable(sync)):
        raise InputError(f'sync: {sync!r:.60} is neither "torch" nor a function')
    words = calling.words(
        gpus=gpus if gpus is None or isinstance(gpus, str) else ",".join(map(str, gpus)),
        system=system,
        config=config,
        data_dir=data_dir,
        collector=collector,
        credentials=credentials,
        nodes=nodes,
        label=labels,
    )
    return Run(name, words, _sync_torch if isinstance(sync, str) else sync)


class Run:
    """What `measure` gives. Threads and child processes may mark through it."""

    def __init__(self, name: str, words: list[str], sync: Callable[[], object] | None) -> None:
        self._name = self._phase = name
        self._words = words
        self._sync = sync
        self._pid: int | None = None
        self._rank = launchers.Rank()
        self._journal: Journal | None = None
        self._seat: meeting.Seat | None = None
        self._state: journal.State = {"error": "its `with` block has not begun"}
        self._ended = False
        self._lost: str | None = None
        self._report: RunReport | None = None
        self._figures: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self.enter(None, self._name)

    def enter(self, rank: launchers.Rank | None, phase: str) -> Self:
        """Internal. A trainer knows its own `rank`, and names the block's `phase` in a joined run."""
        if self._pid is not None:
            raise InputError("a run is measured once; call joulemesh.measure again for another")
        self._pid, self._rank = os.getpid(), rank or launchers.own_rank()
        self._phase = phase
        try:
            self._begin()
            self._edge("block", phase, True, self._rank.number, self._rank.world_size)
        except BaseException as error:
            if self._seat:
                self._seat.leave()
                meeting.clear_if_deserted(self._seat.journal)
            self._journal = self._seat = None
            self._state = {"error": str(error)}
            if isinstance(error, InputError) or not isinstance(error, Exception):
                raise
            warn(f"{error}; {self._name!r} runs unmeasured")
        _under_way.append(self)
        return self

    def __exit__(self, _type: object, failure: BaseException | None, _traceback: object) -> None:
        # A fork that ends by an exception passes through its parent's `with`.
        if os.getpid() != self._pid:
            return
        try:
            rank = self._rank.number, self._rank.world_size
            self._edge("block", self._phase, False, *rank, sync=failure is None)
        finally:
            self._ended = True
            _under_way[:] = [run for run in _under_way if run is not self]
            if self._seat:
                _note_failure(self._seat.journal, failure)
                self._seat.leave()
        if self._seat:
            # Slurm and containers end the helper along with the job's last process.
            shared = self._seat.journal
            _wait(lambda: not meeting.has_host(shared) or meeting.is_attended(shared), _CLOSE_S)
            meeting.clear_if_deserted(shared)

    def __getstate__(self) -> dict[str, Any]:
        """For workers that are spawned. The seat and the hook are this process's alone."""
        return self.__dict__ | {"_seat": None, "_sync": None, "_pid": 0, "_report": None}

    def phase(self, name: str) -> AbstractContextManager[None]:
        """A `with` block that is a window of that phase. "performance" gives the headline."""
        return _Phase(self, name)

    def add_work(self, phase: str | None = None, /, **amounts: SupportsFloat) -> None:
        """Adds work, such as `tokens=n`, to this process's phases or to the one that is named."""
        try:
            named = "" if phase is None else journal.checked_name(phase)
            work = journal.checked_work(amounts)
        except Exception as error:
            self.lose(f"add_work: {error}")
        else:
            self._post("work", named, work, journal.process(os.getpid()))

    def so_far(self) -> SoFar:
        """The energy until a moment ago. It neither waits nor raises."""
        if self._journal and not self._ended:
            self._figures = self._journal.so_far() or self._figures
        if not (figures := self._figures):
            return SoFar()
        known = {key: figures[key] for key in figures.keys() & SoFar.__annotations__}
        return replace(SoFar(**known), age_s=(Clock().now_ns() - figures["at_ns"]) / 1e9)

    @property
    def report(self) -> "RunReport":
        """After the block. It waits for the other ranks, and raises JoulemeshError if there is none."""
        if self._report is None:
            if self._journal is None:
                raise JoulemeshError(f"{self._name!r} was not measured: {self._state['error']}")
            if not self._ended:
                raise JoulemeshError("the report is ready after the `with` block, in its process")
            if not self._state["id"]:
                raise JoulemeshError("the collector was away when the enclosing run began")
            from joulemesh.api import results

            lost = self._await_marks(self._journal) or self._lost
            request = self._state | {"do": "report", "block": self._phase, "lost": lost}
            self._report = results.fetch(request).runs[0]
        return self._report

    def _begin(self) -> None:
        if (enclosing := Journal.enclosing()) and (state := enclosing.state()):
            self._journal, self._state = enclosing, state
            return
        rank = self._rank
        blocks = f"{rank.launch}\0{rank.world_size}\0{self._name}" if rank.launch else ""
        seat = self._seat = meeting.Seat(journal.root(), blocks, rank.number)
        shared = seat.journal
        if seat.host_lock is not None:
            request = {"do": "measure", "name": self._name, "words": self._words}
            request |= {"journal": str(shared.folder), "turn": seat.turn if rank.of_step else ""}
            try:
                calling.ask(request, seat.host_lock)
            finally:
                os.close(seat.host_lock)
        _wait(lambda: shared.state() or not meeting.has_host(shared), _START_S)
        state = shared.state() or {"error": "joulemesh's helper process did not start"}
        if "error" in state:
            raise (InputError if state.get("input") else JoulemeshError)(state["error"])
        self._journal, self._state = shared, state
        if rank.world_size and (chosen := gpu_choice.variables()):
            self._post("gpus", chosen)

    def _await_marks(self, shared: Journal) -> str | None:
        """Returns why they may not all be stored."""
        request = os.urandom(8).hex()
        settled = shared.folder / f"settled-{request}"

        def stored() -> bool:
            if self._seat:
                return not meeting.has_host(shared)
            return settled.exists() or not shared.folder.exists()

        if not self._seat:
            self._post("settle", request)
        if _wait(stored, _REPORT_S):
            return None
        return f"after {_REPORT_S:g} s, other ranks were still in the block or the helper was stuck"

    def _edge(self, *entry: object, sync: bool = True) -> None:
        if sync and self._sync and os.getpid() == self._pid:
            try:
                self._sync()
            except Exception as error:
                self.lose(f"the sync hook failed with {error!r}")
        self._post(*entry, journal.process(os.getpid()))

    def _post(self, *entry: object) -> None:
        if self._journal is None:
            if self._pid is None:
                self._note("one was made before the `with` block")
            return
        try:
            self._journal.post(*entry)
        except OSError as error:
            self._note("one was made after the `with` block" if self._ended else str(error))

    def lose(self, reason: str) -> None:
        """Internal. The report then says that marks are missing."""
        self._note(reason)
        self._post("lost", reason)

    def _note(self, reason: str) -> None:
        if self._lost is None:
            self._lost, self._report = reason, None
            warn(f"marks of {self._name!r} are lost: {reason}")


class _Phase:
    def __init__(self, run: Run, name: str) -> None:
        self._run = run
        self._name = name
        self._pid: int | None = None

    def __enter__(self) -> None:
        try:
            journal.checked_name(self._name)
        except Exception as error:
            self._run.lose(f"phase: {error}")
        else:
            self._pid = os.getpid()
            self._run._edge("phase", self._name, True, True)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # After a failure the GPU may never finish, and Ctrl-C must not wait for it.
        if self._pid == os.getpid():
            self._run._edge("phase", self._name, False, True, sync=failure is None)


def _note_failure(shared: Journal, error: BaseException | None) -> None:
    """Its class alone is kept, since its text may hold anything."""
    if isinstance(error, SystemExit):
        status = error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
        if status:
            shared.fail(status)
    elif error is not None and not isinstance(error, GeneratorExit):
        shared.fail(1, type(error).__name__[:60])


def _sync_torch() -> None:
    """Only GPUs on which this process has memory: touching another would make a context there."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(device) or device == torch.cuda.current_device():
                torch.cuda.synchronize(device)


def warn(message: str) -> None:
    """Not through `warnings`, which the job may have turned into exceptions."""
    with suppress(Exception):
        sys.stderr.write(f"joulemesh: warning: {message}\n")
