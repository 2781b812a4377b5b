"""The line of each closed run's result, written again when late readings improve it."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import NamedTuple

from joulemesh_collector.model.report import RunReport
from joulemesh_collector.pipeline.mirror.cursor import CursorFile
from joulemesh_collector.pipeline.query import results
from joulemesh_collector.pipeline.runs.run_registry import load_run
from joulemesh_collector.remote import line_protocol
from joulemesh_collector.store.interface import Store, StoreError
from joulemesh_proto.errors import JoulemeshError
from joulemesh_proto.v1 import runs_pb2

_PATIENCE_NS = 60 * 10**9
"""A run that still waits for a device after this long is written as incomplete."""
_LONGEST_REST_NS = 600 * 10**9
_RUNS_AT_ONCE = 16
_ENERGY = (
    *("total_j", "low_j", "high_j", "dc_j", "measured_j", "estimated_j", "declared_j"),
    *("metered_j", "own_gpus_j", "side", "boundary"),
)


class _Waiting(NamedTuple):
    devices: list[str]
    until_ns: int


class Results:
    def __init__(self, store: Store, file: CursorFile, warn: Callable[[str], None]) -> None:
        self._store, self._file, self._warn = store, file, warn
        self._waiting: dict[str, _Waiting] = {}
        self.behind = False
        cursor = file.cursor
        # A store that was replaced or restored numbers its marks anew.
        if cursor.store_id != store.id or (
            cursor.marks_seen and store.runs_marked_since(0)[1] < cursor.marks_seen
        ):
            cursor.store_id, cursor.marks_seen = store.id, 0

    def lines(self, now_ns: int) -> Iterator[bytes]:
        """The cursor moves past a line when the next is asked for."""
        cursor, self.behind = self._file.cursor, False
        marked = self._marked()
        cursor.runs_due.update(marked)
        for run_id in marked:
            self._waiting.pop(run_id, None)
        written = 0
        for run_id in sorted(cursor.runs_due):
            if written == _RUNS_AT_ONCE:
                self.behind = True
                return
            if run_id not in self._waiting or self._waiting[run_id].until_ns <= now_ns:
                line, settled = self._attempt(run_id, now_ns)
                if line:
                    self._file.save()
                    yield line
                    written += 1
                if settled:
                    cursor.runs_due.discard(run_id)
                    self._waiting.pop(run_id, None)

    def _marked(self) -> list[str]:
        store, cursor = self._store, self._file.cursor
        marked, cursor.marks_seen = store.runs_marked_since(cursor.marks_seen)
        if not store.shared:
            return marked
        known, counts = cursor.mark_counts, {run_id: len(store.marks(run_id)) for run_id in marked}
        cursor.mark_counts = known | counts
        return [run_id for run_id, count in counts.items() if count != known.get(run_id)]

    def _attempt(self, run_id: str, now_ns: int) -> tuple[bytes, bool]:
        try:
            return self._result(run_id, now_ns)
        except StoreError:
            raise
        except JoulemeshError as error:
            self._warn(f"the run {run_id} has no report: {error}")
            return b"", True

    def _result(self, run_id: str, now_ns: int) -> tuple[bytes, bool]:
        """Its line, if there is a new one, and whether only a new mark could change it."""
        if self._store.find_run(run_id) != run_id:
            return b"", True
        run, placer = load_run(self._store, run_id, now_ns)
        if run.open:
            # One whose process falls silent ends with no new mark.
            beats = any(mark.HasField("alive") for _, mark in self._store.marks(run_id))
            return b"", not (beats or placer.own_streams)
        request = runs_pb2.GetReportRequest(runs=[run_id])
        if late := results.awaited_devices(self._store, request, now_ns):
            if (age_ns := now_ns - run.span[1]) < _PATIENCE_NS:
                return b"", False
            before = self._waiting.get(run_id)
            self._waiting[run_id] = _Waiting(late, now_ns + min(age_ns // 10, _LONGEST_REST_NS))
            if before and before.devices == late:
                return b"", False
        report = results.report(self._store, request, now_ns).runs[0]
        end_ns = round(datetime.fromisoformat(report.end).timestamp() * 1000) * 10**6
        # The name is a tag, so a point under a new one would count beside the earlier point.
        report.name = next(filter(None, (m.opened.name for _, m in self._store.marks(run_id))))
        return _line(report, self._file.cursor.run_times.setdefault(run_id, end_ns)), not late


def _line(run: RunReport, at_ns: int) -> bytes:
    fields: dict[str, line_protocol.Field] = {
        key: getattr(run, key)
        for key in ("start", "end", "duration_s", "mean_power_w", "peak_power_w", "complete")
    }
    fields |= {key: getattr(run.energy, key) for key in _ENERGY if run.energy}
    fields |= {f"work_{unit}": amount for unit, amount in run.work.items()}
    fields |= run.efficiency | {f"label_{key}": value for key, value in run.labels.items()}
    fields["errors"] = sum(finding.severity == "error" for finding in run.findings)
    fields["simulated"] = run.simulated
    start = line_protocol.series("joulemesh_run", {"id": run.id, "run": run.name})
    return line_protocol.point(start, fields, at_ns)
