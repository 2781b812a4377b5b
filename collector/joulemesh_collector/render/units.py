"""Numbers and users' text as people should see them."""

import math
import re
from collections.abc import Mapping

_PREFIXES = {-3: "n", -2: "µ", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P", 6: "E"}
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
UNKNOWN = "-"


def printable(text: str) -> str:
    """Names come from files and from the wire, so they may hold terminal escapes."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def label_text(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in sorted(labels.items()))


def number(value: float, digits: int = 4) -> str:
    if value == 0 or not 1e-4 <= abs(value) < 1e15:
        return f"{value:.{digits}g}"
    rounded = float(f"{value:.{digits}g}")
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(rounded))))}f}"


def si(value: float | None, unit: str, digits: int = 4) -> str:
    if value is None:
        return UNKNOWN
    rounded = abs(float(f"{value:.{digits}g}"))
    power = min(6, max(-3, math.floor(math.log10(rounded) / 3))) if rounded else 0
    return f"{number(value / 1000.0**power, digits)} {_PREFIXES[power]}{unit}"


def short(value: float, unit: str) -> str:
    """For an axis: without trailing zeros."""
    figure, _, prefixed = si(value, unit).partition(" ")
    figure = figure.rstrip("0").rstrip(".") if "." in figure and "e" not in figure else figure
    return f"{figure} {prefixed}".strip()


def percent(share: float) -> str:
    return f"{number(100 * share, 2)}%"


def plus_minus(low: float | None, value: float, high: float | None) -> str:
    """An interval by its two reaches, as shares of its value. Empty where it has none."""
    if low is None or high is None or not value:
        return ""
    down, up = 1 - low / value, high / value - 1
    if math.isclose(down, up, rel_tol=0.01):
        return f" ± {percent(up)}"
    return f" +{percent(up)}/-{percent(down)}"


def count(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 or value == round(value) else number(value)


def duration(seconds: float, digits: int = 3) -> str:
    if seconds < 120:
        return f"{number(seconds, digits)} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def offset(seconds: float | None, bound_s: float | None) -> str:
    if seconds is None or bound_s is None:
        return UNKNOWN
    decimals = 4 if abs(seconds) < 100 else 2
    return f"{seconds:+z.{decimals}f} s ± {si(bound_s, 's', 2)}"
