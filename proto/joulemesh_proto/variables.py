"""Lays environment variables over a file of settings, by one rule for every key."""

import json
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from joulemesh_proto import settings
from joulemesh_proto.errors import InputError

AGENT = "JOULEMESH_AGENT_"
COLLECTOR = "JOULEMESH_COLLECTOR_"

T = TypeVar("T", bound=msgspec.Struct)
Table = dict[str, Any]
Shape = Callable[[Table, str], type[msgspec.Struct]]
"""The structure of one table in a list of several kinds. The text opens an error message."""

# What Kubernetes sets in every pod for a Service such as `joulemesh-collector`.
_SERVICE_LINK = re.compile(
    r"\w*_(SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"
)
# An IPv6 address opens with a bracket too.
_STRUCTURED = re.compile(r"\s*(\{|\[(?![0-9a-fA-F]*:))")


def load(path: Path | None, into: type[T], prefix: str, shape: Shape | None = None) -> T:
    table = settings.read_toml(path) if path else {}
    for name, text in sorted(given(prefix).items(), key=lambda pair: _order(pair[0])):
        _lay(table, into, name.removeprefix(prefix).lower().split("__"), name, text, shape)
    return settings.convert(table, into, origin(path, prefix))


def given(prefix: str) -> dict[str, str]:
    """An empty variable counts as unset, since templates leave such behind."""
    return {
        name: text
        for name, text in os.environ.items()
        if name.startswith(prefix) and text and not _SERVICE_LINK.match(f"{name}={text}")
    }


def origin(path: Path | None, prefix: str) -> str:
    """Where the settings came from, to open an error message."""
    places = [str(path)] if path else []
    return " with ".join(places + [f"{prefix}*"] * bool(given(prefix))) or "the default settings"


def _order(name: str) -> list[tuple[bool, int, str]]:
    """A whole before its parts, 2 before 10, and a source's type before the keys that it decides."""
    return [(part != "TYPE", len(part), part) for part in name.split("__")]


def _lay(
    table: Table,
    into: type[msgspec.Struct],
    keys: list[str],
    name: str,
    text: str,
    shape: Shape | None,
) -> None:
    key, *rest = keys
    fields = {field.encode_name: field.type for field in msgspec.structs.fields(into)}
    if key not in fields:
        nested = next((known for known in fields if key.startswith(f"{known}_")), "")
        if nested and _inner(fields[nested]):
            raise InputError(f"{name}: put two underscores after {nested.upper()}")
        raise InputError(f"{name}: {settings.unknown_key(key, list(fields))}")
    if not rest:
        table[key] = _value(text, fields[key], name)
        return
    inner = _inner(fields[key])
    if isinstance(inner, inspect.StructType):
        part = table.setdefault(key, {})
        if not isinstance(part, dict):
            raise InputError(f"{name}: {key!r} is set, but not to a table")
        _lay(part, inner.cls, rest, name, text, shape)
    elif inner and shape:
        _lay_in_list(table.setdefault(key, []), rest, name, text, shape)
    else:
        raise InputError(f"{name}: {key!r} has no keys to set one by one; give its whole value")


def _lay_in_list(tables: object, keys: list[str], name: str, text: str, shape: Shape) -> None:
    number, *rest = keys
    if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
        raise InputError(f"{name}: its list is set, but not to a list of tables")
    if number not in map(str, range(1, len(tables) + 2)) or not rest:
        raise InputError(
            f"{name}: expected a number from 1 to {len(tables) + 1} and then a key, as in __1__TYPE"
        )
    if int(number) > len(tables):
        tables.append({})
    table = tables[int(number) - 1]
    if rest in (["type"], ["devices"]):  # They decide what the table is, and are not its own.
        table[rest[0]] = text
    else:
        _lay(table, shape(table, name), rest, name, text, None)


def _inner(annotation: object) -> inspect.Type | None:
    """The table, or the list of tables, that a key holds."""
    for kind in settings.alternatives(inspect.type_info(annotation)):
        if isinstance(kind, inspect.StructType) or (
            isinstance(kind, inspect.ListType) and isinstance(kind.item_type, inspect.DictType)
        ):
            return kind
    return None


def _value(text: str, annotation: Any, name: str) -> object:
    """The key's type decides, so that a node may be called 007 or true."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} is not UTF-8 text") from None
    kinds = settings.alternatives(inspect.type_info(annotation))
    listed = any(isinstance(kind, inspect.CollectionType) for kind in kinds)
    plain = any(isinstance(kind, inspect.StrType) for kind in kinds)
    tabular = _inner(annotation) or any(isinstance(kind, inspect.DictType) for kind in kinds)
    if (tabular and not plain) or ((listed or tabular) and _STRUCTURED.match(text)):
        return _parsed(text, name)
    value: object = text
    if listed and ("," in text or not plain):
        value = [item.strip() for item in text.split(",")]
    try:
        return msgspec.to_builtins(msgspec.convert(value, annotation, strict=False))
    except msgspec.ValidationError as error:
        said = str(error).replace(" | null", "").replace(", got `str`", "")
        raise InputError(f"{name}: {said[0].lower()}{said[1:]}") from None


def _parsed(text: str, name: str) -> object:
    try:
        try:
            return json.loads(text)
        except ValueError:
            (value,) = tomllib.loads(f"value = {text.strip()}").values()
            return value
    except (ValueError, RecursionError):
        raise InputError(
            f'{name}: expected JSON or inline TOML, such as ["a", "b"] or [{{type = "nvml"}}]'
        ) from None
