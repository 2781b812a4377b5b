"""LoadGen's detail log: the window of its performance test, and the work done in it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from joulemesh_collector.formats import stamps
from joulemesh_collector.formats.mlperf import mllog
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import Window
from joulemesh_proto.errors import InputError

SCENARIOS: Final = {
    name.lower(): name
    for name in ("Offline", "Server", "Interactive", "SingleStream", "MultiStream")
}

_PLAIN_TEXT = re.compile(r'"pid": \d+, "tid": \d+, "ts": \d+ns : ')
_NEEDED = re.compile(r'"(power_|result_|generated_|effective_(scenario|test_mode))')


class NoPerformanceError(InputError):
    """The log is of a test that measures no performance, such as an accuracy run."""


class Events(dict[str, mllog.Event]):
    """Those of one test, by key."""

    def text(self, key: str) -> str:
        return str(self[key].value) if key in self else ""

    def number(self, key: str) -> float | None:
        return mllog.positive(self[key].value) if key in self else None

    @property
    def scenario(self) -> str:
        return self.text("effective_scenario")

    @property
    def valid(self) -> bool:
        return self.text("result_validity") == "VALID"

    @property
    def version(self) -> tuple[int, int]:
        """The logs of v1.0 say ".5a1". One that says nothing is taken for a recent one."""
        match = re.match(r"\s*v?(\d{0,3})\.(\d{1,3})", self.text("loadgen_version"))
        return (int(match[1] or 0), int(match[2])) if match else (999, 0)


class DetailLog(Events):
    """The events of a log's last performance test."""

    def __init__(self, events: Events, tests: int, path: Path) -> None:
        super().__init__(events)
        stated = "power_begin" in self and "power_end" in self
        self.window = _stated_window(self, path) if stated else _estimated_window(self, path)
        """As the clock read: Unix time if `utc`, else the local time of the node."""
        self.utc = stated and _in_utc(self, self.window)
        self.findings = list(_remarks(self, tests, stated, path))
        self.duration_s = (self.window[1] - self.window[0]) / 1e9

    def queries(self) -> float | None:
        if count := self.number("result_query_count"):
            return count
        # Before v2.0 no count was logged, and SingleStream generates more than it issues.
        if self.scenario == "SingleStream":
            rate = self.number("result_qps_with_loadgen_overhead")
            return rate * self.duration_s if rate else None
        return self.number("generated_query_count")

    def work(self) -> dict[str, float]:
        queries, size = self.queries(), self.number("generated_samples_per_query")
        work = {
            "queries": queries,
            "samples": queries * size if queries and size else None,
            "output_tokens": self._output_tokens(),
        }
        return {unit: float(round(count)) for unit, count in work.items() if count}

    def _output_tokens(self) -> float | None:
        """LoadGen logs their rate alone. Its "inferred" rates are samples times a constant."""
        rate = self.number("result_tokens_per_second") or self.number(
            "result_completed_tokens_per_second"
        )
        return rate * (_span_s(self) or self.duration_s) if rate else None


def recognizes(head: str) -> bool:
    keys = "loadgen_version", "effective_scenario", "power_begin"
    return mllog.mentions(head, *keys) or _PLAIN_TEXT.search(head) is not None


def parse(content: str, path: Path) -> DetailLog:
    log = mllog.parse(content)
    if not log.events and _PLAIN_TEXT.search(content):
        raise InputError(
            f"{path} is from a LoadGen older than v1.0, whose plain text is not read; give the"
            " window with --start and --end, and the work with --work"
        )
    last_line = content.rstrip().count("\n") + 1
    for line in log.broken:
        if _NEEDED.search(line.text) or line.number == last_line:
            raise line.error(path)
    tests = _tests(log.events)
    timed = [test for test in tests if test.text("effective_test_mode") != "AccuracyOnly"]
    if not timed:
        raise NoPerformanceError(f"{path} is of an accuracy run; name the performance run's log")
    events = timed[-1]
    if events.text("effective_test_mode") == "FindPeakPerformance":
        raise NoPerformanceError(
            f"{path} is of a search for peak performance, with many trials; run LoadGen in"
            " PerformanceOnly mode at the rate that it found"
        )
    if "result_validity" not in events:
        raise InputError(
            f"{path} ends at line {last_line} with no result: the test did not finish, or the log"
            " is cut short; use the whole log of a finished test"
        )
    return DetailLog(events, len(timed), path)


def _tests(events: list[mllog.Event]) -> list[Events]:
    """A captured standard output may hold several tests, each from its version line on."""
    tests: list[Events] = [Events()]
    for event in events:
        if event.key == "loadgen_version" and tests[-1]:
            tests.append(Events())
        tests[-1][event.key] = event
    return tests


def _remarks(events: Events, tests: int, stated: bool, path: Path) -> Iterator[Finding]:
    if tests > 1:
        message = (
            f"{path.name} holds {tests} performance tests, and the last was taken. Give each a log"
            " of its own."
        )
        yield Finding("mlperf_several_runs", "warning", message)
    if not events.valid:
        reason = events.text("result_invalid_reason").strip() or "See mlperf_log_summary.txt."
        yield Finding("mlperf_invalid", "warning", f"LoadGen calls it INVALID. {reason}")
    if not stated:
        message = (
            f"{path.name} has no power_begin and power_end. The window comes from test_datetime, which"
            " is in whole seconds of local time, so it may be a second off."
        )
        yield Finding("window_estimated", "warning", message)


def _stated_window(events: Events, path: Path) -> Window:
    start, end = (_clock_ns(events, key, path) for key in ("power_begin", "power_end"))
    if end <= start:
        raise InputError(
            f"{path}: power_end is not later than power_begin; run a longer test, or check the"
            " clock of the node that wrote it"
        )
    return start, end


def _estimated_window(events: Events, path: Path) -> Window:
    """Queries are issued as soon as they have been generated."""
    generated = events.get("generated_query_count")
    if generated is None or "test_datetime" not in events:
        raise InputError(f"{path} has no power_begin, and no times to stand in; copy the whole log")
    # The logger's own statistics are the first lines after the last response.
    done = events.get("logger_swap_request_slots_retry_count", events["result_validity"])
    span_ns = round((_span_s(events) or 0) * 1e9) or done.time_ns - generated.time_ns
    if span_ns <= 0:
        raise InputError(f"{path} has its result before its queries; copy the log again")
    # test_datetime is local time in spite of its Z, and is cut down to the second.
    start = _clock_ns(events, "test_datetime", path) + 500_000_000
    start += generated.time_ns - events["test_datetime"].time_ns
    return start, start + span_ns


def _span_s(events: Events) -> float | None:
    """From the first query to the last response, where the results give it more finely."""
    if events.scenario == "Offline":
        latency_ns = events.number("result_max_latency_ns")
        return latency_ns / 1e9 if latency_ns else None
    count = events.number("result_query_count")
    rate = events.number("result_completed_samples_per_sec")
    return (count - 1) / rate if count and rate else None


def _in_utc(events: Events, window: Window) -> bool:
    """The window is in UTC from v1.1 on, and in any log whose local time differs from it."""
    if events.version >= (1, 1):
        return True
    began = stamps.parse(events.text("test_datetime"))
    if began is None:
        return False
    local_end_ns = began[0] + events["power_end"].time_ns
    return abs(local_end_ns - window[1]) > stamps.QUARTER_NS


def _clock_ns(events: Events, key: str, path: Path) -> int:
    written = events.text(key)
    if (stamp := stamps.parse(written, "mdy")) is None:
        raise InputError(f"{path}: {key} is {written!r}, which is no time; copy the log again")
    return stamp[0]
