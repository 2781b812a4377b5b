"""The agent's settings."""

import re
import socket
from pathlib import Path
from typing import Annotated, Any

import msgspec

from joulemesh_agent import sources
from joulemesh_agent.sources.base import Name, Source
from joulemesh_proto import limits, nodeset, transport, variables
from joulemesh_proto.credentials import Credentials
from joulemesh_proto.errors import InputError

_NO_ADDRESS = re.compile(
    r"name|part|roles|channels|metrics|username|ca_file|\w*(password|token)_(file|env)"
)
"""Keys that may differ between devices while all of them read one meter."""


class AgentConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    node: Name = msgspec.field(default_factory=socket.gethostname)
    collector: str | Annotated[list[str], msgspec.Meta(min_length=1)] = "127.0.0.1:7450"
    credentials: str | None = None
    """This agent's folder from `joulemesh keys`. The four files below go before its own."""
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    token_file: str | None = None
    spool_dir: str | None = None
    spool_max_mb: Annotated[float, msgspec.Meta(ge=0.01, le=1e7)] = 256
    outbox_dir: str | None = None
    """The folder in which programs on this machine leave marks for it to deliver."""
    batch_s: Annotated[float, msgspec.Meta(ge=0.05, le=600)] = 5.0
    http: str | None = None
    """The address at which it serves probes and metrics; None for none."""
    http_cert_file: str | None = None
    http_key_file: str | None = None
    http_token_file: str | None = None
    http_insecure: bool = False
    """Listen beyond loopback without TLS or without a token."""
    source: list[dict[str, Any]] = []

    @property
    def collectors(self) -> list[str]:
        return [self.collector] if isinstance(self.collector, str) else self.collector

    @property
    def credential_files(self) -> Credentials:
        files = self.ca_file, self.cert_file, self.key_file, self.token_file
        return Credentials(self.credentials, *files)

    def build_sources(self, where: str = "", *, interval_s: float = 1.0) -> list[Source[Any]]:
        """The configured sources; with none, all that need no settings, read at `interval_s`."""
        tables = self.source or [
            {"type": kind} | ({"interval_s": interval_s} if entry.cheap else {})
            for kind, entry in sources.SOURCES.items()
            if not entry.needs
        ]
        built: dict[str, Source[Any]] = {}
        for number, table in enumerate(tables, 1):
            place = f"{where}: [[source]] {number}"
            for single in _for_each_device(table, place):
                source = sources.build(single, self.node, place)
                if built.setdefault(source.identity, source) is not source:
                    raise InputError(
                        f"{place}: an earlier source is also {source.identity}; give one of them"
                        " another `name`, or the `device` that it reads"
                    )
        return list(built.values())


def _for_each_device(table: dict[str, Any], place: str) -> list[dict[str, Any]]:
    """A table with `devices = "n[01-64]"` stands for one per device, with {device} filled in."""
    if "devices" not in table:
        return [table]
    common = {key: value for key, value in table.items() if key != "devices"}
    if not isinstance(table["devices"], str) or "device" in table:
        raise InputError(f'{place}: write devices = "n[01-64]", and no `device` beside it')
    # One meter would pass for each of them. A simulated device has no meter.
    if table.get("type") != "simulated" and not _reads_its_own(common):
        raise InputError(f"{place}: with `devices`, its address must hold {{device}}")
    if nodeset.count(table["devices"]) > limits.DEVICES_PER_SOURCE:
        raise InputError(
            f"{place}: `devices` has more than {limits.DEVICES_PER_SOURCE:,} names; share them among"
            " several agents"
        )
    return [_filled(common, name) | {"device": name} for name in nodeset.expand(table["devices"])]


def _reads_its_own(table: dict[str, Any]) -> bool:
    """Whether {device} is in the address, or else picks the row of each metric on a shared page."""
    if any("{device}" in str(table[key]) for key in table if not _NO_ADDRESS.fullmatch(key)):
        return True
    metrics = table.get("metrics")
    if not metrics or not isinstance(metrics, list) or table.get("preset"):
        return False
    rows = ([it.get("name"), it.get("labels")] for it in metrics if isinstance(it, dict))
    return all("{device}" in str(row) for row in rows)


def _filled(value: Any, device: str) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, device) for item in value]
    return value.replace("{device}", device) if isinstance(value, str) else value


def origin(path: Path | None) -> str:
    return variables.origin(path, variables.AGENT)


def load_config(path: Path | None) -> AgentConfig:
    """The file, with the variables laid over it."""
    config = variables.load(path, AgentConfig, variables.AGENT, sources.config_class)
    for address in config.collectors:
        try:
            transport.split_address(address)
        except InputError as error:
            raise InputError(f"{origin(path)}: collector: {error}") from None
    return config
