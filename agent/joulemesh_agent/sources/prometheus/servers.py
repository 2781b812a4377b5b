"""The names under which inference servers count tokens, and how each tells its stage."""

from collections import Counter
from collections.abc import Iterator

from joulemesh_agent.sources.prometheus.page import Page, Row
from joulemesh_agent.sources.prometheus.reader import Readings
from joulemesh_agent.sources.prometheus.tokens import Tokens
from joulemesh_proto.tokens import FRONTEND, INPUT, OUTPUT, Stage

_SHARED_RANKS = ("tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank")


class Vllm(Tokens):
    server = "vllm"
    prefix = "vllm[:_]"
    advice = "start vLLM without --disable-log-stats"
    more = ("request_params_max_tokens_(?:sum|count)", "(?:nixl|mooncake)_xfer_time_seconds_count")

    def stage_of(self, page: Page) -> Stage | None:
        """vLLM does not tell it. A prefill server hands caches over, and is asked for one token each."""
        if any(self.rows(page, f"{kind}_xfer_time_seconds_count") for kind in ("nixl", "mooncake")):
            asked, requests = (
                sum(row.value or 0 for row in self.rows(page, f"request_params_max_tokens_{end}"))
                for end in ("sum", "count")
            )
            # Not exactly one, since a warm-up or a probe may ask for more.
            if asked < 2 * requests:
                return super().stage_of(page) or "prefill"
        return super().stage_of(page)


class Sglang(Tokens):
    server = "sglang"
    prefix = "sglang[:_]"
    advice = "start SGLang with --enable-metrics"
    more = ("realtime_tokens_total", "prefill_effective_tokens_total")

    def ongoing(self, page: Page) -> Iterator[tuple[str, Row]]:
        rows = self.rows(page, "realtime_tokens_total")
        # The other nodes of a server show their ranks too, whose requests the first node counts.
        if not any(all(r.labels.get(k, "0") == "0" for k in _SHARED_RANKS) for r in rows):
            return
        decoded = [row for row in rows if row.labels.get("mode") == "decode"]
        # The effective count leaves out a prompt that is prefilled again after its eviction.
        prefilled = self.rows(page, "prefill_effective_tokens_total") or [
            row for row in rows if row.labels.get("mode", "").startswith("prefill")
        ]
        for unit, of_unit in (INPUT, prefilled), (OUTPUT, decoded):
            # Each rank that holds a part of the model counts all of its batches' tokens.
            replicas = {}
            for row in sorted(of_unit, key=lambda row: row.value or 0):
                key = tuple(label for label in row.key if label[0] not in _SHARED_RANKS)
                replicas[key] = row._replace(key=key)
            yield from ((unit, row) for row in replicas.values() if _has_one_stage(row))


def _has_one_stage(row: Row) -> bool:
    return row.labels.get("engine_type") != "dynamic"


class TensorRtLlm(Tokens):
    server = "trtllm"
    prefix = "trtllm[:_]"
    path = "/prometheus/metrics"
    advice = "set return_perf_metrics: true in the options of trtllm-serve"
    more = ("request_success_total",)
    _before = _latest = Counter[str]()  # noqa: RUF012
    """Requests by their end: all so far, and the newest, since a server's use can change."""

    def _ended(self, page: Page) -> Counter[str]:
        ended: Counter[str] = Counter()
        for row in self.rows(page, "request_success_total"):
            ended[row.labels.get("finished_reason", "")] += round(row.value or 0)
        return +ended

    def stage_of(self, page: Page) -> Stage | None:
        """Only a request that another server goes on with ends as `not_finished`."""
        ended = self._latest or self._ended(page)
        prefills = 2 * ended["not_finished"] > ended.total()
        return super().stage_of(page) or ("prefill" if prefills else None)

    def read(self, page: Page) -> Readings:
        ended = self._ended(page)
        new = ended - self._before if ended >= self._before else ended
        self._before, self._latest = ended, new or self._latest
        if ended and not any(self.rows(page, name) for name in self.finished.values()):
            self.problems.append("this TensorRT-LLM counts requests but no tokens; upgrade it")
        else:
            yield from super().read(page)


class DynamoFrontend(Tokens):
    server = "dynamo"
    prefix = "dynamo_frontend_"
    advice = (
        "scrape Dynamo's frontend, or the DYN_SYSTEM_PORT of a worker whose engine has metrics on"
    )
    finished = {INPUT: "input_sequence_tokens_sum", OUTPUT: "output_sequence_tokens_sum"}  # noqa: RUF012
    more = ("output_tokens_total",)
    units_begin = FRONTEND

    def rows(self, page: Page, name: str) -> list[Row]:
        return page.get(self.prefix + name, [])

    def ongoing(self, page: Page) -> Iterator[tuple[str, Row]]:
        return ((OUTPUT, row) for row in self.rows(page, "output_tokens_total"))

    def stage_of(self, page: Page) -> None:
        return None


SERVERS = (Vllm, Sglang, TensorRtLlm, DynamoFrontend)
"""A worker of Dynamo shows the metrics of its engine, which is one of the first three."""
