"""What load tests of an LLM server share, whichever tool ran them: from tests to runs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from joulemesh_collector.formats.benchmarks import logged
from joulemesh_collector.formats.benchmarks.logged import Saved
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import PERFORMANCE, BenchmarkFacts, Phase, Run, Window
from joulemesh_collector.model.trace import Recording
from joulemesh_proto import limits
from joulemesh_proto.errors import InputError

_MOST_PARAMS = 8


@dataclass(frozen=True, kw_only=True)
class LoadTest:
    suite: str
    name: str
    saved: Saved
    windows: Sequence[Window]
    """From time 0, if the result does not say when it was."""
    input_tokens: float | None
    output_tokens: float | None
    completed: float | None
    failed: float | None = None
    cut_short: bool = False
    settings: dict[str, object] = field(default_factory=dict)
    """Equal for repeats."""
    zoneless: bool = False
    anchored: bool = True
    figures: dict[str, float | int | str | None] = field(default_factory=dict)
    findings: Sequence[Finding] = ()


def recordings(tests: Sequence[LoadTest], path: Path, tool: str) -> list[Recording]:
    if not tests:
        raise InputError(f"{path} has no result of {tool}; give the file as it was saved")
    tests = sorted(tests, key=lambda test: test.windows[0][0])
    keys = dict.fromkeys(key for test in tests for key in test.settings)
    varied = [key for key in keys if len({str(test.settings.get(key)) for test in tests}) > 1]
    runs = [_run(test, varied[:_MOST_PARAMS]) for test in tests]
    return logged.recordings(runs, path, [test.saved for test in tests])


def _run(test: LoadTest, varied: Sequence[str]) -> Run:
    work = {"input_tokens": test.input_tokens, "output_tokens": test.output_tokens}
    if test.input_tokens is not None and test.output_tokens is not None:
        work["tokens"] = test.input_tokens + test.output_tokens
    work["queries"] = test.completed
    params = {_label_key(key): _label(test.settings.get(key)) for key in varied}
    benchmark = BenchmarkFacts(
        suite=test.suite,
        result_set=" ".join(map(str, test.settings.values())),
        zoneless=test.zoneless,
        anchored=test.anchored,
        figures=test.figures,
        params=params,
    )
    done = {unit: amount for unit, amount in work.items() if amount}
    phase = Phase(PERFORMANCE, tuple(test.windows), done)
    return logged.run(test.name, [phase], benchmark, [*_failures(test), *test.findings])


def _label_key(key: str) -> str:
    return re.sub(r"^\W|^$|[^\w.]", "_", key, flags=re.ASCII)[: limits.NAME_LENGTH]


def _label(value: object) -> str:
    said = "none" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return said[: limits.NAME_LENGTH]


def _failures(test: LoadTest) -> Iterator[Finding]:
    if test.failed or test.completed == 0:
        message = (
            f"{f'{test.failed:,.0f}' if test.completed else 'All'} requests failed. Their energy"
            " counts and their tokens do not; see the server's log, and run it again."
        )
        yield Finding("benchmark_failed", "warning" if test.completed else "error", message)
    if test.cut_short:
        message = (
            "The benchmark was cancelled, or its result is incomplete, so some tokens may be"
            " missing. Run it again before you quote this result."
        )
        yield Finding("benchmark_failed", "error", message)
