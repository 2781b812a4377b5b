"""`joulemesh top`."""

import shutil
import sys
import threading
import time
from contextlib import suppress
from typing import TextIO

import click
import msgspec
from rich.console import Console, Group, RenderableType

from joulemesh.backend import Place
from joulemesh.backend.remote import RemoteBackend
from joulemesh.options import common, parsing
from joulemesh.options.declaring import Command, flag, option
from joulemesh.terminal.keyboard import keyboard
from joulemesh.terminal.output import Output
from joulemesh_collector.model.live import Live
from joulemesh_collector.render.live import sections
from joulemesh_collector.render.terminal import show, text
from joulemesh_proto.errors import InputError, JoulemeshError

_FRESH_S = 10.0
_PATIENCE_S = 120.0
_ASK_AGAIN_S = 0.5
_REDRAW_S = 0.25


@click.command("top", cls=Command)
def command(
    once: bool = flag("Print it once, as with --json or into a pipe."),
    interval: float = option("DURATION", "Between updates.", default="2s", parse=parsing.length_s),
    place: Place = common.cluster,
    output: Output = common.output,
) -> None:
    """Watch a cluster's power, its open runs and its agents. Press q to leave."""
    if not place.collector:
        raise InputError("name the cluster's collector with --collector or JOULEMESH_COLLECTOR")
    with place.connect() as backend:
        if once or output.json or not sys.stdout.isatty():
            live = _fresh(backend)
            output.result(msgspec.json.encode(live), lambda file: _print(live, file))
        else:
            with suppress(KeyboardInterrupt):
                _watch(_Follower(backend, max(_ASK_AGAIN_S, interval)), place.collector)


def _fresh(backend: RemoteBackend) -> Live:
    """The collector answers with an old state while it works on a newer one, so this asks again."""
    began_s = time.monotonic()
    while True:
        live, waited_s = backend.live(), time.monotonic() - began_s
        if live.problem:
            raise JoulemeshError(f"the collector cannot work its state out: {live.problem}")
        if live.age_s is not None and (live.age_s < _FRESH_S + waited_s or waited_s > _PATIENCE_S):
            return live
        if waited_s > _PATIENCE_S:
            raise JoulemeshError("the collector is still working its state out; try again")
        time.sleep(_ASK_AGAIN_S)


def _plain(file: TextIO) -> bool:
    return not (file.encoding or "").lower().startswith("utf")


def _print(live: Live, file: TextIO) -> None:
    show(file, *sections(live, width=shutil.get_terminal_size().columns, plain=_plain(file)))


class _Follower:
    """Asks on a thread, so that ages go on rising and keys work while a collector hangs."""

    def __init__(self, backend: RemoteBackend, interval_s: float) -> None:
        self._backend, self._interval_s = backend, interval_s
        self.newest = backend.live(), time.monotonic()
        self.trouble: str | None = None
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        # gRPC raises ValueError once the channel is closed, as it is when the user leaves.
        with suppress(ValueError):
            while True:
                time.sleep(self._interval_s)
                try:
                    self.newest, self.trouble = (self._backend.live(), time.monotonic()), None
                except JoulemeshError as error:
                    self.trouble = str(error)


def _watch(follower: _Follower, address: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    with keyboard() as pressed, console.screen() as screen:
        while True:
            (live, fetched_s), (width, height) = follower.newest, console.size
            lines: list[RenderableType] = [text(f"joulemesh top  {address}  q leaves", "dim")]
            if trouble := follower.trouble:
                lines.append(text(f"Not current: {trouble}", "bold red"))
            since_s, plain = time.monotonic() - fetched_s, _plain(sys.stdout)
            for part in sections(live, width=width, height=height, since_s=since_s, plain=plain):
                lines += ["", part]
            screen.update(Group(*lines), style="dim" if trouble else "none")
            if "q" in pressed(_REDRAW_S).lower():
                return
