"""The output of HPL and HPL-MxP, in the reference's, NVIDIA's and AMD's forms: a run a test."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import partial
from pathlib import Path

import numpy as np

from joulemesh_collector.formats import log_search, stamps, text
from joulemesh_collector.formats.benchmarks import logged
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import PERFORMANCE, BenchmarkFacts, Phase, Run
from joulemesh_collector.model.trace import Recording
from joulemesh_proto.errors import InputError

NAME = "HPL or HPL-MxP output"

_MARK = re.compile(r"HPLinpack \d|HPL(?:-MxP)?-NVIDIA \d|T/V\s+N\s+NB\s|HPL MxP Result")
_NUMBER = r"\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
# Launchers put a rank or a time before each line, so no pattern is tied to a line's start.
_ROW = re.compile(
    rf"\b(W[RC]\w*)\s+(\d{{1,12}})\s+(\d{{1,12}})\s+(\d{{1,12}})\s+(\d{{1,12}})"
    rf"\s+({_NUMBER})\s+({_NUMBER})(?=\s|$)"
)
_STAMP = re.compile(r"HPL(\w{0,20}?)_\w{1,40}\(\) (start|end) time\s+(.*?\d{4}|.*)")
_CHECK = re.compile(r"^(?>.*?\|\|).*\.\.\.\s*(PASSED|FAILED)")
_MXP_SIZE = re.compile(
    r"\bN = (\d{1,12}), NB = (\d{1,9}), NPROW = (\d{1,9}), NPCOL = (\d{1,9})(.*)"
)
_MXP_RATE = re.compile(rf"(?<!LU )GFLOPS =\s*({_NUMBER})\s*(?:,|$)")
_YEAR_S = 365 * 86_400


@dataclass
class _Test:
    line: int
    variant: str
    shape: tuple[int, ...]
    """N, NB, P and Q."""
    gflops: float
    time_s: float | None = None
    mixed: bool = False
    edges: dict[str, int] = field(default_factory=dict)
    checks: list[str] = field(default_factory=list)

    @property
    def flops(self) -> float:
        """What both benchmarks credit, whatever was really computed."""
        return 2 / 3 * self.shape[0] ** 3 + 3 / 2 * self.shape[0] ** 2


def recognizes(path: Path) -> bool:
    return any(log_search.matching(path, _MARK.search))


def read(path: Path, zone: tzinfo | None) -> list[Recording]:
    tests = log_search.runs(path, _MARK.search, partial(_tests, zone))
    runs = [_run(*each) for each in tests]
    if not runs:
        raise InputError(f"{path} has HPL's output, but no finished test; let HPL run to its end")
    return logged.recordings(runs, path)


def _tests(zone: tzinfo | None, path: Path) -> list[_Test]:
    tests: list[_Test] = []
    size: re.Match[str] | None = None
    # NVIDIA's HPL-MxP prints its check before the result, and the others after it.
    block: list[str] | None = None
    content = text.read_text(path).replace("\N{NO-BREAK SPACE}", " ")
    for index, line in enumerate(content.split("\n"), 1):
        if row := _ROW.search(line):
            shape = tuple(map(int, row.group(2, 3, 4, 5)))
            tests.append(_Test(index, row[1], shape, float(row[7]), float(row[6])))
            block = None
        elif "HPL MxP Result" in line:
            block, size = [], None
        elif check := _CHECK.search(line):
            if block is not None:
                block.append(check[1])
            elif tests:
                tests[-1].checks.append(check[1])
        elif (stamp := _STAMP.search(line)) and tests:
            if stamp[2] in tests[-1].edges:
                raise InputError(
                    f"{path}, line {index}: a test's times have no result row before them; give"
                    " the output as HPL wrote it"
                )
            tests[-1].edges[stamp[2]] = _wall(stamp[3], f"{path}, line {index}")
            tests[-1].mixed = bool(stamp[1])
        elif block is not None and size and (rate := _MXP_RATE.search(line)):
            shape = tuple(map(int, size.group(1, 2, 3, 4)))
            tests.append(_Test(index, size[5].strip(", "), shape, float(rate[1]), mixed=True))
            tests[-1].checks, size = block, None
        elif block is not None:
            size = _MXP_SIZE.search(line) or size
    walls = np.array([edge for test in tests for edge in test.edges.values()], np.int64)
    placed = iter(stamps.placed(walls, zone, path).tolist())
    for test in tests:
        test.edges = {key: next(placed) for key in test.edges}
    return tests


def _wall(ctime: str, where: str) -> int:
    if (parsed := stamps.parse(" ".join(ctime.split()))) and not parsed[1]:
        return parsed[0]
    raise InputError(
        f"{where}: {ctime!r} is no time like 'Sat Feb 15 23:36:43 2025'; copy it again"
    )


def _duration_s(test: _Test, path: Path) -> float:
    by_rate = test.flops / 1e9 / test.gflops if test.gflops else math.inf
    time_s = by_rate if test.time_s is None else test.time_s
    if not 1e-9 < by_rate < _YEAR_S or abs(by_rate - time_s) > 0.011 + 0.01 * min(time_s, _YEAR_S):
        raise InputError(
            f"{path}, line {test.line}: N, Time and Gflops do not agree; give the output as HPL"
            " wrote it"
        )
    # Time has two decimals and Gflops four digits, so short tests are better told by the rate.
    return time_s if time_s >= 10 else by_rate


def _run(name: str, test: _Test, path: Path) -> Run:
    duration_s = _duration_s(test, path)
    length, findings = round(duration_s * 1e9), list(_verdict(test))
    start = 0
    if test.edges:
        first = test.edges.get("start", test.edges.get("end", 0) - length)
        last = test.edges.get("end", first + length)
        # Both stamps are cut to the second, so this is the middle of the starts that they allow.
        start = (first + last + 10**9 - length) // 2
        findings.append(_exactness((last - first) / 1e9, duration_s))
    benchmark = BenchmarkFacts(
        suite="hpl",
        result_set=" ".join(map(str, (test.variant, *test.shape, *sorted(set(test.checks))))),
        zoneless=bool(test.edges),
        anchored=bool(test.edges),
        figures={
            "benchmark": "HPL-MxP" if test.mixed else "HPL",
            "gflops": test.gflops,
            **dict(zip(("n", "nb", "p", "q"), test.shape, strict=True)),
        },
    )
    phase = Phase(PERFORMANCE, ((start, start + length),), {"flops": test.flops})
    return logged.run(name, [phase], benchmark, findings)


def _exactness(apart_s: float, duration_s: float) -> Finding:
    excess_s = abs(apart_s - duration_s)
    doubt_s = (excess_s + 1) / 2 if excess_s > 1 else (1 - excess_s) / 2
    message = (
        f"HPL's stamps are whole seconds, {apart_s:,.0f} s apart. The window is its reported"
        f" {duration_s:,.2f} s, centered between them, and may be off by {doubt_s:.1f} s."
    )
    if doubt_s <= 0.01 * duration_s:
        return Finding("log_window", "info", message)
    return Finding("log_window", "warning", f"{message} A larger N makes that matter less.")


def _verdict(test: _Test) -> Iterator[Finding]:
    if "FAILED" in test.checks:
        message = "The test failed its residual check, so its flops are no result. Run it again."
        yield Finding("benchmark_failed", "error", message)
    elif not test.checks:
        message = "The output has no residual check for this test. See that it passed one."
        yield Finding("benchmark_failed", "warning", message)
    if test.mixed:
        message = "These are HPL-MxP's mixed-precision flops. Do not compare them with HPL's."
        yield Finding("log_work", "info", message)
