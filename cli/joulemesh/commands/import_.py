"""`joulemesh import`."""

from typing import TextIO

import click

from joulemesh.backend import Place
from joulemesh.options import common, file_options
from joulemesh.options.declaring import Command
from joulemesh.terminal import listing, progress
from joulemesh.terminal.output import Output
from joulemesh_collector.model.marks import check_mark, to_marks
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_collector.pipeline.runs.importing import ImportBacklog
from joulemesh_collector.render.runs import runs_json
from joulemesh_collector.render.units import printable
from joulemesh_proto.v1 import runs_pb2


@click.command("import", cls=Command)
def command(
    files: FileRequest = file_options.files,
    place: Place = common.stored_place,
    output: Output = common.output,
) -> None:
    """Store a benchmark's logs and power files as runs. It reads what `analyze` reads.

    Importing the same files with the same options again adds nothing.
    """
    with progress.shown():
        recordings = load(files)
    runs = [recording.run for recording in recordings]
    for mark in (mark for run in runs for mark in to_marks(run)):
        check_mark(mark)
    with place.open() as backend:
        for recording in recordings:
            backend.deliver(ImportBacklog(recording))
    infos = [
        runs_pb2.RunInfo(
            id=r.id,
            name=r.name,
            labels=r.labels,
            devices=r.devices,
            start_ns=r.span[0],
            end_ns=r.span[1],
        )
        for r in runs
    ]

    def show(file: TextIO) -> None:
        listing.print_runs(infos, file)
        ids = " ".join(run.id for run in runs)
        print(f"\nFor the report:\njoulemesh report{printable(place.option())} {ids}", file=file)

    output.result(runs_json(infos), show)
