"""`--html`, `--markdown` and `--csv` on the commands that give a report."""

import csv
import json

import pytest

from joulemesh.terminal.output import Output
from joulemesh_proto.errors import InputError, JoulemeshError
from peers.servers.cluster import joulemesh

CHART = 'aria-label="Power over time"'
LOG = "time,power_w\n" + "".join(f"2026-01-05T10:00:{s:02}Z,1000\n" for s in range(11))


def test_one_analysis_gives_every_format(tmp_path):
    (tmp_path / "n1.csv").write_text(LOG)
    files = "--html", "r.html", "--json", "r.json", "--markdown", "r.md", "--csv", "-"
    done = joulemesh("analyze", "--power", "n1.csv", *files, cwd=tmp_path)

    assert float(next(csv.DictReader(done.stdout.splitlines()))["energy_j"]) == 10_000
    assert "10.00 kJ" in (tmp_path / "r.md").read_text()
    assert CHART in (tmp_path / "r.html").read_text()
    assert json.loads((tmp_path / "r.json").read_text())["runs"][0]["timeline"] is None


@pytest.mark.slow
def test_a_collector_gives_the_demo_its_charts():
    page = joulemesh("demo", "--seconds", "1", "--html", "-").stdout
    assert CHART in page
    assert 'aria-label="Find a node"' in page
    assert "<title>SIMULATED" in page


@pytest.mark.slow
def test_run_and_report_draw_the_embedded_store(tmp_path):
    config = tmp_path / "agent.toml"
    config.write_text('[[source]]\ntype = "simulated"\nwatts = 500.0\n')
    done = joulemesh("run", "--config", config, "--html", "-", "--", "sh", "-c", "echo hi; sleep 1")
    for page in (done.stdout, joulemesh("report", "--html", "-").stdout):
        assert page.startswith("<!DOCTYPE html>")
        assert CHART in page


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        ({"html": "nowhere/r.html"}, "--html: cannot write"),
        ({"markdown": "."}, "--markdown: cannot write"),
        ({"json": "-", "csv": "-"}, "--json and --csv both name"),
        ({"json": "r", "html": "./r"}, "--json and --html both name"),
        ({"csv": "power.csv"}, "would replace 'power.csv'"),
    ],
)
def test_bad_targets_are_refused_before_the_run(tmp_path, monkeypatch, targets, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "power.csv").write_text(LOG)
    with pytest.raises(InputError, match=cause):
        Output(**targets)


def test_a_full_disk_costs_only_its_own_file(tmp_path, capsys):
    output = Output(json="/dev/full", html=str(tmp_path / "r.html"))
    with pytest.raises(JoulemeshError, match="cannot write /dev/full"):
        output.result(b"{}", lambda to: to.write("shown"), written=lambda _: "page")
    assert ((tmp_path / "r.html").read_text(), capsys.readouterr().out) == ("page", "shown")
