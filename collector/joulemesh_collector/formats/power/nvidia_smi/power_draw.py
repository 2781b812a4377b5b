"""Tells whether nvidia-smi's plain power.draw is instantaneous or a 1 s mean."""

import re
from collections.abc import Mapping

import numpy as np

from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_proto.channels import Kind

# It is instantaneous up to GA100, and a mean on every later chip.
_OLDER = re.compile(
    r"\b(A(100|800|30)X?|G?[VP]100S?|P40?|T4G?|[KM]\d\d\w?|GTX|TITAN|Quadro|RTX 20\d0(?! Ada))\b",
    re.IGNORECASE,
)
_NEWER = re.compile(
    r"\b(G?[HB]\d{2,3}|L\d\d?S?|A(2|10G?|16|40)|RTX (A\d+|PRO|[3-9]0[5-9]0)|Ada)\b", re.IGNORECASE
)
_QUARTER_S_NS = 250_000_000


def by_columns(draw: Floats, others: Mapping[Kind, Floats]) -> Kind | None:
    # The fields of one row are read one after the other, so a refresh can fall between them.
    equal = {
        kind: float(np.mean(draw[both] == other[both])) > 0.7
        for kind, other in others.items()
        if (both := np.isfinite(draw + other)).any()
    }
    if len(equal) == 1 and not any(equal.values()):
        return "mean" if "instant" in equal else "instant"
    same = [kind for kind in equal if equal[kind]]
    return same[0] if len(same) == 1 else None


def by_model(facts: Mapping[str, str]) -> Kind | None:
    if capability := re.fullmatch(r"\d+\.\d", facts.get("compute_cap", "")):
        return "instant" if float(capability[0]) <= 8.0 else "mean"
    if _OLDER.search(name := facts.get("name", "")):
        return "instant"
    return "mean" if _NEWER.search(name) else None


def by_readings(stamps_ns: Stamps, draw: Floats) -> Kind | None:
    """In a quarter of a second, a 1 s mean makes at most a third of any step."""
    order = np.argsort(stamps_ns[:200_000], kind="stable")
    order = order[np.isfinite(draw[order])]
    stamps_ns, draw = stamps_ns[order], draw[order]
    if len(draw) < 2 or np.median(np.diff(stamps_ns)) > _QUARTER_S_NS:
        return None
    later = np.searchsorted(stamps_ns, stamps_ns + _QUARTER_S_NS, "right") - 1
    fastest, swing = np.abs(draw[later] - draw).max(), np.ptp(draw)
    if fastest > 0.5 * draw.max():
        return "instant"
    return "mean" if swing > 0.3 * draw.max() and fastest < 0.4 * swing else None
