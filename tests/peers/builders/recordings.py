"""Builds traces, runs and recordings from formulas, and fills a store as agents would.

Times are seconds since `T0_NS`. A curve is a number, or a function of an array of such times.
"""

import secrets
from array import array

import msgspec
import numpy as np

from joulemesh_collector.analysis.report.devices import accounts_by_family, readings_of
from joulemesh_collector.model.run import PERFORMANCE, Phase, Run
from joulemesh_collector.model.system import System
from joulemesh_collector.model.trace import Recording, Trace
from joulemesh_collector.pipeline.storage.sink import StoreSink
from joulemesh_proto import codec
from joulemesh_proto.channels import ENERGY, POWER, Channel
from joulemesh_proto.clock import Clock
from joulemesh_proto.layouts import make_layout
from joulemesh_proto.v1 import ingest_pb2

T0_NS = 1_767_607_200 * 10**9
"""2026-01-05T10:00:00Z."""


def ns(seconds):
    return T0_NS + round(float(seconds) * 1e9)


def every(step, first, last):
    return np.arange(first, last + step / 2, step, dtype=float)


def sampled(curve, at):
    return np.asarray(curve(at) if callable(curve) else curve, float) + np.zeros(len(at))


def power(name="bmc", boundary="wall", **fields):
    defaults = {"device": "n1", "quantity": POWER, "kind": "instant"}
    return Channel(name=name, boundary=boundary, **defaults | fields)


def counter(name="bmc.energy", boundary="wall", **fields):
    return power(name, boundary, **{"quantity": ENERGY, "kind": "counter"} | fields)


def gpu(index, *, counts=False, labels=(), **fields):
    """A GPU's power channel, or its energy counter."""
    place = {"part": f"GPU-{index}abc", "meter": "nvml", "labels": (("index", str(index)), *labels)}
    if counts:
        return counter(f"gpu{index}", "gpu", **place | fields)
    return power(f"gpu{index}.power", "gpu", **place | fields)


def trace(channel, curve, at=None, *, interval_s=1.0, **fields):
    """Read each second from -5 to 105 unless `at` says when. A file has an `interval_s` of 0."""
    at = every(1, -5, 105) if at is None else np.asarray(at, float)
    stamps = np.array([ns(t) for t in at], np.int64)
    return Trace(channel, stamps, sampled(curve, at), interval_s=interval_s, **fields)


def phase(name, *windows, **work):
    return Phase(name, tuple((ns(start), ns(end)) for start, end in windows), work)


def system(*devices, **keys):
    return msgspec.convert({"device": devices, **keys}, System)


def recording(*traces, window=(0, 100), work=None, roles=None, **run):
    """A run of the traces' devices. `run` overrides fields of the Run."""
    defaults = {
        "id": "r1",
        "name": "job",
        "devices": tuple(dict.fromkeys(each.channel.device for each in traces)) or ("n1",),
        "phases": (phase(PERFORMANCE, window, **work or {}),),
    }
    return Recording(Run(**defaults | run), list(traces), roles or {})


def accounts(made):
    """Those of a recording's performance phase."""
    families = accounts_by_family(made, readings_of(made))
    return [account for family in families for account in family]


def findings(report):
    """The severity of each finding, by its code and device."""
    return {(each.code, each.device): each.severity for each in report.findings}


class HandClock(Clock):
    """A machine whose time is `at_s`, and whose wall clock is `wall_error_s` ahead."""

    def __init__(self, at_s):
        self.at_s = at_s
        self.wall_error_s = 0

    def now_ns(self):
        return ns(self.at_s) - ns(-(10**6))

    def wall_ns(self):
        return ns(self.at_s + self.wall_error_s)

    def boot_id(self):
        return "one boot"


class AgentLife:
    """One start of an agent, on a machine that booted at `boot_s`. It writes straight to a store."""

    def __init__(
        self, store, agent="n1", *, boot_s=-5000, wall_error_s=0, pings=True, run_id="", **fields
    ):
        origin = ingest_pb2.Origin(
            spool_id=secrets.token_hex(8),
            agent=agent,
            timebase=ingest_pb2.TIMEBASE_BOOT,
            run_id=run_id,
            **fields,
        )
        self._sink = StoreSink(store, origin)
        self._boot_ns = ns(boot_s)
        self._wall_error_s = wall_error_s
        self._pings = pings and not run_id
        self._layouts = {}
        self._sequence = 0

    def stamp(self, seconds):
        return ns(seconds) - self._boot_ns

    def lose(self, batches):
        self._sequence += batches

    def bury(self, batches):
        """Send a tombstone for them."""
        stone = ingest_pb2.Tombstone(first_sequence=self._sequence + 1, reason="they were dropped")
        self.lose(batches)
        self._sink.append(ingest_pb2.Batch(sequence=self._sequence, tombstone=stone))

    def send(self, curves, first, last, *, roles=None, problem="", **fields):
        """One batch with each channel's curve, read every second. `fields` are the Batch's own."""
        at = every(1, first, last)
        stamps = [self.stamp(t) for t in at]
        values = [
            codec.quantize(value, channel.resolution)
            for channel, curve in curves.items()
            for value in sampled(curve, at)
        ]
        self._sequence += 1
        span = {"sequence": self._sequence, "first_ns": stamps[0], "last_ns": stamps[-1]}
        columns = codec.pack(array("q", stamps + values))
        batch = ingest_pb2.Batch(**span | {"columns": columns} | fields)
        layout_id = self._layout(tuple(curves), roles or {})
        batch.blocks.add(
            layout_id=layout_id, ticks=len(at), watermark_ns=stamps[-1], problem=problem
        )
        batch.wall_pairs.add(clock_ns=stamps[0], wall_ns=ns(first + self._wall_error_s))
        for t in (first, last) if self._pings else ():
            sent, returned = self.stamp(t - 1e-4), self.stamp(t + 1e-4)
            batch.exchanges.add(
                sent_ns=sent, received_ns=ns(t), answered_ns=ns(t), returned_ns=returned
            )
        self._sink.append(batch)

    def _layout(self, channels, roles):
        if channels not in self._layouts:
            self._layouts[channels] = key = len(self._layouts)
            self._sink.add_layout(make_layout(key, "meter", roles, channels, interval_s=1.0))
        return self._layouts[channels]
