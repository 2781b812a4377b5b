"""`joulemesh usage`."""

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
    return output.show(question.ask(), zone=question.timezone)
