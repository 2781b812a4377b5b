"""Asks InfluxDB for the raw points of one field."""

import re
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from urllib.parse import unquote

import msgspec

from joulemesh_collector.remote.http import Client, Endpoint, UnavailableError
from joulemesh_collector.remote.influxdb import endpoint_at, refusal
from joulemesh_proto.errors import InputError

SCHEMES = {"influxdb": "http", "influxdbs": "https"}
_TIMEOUT_S = 130
_FORM = "SELECT FIELD FROM MEASUREMENT [WHERE CONDITION] [GROUP BY DEVICE_TAG]"
_NAME = r'(?:\w+|"(?:[^"\\\n]|\\.)+")'
_SELECT = re.compile(
    rf"select\s+(?:sum\(\s*(?P<summed>{_NAME})\s*\)|(?P<field>{_NAME}))"
    rf"\s+from\s+(?P<source>(?:{_NAME}\.)?(?P<measurement>{_NAME}))"
    rf"(?:\s+where\s+(?P<condition>.+?))?(?:\s+group\s+by\s+(?P<tag>{_NAME}))?\s*;?",
    re.IGNORECASE | re.DOTALL,
)
_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|~\s*/(?:[^/\\]|\\.)*/""")
_NO_CONDITION = re.compile(r"""[;'"]|--|/\*|\b(time|group|order|s?limit)\b""", re.IGNORECASE)


@dataclass(frozen=True)
class Database:
    endpoint: Endpoint
    name: str

    @classmethod
    def at(cls, url: str, token: str | None) -> "Database":
        scheme, _, rest = url.partition("://")
        endpoint_at(f"{SCHEMES[scheme]}://{rest}")
        server, _, name = rest.rstrip("/").rpartition("/")
        if not server:
            raise InputError(f"--power: name the database too, as in {scheme}://HOST:8086/DATABASE")
        return cls(endpoint_at(f"{SCHEMES[scheme]}://{server}", token), unquote(name))

    @property
    def url(self) -> str:
        return f"{self.endpoint.url}/{self.name}"


def is_query(text: str) -> bool:
    return bool(re.match(r"select\s", text, re.IGNORECASE))


@dataclass(frozen=True)
class Query:
    field: str
    measurement: str
    summed: bool
    """The series of one device add up."""
    device_tag: str | None
    narrowed: bool
    head: str
    """Its InfluxQL, up to where the times follow."""

    @classmethod
    def parse(cls, text: str) -> "Query":
        found = _SELECT.fullmatch(text)
        bare = _LITERAL.sub("", found["condition"] or "") if found else ""
        if not found or _NO_CONDITION.search(bare) or not _balanced(bare):
            raise InputError(
                f"--query: write {text[:200]!r} as {_FORM}, with no times or functions; the raw points"
                " of the run's window are read"
            )
        field = _unquoted(found["summed"] or found["field"])
        quoted = re.sub(r'["\\]', r"\\\g<0>", field)
        condition = f"({found['condition']}) AND " if found["condition"] else ""
        return cls(
            field,
            _unquoted(found["measurement"]),
            bool(found["summed"]),
            found["tag"] and _unquoted(found["tag"]),
            bool(condition),
            f'SELECT "{quoted}" FROM {found["source"]} WHERE {condition}',
        )


def _unquoted(name: str) -> str:
    return re.sub(r"\\(.)", r"\1", name[1:-1]) if name.startswith('"') else name


def _balanced(text: str) -> bool:
    depths = [0, *accumulate(1 if each == "(" else -1 for each in re.findall(r"[()]", text))]
    return min(depths) == depths[-1] == 0


class Points(msgspec.Struct):
    """Some of one series."""

    tags: dict[str, str] = {}
    values: list[tuple[int, float]] = []


class _Result(msgspec.Struct):
    series: list[Points] = []
    error: str = ""
    partial: bool = False


class _Chunk(msgspec.Struct):
    results: list[_Result] = []
    error: str = ""


def points(database: Database, query: Query, start_s: int, end_s: int) -> list[Points] | None:
    """None if the server will only send less at once."""
    times = f"time >= {start_s * 10**9} AND time < {end_s * 10**9}"
    results = _ask(database, f"{query.head}{times} GROUP BY *")
    error = next((result.error for result in results if result.error), "")
    if "max-select-point" in error and end_s - start_s > 1:
        return None
    if error or results[-1].partial:
        said = database.endpoint.quoted(error) or "a part of the points"
        raise InputError(
            f"{database.url} answered with {said!r}; check the database's name and --query"
        )
    return [each for result in results for each in result.series if each.values]


def _ask(database: Database, text: str) -> list[_Result]:
    # Unless it is chunked, an answer may stop at the server's `max-row-limit` with no sign of it.
    parameters = {"db": database.name, "q": text, "epoch": "ns", "chunked": "true"}
    try:
        with closing(Client(database.endpoint, _TIMEOUT_S)) as client:
            answer = client.ask("/query", parameters)
        if answer.status >= 300:
            raise refusal(database.endpoint, answer)
        # InfluxDB 3 sends no chunk at all where there are no points.
        if answer.status == 200 and not answer.body:
            return [_Result()]
        chunks = msgspec.json.Decoder(_Chunk).decode_lines(answer.body)
    except UnavailableError as error:
        raise InputError(f"--power: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if ".values[" in str(error):
            raise InputError(f"{database.url}: the field in --query holds no numbers") from None
        chunks = []
    results = [each for chunk in chunks for each in chunk.results or [_Result(error=chunk.error)]]
    if not any(chunk.results or chunk.error for chunk in chunks):
        raise InputError(f"{database.url} gave no whole answer of InfluxDB's API; check the URL")
    return results
