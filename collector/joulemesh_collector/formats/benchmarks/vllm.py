"""Results of vLLM's and SGLang's serving benchmarks, as JSON or JSON lines."""

import re
from datetime import tzinfo
from pathlib import Path

from joulemesh_collector.formats import json_documents, log_search, stamps
from joulemesh_collector.formats.benchmarks import serving
from joulemesh_collector.formats.benchmarks.logged import Saved
from joulemesh_collector.formats.json_documents import Document, count, number
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.trace import Recording
from joulemesh_proto.errors import InputError

NAME = "vLLM or SGLang benchmark results"

# SGLang puts its server's whole configuration, of any size, before the results.
_MARK = re.compile(
    r'(?=.*"total_input_tokens"\s*:)|(?=.*"server_info"\s*:)(?=.*"(dataset_name|request_rate)"\s*:)',
    re.DOTALL,
)
_SETTINGS = (
    "backend",
    "model_id",
    "dataset_name",
    "request_rate",
    "max_concurrency",
    "num_prompts",
    "random_input_len",
    "random_output_len",
)


def recognizes(path: Path) -> bool:
    return any(log_search.matching(path, _MARK.match))


def read(path: Path, zone: tzinfo | None) -> list[Recording]:
    tests = [_test(*each, zone) for each in log_search.runs(path, _MARK.match, _results)]
    return serving.recordings(tests, path, "a serving benchmark")


def _results(path: Path) -> list[Document]:
    return [each for each in json_documents.read(path) if "total_input_tokens" in each]


def _test(name: str, result: Document, path: Path, zone: tzinfo | None) -> serving.LoadTest:
    # SGLang's offline benchmark calls it total_latency.
    duration_s = number(result.get("duration", result.get("total_latency")))
    length, findings = json_documents.length_ns(duration_s, path), []
    start, end = (_unix(result, f"benchmark_{edge}_time_unix", path) for edge in ("start", "end"))
    stated, zoneless = bool(start or end), False
    if not stated and "date" in result:
        end, zoneless = stamps.stated(str(result["date"]), "its date", zone, path)
        # The middle of the second that it names.
        end += 0 if end % 10**9 else 5 * 10**8
        message = (
            "The result has no start time, so the window is its duration counted back from `date`."
            " That is stamped to the second after the metrics are computed, so the window may be"
            " some seconds late. If you know the start, give --start."
        )
        findings.append(Finding("log_window", "warning", message))
    start = start or (end - length if end else 0)
    if stated and end and abs(end - start - length) > 1e9 + 0.01 * length:
        message = (
            f"The result's start and end are {(end - start) / 1e9:,.1f} s apart, but its duration"
            f" is {duration_s:,.1f} s. The window is that duration from the start; check whether"
            " the host's clock was set during the run."
        )
        findings.append(Finding("log_window", "warning", message))
    completed = count(result, "completed" if "completed" in result else "successful_requests", path)
    failed, asked = number(result.get("failed")), number(result.get("num_prompts"))
    if failed is None and completed is not None and asked:
        failed = max(asked - completed, 0)
    input_tokens = count(result, "total_input_tokens", path)
    # vLLM does not save the lengths that it was asked for.
    per_request = round(input_tokens / completed) if input_tokens and completed else None
    lengths = {} if "random_input_len" in result else {"mean_input_len": per_request}
    # By the benchmark that wrote it: either can drive the other's server.
    by_sglang = {"total_output_tokens_retokenized", "total_latency"} & result.keys()
    return serving.LoadTest(
        suite="sglang" if by_sglang else "vllm",
        name=name,
        saved=Saved(path),
        windows=[(start, start + length)],
        input_tokens=input_tokens,
        output_tokens=count(result, "total_output_tokens", path),
        completed=completed,
        failed=failed,
        settings={key: result.get(key) for key in _SETTINGS} | lengths,
        zoneless=zoneless,
        anchored=stated,
        findings=findings,
    )


def _unix(result: Document, key: str, path: Path) -> int | None:
    if result.get(key) is None:
        return None
    if not (parsed := stamps.parse(str(result[key]))) or not parsed[1]:
        raise InputError(f"{path} has {result[key]!r} as {key}; it must be a Unix time")
    return parsed[0]
