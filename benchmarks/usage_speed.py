"""Measures the CPU time and memory of a month's bill, and of a list of runs, in a large store.

A month of readings would take over 4 TB, so the ledger's pages are written directly. They have the
columns of a page that is settled from the readings of report_speed.py's nodes, whose cost it gives too.
Every job has one node, which gives the most rows, and every node draws 2,000 W.
"""

import argparse
import json
import sys
import tempfile
import time
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import report_speed
from msgspec.structs import replace

from joulemesh_collector.model.naming import Naming
from joulemesh_collector.model.run import iso_time
from joulemesh_collector.model.system import System
from joulemesh_collector.pipeline.query import result_basis
from joulemesh_collector.pipeline.storage import retention
from joulemesh_collector.pipeline.storage.horizon import Horizon
from joulemesh_collector.pipeline.storage.outlook import Limits
from joulemesh_collector.pipeline.usage import ledger, page
from joulemesh_collector.store import open_store
from joulemesh_collector.store.interface import Store
from joulemesh_proto.v1.marks_pb2 import Mark, RunClosed, RunOpened

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from peers.builders.recordings import AgentLife, ns, power

WATTS, BUSY, ACCOUNTS = 2000, 0.9, 40


def from_readings(folder: Path, nodes: int) -> page.Table:
    """Settles an hour, and thins it. Returns its page."""
    report_speed.fill(folder, nodes, 3700)
    with closing(open_store(folder)) as store:
        store.edit_run(store.run_ids()[0], Naming(labels={"keep": "no"}))
        began_s, size = time.process_time(), store.room().used_bytes
        ledger.settle(store, (ns(0), ns(3600)), ns(86400))
        settled_s = time.process_time()
        retention.prune(store, ns(86400), Limits(days=0.1, reserve_gb=0))
        print(
            f"a node's hour: {(settled_s - began_s) / nodes:.3f} CPU-s to settle,"
            f" {(time.process_time() - settled_s) / nodes:.2f} to store its result and thin it;"
            f" the store goes from {size / 1e6:.1f} to {store.room().used_bytes / 1e6:.1f} MB"
        )
        table = page.unpack_detail(store.page_detail(ns(0)))
    assert table
    return table


def fill(store: Store, like: page.Table, nodes: int, seconds: int, runs: int) -> None:
    random, names = np.random.default_rng(1), [f"n{number:04}" for number in range(nodes)]
    for name in names:
        agent = AgentLife(store, name)
        for at in (-600, seconds + 600):
            agent.send({power(device=name): WATTS}, at, at + 1)
    node, turn_s = np.arange(runs) % nodes, seconds / -(-runs // nodes)
    starts = (np.arange(runs) // nodes + random.uniform(0, 1 - BUSY, runs)) * turn_s
    ends, ids = starts + BUSY * turn_s, [f"slurm-{n}@{random.bytes(4).hex()}" for n in range(runs)]
    marks = []
    for number, run_id in enumerate(ids):
        labels = {"user": f"u{number % 2000}", "account": f"a{number % ACCOUNTS}", "qos": "normal"}
        opened = RunOpened(name="job", devices=[names[node[number]]], labels=labels, scheduled=True)
        marks.append(Mark(run_id=run_id, at_ns=ns(starts[number]), opened=opened))
        marks.append(Mark(run_id=run_id, at_ns=ns(ends[number]), closed=RunClosed(seen=True)))
    store.add_marks(marks)
    Horizon(thinned_ns=ns(seconds)).extend(store)
    store.set_system(System(price_per_kwh=0.25, carbon_g_per_kwh=300, pue=1.2).to_json())
    shares = {k: v.sum() / like.joules[page.ENERGY].sum() for k, v in like.doubts.items()}
    sampling = sum(shares.pop(key) for key in list(shares) if key.startswith("sampling"))
    devices = page.Names.of(names)
    for hour in range(0, seconds, 3600):
        edges = hour + 900 * np.arange(5)
        near = np.flatnonzero((starts < hour + 3660) & (ends > hour - 60))
        held_j = WATTS * np.diff(edges[:, None].clip(starts[near], ends[near]), axis=0)
        rest_j = WATTS * 900 - page.summed(node[near], held_j, nodes)
        idle = np.flatnonzero(rest_j.sum(axis=0) > 1e-3)
        joules, device = np.c_[held_j, rest_j[:, idle]], np.r_[node[near], idle].astype("<i4")
        doubts = {key: share * joules for key, share in shares.items()}
        doubts |= {f"sampling {n}": sampling * joules * (device % 10 == n) for n in range(10)}
        table = replace(
            like,
            edges_ns=list(map(ns, edges.tolist())),
            runs=page.Names.of(ids[number] for number in near),
            devices=devices,
            run=np.r_[np.arange(len(near)), np.full(len(idle), page.UNALLOCATED)].astype("<i4"),
            device=device,
            counting=device,
            joules={page.ENERGY: joules},
            doubts={
                k: (v * random.uniform(0.9, 1.1, v.shape)).astype("<f4") for k, v in doubts.items()
            },
            work=[],
            system=np.zeros(len(near), "<i4"),
        )
        put(store, table)


def put(store: Store, table: page.Table) -> None:
    window, count = (table.edges_ns[0], table.edges_ns[-1]), len(table.runs)
    basis = ledger.Basis(
        method=result_basis.METHOD,
        devices=zlib.crc32(b"{}"),
        specs=np.zeros(len(table.devices), "<u4"),
        line=window,
        delivered_s=len(table.devices) * (3600 + 2 * ledger.MARGIN_NS / 1e9),
        streams=len(table.devices),
        stamps=np.full(count, 2),
        holdings=np.ones((count, 3)),
    )
    payer = np.arange(count, dtype="<i4")
    summary = page.Page(table=table.by_run(), payer=payer, noted=[], notes=[], drawn=table.drawn())
    store.put_page(window, ledger.summary_of(ledger.Entry(summary, basis)), page.pack_detail(table))


def measure(folder: Path, nodes: int, seconds: int, runs: int) -> None:
    answer = folder / "answer.json"
    command, here = ("-m", "joulemesh"), ("--data-dir", folder, "--json", "-")
    month = "usage", "--start", iso_time(ns(0)), "--end", iso_time(ns(seconds))
    for words in (
        ("runs", "list", "--limit", 100),
        ("runs", "list", "--limit", 100, "--sort", "energy"),
        (*month, "--where", "account=a7", "--by", "user"),
        (*month, "--by", "account", "--every", "day", "--timezone", "Asia/Kolkata"),
        (*month, "--by", "device"),
        (*month, "--by", "account"),
    ):
        what = " ".join(map(str, (words[0], *words[5:]) if words[0] == "usage" else words))
        with answer.open("w") as file:
            report_speed.cost(what, *command, *words, *here, stdout=file.fileno())
    found = json.loads(answer.read_text())
    held_j = sum(row["energy_j"] for row in found["rows"])
    true_j = runs * WATTS * BUSY * seconds / -(-runs // nodes)
    print(
        f"off the truth: the total by {found['total_j'] / (nodes * WATTS * seconds) - 1:+.0e}, the"
        f" runs by {held_j / true_j - 1:+.0e}; findings {[each['code'] for each in found['findings']]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2048)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--runs", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--keep-in", type=Path, help="a folder for the stores, to use them again")
    asked = parser.parse_args()
    nodes, seconds = asked.nodes, 86400 * asked.days
    with tempfile.TemporaryDirectory() as scratch:
        like = None
        for runs in asked.runs:
            folder = (asked.keep_in or Path(scratch)) / f"usage-{nodes}x{seconds}-{runs}"
            if not folder.exists():
                like = like or from_readings(Path(scratch, "readings"), 8)
                with closing(open_store(folder)) as store:
                    fill(store, like, nodes, seconds, runs)
            print(f"{runs:,} runs, {(folder / 'joulemesh.db').stat().st_size / 1e6:.0f} MB")
            measure(folder, nodes, seconds, runs)


if __name__ == "__main__":
    main()
