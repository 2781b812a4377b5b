"""Measures the CPU time and memory of one run's report from a store, with checks and JSON.

The nodes are those of tests/peers/truth/fleet.py. A store is filled once and kept; each report is
made by a new process, whose start and imports count. The released commit fills a store of its own
with the same load at the same cadence.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

import released
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.query import results
from joulemesh_collector.pipeline.runs.run_registry import RunBook
from joulemesh_collector.store import open_store
from joulemesh_proto.v1 import runs_pb2

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from peers.builders.recordings import HandClock, ns
from peers.truth import fleet

DRAWS = 32
"""Nodes share this many draws of the noise, which makes filling quick and reading no cheaper."""

RELEASED_FILL = """
import pathlib, sys, numpy as np, report_speed
from joulemesh_proto.codec import MISSING
from peers import fleet
from peers.recordings import power

folder, nodes, seconds, with_bmc = pathlib.Path(sys.argv[1]), *map(int, sys.argv[2:])
sources, tables = fleet.sources, fleet.tables

def without_bmc(name):
    found = sources(name)
    *_, last = parts = list(found["bmc"].items())[1:]
    found["bmc"] = dict([*parts, (power("drive1", "drive", part="drive1", device=name), last[1])])
    return found

def at_real_cadence(of_node, *rest):
    made = tables(of_node, *rest)
    slow = [1 + n for n, c in enumerate(of_node["nvml"]) if c.quantity != "power"]
    made[1][np.ix_(slow, np.arange(made[1].shape[1]) % 10 > 0)] = MISSING
    return made

fleet.sources, fleet.tables = sources if with_bmc else without_bmc, at_real_cadence
report_speed.fill(folder, nodes, seconds, 0)
"""
RELEASED_REPORT = """
import pathlib, sys, report_speed
report_speed.report(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
"""


def fill(folder: Path, nodes: int, seconds: int, *, with_bmc: bool = True) -> None:
    """The readings go on for 1 to 75 s after the run, so the newest are not yet compacted."""
    random, like = np.random.default_rng(1), fleet.sources("n", with_bmc=with_bmc)
    names = [f"n{number:04}" for number in range(nodes)]
    with closing(open_store(folder)) as store:
        book = RunBook(store, Line(store, HandClock(-10_000)))
        for draw in range(min(DRAWS, nodes)):
            first_s, last_s = -random.uniform(75, 150), seconds + random.uniform(1, 75)
            packed = fleet.packed(fleet.tables(like, first_s, last_s, random), like)
            for name in names[draw::DRAWS]:
                fleet.put(store, name, fleet.sources(name, with_bmc=with_bmc), *packed, random)
        run = {"name": "job", "devices": names}
        book.add(
            runs_pb2.AddRunRequest(
                run=run, start_ns=ns(0), end_ns=ns(seconds), work={"tokens": 1e9}
            )
        )


def report(folder: Path, seconds: int) -> None:
    with closing(open_store(folder)) as store:
        request = runs_pb2.GetReportRequest(runs=store.run_ids())
        made = results.report(store, request, ns(seconds + 100))
    document, run = made.to_json(), made.runs[0]
    assert run.energy
    assert run.complete
    gpus_j = 8 * len(run.devices) * (fleet.gpu_j(seconds) - fleet.gpu_j(0))
    print(
        f"total {run.energy.total_j:.7g} J ({run.energy.low_j:.5g} to {run.energy.high_j:.5g}),"
        f" GPUs off the truth by {run.energy.by_part_j['gpu'] / gpus_j - 1:+.1e};"
        f" findings {sorted({each.code for each in run.findings})}; {len(document) / 1e6:.1f} MB"
    )


def cost(
    what: str, *words: object, env: dict[str, str] | None = None, stdout: int | None = None
) -> float:
    child = subprocess.Popen([sys.executable, *map(str, words)], env=env, stdout=stdout)
    _, status, usage = os.wait4(child.pid, 0)
    if child_status := os.waitstatus_to_exitcode(status):
        sys.exit(child_status)
    cpu_s = usage.ru_utime + usage.ru_stime
    print(f"{what}: {cpu_s:.1f} CPU-s, {usage.ru_maxrss / 1024:.0f} MiB", flush=True)
    return cpu_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2048)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--no-bmc", action="store_true", help="only parts are metered")
    parser.add_argument("--alone", action="store_true", help="without the released commit")
    parser.add_argument("--keep-in", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    nodes, seconds, with_bmc = asked.nodes, 60 * asked.minutes, not asked.no_bmc
    if asked.child:
        return report(asked.child, seconds)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As the commands do; here for the release too.
    ours = asked.keep_in / f"report-speed-{nodes}x{seconds}-{with_bmc:d}"
    theirs = ours.with_name(f"{ours.name}-released")
    with tempfile.TemporaryDirectory(dir=asked.keep_in) as scratch:
        draft = Path(scratch, "store")
        if not ours.exists():
            fill(draft, nodes, seconds, with_bmc=with_bmc)
            draft.rename(ours)
        if not (asked.alone or theirs.exists()):
            words = "-P", "-c", RELEASED_FILL, draft, nodes, seconds, int(with_bmc)
            cost("filling", *words, env=released.environment())
            draft.rename(theirs)
        # The first report leaves its result in the store.
        shutil.copytree(ours, draft)
        os.sync()  # Or storing the result would pay for writing the whole copy.
        first_s = cost("the first report", *sys.argv, "--child", draft)
        cost("the same again", *sys.argv, "--child", draft)
    if not asked.alone:
        words = "-P", "-c", RELEASED_REPORT, theirs, seconds
        print(f"{cost('released', *words, env=released.environment()) / first_s:.1f} times as fast")
    return None


if __name__ == "__main__":
    main()
