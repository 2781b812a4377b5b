"""`joulemesh sweep`."""

import copy
import shlex
from dataclasses import astuple

import click

from joulemesh.backend import Place
from joulemesh.commands import run
from joulemesh.measuring.child import exit_like
from joulemesh.options import common, comparing, parsing
from joulemesh.options.declaring import Command, flag, group, option
from joulemesh.slurm import allocation
from joulemesh.sweeping import grid
from joulemesh.sweeping.checkpoint import Checkpoint
from joulemesh.sweeping.plan import Plan
from joulemesh.sweeping.runner import Runner
from joulemesh.terminal.output import Output, say
from joulemesh_collector.analysis.compare.metric import metric_of
from joulemesh_collector.model.comparison import SWEEP_LABEL, Terms
from joulemesh_proto.errors import InputError

_terms = group(
    Terms,
    metric=comparing.metric("the work for each joule, or else total_j"),
    meters=comparing.meters,
    spread=comparing.spread,
    anyway=comparing.anyway,
)


@click.command("sweep", cls=Command, context_settings={"allow_interspersed_args": False})
def command(
    param: tuple[str, ...] = option(
        "NAME=A,B",
        "A setting and its values; \\, is a comma within one. Every combination is a point.",
        multiple=True,
    ),
    repeats: int = option(
        "N", "Runs of each point. The points take turns.", type=click.IntRange(1, 100), default=3
    ),
    setup: str | None = option("CMD", "A shell command before each run, not measured.", type=str),
    cleanup: str | None = option("CMD", "A shell command at the end, also after Ctrl-C.", type=str),
    warmup: int = option(
        "N",
        "Unmeasured runs of each point, before its first.",
        type=click.IntRange(0, 100),
        default=0,
    ),
    cooldown: float = option(
        "DURATION", "A rest before each run.", default="0", parse=parsing.length_s
    ),
    terms: Terms = _terms,
    max_slowdown: float = comparing.percentage(
        100, "Also name the best that is this close to the fastest.", "10%"
    ),
    restart: bool = flag("Begin anew, where the sweep would resume."),
    show_output: bool = flag("Show the command's output, on standard error."),
    place: Place = common.place,
    output: Output = common.report_output,
    argv: tuple[str, ...] = common.argv,
) -> int:
    """Find the most efficient setting: measure a command at every combination of some.

    {NAME} is filled in in the command, in --setup and in the options of `joulemesh run`. Each run
    is stored with its params as labels. The same command resumes an interrupted sweep.
    The points of a benchmark's own sweep, such as GuideLLM's, come from its --log.
    """
    of_run = click.get_current_context().params
    if not param and of_run["log"] is None:
        raise InputError("give --param NAME=A,B, or the --log of a benchmark that sweeps by itself")
    options = [
        f"{each.opts[0]}={value}"
        for each in _OF_RUN
        for value in (of_run[each.name or ""] if each.multiple else [of_run[each.name or ""]])
        if value is not None
    ]
    options += shlex.split(place.option())
    plan = Plan(grid.points(param), argv, options, setup, cleanup, repeats, warmup, cooldown)
    _check(plan, terms, [cleanup, place.option(), *astuple(output)])
    checkpoint = Checkpoint(place.folder, plan, restart=restart)
    runner = Runner(plan, checkpoint, terms, show=show_output)
    finished = False
    try:
        runner.run()
        from joulemesh_collector.analysis.compare.sweep import sweep

        result = sweep(runner.tries(), terms, max_slowdown)
        result.id, result.complete = checkpoint.id, runner.complete
        result.findings += runner.findings
        if not runner.complete:
            say("interrupted; the same command resumes this sweep")
        status = output.show(result) if runner.complete or runner.reports else 0
        finished = runner.complete
    finally:
        checkpoint.close(finished=finished)
    if runner.ended_by:
        exit_like(-runner.ended_by)
    unclean = any(finding.severity == "error" for finding in runner.findings)
    return status or int(unclean or not result.is_ranked())


def _check(plan: Plan, terms: Terms, once: list[object]) -> None:
    """All that can be told before the first run. `once` is what does not change from point to point."""
    if allocation.has_ranks():
        raise InputError("each rank would sweep on its own; write `joulemesh sweep ... -- srun`")
    metric_of(terms.metric, None)
    names = set(plan.points[0])
    if SWEEP_LABEL in names:
        raise InputError(
            f"--param: {SWEEP_LABEL} is the label that holds the sweep's id; use another name"
        )
    if misplaced := names & grid.named_in(each for each in once if isinstance(each, str)):
        raise InputError(
            f"{{{min(misplaced)}}} has no value in --cleanup, the store's place or an output, which"
            " are of the whole sweep"
        )
    for params in plan.points:
        with run.command.make_context("run", plan.run_arguments(params, "id")) as parsed:
            parsing.work(parsed.params["work"])
    for name in sorted(names - grid.named_in([*plan.argv, *plan.options, plan.setup or ""])):
        say(f"warning: {{{name}}} is used nowhere, so its values change nothing")


def _as_text(of_run: click.Parameter) -> click.Parameter:
    """`run` checks its value, once that is filled in."""
    plain = copy.copy(of_run)
    plain.type, plain.callback = click.UNPROCESSED, None
    plain.metavar = of_run.metavar or "TEXT"
    return plain


_OWN = {"quiet", *(each.name for each in command.params)}
_OF_RUN = [_as_text(each) for each in run.command.params if each.name not in _OWN]
command.params += _OF_RUN
