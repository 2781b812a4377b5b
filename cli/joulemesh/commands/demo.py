"""`joulemesh demo`."""

import asyncio
import math
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import msgspec

from joulemesh.backend import Place
from joulemesh.options import common
from joulemesh.options.declaring import Command, option, path
from joulemesh.terminal.output import Output, say
from joulemesh_agent.config import AgentConfig
from joulemesh_agent.daemon import running_agent
from joulemesh_agent.sources.simulated import SimulatedConfig, SimulatedSource
from joulemesh_collector.model.report import Report
from joulemesh_collector.service.config import CollectorConfig
from joulemesh_collector.service.server import running_collector
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import marks_pb2, runs_pb2

_TOKENS_PER_S = 96_000
_WAIT_S = 10.0
_STALLED, _STALL_DEPTH, _STALL = "n3", 0.55, (0.5, 0.72)
"""The node, the share of its power that it loses, and from when until when in the run."""
_SWITCH: dict[str, Any] = {"device": "leaf1", "role": "switch", "watts": 720.0, "swing": 0.03}
# How far each node's wall clock is off, and how fast its clocks run.
_CLOCKS = {"n1": (2.5, 40e-6), "n2": (-7.25, -25e-6), "n3": (41.0, 10e-6), "n4": (-3600.0, -60e-6)}


class _WrongClock(Clock):
    def __init__(self, offset_s: float, drift: float) -> None:
        self._since_ns = super().now_ns()
        self._offset_ns = round(offset_s * 1e9)
        self._drift = drift

    def now_ns(self) -> int:
        return super().now_ns() + self._gained_ns() + 100 * abs(self._offset_ns)

    def wall_ns(self) -> int:
        return super().wall_ns() + self._gained_ns() + self._offset_ns

    def _gained_ns(self) -> int:
        return round((super().now_ns() - self._since_ns) * self._drift)


class _Stalling(SimulatedConfig, kw_only=True, frozen=True):
    """A node that loses a part of its power for a while."""

    stall_s: list[float]
    """From when until when, in Unix seconds. It is filled in as the run begins."""

    def power_w(self, unix_s: float) -> float:
        lost = (1 - math.cos(self._turn(unix_s))) / 2
        return super().power_w(unix_s) - _STALL_DEPTH * self.watts * lost

    def energy_j(self, start_s: float, end_s: float) -> float:
        first, last = (turn - math.sin(turn) for turn in map(self._turn, (start_s, end_s)))
        lost_s = (last - first) / 2 * (self.stall_s[1] - self.stall_s[0]) / math.tau
        return super().energy_j(start_s, end_s) - _STALL_DEPTH * self.watts * lost_s

    def _turn(self, unix_s: float) -> float:
        """From 0 to 2 pi over the stall, which is one smooth trough."""
        since_s, until_s = self.stall_s
        return math.tau * min(1.0, max(0.0, (unix_s - since_s) / (until_s - since_s)))


@click.command("demo", cls=Command)
def command(
    seconds: float = option("N", "The run's length.", type=click.FloatRange(1, 3600), default=6.0),
    data_dir: Path | None = path("DIR", "Keep the run in this folder."),
    labels: dict[str, str] = common.label,
    output: Output = common.report_output,
) -> int:
    """Measure a simulated cluster, and compare with its true energy.

    Four nodes with wrong clocks and a switch are read by real agents, which stream over gRPC to a
    real collector. Only the hardware is made up. One node stalls for a moment: write the page
    with --html to find it.
    """
    if math.isnan(seconds):
        raise InputError("--seconds: nan is no length of time")
    say(f"simulating {len(_CLOCKS)} nodes with wrong clocks, and a switch, for {seconds:g} s")
    with tempfile.TemporaryDirectory(prefix="joulemesh-demo-") as scratch:
        demo = _demo(seconds, labels, Path(scratch), data_dir, output.timeline)
        status = output.show(asyncio.run(demo))
    if output.html not in (None, "-"):
        say(f"open {Path(output.html or '').absolute().as_uri()} to find the node that stalled")
    return status


async def _demo(
    seconds: float, labels: dict[str, str], scratch: Path, data_dir: Path | None, timeline: bool
) -> Report:
    config = CollectorConfig(listen="127.0.0.1:0")
    async with running_collector(config, data_dir or scratch / "data") as address:
        return await asyncio.to_thread(_measure, address, seconds, labels, scratch, timeline)


def _sources(number: int) -> list[dict[str, Any]]:
    node = {"watts": 7000.0 + 150 * number, "swing": 0.25, "gpus": 8, "read_bytes_per_s": 2.5e9}
    alike = {"type": "simulated", "interval_s": 0.1, "period_s": 4.3, "phase": 0.02 * number}
    return [alike | table for table in ([node] if number else [node, _SWITCH])]


def _measure(
    address: str, seconds: float, labels: dict[str, str], scratch: Path, timeline: bool
) -> Report:
    simulated: list[SimulatedSource] = []
    stall_s = [0.0, 1.0]
    with ExitStack() as stack:
        for number, (node, error) in enumerate(_CLOCKS.items()):
            config = AgentConfig(
                node=node, collector=address, spool_dir=str(scratch / node), source=_sources(number)
            )
            sources = config.build_sources()
            simulated += [source for source in sources if isinstance(source, SimulatedSource)]
            if node == _STALLED:
                steady = msgspec.structs.asdict(simulated[-1].config)
                simulated[-1].config = _Stalling(**steady, stall_s=stall_s)
            stack.enter_context(running_agent(config, sources, _WrongClock(*error))).await_edge(
                _WAIT_S
            )
        backend = stack.enter_context(Place(address).open())
        stall_s[:] = [time.time() + share * seconds for share in _STALL]
        devices = sorted((source.device for source in simulated), key=len)
        opened = marks_pb2.RunOpened(name="demo", devices=devices, labels=labels)
        run = backend.change(runs_pb2.StartRunRequest(run=opened))
        time.sleep(seconds)
        work = {"tokens": round(_TOKENS_PER_S * seconds)}
        run = backend.change(runs_pb2.StopRunRequest(run=run.id, work=work))
        asked = runs_pb2.GetReportRequest(runs=[run.id], wait_s=_WAIT_S, timeline=timeline)
        report = backend.report(asked)
    window = run.start_ns / 1e9, run.end_ns / 1e9
    report.runs[0].true_energy_j = sum(source.config.energy_j(*window) for source in simulated)
    return report
