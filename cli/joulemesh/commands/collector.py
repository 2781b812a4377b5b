"""`joulemesh collector`."""

import asyncio
import logging
import signal
from pathlib import Path

import click
import msgspec
import uvloop

from joulemesh.backend import Place
from joulemesh.options import common
from joulemesh.options.declaring import Command, flag, option
from joulemesh.systemd import Notifier
from joulemesh.terminal.output import start_logging
from joulemesh_collector.service import process
from joulemesh_collector.service.config import CollectorConfig, load_config
from joulemesh_collector.service.server import running_collector
from joulemesh_collector.store.location import Location, servers_at
from joulemesh_proto import variables
from joulemesh_proto.errors import InputError

log = logging.getLogger(__name__)


@click.command("collector", cls=Command)
def command(
    data_dir: Path | None = common.data_dir,
    store: str | None = common.store,
    listen: str | None = option("ADDR", "HOST:PORT; 127.0.0.1:7450 by default."),
    http: str | None = option("ADDR", "Serve HTTP too, such as at 127.0.0.1:7451."),
    credentials: str | None = option(
        "DIR", "Its folder from `joulemesh keys`: TLS and roles.", type=str
    ),
    insecure: bool = flag("Listen beyond loopback without TLS or roles."),
    system: str | None = option(
        "FILE", "The system description, frozen into each new run.", type=str
    ),
    config: Path | None = common.config,
    log_format: str = common.log_format,
) -> None:
    """Store what agents deliver, and answer for runs and reports, until SIGTERM or Ctrl-C."""
    systemd = Notifier()
    start_logging(log_format=log_format)
    settings = load_config(config)
    settings = msgspec.structs.replace(
        settings,
        listen=listen or settings.listen,
        http=http or settings.http,
        credentials=credentials or settings.credentials,
        insecure=insecure or settings.insecure,
        system=system or settings.system,
    )
    location = _location(data_dir, store, settings)
    process.prepare()
    uvloop.run(_serve(settings, location, systemd))


def _location(data_dir: Path | None, store: str | None, settings: CollectorConfig) -> Location:
    """The command line goes before the environment and the settings, and there a URL before a folder."""
    if store is None or common.outranked("store", variables.COLLECTOR):
        store = settings.store
    if data_dir is None or common.outranked("data_dir", variables.COLLECTOR):
        data_dir = Path(settings.data_dir).expanduser() if settings.data_dir else None
    if common.is_typed("data_dir") and common.is_typed("store"):
        raise InputError("--data-dir and --store name two stores; give one")
    if store is None or common.is_typed("data_dir"):
        return Place(data_dir=data_dir).folder
    return servers_at(store)


async def _serve(settings: CollectorConfig, location: Location, systemd: Notifier) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running_collector(settings, location) as address:
        log.info("listening on %s, storing in %s", address, location)
        systemd.ready(f"listening on {address}, storing in {location}")
        # Fed from the loop that serves the agents, so a loop that hangs starves the watchdog.
        while not stop.is_set():
            try:
                await asyncio.wait_for(stop.wait(), systemd.feed_s)
            except TimeoutError:
                systemd.feed(None)
        systemd.stopping()
    log.info("stopped")
