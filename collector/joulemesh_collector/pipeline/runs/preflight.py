"""From what a store holds of a run or a window to a preflight, with no run added to it."""

from joulemesh_collector.analysis.quality.preflight import check
from joulemesh_collector.model.preflight import Preflight
from joulemesh_collector.pipeline.query import stored
from joulemesh_collector.store.interface import Store
from joulemesh_proto.v1.runs_pb2 import GetReportRequest


def of_window(store: Store, request: GetReportRequest, now_ns: int, duration_s: float) -> Preflight:
    (recording,) = stored.recordings(store, request, now_ns)
    return check(recording.whole(), duration_s)
