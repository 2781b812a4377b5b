"""Reads JSON as benchmarks write it: several documents in a file, among lines of other text."""

import json
import math
import re
from pathlib import Path
from typing import Any

from joulemesh_collector.formats import text
from joulemesh_proto import limits
from joulemesh_proto.errors import InputError

Document = dict[str, Any]

_OPENING = re.compile(r'^[ \t]*(?:\[\s*)?(?=\{\s*(?:"|\Z))', re.MULTILINE)
_NEXT = re.compile(r'[\s,]*(?=\{\s*(?:"|\Z))')
_YEAR_S = 365 * 86_400
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read(path: Path) -> list[Document]:
    """Every object that opens a line or follows another. Bare NaN is taken, as Python writes it."""
    content, decoder = text.read_text(path), json.JSONDecoder(strict=False)
    documents: list[Document] = []
    at = 0
    while found := _NEXT.match(content, at) or _OPENING.search(content, at):
        try:
            document, at = decoder.raw_decode(content, found.end())
            # JSON can spell half of a surrogate pair, which no output can encode.
            if _SURROGATE.search(content, found.end(), at):
                whole = json.dumps(document, ensure_ascii=False).encode(errors="replace")
                document = json.loads(whole)
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", None) or content.count("\n", 0, found.end()) + 1
            raise InputError(
                f"{path}, line {line}: the JSON is cut off or damaged; copy the file again, or"
                " have the benchmark write it to a file of its own"
            ) from None
        documents.append(document)
    return documents


def last(path: Path) -> Document:
    return (read(path) or [{}])[-1]


def inner(document: object, *keys: str) -> Document:
    """The object under these keys, or an empty one."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def objects(value: object) -> list[Document]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def count(document: Document, key: str, path: Path) -> float | None:
    """None if it is not stated. Anything else that is no amount is refused."""
    if (amount := number(document.get(key))) is None and document.get(key) is not None:
        raise InputError(f"{path} has {document[key]!r:.60} as {key}; it must be a count")
    return amount


def length_ns(seconds: float | None, path: Path) -> int:
    if not seconds or not 1e-6 < seconds < _YEAR_S:
        raise InputError(f"{path} has no usable duration; give the file as the benchmark saved it")
    return round(seconds * 1e9)


def number(value: object) -> float | None:
    """A number from 0 to `limits.LARGEST`; None for anything else."""
    return found if limits.in_range(found := as_float(value)) else None


def as_float(value: object) -> float:
    """A value as a number, also where a shell script quoted it; NaN if it is none."""
    if isinstance(value, (int, float, str)) and not isinstance(value, bool):
        try:
            return float(value)
        except (ValueError, OverflowError):
            pass
    return math.nan
