"""`joulemesh report`."""

import click

from joulemesh.backend import Place
from joulemesh.options import common
from joulemesh.options import selection as selecting
from joulemesh.options.common import Stated
from joulemesh.options.declaring import Command
from joulemesh.options.window import window
from joulemesh.terminal.output import Output
from joulemesh_proto.v1 import runs_pb2


@click.command("report", cls=Command)
def command(
    selection: runs_pb2.RunSelection = selecting.selection,
    window: runs_pb2.GetReportRequest = window,
    rules: tuple[str, ...] = common.rules,
    wait: float = common.wait,
    stated: Stated = common.stated,
    place: Place = common.stored_place,
    output: Output = common.report_output,
) -> int:
    """Report on stored runs, open ones too, or on any window.

    RUN is an id, a name for the newest of that name, or a quoted pattern of names. With none,
    it is all that --where, --since and --until select, or else the newest of all.
    --start and --end cut it to a window. With --start and no RUN, the window is of --nodes, or
    else of the whole cluster, and no run is stored.
    """
    request = runs_pb2.GetReportRequest(
        system_json=stated.system.to_json(),
        work=stated.work,
        wait_s=wait,
        rules=rules,
        timeline=output.timeline,
    )
    request.MergeFrom(window)
    with place.open(existing=True) as backend:
        selecting.name_runs(backend, selection, request)
        report = backend.report(request)
    return output.show(report)
