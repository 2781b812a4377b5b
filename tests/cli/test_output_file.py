"""An output option replaces only an earlier such output."""

import json
import os

import pytest

from joulemesh.options import common, declaring
from joulemesh.terminal.output import Output
from joulemesh_proto.errors import InputError
from peers.servers.cluster import joulemesh

LOG = "time,power_w\n" + "".join(f"2026-01-05T10:00:{s:02}Z,1000\n" for s in range(11))
FORMATS = "json", "html", "markdown", "csv"
OTHERS = {
    "a power log": LOG,
    "a benchmark's result": '{"duration": 40.0, "note": {"schema": "joulemesh.report/1"}}',
    "a page": "<!DOCTYPE html>\n<title>Mine</title>",
    "notes": "# Energy of our cluster\n\nWritten by me.\n",
    "a store": "SQLite format 3\0",
}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "n1.csv").write_text(LOG)


@pytest.mark.parametrize("option", FORMATS)
@pytest.mark.parametrize("other", OTHERS)
def test_other_data_is_refused_under_any_name(tmp_path, option, other):
    (tmp_path / "mine").write_text(OTHERS[other])
    (tmp_path / "link").symlink_to("mine")
    for name in ("mine", "link"):
        with pytest.raises(InputError, match=f"--{option} .* would replace '{name}'"):
            Output(**{option: name})


def test_each_format_replaces_an_empty_file_and_itself_but_no_other(tmp_path):
    for name in FORMATS:
        (tmp_path / name).touch()
    files = [word for name in FORMATS for word in (f"--{name}", name)]
    for watts in (1000, 2000):
        (tmp_path / "n1.csv").write_text(LOG.replace(",1000", f",{watts}"))
        joulemesh("analyze", "--power", "n1.csv", *files)
    assert json.loads((tmp_path / "json").read_text())["runs"][0]["energy"]["total_j"] == 20_000
    for option, name in zip(FORMATS, reversed(FORMATS), strict=True):
        with pytest.raises(InputError, match="would replace"):
            Output(**{option: name})


def test_compare_keeps_the_reports_that_it_reads(tmp_path):
    joulemesh("analyze", "--power", "n1.csv", "--json", "a.json")
    before = (tmp_path / "a.json").read_text()
    refused = joulemesh("compare", "a.*", "b.json", "--json", "./a.json", status=2)
    assert "which is read" in refused.stderr
    assert (tmp_path / "a.json").read_text() == before


def test_only_a_calibration_replaces_one(tmp_path):
    (tmp_path / "cal.json").write_text('{"schema": "joulemesh.calibration/1"}')
    with pytest.raises(InputError, match="would replace the calibration"):
        Output(json="cal.json")
    [output] = declaring.read(["--json=cal.json"], output=common.calibration_output)
    assert output.json == "cal.json"


def test_dev_stdout_adds_to_the_log_that_it_is_sent_to(tmp_path):
    (tmp_path / "job.log").write_text("earlier\n")
    with (tmp_path / "job.log").open("a") as log:
        joulemesh("analyze", "--power", "n1.csv", "--json", "/dev/stdout", stdout=log)
    assert (tmp_path / "job.log").read_text().startswith('earlier\n{\n  "schema"')


def test_a_pipe_is_written_and_never_read():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        Output(json="pipe").result(b"{}", lambda _: None)
        assert reader.read() == b"{}\n"


def test_run_refuses_before_the_job_and_keeps_what_the_job_writes(tmp_path):
    env = {"JOULEMESH_AGENT_SOURCE": '[{type = "simulated", watts = 500.0}]'}
    joulemesh("run", "--json", "n1.csv", "--", "touch", "ran", status=2, env=env)
    assert not (tmp_path / "ran").exists()

    done = joulemesh("run", "--json", "out.json", "--", "cp", "n1.csv", "out.json", env=env)
    assert (tmp_path / "out.json").read_text() == LOG
    assert "out.joulemesh-1.json" in done.stderr
    assert json.loads((tmp_path / "out.joulemesh-1.json").read_text())["runs"][0]["name"] == "cp"
