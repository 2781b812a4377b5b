"""`joulemesh agent`."""

import logging
import signal
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from queue import Empty, SimpleQueue

import click
import msgspec

from joulemesh.options import common
from joulemesh.options.declaring import Command
from joulemesh.systemd import Notifier
from joulemesh.terminal.output import start_logging
from joulemesh_agent.config import AgentConfig, load_config, origin
from joulemesh_agent.daemon import running_agent
from joulemesh_proto import collectors, transport, variables
from joulemesh_proto.clock import Clock
from joulemesh_proto.credentials import NO_CREDENTIALS, Credentials

log = logging.getLogger(__name__)


@click.command("agent", cls=Command)
def command(
    config: Path | None = common.config,
    collector: str | None = common.collector,
    credentials: Credentials = common.credentials,
    log_format: str = common.log_format,
) -> None:
    """Read this node's sensors and stream them to a collector, until SIGTERM or Ctrl-C."""
    systemd = Notifier()
    start_logging(log_format=log_format)
    settings = load_config(config)
    if collector and not common.outranked("collector", variables.AGENT):
        settings = msgspec.structs.replace(settings, collector=collectors.split(collector))
    settings = _with_credentials(settings, credentials)
    secrets = settings.credential_files.read()
    for address in settings.collectors:
        transport.check_safe(address, secrets)
    sources = settings.build_sources(origin(config))
    stop: SimpleQueue[int] = SimpleQueue()  # Unlike an Event, it is safe in a signal handler.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: stop.put(received))
    with running_agent(settings, sources, Clock()) as recorder:
        names = ", ".join(sorted({source.config.type for source in sources}))
        status = f"{settings.node} reads {names} for {', '.join(settings.collectors)}"
        log.info("%s", status)
        systemd.ready(status)
        while True:
            with suppress(Empty):
                stop.get(timeout=systemd.feed_s)
                break
            systemd.feed(None if recorder.alive() else "the recorder has stopped")
        systemd.stopping()
    log.info("stopped")


def _with_credentials(settings: AgentConfig, given: Credentials) -> AgentConfig:
    """The environment may hold a person's credentials, so it counts only if no setting names any."""
    files = asdict(given)
    files["credentials"] = files.pop("folder")
    if settings.credential_files != NO_CREDENTIALS:
        files = {key: file for key, file in files.items() if common.is_typed(key)}
    return msgspec.structs.replace(settings, **files)
