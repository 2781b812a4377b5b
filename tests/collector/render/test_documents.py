"""Reports as HTML, Markdown and CSV, read back without a browser."""

import csv
import io
import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.render import axes
from joulemesh_collector.render.documents import FORMATS, document
from joulemesh_collector.render.markup import markdown_text
from peers.builders import showcase
from peers.builders.recordings import power, recording, trace


def written(kind, *recordings):
    return document(build_report(recordings, timeline=True), kind)


def rows(*recordings):
    return list(csv.DictReader(io.StringIO(written("csv", *recordings))))


def test_csv_has_each_run_phase_and_device_and_leaves_the_unknown_empty():
    metered = trace(power(), 1000), trace(power(device="n2"), 500, simulated=True)
    table = rows(recording(*metered, devices=("n1", "n2", "n3"), work={"tokens": 3e5}))
    assert [(row["level"], row["name"], row["energy_j"]) for row in table] == [
        ("run", "job", "150000.0"),
        ("phase", "performance", "150000.0"),
        ("device", "n1", "100000.0"),
        ("device", "n2", "50000.0"),
        ("device", "n3", ""),
    ]
    assert {row["simulated"] for row in table} == {"true"}
    assert (table[0]["boundary"], table[0]["efficiency.tokens_per_joule"]) == ("partial", "2.0")


def test_csv_of_several_runs_ends_with_their_mean():
    last = rows(*(recording(trace(power(), watts), id=str(watts)) for watts in (900, 1100)))[-1]
    assert (last["level"], last["name"], last["energy_j"]) == ("summary", "mean", "100000.0")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1", '=",x'])
def test_csv_holds_no_formula(name):
    table = rows(recording(trace(power(device=name), 1000), name=name))
    assert (table[0]["run"], table[-1]["name"]) == (f"'{name}", f"'{name}")


@pytest.mark.parametrize(
    "name",
    ["<b>x</b>", "[a](b)", "a|b", "*a* _b_ ~~c~~", "`a`", "&amp;", "# a #", "- a", "1. a", "---"],
)
def test_markdown_shows_names_as_they_are(name):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse(written("markdown", recording(trace(power(device=name), 1), name=name)))
    texts = [[child.content for child in each.children] for each in tokens if each.children]
    assert texts[0] == [f"Energy of {name}"]
    assert [name] in texts
    assert parser.parse(markdown_text(name))[0].type == "paragraph_open"


def code_and_text(document):
    tokens = MarkdownIt("commonmark").enable("table").parse(document)
    inline = [child for each in tokens for child in each.children or ()]
    assert {each.type for each in inline} <= {"text", "code_inline", "strong_open", "strong_close"}
    code = [each.content for each in inline if each.type == "code_inline"]
    return code, "".join(each.content for each in inline if each.type == "text")


def test_markdown_shows_the_commands_and_keys_of_messages_as_code():
    report = build_report([recording(trace(power(), 1000))])
    said = "Try `--work <unit>_*=N` or `a&b`, not <b>this</b>, `a|b` or a lone `."
    report.findings.append(Finding("own", "info", said))
    code, text = code_and_text(document(report, "markdown"))
    assert code == ["joulemesh calibrate", "accuracy", "--work <unit>_*=N", "a&b"]
    assert "Try  or , not <b>this</b>, `a|b` or a lone `." in text


@pytest.mark.parametrize("name", ["a `b` c", "a `<b>", "(`[a](b)`)"])
def test_a_name_with_backticks_stays_text_within_a_message(name):
    report = build_report([recording(trace(power(), 1000), devices=("n1", name))])
    report.findings.append(Finding("own", "info", f"Of {name}, see `joulemesh sensors`."))
    assert f"Of {name}, see" in code_and_text(document(report, "markdown"))[1]


@pytest.mark.parametrize("kind", ["html", "markdown"])
@pytest.mark.parametrize(
    ("word", "make"),
    [
        ("SIMULATED", lambda: recording(trace(power(), 1000, simulated=True))),
        ("PARTIAL", showcase.gpu_box),
        ("INCOMPLETE", lambda: replace(recording(trace(power(), 1000)), complete=False)),
        ("NO METER", recording),
        ("ESTIMATED", lambda: recording(trace(power(), 1000, [0, 1, 2, 3, 98, 99, 100]))),
    ],
)
def test_caveats_come_before_any_figure(kind, word, make):
    sound = recording(trace(power(), 1000), id="sound")
    assert word not in written(kind, sound)
    for runs in ([make()], [sound, make()]):
        body = written(kind, *runs).split("<main>")[-1]
        assert body.index(word) < re.search(r"\d [kM]?J|unknown", body).start()


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("window", [(5, 5), (5, 5.000001)])
def test_a_run_of_no_length_is_written(kind, window):
    assert "job" in written(kind, recording(trace(power(), 1000), window=window))


def test_axes_have_round_marks():
    assert axes.ticks(36_780) == [0, 10_000, 20_000, 30_000, 40_000]
    assert axes.time_ticks(-70, 200) == [(60 * n, f"{n} min") for n in range(-1, 4)]
