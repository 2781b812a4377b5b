"""The options that ask for a window: of runs, or of nodes."""

from datetime import tzinfo

from joulemesh.options import common, parsing
from joulemesh.options.declaring import group, option
from joulemesh_proto import nodeset
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import runs_pb2


def _request(
    nodes: str | None = option("SET", "In place of a run: n1,n2 or n[01-64]."),
    start: str | None = option("T", "Only from then on: ISO 8601, by the collector's clock."),
    end: str | None = option("T", "Only until then."),
    last: float | None = option("DURATION", "Only the end, such as 1h.", parse=parsing.positive_s),
    timezone: tzinfo | None = common.timezone("The zone of times that have none; else local."),
) -> runs_pb2.GetReportRequest:
    if start is not None and last is not None:
        raise InputError("--start and --last both say where the window begins; give one")
    if nodes is not None and start is None and last is None:
        raise InputError("--nodes needs a window; give --start and --end, or --last")
    return runs_pb2.GetReportRequest(
        devices=[] if nodes is None else nodeset.expand(nodes),
        start_ns=None if start is None else parsing.unix_ns(start, "--start", timezone),
        end_ns=None if end is None else parsing.unix_ns(end, "--end", timezone),
        last_s=last or 0.0,
    )


window = group(_request)
