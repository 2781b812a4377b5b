"""A comparison or a sweep in Markdown, and as CSV with a row for each group or point."""

from collections.abc import Iterator

from joulemesh_collector.model.comparison import Change, Estimate, SideBySide, Sweep
from joulemesh_collector.render.comparison import words
from joulemesh_collector.render.markup import (
    Record,
    codes,
    csv_table,
    markdown_document,
    markdown_list,
    markdown_table,
    markdown_text,
)

_AS_THEY_ARE = "mean_power_w", "estimated_share", "declared_share", "boundary", "side", "simulated"


def markdown(result: words.Shown) -> str:
    kind = "Sweep" if isinstance(result, Sweep) else "Comparison"
    lines = [(row.against, f"{row.said}; {row.why}") for row in words.pair_rows(result)]
    lines += words.summary(result)
    lines += [(each.severity, f"{said} ({each.code})") for each, said in words.findings(result)]
    blocks = [
        f"# {kind} of {markdown_text(words.subject(result))}",
        f"**{markdown_text(words.answer(result))}**" + " SIMULATED" * result.simulated,
        markdown_table(*words.table(result)),
        markdown_list(f"{label}: {said}" for label, said in lines),
    ]
    return markdown_document(result, blocks)


def spreadsheet(result: words.Shown) -> str:
    own = _of_points(result) if isinstance(result, Sweep) else _of_groups(result)
    rows = []
    limits = words.gpu_limits_w(result)
    for each, (first, last), limits_w in zip(words.entries(result), own, limits, strict=True):
        row: Record = {"label": each.label, "metric": result.metric, **first}
        row["runs"] = len(each.runs)
        row |= _ends("value", each.value) | {"unit": result.unit} | last
        row |= _ends("speed", each.speed) | {"speed_unit": result.speed_unit, "per": result.per}
        row |= _ends("energy_j", each.energy_j) | _ends("time_s", each.time_s)
        row |= {name: getattr(each, name) for name in _AS_THEY_ARE}
        row["power_limit_w"] = limits_w[0] if len(limits_w) == 1 else None
        row["complete"] = each.complete and (not isinstance(result, Sweep) or result.complete)
        rows.append(row | codes(result.findings))
    return csv_table(rows)


def _of_points(result: Sweep) -> Iterator[tuple[Record, Record]]:
    for point in result.points:
        standing: Record = {
            "best": point.params in result.best,
            "frontier": point.frontier,
            "best_within": point.params in result.best_within,
            "failed": len(point.failures),
        }
        yield {f"param.{name}": value for name, value in point.params.items()}, standing


def _of_groups(result: SideBySide) -> Iterator[tuple[Record, Record]]:
    for group, pair in zip(result.groups, [None, *words.against_base(result)], strict=True):
        change = pair.value if pair else None
        row: Record = {"rank": group.rank, **_ends("change", change)}
        row["verdict"] = change.verdict if change else None
        yield {}, row | {name: getattr(pair, name, None) for name in ("gate", "repeats_needed")}


def _ends(name: str, of: Estimate | Change | None) -> Record:
    middle = of.change if isinstance(of, Change) else of.mean if of else None
    low, high = (of.low, of.high) if of else (None, None)
    return {name: middle, f"{name}_low": low, f"{name}_high": high}
