"""`joulemesh analyze`."""

import click

from joulemesh.options import common, comparing, file_options
from joulemesh.options.declaring import Command, flag
from joulemesh.terminal import progress
from joulemesh.terminal.output import Output
from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.model.progress import steps
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_proto.errors import InputError


@click.command("analyze", cls=Command)
def command(
    files: FileRequest = file_options.files,
    rules: tuple[str, ...] = common.rules,
    sweep: bool = flag("Give the result of the sweep that PATH holds, not the report."),
    metric: str | None = comparing.metric("the work for each joule. It implies --sweep"),
    output: Output = common.report_output,
) -> int:
    """Report on a benchmark's logs and power files, with no service.

    PATH is a result log or a folder of them. Without one, and without --start and --end, the window
    is the whole of the power files.
    """
    with progress.shown():
        report = build_report(steps("Analysing runs", load(files)), rules, timeline=output.timeline)
    if not (sweep or metric):
        return output.show(report)
    if not report.is_sweep():
        raise InputError(
            "--sweep needs load tests of an LLM server that differ in their settings, as GuideLLM's"
            " or AIPerf's sweeps do; `joulemesh compare` sets other runs against each other"
        )
    from joulemesh_collector.pipeline.offline.repeats import sweep_of

    return output.show(sweep_of(report, metric))
