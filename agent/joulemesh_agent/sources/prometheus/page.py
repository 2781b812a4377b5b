"""Picks the wanted lines from a page in Prometheus' text format, and parses only those."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from joulemesh_agent.sources.base import SourceError
from joulemesh_agent.sources.freshness import Freshness
from joulemesh_agent.sources.local_log import log_only
from joulemesh_proto.metric_names import escaped, escaped_label

Labels = Mapping[str, str]
LabelSet = tuple[tuple[str, str], ...]
_Key = tuple[str, LabelSet]

_MAX_ROWS = 20_000
_LATEST_S = 1e11
# A Pushgateway stamps no sample, but tells when each group of them came.
_PUSHED = "push_time_seconds"
# The labels end at the first brace that is outside quotes.
_LABELS = rb'[ \t]*\{[^"}\n]*+(?:"(?:[^"\\\n]++|\\.)*+"[^"}\n]*+)*+\}'


class Row(NamedTuple):
    name: str
    labels: Labels
    key: LabelSet
    value: float | None
    """None unless it is a finite number, with no stale stamp."""


Page = Mapping[str, list[Row]]
"""Rows by metric name. All names are escaped, and each label set appears once."""


class Picker:
    """`names` are regular expressions, with no groups that capture."""

    def __init__(self, names: Iterable[str]) -> None:
        # Opening with a fixed byte lets the search skip from line to line.
        wanted = "|".join([*names, _PUSHED]).encode()
        plain = rb"(?:%s)(?=[{ \t])(?:%s)?" % (wanted, _LABELS)
        # A name with special characters stands in quotes among the labels.
        quoted = rb'(?=\{(?:[^\n]*?,)?[ \t]*"(?:%s)"[ \t]*[,}])%s' % (wanted, _LABELS)
        self._line = re.compile(rb"\n[ \t]*+(%s|%s)([^\n]*)" % (plain, quoted))
        self._series: dict[bytes, Row] = {}
        """Those of the last page. Parsing labels is dear, and they seldom change."""
        self._freshness: dict[_Key, Freshness] = {}
        self.stale: list[str] = []
        """The names of the last page's rows that have no value because of their stamps."""

    def pick(self, body: bytes, now_s: float) -> Page:
        known, self._series = self._series, {}
        rows: dict[_Key, tuple[Row, float | None]] = {}
        for count, line in enumerate(self._line.finditer(b"\n" + body)):
            if count >= _MAX_ROWS:
                raise SourceError(f"more than {_MAX_ROWS:,} of its lines are to be read")
            try:
                series = self._series[line[1]] = known.get(line[1]) or _parse(line[1])
                words = line[2].split()
                value, stamp_s = float(words[0]), _stamp_s(words[1:])
            except (ValueError, IndexError, KeyError):
                seen = log_only("a page has the line", line[0][:200].decode(errors="replace"))
                raise SourceError(f"a line is not in Prometheus' format ({seen})") from None
            row = Row(
                series.name, series.labels, series.key, value if math.isfinite(value) else None
            )
            rows.setdefault((row.name, row.key), (row, stamp_s))
        return self._page(rows, now_s)

    def _page(self, rows: Mapping[_Key, tuple[Row, float | None]], now_s: float) -> Page:
        """The rows have their stamps beside them, and lose their values if those are stale."""
        page = defaultdict(list)
        before, self._freshness, self.stale = self._freshness, {}, []
        pushes = [row for row, _ in rows.values() if row.name == _PUSHED]
        pushes.sort(key=lambda push: -len(push.key))
        for key, (row, stamp_s) in rows.items():
            if row.name == _PUSHED:
                continue
            if stamp_s is None and pushes:
                groups = (push for push in pushes if push.labels.items() <= row.labels.items())
                stamp_s = next((push.value for push in groups), None)
            if stamp_s is not None:
                freshness = self._freshness[key] = before.get(key) or Freshness()
                if freshness.is_stale(stamp_s, now_s - stamp_s):
                    self.stale.append(row.name)
                    row = row._replace(value=None)
            page[row.name].append(row)
        return dict(page)


def _stamp_s(words: list[bytes]) -> float | None:
    """Of what follows a value. Prometheus' format has milliseconds there, and OpenMetrics seconds."""
    try:
        stamp = float(words[0]) if words else math.nan
    except ValueError:
        return None
    if not math.isfinite(stamp):
        return None
    return stamp / 1000 if stamp > _LATEST_S else stamp


def _parse(series: bytes) -> Row:
    [family] = text_string_to_metric_families(f"{series.decode(errors='replace')} 0\n")
    name, labels = family.samples[0][:2]
    # An empty label is the same as none.
    labels = {escaped_label(key): value for key, value in labels.items() if value}
    return Row(escaped(name), labels, tuple(sorted(labels.items())), None)
