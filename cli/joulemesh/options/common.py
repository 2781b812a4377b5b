"""Options that several commands share."""

import functools
import os
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from joulemesh.backend import CREDENTIAL_OPTIONS, Place
from joulemesh.options import completion, parsing
from joulemesh.options.declaring import argument, choice, flag, group, option, path
from joulemesh.terminal.output import Output
from joulemesh_collector.model.rules import RULE_SETS
from joulemesh_collector.model.system import System, load_system, system_from_json
from joulemesh_proto import labels
from joulemesh_proto.credentials import Credentials
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1.marks_pb2 import RunOpened


@dataclass(frozen=True)
class Stated:
    """What the user tells about a run that no sensor does."""

    system: System
    work: dict[str, float]


def with_factors_of(opened: RunOpened, start_ns: int, end_ns: int | None = None) -> RunOpened:
    """Its description with the prices of that time alone, to be frozen into a run."""
    narrowed = copy(opened)
    narrowed.system_json = system_from_json(opened.system_json).for_run(start_ns, end_ns).to_json()
    return narrowed


def make_stated(system: Path | None, work: tuple[str, ...], ssds: int | None) -> Stated:
    described = load_system(system) if system else System()
    if described.factor_files():
        from joulemesh_collector.pipeline import factors  # Slow to load.

        described = factors.with_values(described)
    return Stated(described.overlaid(System(ssds=ssds)), parsing.work(work))


def _place(
    collector: str | None, data_dir: Path | None, credentials: Credentials, store: str | None = None
) -> Place:
    """What the command line names goes before what the environment does."""
    named = set(filter(is_typed, ("collector", "store", "data_dir")))
    if "store" in named and len(named) > 1:
        other = min(named - {"store"}).replace("_", "-")
        raise InputError(f"--{other} and --store name two stores; give one")
    if named and "collector" not in named:
        collector = None
    if collector or (named and "store" not in named):
        store = None
    return Place(collector, data_dir, credentials, store)


def is_typed(key: str) -> bool:
    """Its value comes from the command line, not from the environment or a default."""
    return click.get_current_context().get_parameter_source(key) is ParameterSource.COMMANDLINE


def outranked(key: str, prefix: str) -> bool:
    """A daemon's own variable goes before the one that all commands share, but not an option."""
    return not is_typed(key) and bool(os.environ.get(prefix + key.upper()))


def timezone(said: str) -> Any:
    return option("Z", said, parse=lambda named, _: parsing.zone(named) if named else None)


def _document(said: str) -> Any:
    return option("FILE", said, type=str)


run = argument(shell_complete=completion.runs)
runs = argument(nargs=-1, metavar="[RUN]...", shell_complete=completion.runs)
argv = argument(click.UNPROCESSED, nargs=-1, required=True, metavar="-- COMMAND...")
config = path("FILE", "The settings, in TOML.")
log_format = choice(
    ["text", "json"], "With json, one object a line.", default="text", envvar="JOULEMESH_LOG_FORMAT"
)
data_dir = path(
    "DIR", "The store's folder; by default, in the user's data folder.", envvar="JOULEMESH_DATA_DIR"
)
folder = group(lambda data_dir: Place(data_dir=data_dir).folder, data_dir=data_dir)
store = option(
    "URL",
    "A store in ClickHouse, in place of a folder: clickhouse://HOST/DATABASE.",
    type=str,
    envvar="JOULEMESH_STORE",
)
collector = option(
    "ADDR",
    "The collector's HOST:PORT, or several of one store with commas.",
    envvar="JOULEMESH_COLLECTOR",
)
work = option("UNIT=N", "Work done, such as tokens=2.5e7.", multiple=True)
label = option(
    "KEY=VALUE",
    "A label of the run, such as user=ada.",
    named="--label",
    multiple=True,
    parse=lambda texts, _: labels.parse(texts),
)
log = path("PATH", "The benchmark's log or result folder, which gives the phases and the work.")
rules = choice(
    RULE_SETS, "Check against these rules; for MLPerf's logs, their own by default.", multiple=True
)
wait = option(
    "DURATION",
    "How long to wait for devices that have not delivered yet.",
    default="15s",
    parse=parsing.length_s,
)
stated = group(
    make_stated,
    system=path(
        "FILE", "What no sensor tells, in TOML: switches' rated power, supplies' efficiency."
    ),
    work=work,
    ssds=option("N", "For GB/s/W per SSD.", type=click.IntRange(1, 10**9)),
)

_CREDENTIALS = {
    (key := name[2:].replace("-", "_")): option(
        "FILE" if name.endswith("-file") else "DIR",
        said,
        type=str,
        envvar=f"JOULEMESH_{key.upper()}",
    )
    for name, said in CREDENTIAL_OPTIONS.items()
}
credentials = group(lambda credentials, **files: Credentials(credentials, **files), **_CREDENTIALS)
cluster = group(Place, collector=collector, credentials=credentials)
place = group(_place, collector=collector, data_dir=data_dir, credentials=credentials)
stored_place = group(
    _place, collector=collector, data_dir=data_dir, store=store, credentials=credentials
)
"""For commands about stored runs, which can also open a store in ClickHouse themselves."""

_json = _document("Write the result as JSON; - is standard output.")
output = group(Output, json=_json)
calibration_output = group(functools.partial(Output, calibration=True), json=_json)
report_output = group(
    Output,
    json=_json,
    html=_document("Write it as one page with charts."),
    markdown=_document("Write it as Markdown."),
    csv=_document("Write its figures as CSV."),
    strict=flag("Exit with 1 if a finding is an error."),
)
