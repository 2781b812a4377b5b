"""A run's aligned readings in long form, as CSV or Parquet."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from joulemesh_collector.analysis.accounting import counted_power
from joulemesh_collector.analysis.report.devices import accounts_by_family
from joulemesh_collector.model.run import Run
from joulemesh_collector.model.streamed import Streamed
from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_collector.render.markup import cell
from joulemesh_proto.channels import UNITS
from joulemesh_proto.errors import JoulemeshError

_OF_CHANNEL = {
    **dict.fromkeys(
        ("unit", "device", "role", "channel", "quantity", "kind", "boundary"), "string"
    ),
    **dict.fromkeys(("part", "meter", "feed", "source"), "string"),
    "share": "double",
    "counted": "bool",
    "simulated": "bool",
    "run": "string",
    "run_id": "string",
    "window_s": "double",
    "wrap": "double",
}
"""The columns that follow time, phase and value, with their types in Arrow's words."""
_ROWS = 1 << 17

_Cell = str | float | bool


@dataclass(frozen=True)
class _Rows:
    """Readings of one channel, in order."""

    unix_ns: Stamps
    values: Floats
    phases: NDArray[np.intp]
    """Indices into `phase_names`."""
    phase_names: list[str]
    channel: dict[str, _Cell]


def write_csv(streamed: Streamed, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(["time", "phase", "value", *_OF_CHANNEL]) + "\n")
        for rows in _rows(streamed):
            rest = ",".join(cell(rows.channel[column]) for column in _OF_CHANNEL)
            names = [cell(name) for name in rows.phase_names]
            times = np.datetime_as_string(rows.unix_ns.astype("datetime64[ns]"), timezone="UTC")
            each = zip(times.tolist(), rows.phases.tolist(), rows.values.tolist(), strict=True)
            file.writelines(f"{at},{names[phase]},{value!r},{rest}\n" for at, phase, value in each)


def need_pyarrow() -> None:
    if importlib.util.find_spec("pyarrow") is None:
        raise JoulemeshError("Parquet needs pyarrow; run `pip install 'joulemesh[parquet]'`")


def write_parquet(streamed: Streamed, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {"time": pa.timestamp("ns", "UTC"), "phase": "string", "value": "double"}
    schema = pa.schema(list((types | _OF_CHANNEL).items()))
    with path.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
        # A row group for each channel of a large cluster would make the footer the larger part.
        group, size = [], 0
        for rows in _rows(streamed):
            count = len(rows.values)
            columns = [rows.unix_ns, pa.array(rows.phase_names).take(rows.phases), rows.values]
            columns += [pa.repeat(rows.channel[column], count) for column in _OF_CHANNEL]
            group.append(pa.table(columns, schema=schema))
            if (size := size + count) >= _ROWS:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def data_frame(streamed: Streamed) -> Any:
    """The same table for pandas. Texts are categories, which take a byte or two a row."""
    import pandas as pd

    pieces = list(_rows(streamed))
    counts = np.array([len(rows.values) for rows in pieces], np.intp)

    def joined(arrays: list[NDArray[Any]], kind: type) -> NDArray[Any]:
        return np.concatenate([np.empty(0, kind), *arrays])

    names = pd.Categorical(pieces[0].phase_names if pieces else [])
    columns = {
        "time": pd.to_datetime(joined([rows.unix_ns for rows in pieces], np.int64), utc=True),
        "phase": names.take(joined([rows.phases for rows in pieces], np.intp)),
        "value": joined([rows.values for rows in pieces], float),
    }
    for column, kind in _OF_CHANNEL.items():
        cells = [rows.channel[column] for rows in pieces]
        each = pd.Categorical(cells) if kind == "string" else np.array(cells, kind)
        columns[column] = each.repeat(counts)
    return pd.DataFrame(columns)


def _rows(streamed: Streamed) -> Iterator[_Rows]:
    about = streamed.about()
    run = about.run
    starts, phase_names = _stretches(run)
    for account in chain.from_iterable(accounts_by_family(about, streamed.traces_of)):
        in_total = counted_power.series_of(account) if account.counts else []
        for series in account.device.series:
            trace, channel = series.trace, series.channel
            cells: dict[str, _Cell] = structs.asdict(channel) | {
                "unit": UNITS.get(channel.quantity) or channel.label("unit") or "",
                "role": account.device.role,
                "channel": channel.name,
                "source": trace.source,
                "share": float(account.device.share),
                "counted": series in in_total,
                "simulated": trace.simulated,
                "run": run.name,
                "run_id": run.id,
                "window_s": float(channel.window_s),
                "wrap": float(channel.wrap),
            }
            order = np.argsort(trace.stamps_ns, kind="stable")
            for first in range(0, len(order), _ROWS):
                piece = order[first : first + _ROWS]
                stamps = trace.stamps_ns[piece]
                phases = np.searchsorted(starts, stamps, "right")
                unix_ns = stamps + about.wall_shift_ns
                yield _Rows(unix_ns, trace.values[piece], phases, phase_names, cells)


def _stretches(run: Run) -> tuple[Stamps, list[str]]:
    """When the phases under way change, and their names before the first change and after each."""
    edges = [np.ravel(phase.windows) for phase in run.phases]
    starts = np.unique(np.concatenate(edges))
    inside = np.array([np.searchsorted(each, starts, "right") % 2 for each in edges], bool)
    names = np.array([phase.name for phase in run.phases])
    return starts, ["", *("+".join(names[flags]) for flags in inside.T)]
