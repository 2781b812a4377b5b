"""`joulemesh store`."""

import math
from contextlib import closing
from pathlib import Path
from typing import TextIO

import click
import msgspec

from joulemesh.backend import Place
from joulemesh.options import common
from joulemesh.options import selection as selecting
from joulemesh.options.declaring import FILE, Commands, argument, flag, option
from joulemesh.terminal.output import Output, say
from joulemesh_collector.store import backups, open_store, ownership
from joulemesh_collector.store.interface import Stretch
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import runs_pb2

_LIMIT = click.FloatRange(0, 1e6, min_open=True)


@click.group("store", cls=Commands)
def command() -> None:
    """Back up, restore, describe, prune or move the store in a data folder on this machine."""


@command.command()
def backup(
    file: Path = argument(FILE),
    force: bool = flag("Replace FILE if it is an earlier backup."),
    folder: Path = common.folder,
) -> None:
    """Copy the store to FILE. A collector may go on ingesting meanwhile."""
    backups.back_up(folder, file, force=force)
    say(f"backed up the store in {folder} to {file}")


@command.command()
def restore(
    file: Path = argument(FILE),
    force: bool = flag("Replace the store that is there, and keep it aside."),
    folder: Path = common.folder,
) -> None:
    """Make the backup FILE the store. Agents then deliver the rest from their spools."""
    aside = backups.restore(folder, file, force=force)
    say(f"restored {file} to {folder}" + (f"; what was there is in {aside}" if aside else ""))


@command.command()
def info(place: Place = common.stored_place, output: Output = common.output) -> None:
    """Show the store's format, size, span of time, counts, growth and days left."""
    from joulemesh_collector.pipeline.storage.overview import overview

    if place.collector:
        with place.connect() as backend:
            facts = backend.store_info()
    else:
        facts = overview(place.location)
    _result(output, "joulemesh.store/1", facts)


@command.command()
def move(
    url: str = argument(str),
    folder: Path = common.folder,
    output: Output = common.output,
) -> None:
    """Copy the store into a new ClickHouse database at URL, and check the copy. The folder stays."""
    from joulemesh_collector.store.clickhouse import move
    from joulemesh_collector.store.location import servers_at

    servers, path = servers_at(url), backups.existing_store(folder)
    moved = move.move(path.parent, servers)
    _result(output, "joulemesh.move/1", {"from": str(path), "to": str(servers), **moved._asdict()})


@command.command()
def prune(
    retain_days: float | None = option("N", "Thin readings older than this.", type=_LIMIT),
    retain_gb: float | None = option("N", "Thin the oldest beyond this size.", type=_LIMIT),
    retain_open_days: float | None = option(
        "N",
        "Spare this much of each open run that is kept.  [default: 30]",
        type=click.FloatRange(0, 1e4, min_open=True),
    ),
    folder: Path = common.folder,
    output: Output = common.output,
) -> None:
    """Compact a store that no collector serves, renew its rollups, and thin old readings."""
    from joulemesh_collector.pipeline.clocks.timebase import Line
    from joulemesh_collector.pipeline.storage import compaction, rebuilding, retention
    from joulemesh_collector.pipeline.storage.outlook import Limits
    from joulemesh_collector.service.config import RETAIN_OPEN_DAYS

    open_days = retain_open_days or RETAIN_OPEN_DAYS
    if math.isnan((retain_days or 0) + (retain_gb or 0) + open_days):
        raise InputError(
            "--retain-days, --retain-gb and --retain-open-days take numbers above zero"
        )
    path = backups.existing_store(folder)
    advice = "it prunes by itself, as `retain_days` and `retain_gb` in its settings say"
    with closing(open_store(path.parent)) as store, ownership.unserved(path.parent, advice):
        before, repacked = store.usage().size_bytes, 0
        while batches := compaction.compact(store, compaction.CHUNK_TICKS):
            repacked += batches
        limits = Limits(retain_days, retain_gb, open_days, reserve_gb=0)
        outcome = retention.prune(store, Line(store).now_ns(), limits)
        rebuilt, _ = rebuilding.rebuild(store, Stretch.of_each(store.all_streams()))
        store.shrink()
    if outcome.excess_bytes:
        say(f"warning: {outcome.warning()}")
    sizes = {"before_bytes": before, "after_bytes": path.stat().st_size}
    counts = {"repacked": repacked, "rollups": rebuilt}
    _result(output, "joulemesh.prune/1", counts | outcome._asdict() | sizes)


@command.command()
def release(
    selection: runs_pb2.RunSelection = selecting.selection, place: Place = common.stored_place
) -> None:
    """Let retention thin the readings of these runs, by giving them the label keep=no.

    Their results and bills stay. Runs that have the label `keep` are left as they are.
    """
    from joulemesh_collector.pipeline.storage.horizon import KEEP

    if not selection.ByteSize():
        raise InputError(
            "name the runs to release, or select them with --where, --since or --until"
        )
    with place.open(existing=True) as backend:
        runs = [run for run in selecting.find(backend, selection) if KEEP not in run.labels]
        for run in runs:
            backend.change(runs_pb2.EditRunRequest(run=run.id, labels={KEEP: "no"}))
    say(f"released {len(runs):,} run{'s' * (len(runs) != 1)}")


def _result(output: Output, schema: str, facts: dict[str, object]) -> None:
    from joulemesh_collector.render.units import printable

    def show(file: TextIO) -> None:
        width = max(13, *map(len, facts))
        for key, value in facts.items():
            if isinstance(value, bool):
                value = "yes" if value else "no"
            text = f"{value:,}" if isinstance(value, int | float) else str(value or "-")
            print(f"{key.replace('_', ' '):<{width}} {printable(text)}", file=file)

    output.result(msgspec.json.encode({"schema": schema, **facts}), show)
