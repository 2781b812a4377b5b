"""Usage as a table: in a terminal, in Markdown, and for a spreadsheet."""

from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from typing import TextIO

from joulemesh_collector.model.usage import RUN, Row, Usage
from joulemesh_collector.render import phrases, terminal, units
from joulemesh_collector.render.markup import (
    Record,
    codes,
    csv_table,
    markdown_document,
    markdown_list,
    markdown_table,
    markdown_text,
)
from joulemesh_collector.render.tables import Table
from joulemesh_collector.render.terminal import text

_CONVENTION = "What runs share is split by convention, not measured."
_FIGURES = ("runs", "energy_j", "low_j", "high_j", "measured_j", "spread_j", "tokenless_j")
_PRICED = ("cost", "co2e_kg", "water_l")
_OWN_COLUMNS = "unallocated", "name", *_FIGURES, *_PRICED, "currency", "simulated", *codes(())
_EFFICIENCIES = {"joules_per_token": "J/token", "gb_per_s_per_w": "GB/s/W"}


def print_usage(usage: Usage, file: TextIO, zone: tzinfo | None = None) -> None:
    rows = table(usage, zone)
    lines = [(text("Total", "dim"), text(total(usage)))]
    lines += terminal.finding_rows((each, each.message) for each in usage.findings)
    shown = [terminal.table(rows, spare="Measured")] if rows.rows else []
    terminal.show(file, text(title(usage, zone), "bold"), *shown, terminal.labelled(lines))


def markdown(usage: Usage, zone: tzinfo | None) -> str:
    rows = table(usage, zone)
    notes = (f"{each.severity}: {each.message} ({each.code})" for each in usage.findings)
    blocks = [f"# {markdown_text(title(usage, zone))}", markdown_table(*rows) * bool(rows.rows)]
    return markdown_document(usage, [*blocks, markdown_list([f"Total: {total(usage)}", *notes])])


def records(usage: Usage) -> list[Record]:
    """A row each, the unallocated ones too, so that `energy_j` adds up to the total."""
    about: Record = {"currency": usage.currency, "simulated": usage.simulated}
    about |= codes(usage.findings)
    found: list[Record] = []
    for row, unallocated in _in_order(usage):
        own: Record = {"unallocated": unallocated, "name": row.name}
        own |= {name: getattr(row, name) for name in (*_FIGURES, *_PRICED)} | about
        own |= {f"work.{unit}": amount for unit, amount in row.work.items()}
        own |= {f"efficiency.{key}": value for key, value in row.efficiency.items()}
        keys = {_column(key): row.keys.get(key) for key in usage.by}
        found.append({"start": row.start, "end": row.end, **keys, **own})
    return found


def columns(usage: Usage) -> list[str]:
    """Those that every usage has."""
    return ["start", "end", *map(_column, usage.by), *_OWN_COLUMNS]


def spreadsheet(usage: Usage, zone: tzinfo | None = None) -> str:
    """Its times are in UTC, whatever the zone."""
    return csv_table(records(usage), columns(usage))


def _column(key: str) -> str:
    taken = key in ("start", "end", *_OWN_COLUMNS) or key.startswith(("work.", "efficiency."))
    return f"label.{key}" if taken else key


def _in_order(usage: Usage) -> list[tuple[Row, bool]]:
    rows = [*((row, False) for row in usage.rows), *((row, True) for row in usage.unallocated)]
    return sorted(rows, key=lambda each: each[0].start)


def _local(iso: str, zone: tzinfo | None) -> str:
    moment = datetime.fromisoformat(iso).astimezone(zone)
    said = moment.isoformat(" ", "seconds" if moment.second else "minutes")
    return said.replace("+00:00", "Z") if zone is UTC else said


def title(usage: Usage, zone: tzinfo | None) -> str:
    window = f"Usage from {_local(usage.start, zone)} to {_local(usage.end, zone)}"
    return window + "  SIMULATED" * usage.simulated


def total(usage: Usage) -> str:
    if usage.total_j is None:
        return "unknown"
    said, costs = phrases.joules(usage.total_j), [r.cost for r in (*usage.rows, *usage.unallocated)]
    if costs and None not in costs:
        said += f", {_money(sum(filter(None, costs)))} {usage.currency or ''}".rstrip()
    return f"{said}. {_CONVENTION}"


def _money(amount: float | None) -> str:
    if amount is None:
        return units.UNKNOWN
    return f"{amount:,.2f}" if abs(amount) >= 1 else units.number(amount, 3)


def table(usage: Usage, zone: tzinfo | None) -> Table:
    rows = _in_order(usage)
    timed = len({row.start for row, _ in rows}) > 1
    words = [*["From"] * timed, *(usage.by or ["Used by"]), *["Name"] * (RUN in usage.by)]
    cost = f"Cost {usage.currency or ''}".strip()
    figures = "Runs", "Energy", "95%", "Measured", cost, "CO2e", "Work", "Efficiency", "No token"
    body = [
        (*[_local(row.start, zone)] * timed, *keys_of(usage, row, nobody), *_figures(row))
        for row, nobody in rows
    ]
    return Table([*words, *figures], body, len(words)).filled()


def keys_of(usage: Usage, row: Row, unallocated: bool) -> list[str]:
    if unallocated:
        keys = [row.keys.get(key) or "" for key in usage.by] or [""]
        keys[0] = f"{keys[0]} (unallocated)".strip()
    else:
        keys = [row.keys[key] or "(none)" for key in usage.by] or ["runs"]
    return keys + [row.name or ""] * (RUN in usage.by)


def _figures(row: Row) -> Iterator[str]:
    joules = row.energy_j
    yield str(row.runs or "")
    yield units.si(joules / 3600, "Wh")
    yield units.plus_minus(row.low_j, joules, row.high_j).strip()
    yield f"{row.measured_j / joules:.1%}" if joules else ""
    yield _money(row.cost)
    yield units.UNKNOWN if row.co2e_kg is None else f"{units.number(row.co2e_kg)} kg"
    unit = "tokens" if "tokens" in row.work else next(iter(row.work), None)
    yield f"{units.count(row.work[unit])} {unit}" if unit else ""
    names = _EFFICIENCIES | {f"{unit}_per_joule": f"{unit}/J"}
    key = next((each for each in names if each in row.efficiency), None)
    yield f"{units.number(row.efficiency[key])} {names[key]}" if key else ""
    yield units.si(row.tokenless_j / 3600, "Wh") if row.tokenless_j else ""
