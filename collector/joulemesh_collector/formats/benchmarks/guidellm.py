"""GuideLLM's `benchmarks.json`: a run for each of its benchmarks, such as a sweep's points."""

import re
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, tzinfo
from pathlib import Path

from joulemesh_collector.formats import json_documents, log_search, stamps
from joulemesh_collector.formats.benchmarks import serving
from joulemesh_collector.formats.benchmarks.logged import Saved
from joulemesh_collector.formats.json_documents import Document, count, inner, number, objects
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.trace import Recording

NAME = "GuideLLM's benchmarks.json"

# Its HTML report may quote the same keys.
_MARK = re.compile(
    r'(?!\s*<).*"(?:guidellm_version|cooldown_duration|scheduler_state)"\s*:', re.DOTALL
)
_NOTABLE = 0.02


def recognizes(path: Path) -> bool:
    return any(log_search.matching(path, _MARK.match))


def read(path: Path, zone: tzinfo | None) -> list[Recording]:
    tests = []
    for file in log_search.matching(path, _MARK.match):
        benchmarks = objects(json_documents.last(file).get("benchmarks"))
        name, uses = log_search.run_name(file, path), Counter[str]()
        for benchmark in benchmarks:
            # Benchmarks of one file with the same load differ in something else, such as the data.
            uses[load := _load(benchmark)] += 1
            load += f"#{uses[load]}" * (uses[load] > 1)
            own = f"{name}/{load}" if len(benchmarks) > 1 else name
            tests.append(_test(own, load, benchmark, file))
    return serving.recordings(tests, path, "GuideLLM")


def _load(benchmark: Document) -> str:
    """As GuideLLM names it, such as `concurrent@8` or `constant@12.50`."""
    strategy = inner(benchmark, "config", "strategy")
    streams, rate = number(strategy.get("streams")), number(strategy.get("rate"))
    level = f"@{streams:g}" if streams else f"@{rate:.2f}" if rate else ""
    return f"{strategy.get('type_', 'unknown')}{level}"


def _test(name: str, load: str, benchmark: Document, path: Path) -> serving.LoadTest:
    start, end = (
        stamps.stated(benchmark.get(key), key, UTC, path)[0] for key in ("start_time", "end_time")
    )
    seconds = json_documents.length_ns((end - start) / 1e9, path) / 1e9
    metrics = inner(benchmark, "metrics")

    def in_window(what: str, status: str = "successful") -> float | None:
        """Its totals count whole every request that overlaps the window. Its rates do not."""
        rate = count(inner(metrics, f"{what}_per_second", status), "mean", path)
        return None if rate is None else round(rate * seconds, 2)

    output_tokens = in_window("output_tokens")
    whole = number(inner(metrics, "output_token_count", "successful").get("total_sum"))
    unfinished = in_window("output_tokens", "incomplete")
    totals = inner(metrics, "request_totals")
    return serving.LoadTest(
        suite="guidellm",
        name=name,
        saved=Saved(path),
        windows=[(start, end)],
        input_tokens=in_window("prompt_tokens"),
        output_tokens=output_tokens,
        # A window may see tokens of successful requests, and yet none of them end.
        completed=in_window("requests")
        or (None if output_tokens else number(totals.get("successful"))),
        failed=number(totals.get("errored")),
        settings={"model": inner(benchmark, "config", "backend").get("model"), "load": load},
        findings=list(_remarks(output_tokens or 0, whole or 0, unfinished or 0, seconds)),
    )


def _remarks(tokens: float, whole: float, unfinished: float, seconds: float) -> Iterator[Finding]:
    if tokens and whole > (1 + _NOTABLE) * tokens:
        message = (
            f"The work is the {tokens:,.0f} output tokens that came inside the window, at GuideLLM's"
            f" own {tokens / seconds:,.2f} a second. Its total of {whole:,.0f} is"
            f" {whole / tokens - 1:.0%} more, as it counts whole each request that overlaps the window."
        )
        yield Finding("log_work", "info", message)
    if unfinished > _NOTABLE * tokens:
        message = (
            f"Another {unfinished:,.0f} output tokens went to requests that were cut off at the end."
            " Their energy counts and they do not; run for longer, or with a cooldown."
        )
        yield Finding("log_work", "warning", message)
