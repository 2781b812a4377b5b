"""`joulemesh usage`."""

from functools import partial

import click

from joulemesh.options import common
from joulemesh.options.declaring import Command, group
from joulemesh.options.usage import Question
from joulemesh.terminal.output import Output


@click.command("usage", cls=Command)
def command(question: Question = group(Question), output: Output = common.report_output) -> int:
    """Add up who used the energy of a window, and what it cost.

    The rows and the unallocated energy add up to the meters. With RUN or --where, only those runs
    are added up, and the window is by default their time.
    """
    usage = question.ask()
    from joulemesh_collector.render.usage import markdown, print_usage, spreadsheet

    documents = {
        "csv": partial(spreadsheet, usage),
        "markdown": partial(markdown, usage, question.timezone),
    }
    if output.html:
        from joulemesh_collector.render.usage_page import usage_page

        documents["html"] = partial(usage_page, usage, question.timezone)
    output.result(usage.to_json(), partial(print_usage, usage, question.timezone), None, documents)
    return int(output.strict and usage.has_errors())
