"""The live view's API against its own description, and what watchers cost a collector."""

import asyncio
import csv
import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timedelta
from http.client import HTTPConnection

import jsonschema
import openapi_spec_validator
import pytest
from click.testing import CliRunner

from joulemesh.commands import top
from joulemesh_agent.config import AgentConfig
from joulemesh_agent.daemon import running_agent
from joulemesh_agent.sources.simulated import SimulatedConfig, SimulatedSource
from joulemesh_collector.formats import bundle
from joulemesh_collector.service.jobs import monitor
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import JoulemeshError
from peers.builders.keys import Keys
from peers.needs import free_port
from peers.servers.delivery import collector, until

RUNS, LIVE, WATTS = "/api/v1/runs", "/api/v1/live", 500
TABLE, COMPARE, DISMISS = "/api/v1/live/runs", "/api/v1/compare", "/api/v1/agents/dismiss"


class Counting(SimulatedSource):
    edges = 0

    def read(self, *, edge):
        self.edges += edge
        return super().read(edge=edge)


class Api:
    """Checks every answer against the description."""

    def __init__(self, port, keys):
        self.port, self.keys, self.seen = port, keys, set()
        self.description = json.loads(self.raw("/api/v1/openapi.json", who=None)[2])

    def raw(self, path, body=None, who="viewer", headers=()):
        headers = {"Content-Type": "application/json", **dict(headers)}
        if who:
            headers["Authorization"] = f"Bearer {self.keys.secrets(who).token}"
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            answer = connection.getresponse()
            return answer.status, answer.headers, answer.read()

    def ask(self, path, query="", body=None, *, run="", who="viewer", status=200):
        method = "get" if body is None else "post"
        operation = self.description["paths"][path][method]
        if body is not None:
            self.check(body, operation["requestBody"]["content"]["application/json"])
        sent = None if body is None else json.dumps(body)
        found, headers, data = self.raw(f"{path.format(run=run)}?{query}", sent, who)
        assert found == status, data
        self.seen.add((path, method))
        response = operation["responses"]["default" if status >= 400 else str(status)]
        content = response["content"][headers.get_content_type()]
        return self.check(json.loads(data), content) if content else data

    def check(self, value, content):
        schema = content["schema"] | {"components": self.description["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)
        return value

    def start(self, name, nodes="n1"):
        body = {"name": name, "nodes": nodes}
        return self.ask(RUNS, body=body, who="operator", status=201)["runs"][0]["id"]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """Its agent would deliver by itself only every 10 minutes."""
    folder, port = tmp_path_factory.mktemp("live"), free_port()
    keys = Keys(folder / "keys")
    settings = {
        "http": f"127.0.0.1:{port}",
        "identities_file": str(keys.collector / "identities.json"),
    }
    with pytest.MonkeyPatch.context() as patch, collector(folder / "data", **settings) as address:
        patch.setattr(monitor, "_REUSED_S", 0.1)
        token_file, spool_dir = str(keys.of("n1") / "token"), str(folder / "spool")
        config = AgentConfig(
            node="n1", collector=address, spool_dir=spool_dir, token_file=token_file, batch_s=600
        )
        source = Counting(SimulatedConfig(type="simulated", watts=WATTS, interval_s=0.1), "n1")
        with running_agent(config, [source], Clock()):
            api = Api(port, keys)
            api.address, api.source = address, source
            yield api


def cluster_with(api, condition):
    return until(lambda: (found := api.ask(LIVE)["cluster"]) and condition(found) and found, 60)


def test_a_watcher_gets_agents_to_deliver_and_makes_them_read_nothing_more(api):
    first = cluster_with(api, lambda cluster: cluster["total"]["power_w"])
    edges = api.source.edges
    later = cluster_with(api, lambda c: c["energy"][0]["energy_j"] > first["energy"][0]["energy_j"])
    assert api.source.edges == edges
    total = later["total"]
    assert (total["power_w"], total["simulated"]) == (pytest.approx(WATTS), True)
    assert (total["boundary"], later["agents"][0]["state"]) == ("system", "live")


def test_every_operation_answers_as_its_valid_description_says(api):
    openapi_spec_validator.validate(api.description)
    run = api.start("=described")
    cluster_with(api, lambda cluster: cluster["runs"] and cluster["runs"][-1]["power_w"])
    api.ask(RUNS + "/{run}/stop", body={"work": {"tokens": 5}}, run=run, who="operator")
    (report,) = api.ask(RUNS + "/{run}/report", run=run)["runs"]
    assert report["energy"]["total_j"] == pytest.approx(WATTS * report["duration_s"])
    [listed] = api.ask(RUNS, f"q={run}")["runs"]
    assert listed["energy"]["total_j"] == report["energy"]["total_j"]
    window = f"start={report['start']}&end={report['end'].replace('Z', '+00:00')}"
    for path, query in (("/api/v1/report", f"nodes=n1&{window}"), (RUNS + "/{run}/report", window)):
        (part,) = api.ask(path, query, run=run)["runs"]
        assert part["energy"]["total_j"] == pytest.approx(WATTS * report["duration_s"], abs=1)
    usage = api.ask("/api/v1/usage", f"{window}&by=run&run={run}")
    assert usage["rows"][0]["energy_j"] == pytest.approx(WATTS * report["duration_s"], abs=1)
    assert api.ask("/api/v1/usage", f"{window}&format=csv").startswith(b'"start","end"')
    assert "month" in api.ask("/api/v1/usage", status=400)["error"]
    assert "start" in api.ask("/api/v1/report", status=400)["error"]
    (selected,) = api.ask(RUNS + "/report", f"run={run}")["runs"]
    assert selected["energy"]["total_j"] == pytest.approx(WATTS * report["duration_s"], abs=1)
    labelled = {"labels": {"team": "a"}}
    (edited,) = api.ask(RUNS + "/{run}/edit", body=labelled, run=run, who="operator")["runs"]
    assert edited["labels"] == labelled["labels"]
    table = api.ask(RUNS + "/{run}/report", "format=csv", run=run).decode()
    assert "'=described" in list(csv.reader(io.StringIO(table)))[1]
    packed = io.BytesIO(api.ask(RUNS + "/{run}/bundle", run=run))
    assert bundle.decode(packed, "it").run.id == run
    assert api.raw(f"{RUNS}/{run}/report?format=html")[1]["Content-Disposition"] == "attachment"
    assert "format" in api.ask(RUNS + "/{run}/report", "format=pdf", run=run, status=400)["error"]
    api.ask(RUNS + "/{run}/bundle", run="nothing", status=404)
    assert api.ask(TABLE, f"run={run}")["runs"][0]["labels"] == labelled["labels"]
    assert "two or more" in api.ask(COMPARE, f"run={run}", status=400)["error"]
    refusal = api.ask(DISMISS, body={"agents": ["n1"]}, who="operator", status=400)
    assert "is live" in refusal["error"]
    assert api.ask("/api/v1/caller") == {"name": "viewer", "role": "viewer", "may_read": True}
    for path in ("/healthz", "/readyz", "/metrics", RUNS):
        api.ask(path)
    paths = api.description["paths"]
    assert api.seen == {(path, method) for path in paths for method in paths[path]}


def test_data_needs_a_viewer_and_the_page_needs_nobody(api):
    for path in (LIVE, TABLE, COMPARE, RUNS, RUNS + "/{run}/report", RUNS + "/{run}/bundle"):
        api.ask(path, run="x", who=None, status=401)
        api.ask(path, run="x", who="n1", status=403)
    api.ask(DISMISS, body={"agents": ["n1"]}, status=403)
    assert not api.ask("/api/v1/caller", who=None)["may_read"]
    assert not api.ask("/api/v1/caller", who="n1")["may_read"]
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    status, headers, _ = api.raw("/", who=None, headers=link)
    assert (status, "unsafe" in headers["Content-Security-Policy"]) == (200, False)
    assert api.raw(LIVE, headers=link)[0] == 403
    assert api.raw("/", headers=link | {"Sec-Fetch-Dest": "iframe"})[0] == 403


def test_runs_are_found_by_words_of_their_name_id_or_devices(api):
    old, new = api.start("Llama 70B", "gpu[01-04]"), api.start("llama 8B", "gpu05")

    def found(query):
        return [run["id"] for run in api.ask(RUNS, query)["runs"]]

    assert found("q=LLAMA") == [new, old]
    assert found("q=llama&limit=1") == found(f"q={new[:9]}") == [new]
    assert found("q=gpu03+llama") == found("q=70b") == [old]
    assert found("q=%25") == found("q=llama+nothing") == []
    assert found("q=GPU[03-05]") == found("q=gpu[01,+05]") == found("q=gpu01,gpu05") == [new, old]
    assert found("q=gpu[05-09]") == [new]
    assert found("q=gpu[1-5]") == []
    odd = api.start("bert[large]", "gpu07")
    assert found("q=bert[large") == [odd]
    assert "gpu[01-" in api.ask(RUNS, "q=gpu[01-", status=400)["error"]


def test_runs_are_found_by_the_day_or_month_of_their_start(api):
    api.start("dated", "d1")
    today = datetime.fromisoformat(api.ask(RUNS, "q=dated")["runs"][0]["start"]).date()
    before, after = today - timedelta(1), today + timedelta(1)
    fitting = today, f"{today:%Y-%m}", f"{today:%Y/%-m/%-d}", f"{before}..{today}", f"{today}.."
    for word in (*fitting, before, after, f"..{before}", f"{after}..", "2001-02"):
        assert len(api.ask(RUNS, f"q=dated+{word}")["runs"]) == (word in fitting), word
    for word in "31.12.2100", "12/31/2100":
        assert len(api.ask(RUNS, f"q=dated+..{word}")["runs"]) == 1
        assert not api.ask(RUNS, f"q=dated+{word}")["runs"]
    assert "year first" in api.ask(RUNS, "q=01/02/2026", status=400)["error"]
    assert "no date" in api.ask(RUNS, "q=2026-02-30", status=400)["error"]


def test_the_table_adds_runs_up_unasked_and_sorts_them_all_and_they_can_be_compared(api):
    ids = []
    for name, tokens in (("sorted b", 1e3), ("sorted a", 1e9), ("sorted b", 1e6)):
        ids.append(api.start(name))
        time.sleep(0.3)
        stop = {"work": {"tokens": tokens}}
        api.ask(RUNS + "/{run}/stop", body=stop, run=ids[-1], who="operator")
    still_open = api.start("sorted c")

    def table(query):
        def ready():
            found = api.ask(TABLE, f"q=sorted&{query}")
            closed = [run["headline"] for run in found["runs"] if run["id"] != still_open]
            return not found["adding_up"] and all(h and h["complete"] for h in closed) and found

        return until(ready, 60)["runs"]

    *rows, last = table("sort=efficiency")
    assert ([run["id"] for run in rows], last["headline"]) == ([ids[1], ids[2], ids[0]], None)
    for run, tokens in zip(rows, (1e9, 1e6, 1e3), strict=True):
        joules = WATTS * run["duration_s"]
        figures = run["headline"]["energy_j"], run["headline"]["efficiency"]
        assert figures == pytest.approx((joules, tokens / joules), rel=1e-3)
    shortest, _, longest = (run["id"] for run in sorted(rows, key=lambda run: run["duration_s"]))
    for query, first in {
        "sort=energy": longest,
        "sort=energy&reverse=true": shortest,
        "sort=time": longest,
        "sort=efficiency&reverse=true": ids[0],
        "sort=name": ids[1],
        "reverse=true": ids[0],
    }.items():
        assert [run["id"] for run in table(f"{query}&limit=1")] == [first], query

    picked = "&".join(f"run={ids[n]}" for n in (1, 0, 2))
    compared = api.ask(COMPARE, f"{picked}&metric=efficiency")
    groups = [(each["label"], [run["id"] for run in each["runs"]]) for each in compared["groups"]]
    assert groups == [("sorted a", [ids[1]]), ("sorted b", [ids[0], ids[2]])]
    assert compared["groups"][0]["value"]["mean"] == pytest.approx(
        rows[0]["headline"]["efficiency"], rel=1e-3
    )
    assert len(api.ask(COMPARE, f"{picked}&by=run")["groups"]) == 3
    assert "no label 'cap'" in api.ask(COMPARE, f"{picked}&by=cap", status=400)["error"]


def test_top_gives_the_same_to_a_viewer_alone(api):
    def call(who, *options):
        place = "--collector", api.address, "--token-file", str(api.keys.of(who) / "token")
        return CliRunner().invoke(top.command, [*place, *options], catch_exceptions=False).stdout

    api.start("red\x1b[31m")
    cluster_with(api, lambda cluster: any("red" in run["name"] for run in cluster["runs"]))
    live = json.loads(call("viewer", "--json", "-"))
    assert (live["schema"], live["cluster"]["total"]["devices"]) == ("joulemesh.live/1", 1)
    shown = call("viewer", "--once")
    assert "Cluster power  500.0 W  SIMULATED  1 of 1 devices" in shown
    assert "red\\x1b[31m" in shown
    with pytest.raises(JoulemeshError, match="may not read"):
        call("n1", "--once")


def test_watchers_share_one_look_and_get_the_last_with_its_age_meanwhile(api, monkeypatch):
    async def stuck(*_):
        looks.append(1)
        await asyncio.to_thread(release.wait, 60)
        raise JoulemeshError("the store is locked")

    looks, release = [], threading.Event()
    cluster_with(api, bool)
    monkeypatch.setattr(monitor.Workers, "call", stuck)
    monkeypatch.setattr(monitor, "_GLANCE_S", 0.01)
    try:
        before = until(lambda: (live := api.ask(LIVE)) and looks and live)
        with ThreadPoolExecutor(8) as watchers:
            answers = list(watchers.map(api.ask, [LIVE] * 16))
        assert len(looks) == 1
        assert all(
            a["cluster"] == before["cluster"] and a["age_s"] > before["age_s"] for a in answers
        )
    finally:
        release.set()
    failed = until(lambda: (live := api.ask(LIVE))["problem"] and live)
    assert (failed["cluster"], failed["problem"]) == (None, "the store is locked")
