"""`joulemesh export`."""

from pathlib import Path
from typing import TextIO

import click
import msgspec

from joulemesh.backend import Place
from joulemesh.options import common
from joulemesh.options import selection as selecting
from joulemesh.options.common import Stated
from joulemesh.options.declaring import Command, choice, flag, option, path
from joulemesh.terminal.output import Output
from joulemesh_collector.formats import bundle
from joulemesh_collector.model.export import Export, ExportedRun
from joulemesh_collector.pipeline.export import Exporter, file_per_run, tables, write_bundle
from joulemesh_collector.pipeline.export.folder import staged
from joulemesh_collector.pipeline.export.mlperf import TrainingExport
from joulemesh_collector.render.units import printable, si
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import runs_pb2

_TRAINING = "mlperf-training"
_FILE_PER_RUN = {
    "csv": file_per_run(".csv", tables.write_csv),
    "parquet": file_per_run(".parquet", tables.write_parquet),
    "bundle": file_per_run(bundle.SUFFIX, write_bundle),
}


@click.command("export", cls=Command)
def command(
    selection: runs_pb2.RunSelection = selecting.selection,
    kind: str = choice(
        [_TRAINING, *_FILE_PER_RUN],
        "Submission logs, tables of readings, or a file that `analyze` reads anywhere.",
        named="--format",
        required=True,
    ),
    out: Path = path("DIR", "Where to write.", required=True),
    overwrite: bool = flag("Replace an earlier export there."),
    force: bool = flag("Write MLPerf logs of a partial, incomplete or simulated run."),
    log: tuple[Path, ...] = path(
        "FILE", "The result log of a run that has none; once for each run.", multiple=True
    ),
    log_node: str | None = option("N", "Whose clock --log is by: a node, or `collector`."),
    wait: float = common.wait,
    stated: Stated = common.stated,
    place: Place = common.stored_place,
    output: Output = common.output,
) -> None:
    """Write stored runs as MLPerf Training logs, CSV, Parquet or bundles.

    RUN is an id, a name for the newest of that name, or a quoted pattern of names. With none,
    it is all that --where, --since and --until select, or else the newest of all.
    """
    if log and kind != _TRAINING:
        raise InputError(f"--log is for --format {_TRAINING}; leave it out")
    if log_node and not log:
        raise InputError("--log-node is about the file of --log; give both, or neither")
    if kind == "parquet":
        tables.need_pyarrow()
    exporter: Exporter = _FILE_PER_RUN.get(kind) or TrainingExport(force, log, log_node)
    request = runs_pb2.GetReportRequest(
        system_json=stated.system.to_json(), work=stated.work, wait_s=wait
    )
    with place.open(existing=True) as backend, staged(out, overwrite=overwrite) as staging:
        selecting.name_runs(backend, selection, request)
        exported = list(exporter(backend.recordings(request), staging))

    def show(file: TextIO) -> None:
        for line in (line for run in exported for line in _lines(run, out)):
            print(printable(line), file=file)

    output.result(
        msgspec.json.encode(Export(format=kind, out=printable(str(out)), runs=exported)), show
    )


def _lines(run: ExportedRun, out: Path) -> list[str]:
    states = ["simulated"] * run.simulated + ["incomplete"] * (not run.complete)
    head = f"{run.name} ({', '.join([run.id, *states])}): {out / run.files[0]}"
    if run.mlperf is None:
        return [head]
    details = [
        f"{si(run.mlperf.energy_j, 'J', 6)} by MLPerf's arithmetic; not an official result.",
        f"Meters and method: {out / run.files[-1]}",
        *(f"Forced, though {reason}." for reason in run.mlperf.forced),
        *run.mlperf.notes,
    ]
    return [head, *(f"  {line}" for line in details)]
