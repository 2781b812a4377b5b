"""The series in the answer to a Prometheus query, as the HTTP API or promtool writes it."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from joulemesh_collector.formats.power.contents import Contents
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_proto.errors import InputError
from joulemesh_proto.metric_names import escaped, escaped_label

RAW_QUERY = "save an instant query of `metric[1h]`, which gives the raw samples"
PROMTOOL_HEAD = re.compile(r"^([^\s{}]+)?(\{.*\})? =>( \S+ @\[.*\])?[ \t]*$", re.MULTILINE)
_PROMTOOL_SAMPLE = re.compile(r"(\S+) @\[([\d.]+)\]")
_LABEL = re.compile(r'"?([^\s{,"=]+)"?="((?:[^"\\]|\\.)*)"')
_SPACE = re.compile(r"\s*")
_YEAR_2100_S = 4_102_444_800


@dataclass(frozen=True)
class Metric:
    """One series. Its values may be NaN or infinite."""

    labels: dict[str, str]
    stamps_ns: Stamps
    values: Floats

    @property
    def name(self) -> str:
        return self.labels.get("__name__", "")

    def where(self, keep: Any) -> "Metric":
        return Metric(self.labels, self.stamps_ns[keep], self.values[keep])


def joined(pieces: list[Metric]) -> Metric:
    """In order of time, with each stamp once."""
    stamps_ns, first = np.unique(np.concatenate([m.stamps_ns for m in pieces]), return_index=True)
    return Metric(pieces[0].labels, stamps_ns, np.concatenate([m.values for m in pieces])[first])


def differing_labels(metrics: list[Metric]) -> list[str]:
    keys = sorted({key for metric in metrics for key in metric.labels})
    return [key for key in keys if len({metric.labels.get(key) for metric in metrics}) > 1]


def merged(pieces: Iterable[Metric]) -> list[Metric]:
    """One series for each set of labels that has samples."""
    filled = (piece for piece in pieces if len(piece.values))
    by_labels = grouped(filled, lambda piece: tuple(sorted(piece.labels.items())))
    return [each for labels in sorted(by_labels) for each in _one_or_all(by_labels[labels])]


def _one_or_all(pieces: list[Metric]) -> list[Metric]:
    """Pieces that differ at the same stamps are different series, whose labels were dropped."""
    one = joined(pieces)
    for piece in pieces[1:]:
        kept = one.values[np.searchsorted(one.stamps_ns, piece.stamps_ns)]
        if (~np.isclose(kept, piece.values, equal_nan=True)).sum() > 1:
            return [joined([each]) for each in pieces]
    return [one]


def from_json(content: str, log: Contents) -> list[Metric]:
    """Of one answer, or of several that were written one after the other."""
    metrics: list[Metric] = []
    try:
        for document in _documents(content):
            for row in _rows(document, log):
                labels = {str(key): str(value) for key, value in row["metric"].items()}
                samples = [row["value"]] if "value" in row else row.get("values", [])
                metrics.append(_metric(labels, samples))
    except json.JSONDecodeError as error:
        raise log.error(
            f"line {error.lineno}: the JSON is cut off or damaged ({error.msg}); run the"
            " query again"
        ) from None
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        raise log.error(
            "is not laid out like Prometheus's answer, with pairs of Unix seconds and"
            f" value under `values`; {RAW_QUERY}"
        ) from None
    return merged(metrics)


def from_promtool(content: str, log: Contents) -> list[Metric]:
    series: list[tuple[dict[str, str], list[tuple[str, str]]]] = []
    for number, line in enumerate(map(str.strip, content.split("\n")), 1):
        if head := PROMTOOL_HEAD.fullmatch(line):
            labels = dict(_LABEL.findall(head[2] or ""))
            series.append((labels | ({"__name__": head[1]} if head[1] else {}), []))
            line = (head[3] or "").strip()
        if series and (sample := _PROMTOOL_SAMPLE.fullmatch(line)):
            series[-1][1].append((sample[2], sample[1]))
        elif series and line:
            raise log.error(
                f"line {number}: {line[:80]!r} is no sample like `215 @[1767607200]`; give"
                " the file as promtool wrote it"
            )
    try:
        return merged(_metric(*each) for each in series)
    except ValueError as error:
        raise InputError(f"{log.source}: {error}; give the file as promtool wrote it") from None


def _documents(content: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while (space := _SPACE.match(content, at)) and space.end() < len(content):
        document, at = decoder.raw_decode(content, space.end())
        yield document


def _rows(document: Any, log: Contents) -> Any:
    """From the whole answer, or from any level that `jq` or promtool may have cut out of it."""
    if isinstance(document, list):
        return document
    if document.get("status") == "error":
        said = " ".join(str(document.get("error")).split())[:200]
        raise log.error(f"holds Prometheus's error {said!r}; mend the query and run it again")
    # Such as when a part of the server's storage did not answer.
    for warning in document.get("warnings") or ():
        message = f"came with the warning {str(warning)[:200]!r}. Samples may be missing."
        log.warn("query_warning", message)
    return [document] if "metric" in document else document.get("data", document)["result"]


def _metric(labels: dict[str, str], samples: Any) -> Metric:
    pairs = np.array([(float(at), float(value)) for at, value in samples]).reshape(-1, 2)
    if not ((pairs[:, 0] >= 0) & (pairs[:, 0] < _YEAR_2100_S)).all():
        raise ValueError("a time is not in Unix seconds")
    # Prometheus keeps whole milliseconds.
    stamps_ns = np.rint(pairs[:, 0] * 1000).astype(np.int64) * 10**6
    return Metric(_in_classic_names(labels), stamps_ns, pairs[:, 1])


def _in_classic_names(labels: dict[str, str]) -> dict[str, str]:
    """`hw.power{host.name=..., __unit__="kW"}` is `hw_power_kW{host_name=...}`."""
    classic = {escaped_label(key): value for key, value in labels.items()}
    if (name := labels.get("__name__", "")) != escaped(name):
        unit = labels.get("__unit__", "")
        classic["__name__"] = escaped(name if unit in name and len(unit) != 1 else f"{name}_{unit}")
    return classic
