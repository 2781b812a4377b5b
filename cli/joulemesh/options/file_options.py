"""The options that name a benchmark's logs and power files, gathered into one request."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from joulemesh.options import common, parsing
from joulemesh.options.declaring import FILE, argument, choice, group, option, path
from joulemesh_proto import settings
from joulemesh_proto.channels import BOUNDARIES
from joulemesh_proto.errors import InputError

if TYPE_CHECKING:
    from joulemesh_collector.pipeline.offline.files import FileRequest
    from joulemesh_collector.remote.influxdb_query import Database
    from joulemesh_collector.remote.prometheus import Server

_URL = re.compile(r"(?:([^=/]*)=)?(\w+://.*)", re.DOTALL)


def _boundary(text: str) -> str:
    if text.lower() not in BOUNDARIES:
        hint = settings.suggest(text.lower(), list(BOUNDARIES))
        raise InputError(f"--boundary: {text!r} is no boundary; {hint}")
    return text.lower()


def _interval_ns(text: str) -> int:
    if (interval_ns := round(parsing.length_s(text, "--interval") * 1e9)) <= 0:
        raise InputError(f"--interval: {text!r} is no time at all; write 1s or 100ms")
    return interval_ns


def _power_file(text: str) -> tuple[str, Path]:
    device, named, file = text.partition("=")
    return (
        (device, Path(file).expanduser()) if named and not Path(text).exists() else ("", Path(text))
    )


def _token(what: str, file: Path | None, variable: str) -> str | None:
    token = settings.read_secret(what, str(file) if file else None, None)
    return os.environ.get(variable) if token is None else token


def _servers(
    power: tuple[str, ...],
    query: tuple[str, ...],
    token_file: Path | None,
    influx_file: Path | None,
) -> "list[tuple[str, Server | Database]]":
    from joulemesh_collector.remote import influxdb
    from joulemesh_collector.remote.influxdb_query import SCHEMES, Database, is_query
    from joulemesh_collector.remote.prometheus import TOKEN_VARIABLE, Server

    servers: list[tuple[str, Server | Database]] = []
    for named, url in (found.groups("") for text in power if (found := _URL.fullmatch(text))):
        if url.partition("://")[0] in SCHEMES:
            token = _token("InfluxDB token", influx_file, influxdb.TOKEN_VARIABLE)
            servers.append((named, Database.at(url, token)))
        else:
            token = _token("bearer token", token_file, TOKEN_VARIABLE)
            servers.append((named, Server.at(url, token)))
    kinds, selects = {type(server) for _, server in servers}, [is_query(q.strip()) for q in query]
    if Database in kinds and not any(selects):
        raise InputError(
            "--power: InfluxDB needs --query 'SELECT FIELD FROM MEASUREMENT WHERE ...'"
        )
    if Database not in kinds and (any(selects) or influx_file):
        raise InputError(
            "--query SELECT and --influxdb-token-file need --power influxdb://HOST:8086/DATABASE"
        )
    if Server not in kinds and (not all(selects) or token_file):
        raise InputError("--query and --prometheus-token-file need a server; give --power URL")
    return servers


def _files(
    results: Path | None = argument(FILE, required=False, metavar="[PATH]"),
    power: tuple[str, ...] = option(
        "[DEVICE=]FILE", "A power log, or a server's URL.", type=str, multiple=True
    ),
    query: tuple[str, ...] = option(
        "SELECTOR",
        "A Prometheus selector (by default, the known power metrics), or InfluxDB's SELECT.",
        multiple=True,
    ),
    prometheus_token_file: Path | None = path(
        "FILE", "Holds its bearer token; or set JOULEMESH_PROMETHEUS_TOKEN."
    ),
    influxdb_token_file: Path | None = path(
        "FILE", "Holds its token or USER:PASSWORD; or set JOULEMESH_INFLUXDB_TOKEN."
    ),
    start: str | None = option("T", "The window's start, in ISO 8601."),
    end: str | None = option("T", "The window's end."),
    idle: str | None = option("START/END", "When the system was idle, for dynamic energy."),
    column: str | None = option(
        "NAME",
        "The power files' column to read. Of a table also A,B or all (devices), or A+B (feeds).",
    ),
    date_order: Literal["dmy", "mdy", "ymd"] | None = choice(
        ["dmy", "mdy", "ymd"],
        "Whether dates such as 01/02/2026 or 26-02-01 have the day, month or year first.",
    ),
    unit: str | None = option("U", "Of a table that states none: W, kW, Wh, kWh, J, ..."),
    decimal: str | None = choice(
        ["point", "comma"], "A table's decimal mark, for numbers such as 1,234."
    ),
    energy: Literal["total", "ending", "starting"] | None = choice(
        ["total", "ending", "starting"],
        "A table's energy is a running total, or of intervals that end or start at each row.",
    ),
    origin: str | None = option("T", "What a table's times count from, if undated."),
    interval: str | None = option(
        "D", "The time between the polls of a tool's log that has no times."
    ),
    sheet: str | None = option("NAME", "The sheet to read of an xlsx workbook."),
    series: str | None = option(
        "COLUMN|N|one",
        "What tells a file's meters apart: a column, N rows for each poll, or nothing.",
    ),
    time_unit: str | None = choice(
        ["ns", "us", "ms", "s", "min", "h"], "Of a table's elapsed time, if it states none."
    ),
    timezone: tuple[str, ...] = option(
        "[DEVICE=]Z", "The zone of times that have none.", multiple=True
    ),
    offset: tuple[str, ...] = option(
        "DEVICE=+5h", "Add this to a power log's stamps.", multiple=True
    ),
    boundary: tuple[str, ...] = option(
        "[DEVICE=]B", "What a log meters: wall, dc, gpu, ...", multiple=True
    ),
    name: str | None = option("TEXT", "The run's name; with several, their names' prefix."),
    labels: dict[str, str] = common.label,
    stated: common.Stated = common.stated,
) -> "FileRequest":
    from joulemesh_collector.formats.power_file import TableOptions
    from joulemesh_collector.pipeline.offline.files import EVERY_DEVICE, FileRequest

    zones = dict(parsing.per_device(timezone, parsing.zone))
    zone = zones.get(EVERY_DEVICE)
    times = [time for time in (start, end, origin, *(idle or "").split("/")) if time]
    return FileRequest(
        path=results,
        power=[_power_file(text) for text in power if not _URL.fullmatch(text)],
        servers=_servers(power, query, prometheus_token_file, influxdb_token_file),
        queries=[selector.strip() for selector in query],
        start_ns=parsing.unix_ns(start, "--start", zone) if start else None,
        end_ns=parsing.unix_ns(end, "--end", zone) if end else None,
        idle_ns=parsing.interval_ns(idle, "--idle", zone) if idle else None,
        window_local=zone is None and not all(map(parsing.has_zone, times)),
        column=column,
        date_order=date_order,
        unit=unit,
        table=TableOptions(
            decimal={"point": ".", "comma": ","}.get(decimal or ""),
            energy=energy,
            origin_ns=parsing.unix_ns(origin, "--origin", zone) if origin else None,
            sheet=sheet,
            series=series and series.strip().lower(),
            time_unit=time_unit,
            interval_ns=_interval_ns(interval) if interval else None,
        ),
        offsets_ns=parsing.offsets_ns(offset),
        zones=zones,
        boundaries=dict(parsing.per_device(boundary, _boundary)),
        system=stated.system,
        work=stated.work,
        name=name,
        labels=labels,
    )


files = group(_files)
