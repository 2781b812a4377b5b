"""Reads TOML settings into typed structures, with errors that name the file and the key."""

import difflib
import logging
import os
import re
import stat
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from joulemesh_proto import limits
from joulemesh_proto.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T", bound=msgspec.Struct)

_exposed: set[str] = set()


def read_small(path: Path) -> bytes:
    """A file of settings, which may be a pipe."""
    with path.open("rb") as file:
        data = file.read(limits.SETTINGS_BYTES + 1)
    if len(data) > limits.SETTINGS_BYTES:
        raise InputError(
            f"{path} has more than {limits.SETTINGS_BYTES >> 20} MiB, too much for settings; check"
            " the path"
        )
    return data


def read_toml(path: Path) -> dict[str, Any]:
    try:
        data = read_small(path)
        utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
        return tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def convert(table: object, into: type[T], where: str) -> T:
    """`table` as the structure `into`. `where` opens the error message."""
    try:
        return msgspec.convert(table, into)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {_reword(str(error), into)}") from None


def read_secret(what: str, file: str | None, variable: str | None) -> str | None:
    """A secret from a file or an environment variable; None if neither is named."""
    if file is not None:
        try:
            _warn_if_exposed(what, file)
            return Path(file).read_text("utf-8-sig").rstrip("\r\n")
        except OSError as error:
            raise InputError(f"cannot read the {what} from {file}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InputError(f"the {what} in {file} is not UTF-8 text") from None
    if variable is not None and variable not in os.environ:
        raise InputError(
            f"the environment variable {variable} should hold the {what}, but is unset"
        )
    return None if variable is None else os.environ[variable]


def _warn_if_exposed(what: str, file: str) -> None:
    """Once a file, since secrets are read again at each connection."""
    found = os.stat(file)
    # Root's file, shared with the service's own group, is how Kubernetes hands a secret over.
    handed = found.st_uid == 0 and found.st_gid == os.getegid() != 0
    others = 0o004 if handed else 0o044
    if stat.S_ISREG(found.st_mode) and found.st_mode & others and file not in _exposed:
        _exposed.add(file)
        log.warning("other users can read the %s in %s; chmod 600 it", what, file)


def suggest(word: str, known: list[str]) -> str:
    """The end of a message about an unknown `word`."""
    close = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known)}"


def unknown_key(key: str, known: list[str]) -> str:
    """A secret is named only by its file or variable, so its own name is no key."""
    ways = [each for each in known if re.fullmatch(rf"(\w+_)?{re.escape(key)}_(file|env)", each)]
    if any(way.endswith("_env") for way in ways):
        return f"a secret does not belong in the settings; use {' or '.join(ways)}"
    return f"unknown key {key!r}; {suggest(key, known)}"


def _reword(message: str, into: type[msgspec.Struct]) -> str:
    unknown = re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL)
    if unknown and "` - at `" not in unknown[1]:
        return unknown_key(unknown[1], list(into.__struct_encode_fields__))
    if missing := re.fullmatch(r"Object missing required field `([^`]*)`", message):
        return f"the key {missing[1]!r} is missing"
    if wrong := re.fullmatch(r"Invalid enum value (.*) - at `\$\.?(.*)`", message, re.DOTALL):
        steps = re.findall(r"\[.*?\]|[^.[]+", wrong[2])
        if known := list(_choices(inspect.type_info(into), steps)):
            return f"{wrong[2]} cannot be {wrong[1]}; it is one of {', '.join(known)}"
    if located := re.fullmatch(r"(.*) - at `\$\.?(.*)`", message, re.DOTALL):
        return f"{located[2]}: {located[1][0].lower()}{located[1][1:]}"
    return message


def alternatives(kind: inspect.Type) -> list[inspect.Type]:
    """The types that a value may have, without unions and annotations around them."""
    if isinstance(kind, inspect.UnionType):
        return [plain for each in kind.types for plain in alternatives(each)]
    return alternatives(kind.type) if isinstance(kind, inspect.Metadata) else [kind]


def _choices(kind: inspect.Type, steps: list[str]) -> Iterator[str]:
    """The values allowed at a path such as `device`, `[0]`, `role`."""
    for each in alternatives(kind):
        match each:
            case inspect.LiteralType():
                yield from map(str, each.values)
            case inspect.StructType():
                for field in each.fields:
                    if [field.encode_name] == steps[:1]:
                        yield from _choices(field.type, steps[1:])
            case inspect.CollectionType():
                yield from _choices(each.item_type, steps[1:])
            case inspect.DictType():
                yield from _choices(each.value_type, steps[1:])
