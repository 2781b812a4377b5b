"""Carries marks that this machine's clock stamped to a collector."""

import os
from collections.abc import Sequence
from dataclasses import astuple

from joulemesh.backend import CREDENTIAL_OPTIONS, Place
from joulemesh.marks.journal import State
from joulemesh.marks.progress import Figures
from joulemesh.options import common, declaring
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import InputError, JoulemeshError
from joulemesh_proto.v1.marks_pb2 import Mark
from joulemesh_proto.v1.runs_pb2 import AddMarksRequest


class ToCollector:
    def __init__(self, place: Place, run_id: str) -> None:
        """The id is empty until the collector has given one."""
        self.place = place
        self.run_id = run_id
        self._epoch = self._offset_ns = self._own_bound_ns = self._bound_ns = 0
        self._latest: dict[tuple[int, str], int] = {}

    @staticmethod
    def of(state: State) -> "ToCollector":
        [place] = declaring.read(state["place"], place=common.place)
        return ToCollector(place, state["id"])

    def state(self) -> State:
        named = zip(CREDENTIAL_OPTIONS, astuple(self.place.credentials), strict=True)
        files = [f"{option}={os.path.abspath(file)}" for option, file in named if file]
        return {"id": self.run_id, "place": [f"--collector={self.place.collector}", *files]}

    def is_open(self) -> bool:
        """With its collector away, the run is taken to be open, and the marks wait."""
        try:
            with self.place.connect() as backend:
                return backend.add_marks(AddMarksRequest(run_id=self.run_id, read=True)).open
        except JoulemeshError as error:
            return not isinstance(error, InputError)

    def carry(self, marks: Sequence[Mark], *, read: bool) -> None:
        if not self.run_id:
            raise JoulemeshError("the collector does not have the run")
        request = AddMarksRequest(run_id=self.run_id, marks=marks, read=read)
        with self.place.connect() as backend:
            self._align(*backend.line_offset())
            latest = dict(self._latest)
            for mark in request.marks:
                mark.at_ns, mark.epoch = mark.at_ns + self._offset_ns, self._epoch
                if mark.HasField("phase"):
                    self._bound_ns = max(self._bound_ns, self._own_bound_ns)
                    key = self._epoch, mark.phase.name
                    # A new offset must not put a short window's end before its beginning.
                    if not mark.phase.begins:
                        mark.at_ns = max(mark.at_ns, latest.get(key, 0))
                    latest[key] = mark.at_ns
                elif mark.HasField("relay"):
                    mark.relay.bound_s = self._bound_ns / 1e9
            backend.add_marks(request)
            self._latest = latest

    def settle(self) -> None:
        """What was carried is stored, and the collector's reports wait for its agents."""

    def so_far(self, work: dict[str, float], *, asked: bool) -> Figures | None:
        """As the live view has it. That is some seconds old, so the work until now does not fit it."""
        if not asked:
            return None
        with self.place.connect() as backend:
            live, now_ns = backend.live(), Clock().now_ns()
        if live.cluster is None or live.age_s is None:
            return None
        for run in live.cluster.runs:
            if run.id == self.run_id and run.so_far and run.age_s is not None:
                return Figures(
                    at_ns=now_ns - round((live.age_s + run.age_s) * 1e9),
                    duration_s=max(0.0, live.cluster.unix_s - run.age_s - run.start_unix_s),
                    energy_j=run.so_far.energy_j,
                    own_gpus_j=run.so_far.own_gpus_j,
                    boundary=run.boundary,
                    simulated=run.simulated,
                )
        return None

    def _align(self, epoch: int, offset_ns: int, bound_ns: int) -> None:
        """An offset stays while it fits the new exchange, so that jitter stretches no phase."""
        if epoch != self._epoch or abs(offset_ns - self._offset_ns) > bound_ns:
            self._epoch, self._offset_ns = epoch, offset_ns
        self._own_bound_ns = bound_ns + abs(offset_ns - self._offset_ns)
