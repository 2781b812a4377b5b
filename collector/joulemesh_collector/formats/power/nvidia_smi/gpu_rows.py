"""Tells which rows of an nvidia-smi log are of which GPU, also where no column says so."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from joulemesh_collector.formats import stamps
from joulemesh_collector.formats.power import polls
from joulemesh_collector.formats.power.nvidia_smi.query_table import QUERY, Rows, Table
from joulemesh_collector.formats.power_file import FileOptions
from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_proto.errors import InputError

_IDENTITIES = ("uuid", "pci.bus_id", "index", "serial")
_MOST_GPUS = 16
_WITHIN_REFRESH_NS = 50_000_000


@dataclass(frozen=True)
class Gpu:
    device: str
    number: int
    rows: Rows
    stamps_ns: Stamps
    facts: dict[str, str]
    """What its rows say of its index, uuid, name and compute_cap."""


def identity(table: Table) -> str | None:
    """The column that tells the most GPUs apart."""
    counts = {f: sum(map(bool, table.columns[f].texts)) for f in _IDENTITIES if f in table.columns}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    # A script's own column names the GPUs if it counts from 0 in every poll.
    if (own := table.columns.get("id")) and 2 < len(own.texts) <= 65 and own.texts[1][-1:] == "0":
        count, codes = len(own.texts) - 1, own.codes[:50_000]
        in_turn = (codes[count:] == codes[:-count]) & (codes[count:] != codes[count - 1 : -1])
        return "id" if in_turn.sum() >= 0.9 * len(in_turn) else None
    return None


def split(table: Table, power: str, path: Path, options: FileOptions) -> list[Gpu]:
    """`power` is the column with the most readings."""
    every, field = np.arange(len(table.stamps_ns), dtype=np.int32), identity(table)
    several = len(table.said("hostname", every)) > 1
    hosts = _by(table, "hostname", every) if several else {options.device: every}
    gpus: list[Gpu] = []
    for host, rows in hosts.items():
        groups = (
            list(_by(table, field, rows).values()) if field else _by_position(table, power, rows)
        )
        facts = [_facts(table, each) for each in groups]
        # The rows of one GPU are of one model.
        if not groups or (not field and any(len(table.said("name", own)) > 1 for own in groups)):
            raise InputError(
                f"{path} seems to hold several GPUs, and no column tells them apart; add an index"
                f" column, or log with `{QUERY}`"
            )
        indices = [int(i) for each in facts if (i := each.get("index", "")).isdecimal()]
        numbers = indices if len(set(indices)) == len(groups) else range(len(groups))
        for number, own, said in sorted(zip(numbers, groups, facts, strict=True)):
            stamps_ns, wall = table.stamps_ns[own], table.wall[own]
            stamps_ns[wall] = stamps.placed(stamps_ns[wall], options.zone_of(host), path)
            gpus.append(Gpu(host, number, own, stamps_ns, said))
            # Every host has a GPU 0, so the rows of one index may still be of several.
            unsure = "uuid" not in gpus[-1].facts and options.table.series != "one"
            if unsure and polls.are_mixed(stamps_ns, table.watts(power, own)):
                raise InputError(
                    f"{path} covers the same time more than once for GPU {number}. If it joins"
                    " several hosts' logs, give each as a file, or add a hostname column. If it is"
                    " one GPU's, give --series one"
                )
    return gpus


def _by(table: Table, field: str, rows: Rows) -> dict[str, Rows]:
    column = table.columns[field]
    codes = column.codes[rows]
    return {column.texts[c]: rows[codes == c] for c in np.unique(codes) if column.texts[c]}


def _facts(table: Table, rows: Rows) -> dict[str, str]:
    said = {field: table.said(field, rows) for field in ("index", "uuid", "name", "compute_cap")}
    return {field: texts.pop() for field, texts in said.items() if len(texts) == 1}


def _by_position(table: Table, power: str, rows: Rows) -> list[Rows]:
    """Each poll writes one row per GPU in quick succession, always in the same order."""
    stamps_ns, watts = table.stamps_ns[rows], table.watts(power, rows[:50_000])
    if len(rows) < 2:
        return [rows]
    shuffled = bool((stamps_ns[1:] < stamps_ns[:-1]).any())
    if shuffled:
        order = np.argsort(stamps_ns, kind="stable")
        stamps_ns, watts = stamps_ns[order], table.watts(power, rows[order[:50_000]])
    steps = np.diff(stamps_ns[:50_000])
    if not steps.all() and not (stamps_ns[:50_000] % 10**9).any():
        # With stamps rounded to seconds, fast polls look like several GPUs.
        return []
    sizes = polls.burst_sizes(stamps_ns)
    count, starts = int(np.bincount(sizes, sizes).argmax()), np.cumsum(sizes) - sizes
    quick = np.isin(np.arange(1, len(watts)), starts, invert=True)
    close, differs = steps < _WITHIN_REFRESH_NS, np.abs(np.diff(watts)) > 0
    # A poll that stalls keeps the rows in step. One that lacks a row does not.
    in_step = starts[sizes == count] % count == 0
    if 1 < count <= _MOST_GPUS and (sizes == count).mean() >= 0.5:
        regular = in_step.mean() > 0.9 and in_step[-1] and differs[quick].any() and not shuffled
        # One GPU's logger may pause after so many rows.
        if len(sizes) > 20 and polls.is_one_curve(watts, count, np.flatnonzero(~quick)):
            return [rows]
        if len(sizes) > 2 or close[quick].all():
            return [rows[first::count] for first in range(count)] if regular else []
    # One GPU repeats its value until the driver renews it.
    return [] if (quick & close & differs).mean() > 0.25 or _interleaved(watts) else [rows]


def _interleaved(watts: Floats) -> bool:
    """Whether values come back some rows later far more often than in the next row."""
    lags = range(1, min(_MOST_GPUS, len(watts) // 4) + 1)
    repeats = [float(np.mean(watts[lag:] == watts[:-lag])) for lag in lags]
    return bool(repeats) and max(repeats) > repeats[0] + 0.3
