"""Metrics that the user names and explains."""

import re
from collections import defaultdict
from typing import Annotated

import msgspec

from joulemesh_agent.sources.base import Name
from joulemesh_agent.sources.declared import Declaration, Meaning
from joulemesh_agent.sources.prometheus.page import Page, Row
from joulemesh_agent.sources.prometheus.reader import Reader, Readings
from joulemesh_agent.sources.prometheus.tally import Tally
from joulemesh_proto.channels import WORK, Channel
from joulemesh_proto.errors import InputError
from joulemesh_proto.metric_names import escaped, escaped_label


class Metric(Declaration, kw_only=True, frozen=True):
    name: Annotated[str, msgspec.Meta(pattern=r'^[^\s{}"\\]+\Z', max_length=128)]
    labels: dict[str, str] = {}  # noqa: RUF012
    """Only rows with these labels are read."""
    device_label: Name | None = None
    part_label: Name | None = None
    feed_label: Name | None = None


class Custom(Reader):
    """Rows of work add up. Those of a meter never do by default: one may be the others' total."""

    def __init__(self, source: str, device: str, metric: Metric) -> None:
        super().__init__(source, metric.device or device)
        for key in ("device", "part", "feed"):
            if getattr(metric, key) and getattr(metric, f"{key}_label"):
                raise InputError(f"{key} and {key}_label exclude each other; keep one")
        self.names = tuple(map(re.escape, sorted({metric.name, escaped(metric.name)})))
        self._name = escaped(metric.name)
        self._labels = {escaped_label(key): value for key, value in metric.labels.items()}
        self._meaning = Meaning(
            metric, has_part=bool(metric.part_label), has_feed=bool(metric.feed_label)
        )
        if metric.wrap and self._meaning.quantity == WORK:
            raise InputError("wrap does not apply to a sum of work; remove it")
        match = ",".join(f"{key}={value}" for key, value in metric.labels.items())
        self._title = f"{metric.name}{{{match}}}" if match else metric.name
        naming = metric.device_label, metric.part_label, metric.feed_label
        self._naming = [escaped_label(key or "") for key in naming]
        self._tallies: dict[Channel, Tally] = {}
        self._channels: dict[tuple[str, ...], Channel] = {}
        """A row that is gone keeps its channel, so that it is missed."""
        self.promised = [] if any(self._naming) else [self._channel(("", "", ""))]

    def read(self, page: Page) -> Readings:
        groups: dict[Channel, list[Row]] = defaultdict(list)
        for row in page.get(self._name, ()):
            if all(row.labels.get(k, "") == value for k, value in self._labels.items()):
                if lacking := [key for key in self._naming if key and key not in row.labels]:
                    self.problems.append(f"a row of {self._title} has no label {lacking[0]}")
                else:
                    place = tuple(row.labels[key] if key else "" for key in self._naming)
                    groups[self._channel(place)].append(row)
        if not groups:
            self.problems.append(f"the page has no {self._title}")
        for channel in self._channels.values():
            value = self._value(channel, groups[channel]) if channel in groups else None
            if value is None and groups and len(groups.get(channel, ())) < 2:
                self.problems.append(f"no reading for {channel.name} of {channel.device}")
            yield channel, value

    def _value(self, channel: Channel, rows: list[Row]) -> float | None:
        values = [self._meaning.value(row.value) for row in rows]
        if channel.quantity == WORK:
            if None in values:
                self.problems.append(f"a row of {self._title} is not a count")
                return None
            tally = self._tallies.setdefault(channel, Tally())
            return tally.add({row.key: n or 0.0 for row, n in zip(rows, values, strict=True)})
        if len(rows) > 1:
            differing = sorted({key for key, _ in set(rows[0].key) ^ set(rows[1].key)})
            self.problems.append(
                f"{len(rows)} rows of {self._title} differ in {', '.join(differing)}; pick one with "
                "labels, or tell them apart with device_label, part_label or feed_label"
            )
            return None
        return values[0]

    def _channel(self, place: tuple[str, ...]) -> Channel:
        if place not in self._channels:
            device, part, feed = place
            name = "/".join(filter(None, [self.source, self._title, part, feed]))
            self._channels[place] = self._meaning.channel(
                self.source, name, device or self.device, part, feed
            )
        return self._channels[place]
