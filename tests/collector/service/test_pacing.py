"""What a collector with many streams holds back, and what it never does."""

import asyncio
import resource
import subprocess
import sys
from contextlib import closing

import pytest

from joulemesh_collector.service.grpc import acks, admission
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_proto import bursts
from joulemesh_proto.v1 import ingest_pb2
from peers.builders import wire

CROWD = range(2048)


def acked(monkeypatch, batches, *, gap_s=0.0, streams=CROWD):
    """`batches` has the numbers of each commit. A negative one is that of a final batch."""
    monkeypatch.setattr(acks, "_BACKLOG_GAP_S", gap_s)
    monkeypatch.setattr(acks, "_PAUSE_PER_STREAM_S", 1.0)
    monkeypatch.setattr(acks, "_LONGEST_PAUSE_S", 1e4)
    sent = []

    async def deliver():
        paced = acks.PacedAcks(sent.append, streams, most_held=4)
        for commit in batches:
            for sequence in commit:
                paced.stored(abs(sequence), final=sequence < 0)
            for _ in range(3):
                await asyncio.sleep(0)
        sent.append("closed")
        paced.flush()

    asyncio.run(deliver())
    return sent


def test_routine_acks_are_held_until_credit_runs_low_or_the_stream_closes(monkeypatch):
    assert acked(monkeypatch, [[1], [2], [3], [4], [5]]) == [4, "closed", 5]


def test_a_final_batch_is_acknowledged_at_once(monkeypatch):
    assert acked(monkeypatch, [[1], [-2]]) == [2, "closed"]


def test_a_backlog_gets_one_ack_for_each_commit(monkeypatch):
    assert acked(monkeypatch, [[1, 2], [3]], gap_s=1e4) == [2, 3, "closed"]


def test_a_held_ack_comes_without_another_batch(monkeypatch):
    monkeypatch.setattr(acks, "_BACKLOG_GAP_S", 0.0)
    monkeypatch.setattr(acks, "_LONGEST_PAUSE_S", 0.02)

    async def deliver():
        sent = asyncio.Queue()
        acks.PacedAcks(sent.put_nowait, CROWD, most_held=4).stored(7, final=False)
        return await sent.get()

    assert asyncio.run(deliver()) == 7


@pytest.mark.parametrize("ended_by", ["_QUIET_S", "_LONGEST_WAIT_S"])
def test_a_crowd_waits_and_is_then_let_in_in_order(monkeypatch, ended_by):
    for name in "_CROWD_S", "_LONGEST_WAIT_S":
        monkeypatch.setattr(admission, name, 1e4)
    monkeypatch.setattr(admission, "_CROWD", 3)

    async def arrive():
        hall, inside = admission.Lobby(), []

        async def enter(number):
            await hall.wait()
            inside.append(number)

        everyone = asyncio.gather(*map(enter, range(6)))
        await asyncio.sleep(0)
        early = list(inside)
        monkeypatch.setattr(admission, ended_by, 0.0)
        await everyone
        return early, inside

    assert asyncio.run(arrive()) == ([0, 1], [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    ("delays_us", "at_edge", "over"),
    [
        ([], False, False),
        ([1001], False, False),
        ([5000, 1000], False, True),
        ([100] * 7, True, False),
        ([100] * 8, True, True),
        ([5000] * 8, False, True),
    ],
)
def test_only_a_quick_ping_between_edges_cuts_a_burst_short(delays_us, at_edge, over):
    held = {"received_ns": 10**9, "answered_ns": 10**9 + 70_000}
    burst = [ingest_pb2.Exchange(returned_ns=1000 * us + 70_000, **held) for us in delays_us]
    assert bursts.is_over(burst, at_edge=at_edge) == over


def test_the_collector_lifts_a_low_limit_on_files():
    hard = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 4096)
    script = f"""
import resource
from joulemesh_collector.service import process
resource.setrlimit(resource.RLIMIT_NOFILE, (64, {hard}))
process.prepare()
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) == hard


def test_the_collectors_loop_ends_in_good_order_without_standard_input():
    script = """
import asyncio, os, uvloop
from joulemesh_collector.service import process
os.close(0)
process.prepare()
uvloop.run(asyncio.sleep(0))
"""
    assert subprocess.call([sys.executable, "-c", script]) == 0


def test_a_crowd_that_comes_one_by_one_is_opened_in_few_writes(tmp_path, monkeypatch):
    for name in "_CROWD_S", "_QUIET_S":
        monkeypatch.setattr(admission, name, 1e4)
    monkeypatch.setattr(admission, "_CROWD", 2)
    thread, groups = StoreThread(tmp_path, "store"), []
    open_streams = thread.store.open_streams
    monkeypatch.setattr(
        thread.store, "open_streams", lambda each: groups.append(each) or open_streams(each)
    )

    async def arrive():
        opener, opening = admission.GroupOpener(thread), []
        for number in range(40):
            hello = ingest_pb2.Hello(origin=wire.origin(f"spool{number}"))
            opening.append(asyncio.create_task(opener.open(hello)))
            await asyncio.sleep(0)
            await thread.call(int)  # The store is free again before the next one comes.
        return await asyncio.gather(*opening)

    with closing(thread):
        assert len({opened.stream.key for opened, _ in asyncio.run(arrive())}) == 40
    assert len(groups) < 15
