"""The run service's answers, made in other processes so that none holds up ingest or pings."""

import asyncio
import io
import tempfile
from collections.abc import AsyncIterator
from typing import IO

import msgspec

from joulemesh_collector.pipeline.usage.query import usage
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_collector.store import Location
from joulemesh_collector.store.interface import Store
from joulemesh_proto.errors import JoulemeshError
from joulemesh_proto.v1.runs_pb2 import CalibrateRequest, GetReportRequest, GetUsageRequest, RunInfo

_PIECE_BYTES = 1 << 20


def awaited_devices(store: Store, request: GetReportRequest, now_ns: int) -> list[str]:
    from joulemesh_collector.pipeline.query import results

    return results.awaited_devices(store, request, now_ns)


def report_json(store: Store, request: GetReportRequest, now_ns: int) -> bytes:
    from joulemesh_collector.pipeline.query import results

    return results.report(store, request, now_ns).to_json()


def with_totals(store: Store, runs: list[RunInfo], now_ns: int) -> list[RunInfo]:
    from joulemesh_collector.pipeline.query import results

    return results.with_totals(store, runs, now_ns)


def usage_json(store: Store, request: GetUsageRequest, now_ns: int) -> bytes:
    return usage(store, request, now_ns).to_json()


def preflight_json(store: Store, window: GetReportRequest, now_ns: int, duration_s: float) -> bytes:
    from joulemesh_collector.pipeline.runs import preflight

    return msgspec.json.encode(preflight.of_window(store, window, now_ns, duration_s))


def calibration_json(
    store: Store, request: CalibrateRequest, loads: GetReportRequest, now_ns: int
) -> bytes:
    from joulemesh_collector.pipeline.runs import calibration

    return msgspec.json.encode(calibration.of_runs(store, request, loads, now_ns))


def store_json(location: Location) -> bytes:
    from joulemesh_collector.pipeline.storage.overview import overview

    return msgspec.json.encode(overview(location) | {"served": True})


async def bundle(workers: Workers, request: GetReportRequest, now_ns: int) -> AsyncIterator[bytes]:
    """Of one run, in pieces. It is made whole first, so that a failure is never a short file."""
    try:
        with tempfile.NamedTemporaryFile(prefix="joulemesh-bundle-") as body:
            head, tail = await workers.ask(_pack, request, now_ns, body.name)
            # The open file lives on without its name, and a killed collector leaves nothing.
            return _pieces(head, open(body.name, "rb"), tail)
    except OSError as error:
        raise JoulemeshError(
            f"the collector cannot keep a bundle in its temporary folder ({error.strerror}); give"
            " it a TMPDIR with room"
        ) from None


def _pack(store: Store, request: GetReportRequest, now_ns: int, path: str) -> tuple[bytes, bytes]:
    from joulemesh_collector.formats.bundle import pack
    from joulemesh_collector.pipeline.query import stored

    with open(path, "r+b") as body:
        return pack(next(stored.recordings(store, request, now_ns)), body)


async def _pieces(head: bytes, body: IO[bytes], tail: bytes) -> AsyncIterator[bytes]:
    with body:
        for part in io.BytesIO(head), body, io.BytesIO(tail):
            while piece := await asyncio.to_thread(part.read, _PIECE_BYTES):
                yield piece
