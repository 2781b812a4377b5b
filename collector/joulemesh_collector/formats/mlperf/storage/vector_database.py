"""The runs of MLPerf Storage's vector database workload: statistics, and the batches' times."""

import os
import re
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from pathlib import Path

from joulemesh_collector.formats import json_documents, log_search, stamps, text
from joulemesh_collector.formats.json_documents import Document, count, inner, number
from joulemesh_collector.formats.mlperf.storage.invocation import AGAIN, Invocation, NoTimesError
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import PERFORMANCE, Phase
from joulemesh_proto.errors import InputError

_STATISTICS = re.compile(r'(?=.*"total_queries"\s*:)(?=.*"total_time_seconds"\s*:)', re.DOTALL)
_RANK = re.compile(r"rank_\d+")
_BATCHES = "milvus_benchmark_p*.csv*"
_HEADER = re.compile(r'^(.*?)\btimestamp"?\s*?([,;\t|])', re.MULTILINE | re.IGNORECASE)
_SETTINGS = (
    "index_type",
    "collection_name",
    "processes",
    "batch_size",
    "search_limit",
    "search_ef",
)


def runs(path: Path) -> list[Path]:
    """Their folders. The statistics of a run's ranks are parts of its own."""
    homes = []
    for file in log_search.matching(path, _STATISTICS.match):
        folder = Path(os.path.abspath(file)).parent
        ranked = (each.parent for each in (folder, folder.parent) if _RANK.fullmatch(each.name))
        homes.append(next(ranked, folder))
    return list(dict.fromkeys(homes))


def read(home: Path, zone: tzinfo | None) -> Invocation:
    # Its summaries repeat the statistics.
    copies = log_search.matching(home, _STATISTICS.match, deep=False)
    if not (file := max(copies, key=lambda file: file.name == "statistics.json", default=None)):
        raise InputError(f"{home} has statistics of ranks, but not their sum; {AGAIN}")
    stated = json_documents.last(file)
    # total_time_seconds is from the first batch's start to the last one's end.
    start = _start(sorted([*home.glob(_BATCHES), *home.glob(f"rank_*/**/{_BATCHES}")]), file)
    length = json_documents.length_ns(number(stated.get("total_time_seconds")), file)
    queries = count(stated, "total_queries", file) or 0
    failed, batches = (count(stated, key, file) or 0 for key in ("failed_batches", "batch_count"))
    # The total includes the queries that failed.
    answered = queries * (1 - failed / max(batches, failed, 1))
    recall = inner(stated, "recall")
    config = _beside(home, "config.json")
    work = {"queries": answered} if answered else {}
    return Invocation(
        phases=(Phase(PERFORMANCE, ((start, start + length),), work),),
        figures={
            "benchmark": "vector_database",
            "queries_per_s": queries / length * 1e9,
            "recall": number(recall.get("recall_at_k", recall.get("mean_recall"))),
        },
        findings=tuple(_failures(stated, _beside(home, "result_verdict.json"), failed, batches)),
        workload=f"vector database {' '.join(str(config.get(key)) for key in _SETTINGS)}",
        kind="vector_database",
    )


def _beside(home: Path, name: str) -> Document:
    return json_documents.last(home / name) if (home / name).is_file() else {}


def _start(tables: Sequence[Path], statistics: Path) -> int:
    starts = []
    for table in filter(os.path.getsize, tables):
        content = text.read_text(table)
        if header := _HEADER.search(content):
            column, parted_by = header[1].count(header[2]), header[2]
            rows = (line.split(parted_by) for line in content[header.end() :].split("\n")[1:])
            times = (stamps.parse(row[column].strip('" ')) for row in rows if len(row) > column + 1)
            starts += [parsed[0] for parsed in times if parsed and parsed[1]]
    if not starts:
        raise NoTimesError(
            f"{statistics} has no times, and no milvus_benchmark_p*.csv with a Unix `timestamp`"
            f" lies beside it; {AGAIN}"
        )
    return min(starts)


def _failures(
    stated: Document, verdict: Document, failed: float, batches: float
) -> Iterator[Finding]:
    if failed:
        message = (
            f"{failed:,.0f} of {batches:,.0f} batches failed. Their energy counts and their queries"
            " do not; MLPerf's rate counts them."
        )
        yield Finding("benchmark_failed", "warning" if failed < batches else "error", message)
    if verdict.get("valid") is False or inner(stated, "mpi").get("partial_failure") is True:
        message = "The benchmark calls this run invalid, or lacks some ranks. Run it again."
        yield Finding("benchmark_failed", "error", message)
