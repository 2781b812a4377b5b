"""The table of sources. Each is imported only when it is used."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from joulemesh_agent.sources.base import Source, SourceConfig
from joulemesh_proto import settings
from joulemesh_proto.errors import InputError


class SourceType(NamedTuple):
    path: str
    needs: str = ""
    """What it must be told. A source that needs nothing is tried when none is configured."""
    cheap: bool = False
    """It may be read ten times a second."""


SOURCES = {
    "nvml": SourceType("nvml:NvmlSource", cheap=True),
    "ipmi": SourceType("ipmi:IpmiSource"),
    "amdsmi": SourceType("amdsmi:AmdsmiSource", cheap=True),
    "hwmon": SourceType("hwmon:HwmonSource"),
    "rapl": SourceType("rapl:RaplSource", cheap=True),
    "cray": SourceType("cray:CraySource"),
    "disk": SourceType("disk:DiskSource", cheap=True),
    "nfs": SourceType("nfs:NfsSource"),
    "lustre": SourceType("lustre:LustreSource"),
    "gpfs": SourceType("gpfs:GpfsSource"),
    "network": SourceType("network:NetworkSource"),
    "redfish": SourceType("redfish.source:RedfishSource", needs="the BMC's url"),
    "snmp": SourceType("snmp.source:SnmpSource", needs="a PDU's or switch's host"),
    "prometheus": SourceType("prometheus:PrometheusSource", needs="an exporter's url"),
    "kubelet": SourceType("kubelet:KubeletSource", needs="a node of Kubernetes"),
    "pods": SourceType("pods:PodsSource", needs="a service account in Kubernetes"),
    "command": SourceType("command:CommandSource", needs="a command that prints readings"),
    "simulated": SourceType("simulated:SimulatedSource", needs="a made-up power curve"),
}


def source_class(kind: str) -> type[Source[Any]]:
    module, _, name = SOURCES[kind].path.partition(":")
    found: type[Source[Any]] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return found


def _kind(table: Mapping[str, Any], where: str) -> str:
    kind = table.get("type")
    if not isinstance(kind, str):
        raise InputError(f"{where}: the key 'type' is missing; known: {', '.join(SOURCES)}")
    if kind not in SOURCES:
        raise InputError(f"{where}: unknown type {kind!r}; {settings.suggest(kind, [*SOURCES])}")
    return kind


def config_class(table: Mapping[str, Any], where: str) -> type[SourceConfig]:
    return source_class(_kind(table, where)).Config


def build(table: Mapping[str, Any], node: str, where: str = "[[source]]") -> Source[Any]:
    """The source that one `[[source]]` table describes."""
    kind = _kind(table, where)
    source = source_class(kind)
    config = settings.convert(table, source.Config, f"{where} ({kind})")
    try:
        return source(config, node)
    except InputError as error:
        raise InputError(f"{where} ({kind}): {error}") from None
