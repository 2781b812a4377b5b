"""The token counters of inference servers, on pages with the names and labels of their sources."""

import pytest

from joulemesh_agent import sources
from joulemesh_agent.sources.base import SourceError
from peers.servers.exporters import PageServer


def row(metric, value, **labels):
    return metric + "{" + ",".join(f'{k}="{v}"' for k, v in labels.items()) + f"}} {value}"


def totals(prefix, prompt, generation, **labels):
    return [
        row(f"{prefix}prompt_tokens_total", prompt, **labels),
        row(f"{prefix}generation_tokens_total", generation, **labels),
    ]


def scraped(*pages, **keys):
    """After each page, the totals by model and unit that are not 0."""
    found = []
    with PageServer() as server:
        source = sources.build(server.source_table(**keys), "n1")
        for lines in pages:
            server.page = "".join(f"{line}\n" for line in lines)
            sample = source.read(edge=False)
            found.append({(c.label("model"), c.label("unit")): n for c, n in sample.items() if n})
    return found


def served(model, prompt, output):
    return {(model, "input_tokens"): prompt, (model, "output_tokens"): output}


def test_a_model_that_comes_later_has_its_own_count_from_0():
    first, second = totals("vllm:", 900, 90, model_name="a"), totals("vllm:", 50, 5, model_name="b")
    later = totals("vllm:", 1000, 100, model_name="a") + second
    assert scraped(first, later, later)[1:] == [
        served("a", 100, 10),
        served("a", 100, 10) | served("b", 50, 5),
    ]


def realtime(computed, cached, decoded, **ranks):
    labels = {"model_name": "m", "engine_type": "unified", "tp_rank": 0, "pp_rank": 0} | ranks
    modes = {"prefill_compute": computed, "prefill_cache": cached, "decode": decoded}
    return [row("sglang:realtime_tokens_total", n, mode=m, **labels) for m, n in modes.items() if n]


IDLE = ["sglang:num_running_reqs 0"]


def test_sglang_counts_during_a_request_and_not_again_at_its_end():
    """A prompt of 100 tokens gets 50, of which the prefill makes the first."""
    ended = totals("sglang:", 100, 50, model_name="m", engine_type="unified", is_streaming="true")
    pages = IDLE, realtime(70, 30, 20), realtime(70, 30, 49) + ended, realtime(170, 30, 79) + ended
    assert scraped(*pages) == [{}, served("m", 100, 20), served("m", 100, 50), served("m", 200, 79)]


def test_ranks_of_sglang_that_share_a_batch_count_it_once():
    ranks = [
        {"dp_rank": replica, "tp_rank": 2 * replica + tp, "moe_ep_rank": tp, "pp_rank": pp}
        for replica in (0, 1)
        for tp in (0, 1)
        for pp in (0, 1)
    ]
    first_node = [line for each in ranks for line in realtime(100, 0, 7, **each)]
    assert scraped(IDLE, first_node)[1] == served("m", 200, 14)
    assert scraped(IDLE, realtime(100, 0, 7, pp_rank=1) + realtime(9, 0, 7, tp_rank=8))[1] == {}


def test_a_prompt_that_sglang_prefills_again_counts_once():
    effective = row("sglang:prefill_effective_tokens_total", 100, model_name="m", mode="input")
    assert scraped(IDLE, [*realtime(220, 0, 25), effective])[1] == served("m", 100, 25)


def asked(tokens_each):
    return [
        row("vllm:nixl_xfer_time_seconds_count", 0),
        row("vllm:request_params_max_tokens_sum", 4 * tokens_each),
        row("vllm:request_params_max_tokens_count", 4),
    ]


def ended(**reasons):
    return [row("trtllm_request_success_total", n, finished_reason=r) for r, n in reasons.items()]


WORKER = "dynamo_component_requests_total"


@pytest.mark.parametrize(
    ("prefix", "labels", "more", "keys", "prefills"),
    [
        ("trtllm_", {"engine_type": "pytorch"}, [], {}, False),
        ("trtllm_", {}, ended(not_finished=7, stop=1), {}, True),
        ("trtllm_", {}, ended(length=8), {}, False),
        ("trtllm_", {}, [], {"preset": "trtllm", "stage": "prefill"}, True),
        ("trtllm_", {"dynamo_component": "prefill"}, [], {"preset": "dynamo"}, True),
        ("vllm:", {"dynamo_component": "backend"}, [], {"preset": "dynamo"}, False),
        ("vllm:", {}, [row(WORKER, 4, dynamo_component="prefill")], {}, True),
        ("vllm:", {}, asked(1), {}, True),
        ("vllm:", {}, asked(1)[1:], {}, False),
        ("vllm:", {}, asked(64), {}, False),
    ],
)
def test_a_server_that_only_prefills_has_no_tokens_of_its_own(prefix, labels, more, keys, prefills):
    pages = (totals(prefix, 400 * n, 4 * n, model_name="m", **labels) + more for n in (1, 2))
    expected = {("m", "prefill_tokens"): 400} if prefills else served("m", 400, 4)
    assert scraped(*pages, **keys)[1] == expected


def test_tensorrt_llm_is_judged_by_its_latest_requests_and_not_by_its_past():
    def page(direct, handed_over):
        prompt, output = 100 * (direct + handed_over), 20 * direct + handed_over
        tokens = totals("trtllm_", prompt, output, model_name="m")
        return tokens + ended(stop=direct, not_finished=handed_over)

    pages = page(500, 0), page(500, 30), page(500, 9000), page(510, 9000), page(0, 2)
    *_, handed_over, direct, restarted = scraped(*pages)
    assert handed_over == {("m", "prefill_tokens"): 900_000}
    assert direct == handed_over | served("m", 1000, 200)
    assert restarted == direct | {("m", "prefill_tokens"): 900_200}


def test_tensorrt_llm_has_its_metrics_under_another_path():
    with PageServer("trtllm_prompt_tokens_total 1\n") as server:
        sources.build(server.source_table(preset="TensorRT-LLM"), "n1").read(edge=False)
    assert server.paths == ["/prometheus/metrics"]


def test_a_frontend_of_dynamo_has_units_of_its_own():
    def page(prompts, streamed, ended):
        return [
            row("dynamo_frontend_input_sequence_tokens_sum", prompts, model="m"),
            row("dynamo_frontend_output_tokens_total", streamed, model="m"),
            row("dynamo_frontend_output_sequence_tokens_sum", ended, model="m"),
        ]

    assert scraped(page(10, 5, 5), page(310, 95, 65), preset="dynamo")[1] == {
        ("m", "frontend_input_tokens"): 300,
        ("m", "frontend_output_tokens"): 90,
    }


@pytest.mark.parametrize(
    ("line", "advice"),
    [("trtllm_request_success_total 3", "upgrade it"), (f"{WORKER} 3", "has metrics on")],
)
def test_a_server_that_counts_no_tokens_is_not_taken_for_an_idle_one(line, advice):
    with pytest.raises(SourceError, match=advice):
        scraped([line], preset="dynamo")
