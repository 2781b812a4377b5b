"""Whether memory, file handles and threads stay flat under fast batches, reconnects and reports.

python benchmarks/soak.py [--seconds N]

Agents read and deliver 100 times as often as by default. The exit status is 1 on any growth.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from joulemesh.backend.remote import RemoteBackend
from joulemesh_proto import transport
from joulemesh_proto.v1 import marks_pb2, runs_pb2
from peers.servers.cluster import Cluster, wait_for
from peers.servers.proxy import Proxy

NODES = ["n1", "n2"]
SOURCE = {"type": "simulated", "interval_s": 0.01, "gpus": 8, "swing": 0.2}
PARTS = 6
# A report loads the 60 s before its run too, and workers start on demand: half is for warming up.
BASELINE = PARTS // 2
ALLOWED_GROWTH = {"memory, MB": 0.05, "file handles": 0.1, "threads": 0.1}


def usage(family: list[psutil.Process]) -> dict[str, float]:
    return {
        "memory, MB": sum(each.memory_info().rss for each in family) / 1e6,
        "file handles": sum(each.num_fds() for each in family),
        "threads": sum(each.num_threads() for each in family),
    }


def report_a_run(backend: RemoteBackend) -> bool:
    opened = marks_pb2.RunOpened(name="soak", devices=NODES)
    run = backend.change(runs_pb2.StartRunRequest(run=opened))
    time.sleep(0.1)
    backend.change(runs_pb2.StopRunRequest(run=run.id))
    return backend.report(runs_pb2.GetReportRequest(runs=[run.id], wait_s=30)).runs[0].complete


def soak(cluster: Cluster, proxy: Proxy, seconds: float) -> tuple[dict, list[bool]]:
    settings = {"collector": proxy.address, "batch_s": 0.05, "spool_max_mb": 0.2}
    daemons = {f"agent {node}": cluster.agent(node, [SOURCE], **settings) for node in NODES}
    daemons["collector"] = cluster.collector
    cluster.await_readings(",".join(NODES))
    samples, complete = defaultdict(lambda: [[] for _ in range(PARTS)]), []
    began = time.monotonic()
    while (part := int((time.monotonic() - began) / seconds * PARTS)) < PARTS:
        proxy.partition()
        wait_for(lambda: not proxy.open_ends(), "the connections to end")
        proxy.heal()
        with closing(RemoteBackend(cluster.address)) as backend:
            complete += [report_a_run(backend) for _ in range(2)]
        families = {name: [psutil.Process(each.process.pid)] for name, each in daemons.items()}
        families["its children"] = families["collector"][0].children(recursive=True)
        for name, family in families.items():
            for what, amount in usage(family).items():
                samples[name, what][part].append(amount)
    return samples, complete


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=240)
    seconds = parser.parse_args().seconds
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(stack.enter_context(tempfile.TemporaryDirectory())))
        proxy = stack.enter_context(closing(Proxy(transport.split_address(cluster.address)[1])))
        samples, complete = soak(cluster, proxy, seconds)
    print(f"{proxy.accepted} connections, {len(complete)} runs, {sum(complete)} complete reports")
    print(f"Medians of each {seconds / PARTS:.0f} s:")
    grown = False
    for (name, what), parts in samples.items():
        medians = [statistics.median(part) for part in parts if part]
        grows = medians[-1] > medians[BASELINE] * (1 + ALLOWED_GROWTH[what])
        grown |= grows
        cells = "".join(f"{median:8.1f}" for median in medians)
        print(f"{name:14}{what:13}{cells}  {'GROWS' if grows else 'flat'}")
    return 1 if grown or not all(complete) else 0


if __name__ == "__main__":
    sys.exit(main())
