"""`joulemesh preflight`."""

import logging
import tempfile
import time
from contextlib import closing
from pathlib import Path

import click
import msgspec

from joulemesh.backend import Place
from joulemesh.options import common, parsing
from joulemesh.options.declaring import Command, option, path
from joulemesh.terminal.output import Output, start_logging
from joulemesh_agent.config import load_config
from joulemesh_collector.model.preflight import Preflight
from joulemesh_collector.model.system import System, load_system
from joulemesh_collector.render.preflight import print_preflight
from joulemesh_proto import nodeset
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import marks_pb2, runs_pb2


@click.command("preflight", cls=Command)
def command(
    nodes: str | None = option("SET", "The run's devices; by default, this host."),
    duration: float = option(
        "DURATION", "The run's length.", default="20s", parse=parsing.positive_s
    ),
    system: Path | None = path("FILE", "The system description."),
    wait: float = option(
        "DURATION",
        "How long to wait for agents or, with no collector, to read the sources here.",
        default="4s",
        parse=parsing.length_s,
    ),
    config: Path | None = common.config,
    place: Place = common.cluster,
    output: Output = common.output,
) -> int:
    """Check that each device is there, metered whole, aligned, and fast enough for a run.

    It exits with 1 if a check fails, and leaves no run behind.
    """
    request = runs_pb2.PreflightRequest(
        devices=nodeset.expand(nodes) if nodes else [],
        system_json=(load_system(system) if system else System()).to_json(),
        duration_s=duration,
        wait_s=wait,
    )
    if place.collector:
        if not request.devices:
            request.devices.append(load_config(config).node)
        with place.connect() as backend:
            result = backend.preflight(request)
    else:
        result = _here(request, config)
    output.result(msgspec.json.encode(result), lambda file: print_preflight(result, file))
    return int(result.verdict == "fail")


def _here(request: runs_pb2.PreflightRequest, config: Path | None) -> Preflight:
    """Reads the sources as `joulemesh run` would, into a store that is thrown away."""
    from joulemesh.measuring.embedded import Embedded
    from joulemesh_collector.pipeline.runs import preflight
    from joulemesh_collector.store import open_store

    opened = marks_pb2.RunOpened(name="preflight", system_json=request.system_json)
    start_logging(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="joulemesh-") as folder:
        measurement = Embedded(opened, load_config(config), config, Path(folder))
        if others := [name for name in request.devices if name not in opened.devices]:
            raise InputError(
                f"--nodes: the sources here read {nodeset.fold(opened.devices)}, not"
                f" {nodeset.fold(others)}; name the cluster's --collector"
            )
        measurement.start()
        try:
            time.sleep(request.wait_s)
        finally:
            measurement.stop({})
        with closing(open_store(Path(folder))) as store:
            run = runs_pb2.GetReportRequest(runs=[measurement.run_id])
            return preflight.of_window(store, run, 0, request.duration_s)
