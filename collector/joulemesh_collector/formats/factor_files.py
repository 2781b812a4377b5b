"""Prices and carbon intensities over time: a table, or the JSON of WattTime or Electricity Maps."""

import json
import re
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from joulemesh_collector.formats import factor_times, text
from joulemesh_collector.formats.power.table import csv_file, headings, numbers, times
from joulemesh_collector.formats.power.table.grid import Cells, Grid, listed
from joulemesh_collector.formats.power.table.headings import vocabulary, words
from joulemesh_collector.formats.power_file import FileOptions, TableOptions
from joulemesh_collector.model import zones
from joulemesh_collector.model.factors import MOST_STEPS, RANGES, FactorFile, Key
from joulemesh_collector.model.run import iso_time
from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_proto.errors import InputError

_NAMES: dict[Key, frozenset[str]] = {
    "price_per_kwh": vocabulary("price prices tariff cost lmp lbmp preis prix precio"),
    "carbon_g_per_kwh": vocabulary("carbon co gco intensity moer aoer emissions"),
}
_GRAMS = {"g": 1.0, "gram": 1.0, "kg": 1e3, "t": 1e6, "tonne": 1e6, "lb": 453.59237}
_CENTS = vocabulary("c ct cts cent cents eurocent eurct usc snt p pence öre øre ore rp gr")
_CURRENCIES = vocabulary("EUR USD GBP CHF SEK NOK DKK PLN CZK JPY CNY INR CAD AUD NZD")
_SIGNS = {"€": {"EUR"}, "£": {"GBP"}, "$": {"USD", "CAD", "AUD", "NZD"}}
_MONEY = _CENTS | vocabulary("euro euros dollar dollars kr") | {c.lower() for c in _CURRENCIES}
_PER = re.compile(
    r"(.*?)(?:/|per)?[\s_-]*(?:([kmg])(?:ilo|ega|iga)? ?w(?:att)?[\s·*._-]?|w)h(?:rs?|ours?)?(?![a-z])",
    re.IGNORECASE,
)
_RATIO = re.compile(r"([^\W_]+|[$€£¥¢]) ?/")
_KWH = {"": 1e-3, "k": 1.0, "m": 1e3, "g": 1e6}


def read(named: FactorFile, key: Key, currency: str | None = None) -> FactorFile:
    """With its steps, in the key's unit, and the column that they are from."""
    path = Path(named.file)
    content = text.read_text(path)
    if content.count("\n") > 10 * MOST_STEPS:
        raise factor_times.too_long(path)
    if re.match(r'\s*(\[\s*)?\{\s*"', content):
        content = _as_table(path, content)
    try:
        return _from_table(path, content, named, key, currency)
    except InputError as error:
        # What is an option for a power file is a key here.
        message = re.sub(
            r"--(date-order|decimal|timezone)(?: (dmy|mdy|ymd|point|comma|\+01:00))?",
            lambda m: m[1].replace("-", "_") + (f' = "{m[2]}"' if m[2] else ""),
            str(error),
        )
        raise InputError(message) from None


def _as_table(path: Path, content: str) -> str:
    ends: list[str] = []
    try:
        document = json.loads(content)
        if isinstance(document, list):
            document = {"data": document}
        rows = document.get("data") or document["history"]
        if "point_time" in rows[0]:
            meta = document.get("meta", {})
            heading, pairs = meta.get("units"), [(row["point_time"], row["value"]) for row in rows]
            if period_s := meta.get("data_point_period_seconds"):
                period = timedelta(seconds=period_s)
                ends = [(datetime.fromisoformat(at) + period).isoformat() for at, _ in pairs]
        else:
            heading, pairs = "gCO2eq/kWh", [(r["datetime"], r["carbonIntensity"]) for r in rows]
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise InputError(
            f"{path} is not the whole JSON of WattTime (data, with point_time and value) or"
            " Electricity Maps (with datetime and carbonIntensity); fetch it again, or give a CSV"
        ) from None
    # As exponents, since 1.234 in a table may be a thousand.
    lines = [f"point_time\t{heading or 'value'}"]
    lines += (f"{at}\t{f'{v:.12e}' if isinstance(v, float) else v}" for at, v in pairs)
    if ends:
        lines = [f"{line}\t{end}" for line, end in zip(lines, ["end", *ends], strict=True)]
    return "\n".join(lines) + "\n"


def _from_table(
    path: Path, content: str, named: FactorFile, key: Key, currency: str | None
) -> FactorFile:
    # A sign of money goes behind its number, where a unit may stand.
    content = re.sub(r"([$€£¥]) ?(-?\d+(?:\.\d+|,\d+(?=[\";\t]|$))?)", r"\2\1", content, flags=re.M)
    content = factor_times.without_ranges(content)
    if (header := csv_file.header(content[: text.HEAD_BYTES])) is None:
        raise InputError(f"{path} has no column of times; give a table of times and values")
    told = TableOptions(decimal={"point": ".", "comma": ","}.get(named.decimal or ""))
    zone = zones.named(named.timezone, f"{path}: timezone") if named.timezone else None
    grid = Grid(
        path, content, header, FileOptions("", zone, date_order=named.date_order, table=told)
    )
    column = _column(grid, named.column, key)
    start_ns, end_ns = factor_times.intervals(grid, _amounts(grid))
    values = _values(grid, column, named.unit, key, currency)
    steps = _steps(grid, start_ns, end_ns, values).tobytes()
    return msgspec.structs.replace(named, column=grid.names[column], steps=steps)


def _amounts(grid: Grid) -> list[int]:
    """The columns of numbers that are no times. A "Day-ahead price" only sounds like one."""

    def is_amount(cell: str, timely: bool) -> bool:
        most = times.SERIAL_2000 if timely else 1e9
        return numbers.is_number(cell) and any(
            abs(numbers.value(cell, mark)) < most for mark in ".,"
        )

    return [
        i
        for i, (name, sample) in enumerate(zip(grid.names, grid.samples, strict=True))
        for timely in [bool(words(name) & headings.TIME) and not _kind(name)]
        if 2 * sum(is_amount(cell, timely) for cell in sample) > len(sample)
    ]


def _column(grid: Grid, wanted: str | None, key: Key) -> int:
    names, found = grid.names, _amounts(grid)
    if wanted:
        plain = " ".join(wanted.replace("₂", "2").lower().split())
        exact = [i for i in found if plain == names[i].lower()]
        fitting = exact or [i for i in found if plain in names[i].lower()]
    else:
        unnamed = [i for i in found if not (_kind(names[i]) or _is_other(names[i]))]
        fitting = [i for i in found if _kind(names[i]) == key] or unnamed
        for fits in (
            _PER.match,
            lambda name: "value" in words(name),
            lambda name: words(name) & {"lca", "life", "lifecycle"},
            lambda name: "version" not in words(name),
        ):
            fitting = [i for i in fitting if fits(names[i])] or fitting
    if len(fitting) != 1:
        have = listed([names[i] for i in fitting or found]) or "none"
        what = f"the column {wanted!r}" if wanted else f"a column for {key}"
        raise grid.error(
            f"has {'more than one that may be' if fitting else 'nothing that is'} {what}. Its"
            f' numbers are under {have}; pick one, as in {{ file = "…", column = "…" }}'
        )
    return fitting[0]


def _kind(heading: str) -> Key | None:
    per = _PER.match(heading)
    if per and _grams(per[1]):
        return "carbon_g_per_kwh"
    if per and (re.search(r"[$€£¥¢]", per[1]) or words(per[1].lower()) & _MONEY):
        return "price_per_kwh"
    return next((key for key, names in _NAMES.items() if words(heading) & names), None)


def _is_other(heading: str) -> bool:
    """As a load in kW is, or a traded volume in MWh."""
    return bool(headings.stated_unit(heading) or words(heading) & headings.CALLED_POWER)


def _grams(amount: str) -> float | None:
    bare = re.sub(r"co[2₂][\s_-]*(eq?(?![a-z]))?", " ", amount, flags=re.IGNORECASE)
    said = [word.removesuffix("s") for word in re.findall(r"[a-z]+", bare.lower())]
    return next((_GRAMS[word] for word in reversed(said) if word in _GRAMS), None)


def _values(grid: Grid, column: int, unit: str | None, key: Key, currency: str | None) -> Floats:
    mark, name = grid.mark(column), grid.names[column]
    beside = [i for i, sample in enumerate(grid.samples) if sample and _is_unit(sample[0], key)]
    beside += [i for i, each in enumerate(grid.names) if words(each) in ({"unit"}, {"units"})]
    beside = [i for i in beside if i != column]
    usual = "" if unit or _PER.match(name) else _unit_above(grid, key)
    # WattTime's own tables name no unit.
    if "point_time" in grid.names or words(name) & {"moer", "aoer"}:
        usual = usual or "lb/MWh"

    def convert(cells: Cells) -> list[Floats]:
        values, suffixes = numbers.read(cells(column), mark)
        others = zip(suffixes or [""] * len(values), *map(cells, beside), strict=True)
        stated = [
            unit or (said if _PER.match(said) and beside else f"{said} {name}")
            for said in map(" ".join, others)
        ]
        scales = {each: _scale(grid, each, usual, key, currency) for each in set(stated)}
        garbled = values <= numbers.GARBLED
        return [np.where(garbled, np.inf, values) * [scales[each] for each in stated]]

    if unit and not _PER.match(unit):
        raise grid.error(
            f"is said to be in {unit!r}; write a unit such as EUR/MWh, ct/kWh or lb/MWh"
        )
    values: Floats = grid.read(convert)[0]
    least, most = RANGES[key]
    if (wrong := (values < least) | (values > most)).any():
        seen = grid.shown(int(wrong.argmax()), column)
        if np.isinf(values[wrong.argmax()]):
            raise grid.error(f"{seen} is no number; write one such as -0.25, or leave it empty")
        raise grid.error(f"{seen} is no {key} from {least:g} to {most:g}; correct it, or its unit")
    return values


def _is_money(word: str) -> bool:
    return bool(re.fullmatch(r"[$€£¥¢]|[A-Z]{3}", word)) or word.lower() in _MONEY


def _is_unit(cell: str, key: Key) -> bool:
    is_code = key == "price_per_kwh" and cell.upper() in _CURRENCIES
    return is_code or (
        bool(_PER.match(cell)) and _kind(cell) == key and not numbers.is_number(cell)
    )


def _unit_above(grid: Grid, key: Key) -> str:
    """The one that a title names, or a line under the headings."""
    *above, below = islice(text.lines(grid.content), grid.header.lines + 1)
    cells = [
        *(above[:-1] if any(grid.header.names) else above),
        *below.split(grid.header.separator),
    ]
    return next((cell for cell in cells if _PER.match(cell) and _is_unit(cell, key)), "")


def _scale(grid: Grid, unit: str, usual: str, key: Key, currency: str | None) -> float:
    """What a number in that unit is in the key's own, which is meant where none is named."""
    if not _PER.match(unit):
        unit = f"{unit} {usual}"
    per = _PER.match(unit)
    amount, kwh = (per[1], _KWH[(per[2] or "").lower()]) if per else (unit, 1.0)
    kind, grams = _kind(per[0] if per else unit), _grams(amount)
    # As €/MW or EUR/100kWh is, it may be for another amount than is understood.
    ratio = any(_is_money(over) or _grams(over) for over in _RATIO.findall(amount))
    fits = kind in (key, None) and not (ratio and (not per or amount[-1:].isdigit()))
    if fits and key == "carbon_g_per_kwh":
        unclear = re.search(r"percent|%", unit) or (grams is None and kwh != 1)
        if not unclear and (per or grams in (None, 1)):
            return (grams or 1.0) / kwh
    elif fits:
        said = set(re.findall(r"[A-Z]+", unit.upper())) & _CURRENCIES
        said = said or {code for sign in unit for code in _SIGNS.get(sign, ())}
        if currency in _CURRENCIES and said and currency not in said:
            named = "/".join(sorted(said))
            raise grid.error(f"has prices in {named}, but the currency is {currency}")
        # An unknown word in the money's place may be a hundredth or a thousandth of it.
        over = _RATIO.findall(per[0])[-1:] if per and per[0][len(amount) :][:1] == "/" else []
        if all(
            _is_money(each) or _kind(each) or each in ("rate", "Rate", currency) for each in over
        ):
            last = {*headings.tokens(amount)[-2:], *headings.tokens(amount.lower())[-2:]}
            return (0.01 if "¢" in amount or last & _CENTS else 1.0) / kwh
    raise grid.error(
        f'has numbers in {unit.strip()!r}, which is no unit of {key}; state it with unit = "…"'
    )


def _steps(grid: Grid, start_ns: Stamps, end_ns: Stamps, values: Floats) -> Floats:
    known = np.isfinite(values)
    if not known.any():
        raise grid.error("has times but no values; export it again")
    table = np.column_stack([start_ns / 1e9, end_ns / 1e9, values])[known]
    start, end, values = np.unique(table, axis=0).T
    if (overlap := start[1:] < end[:-1]).any():
        at = iso_time(round(start[1:][overlap][0] * 1e9))
        raise grid.error(f"has two values for {at}; keep the rows of one zone and one tariff")
    at_s = np.union1d(start, end)
    from_then = np.full(len(at_s), np.nan)
    from_then[at_s.searchsorted(start)] = values
    changes = np.r_[True, from_then[1:] != from_then[:-1]]
    steps: Floats = np.column_stack([at_s, from_then])[changes]
    return steps
