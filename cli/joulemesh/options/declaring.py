"""Declares each of Click's options once: as the default of the parameter that takes its value.

    @click.command("export", cls=Command)
    def command(out: Path = path("DIR", "Where to write."), place: Place = common.place): ...

A `group` stands for several options, and gives what its function makes of them.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from joulemesh_proto.errors import InputError

FILE = click.Path(path_type=Path, readable=False)


def text(value: str) -> str:
    """The type of what is stored or sent, since the bytes of an argument need not be UTF-8."""
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{value!r} is not UTF-8 text; spell it otherwise") from None
    return value


class _Group(NamedTuple):
    build: Callable[..., Any]
    members: Mapping[str, "_Group | Callable[[str], click.Parameter]"]
    """By the parameter of `build`: a group, or what makes the option for that name."""

    def parameters(self) -> Iterator[click.Parameter]:
        for name, member in self.members.items():
            yield from member.parameters() if isinstance(member, _Group) else [member(name)]

    def built(self, /, **values: object) -> Any:
        given = {
            name: member.built(**values) if isinstance(member, _Group) else values[name]
            for name, member in self.members.items()
        }
        return self.build(**given)


def group(build: Callable[..., object], /, **members: Any) -> Any:
    """With no `members`, they are those that the parameters of `build` declare."""
    declared = () if members else inspect.signature(build).parameters.values()
    return _Group(build, members or {each.name: each.default for each in declared})


def option(
    metavar: str | None,
    said: str | None,
    *,
    named: str | None = None,
    parse: Callable[[Any, str], object] | None = None,
    **settings: Any,
) -> Any:
    """It is `named` like its parameter by default. `parse` gets a value, and that name for errors."""
    settings = {"type": text, "show_default": True, "show_envvar": True, **settings}

    def make(name: str) -> click.Option:
        spelled = named or f"--{name.replace('_', '-')}"

        def parsed(_context: click.Context, _option: click.Parameter, value: object) -> object:
            return value if parse is None or value is None else parse(value, spelled)

        return click.Option(
            [spelled, name], metavar=metavar, help=said, callback=parsed, **settings
        )

    return make


def flag(said: str) -> Any:
    return option(None, said, type=bool, is_flag=True)


def choice(among: Sequence[str], said: str | None, **settings: Any) -> Any:
    return option(None, said, type=click.Choice(among, case_sensitive=False), **settings)


def path(metavar: str, said: str, **settings: Any) -> Any:
    return option(metavar, said, type=FILE, **settings)


def argument(type: object = text, **settings: Any) -> Any:
    return lambda name: click.Argument([name], type=type, **settings)


class Command(click.Command):
    def __init__(self, name: str, callback: Callable[..., object], **settings: Any) -> None:
        declared = group(callback)
        settings["params"] = list(declared.parameters())
        super().__init__(name, callback=declared.built, **settings)


class Commands(click.Group):
    command_class = Command


def read(words: Sequence[str], **members: Any) -> list[Any]:
    """The value of each in a command line. So the API's keywords mean what the options do."""
    declared = _Group(dict, members)
    command = click.Command("joulemesh", params=list(declared.parameters()), add_help_option=False)
    try:
        with command.make_context("joulemesh", list(words)) as context:
            return list(declared.built(**context.params).values())
    except click.UsageError as error:
        raise InputError(error.format_message()) from None
