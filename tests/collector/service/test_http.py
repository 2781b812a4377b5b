"""The HTTP server, through a real client."""

import asyncio
import http.client
import json
import logging
import multiprocessing
import socket
import ssl
from contextlib import closing
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from joulemesh_collector.service.config import CollectorConfig
from joulemesh_collector.service.server import running_collector
from joulemesh_proto import limits
from joulemesh_proto.transport import Hosts
from peers.needs import free_port
from peers.servers.cluster import Cluster, joulemesh, write_toml
from peers.servers.delivery import collector, until

RUNS = "/api/v1/runs"
JSON = {"Content-Type": "application/json"}
NEW = {"name": "train", "nodes": "n1"}


def ask(port, path, body=None, headers=(), *, tls=None, method=None):
    """The status, the JSON and the headers of the answer. A dict is posted as JSON."""
    if isinstance(body, dict):
        body, headers = json.dumps(body), JSON | dict(headers)
    kind, more = (http.client.HTTPSConnection, {"context": tls}) if tls else (None, {})
    with closing((kind or http.client.HTTPConnection)("127.0.0.1", port, timeout=60, **more)) as c:
        c.request(method or ("GET" if body is None else "POST"), path, body, dict(headers))
        answer = c.getresponse()
        return answer.status, json.loads(answer.read()), answer.headers


class Served(Cluster):
    def __init__(self, folder, *options):
        super().__init__(folder)
        self.port, self._options = free_port(), options

    def start_collector(self):
        super().start_collector("--http", f"127.0.0.1:{self.port}", *self._options)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    config = write_toml(folder / "collector.toml", http_hosts=["Meter.example"])
    with Served(folder, "--config", config) as cluster:
        yield cluster
        with socket.create_connection(("127.0.0.1", cluster.port)):
            assert cluster.collector.stop() == 0
        assert "ERROR" not in cluster.collector.log.read_text()


def test_a_run_is_started_stopped_listed_and_reported(served):
    name = "a/b ?#%\n'; DROP TABLE runs;-- <script>\x1b[2J"
    system = {"device": [{"name": "sw", "role": "switch", "declared_w": 200}]}
    path = f"{RUNS}/{quote(name, safe='')}"
    assert ask(served.port, "/healthz")[:2] == (200, {"status": "ok"})

    status, started, _ = ask(served.port, RUNS, {"name": name, "nodes": "sw", "system": system})
    assert (status, started["runs"][0]["end"]) == (201, None)
    status, stopped, _ = ask(served.port, f"{path}/stop", {"work": {"tokens": 50}})
    assert status == 200
    assert ask(served.port, f"{RUNS}?limit=1")[1] == stopped

    status, report, headers = ask(served.port, f"{path}/report?wait_s=0")
    (run,) = report["runs"]
    assert (run["id"], run["name"], run["work"]) == (started["runs"][0]["id"], name, {"tokens": 50})
    assert run["energy"] is None
    assert run["devices"][0]["role"] == "switch"
    assert headers["Content-Type"] == "application/json"
    assert ask(served.port, f"{path}/stop", {})[0] == 400


def test_runs_are_labelled_edited_and_selected(served):
    odd = '"a&b=c"\\\n}'
    for name, user in ("h-1", "ada"), ("h-2", "bob"), ("h-3", "eve"):
        ask(served.port, RUNS, NEW | {"name": name, "labels": {"user": user, "a": "1"}})
    change = {"name": "h-4", "labels": {"user": odd}, "unlabel": ["a"]}
    assert ask(served.port, f"{RUNS}/h-3/edit", change)[1]["runs"][0]["labels"] == {"user": odd}

    def names(path):
        return [run["name"] for run in ask(served.port, RUNS + path)[1]["runs"]]

    where = f"where=user=ada&where=user={quote(odd)}"
    assert names(f"?run=h-*&{where}") == ["h-4", "h-1"]
    assert names(f"/report?{where}&wait_s=0") == ["h-1", "h-4"]
    assert (names("?q=h-4"), names("?q=user=BOB+n1")) == (["h-4"], ["h-2"])
    assert names("?where=a=1&until=2020-01-01T00:00:00Z") == []
    assert ask(served.port, f"{RUNS}/report?where=a=2")[0] == 404
    with closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=60)) as client:
        client.request("GET", "/metrics")
        families = text_string_to_metric_families(client.getresponse().read().decode())
    [told] = (each.samples for each in families if each.name == "joulemesh_run_label")
    assert ("h-4", "user", odd) in {
        (s.labels["run"], s.labels["key"], s.labels["value"]) for s in told
    }


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (f"{RUNS}/nothing/report", None, 404, "no run has the id or name 'nothing'"),
        (f"{RUNS}/%ff%00/report", None, 404, "no run has"),
        ("/other", None, 404, "Not Found"),
        (f"{RUNS}/x/stop", None, 405, "Not Allowed"),
        (f"{RUNS}?limit=-1", None, 400, "q, sort, limit"),
        (f"{RUNS}/x/report?wait_s=nan", None, 400, "wait_s"),
        (RUNS, {"name": "x"}, 400, "'nodes' is missing"),
        (RUNS, NEW | {"node": "x"}, 400, "did you mean 'nodes'"),
        (RUNS, NEW | {"nodes": "n[1-9999999999]"}, 400, "more than 200,000 names"),
        (RUNS, NEW | {"work": {"tokens": -1}}, 400, "zero or more"),
        (RUNS, NEW | {"name": "\ud800"}, 400, "not JSON"),
        pytest.param(RUNS, "[" * 100_000, 400, "not JSON", id="deep"),
        (RUNS, iter([b" " * (limits.HTTP_BODY_BYTES + 1)]), 413, "4 MiB"),
    ],
)
def test_a_mistake_gets_its_status_and_a_reason(served, path, body, status, words):
    found, answer, headers = ask(served.port, path, body, JSON)
    assert (found, headers["X-Content-Type-Options"]) == (status, "nosniff")
    assert words in answer["error"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "other.example"}, 421),
        ({"Host": "127.0.0.1.other.example:80"}, 421),
        ({"Host": "other.example", "X-Forwarded-Host": "localhost"}, 421),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({"Content-Length": str(limits.HTTP_BODY_BYTES + 1)}, 413),
    ],
)
def test_what_another_sites_page_could_send_is_refused(served, headers, status):
    before = ask(served.port, RUNS)[1]
    assert ask(served.port, RUNS, NEW, headers)[0] == status
    assert ask(served.port, RUNS, None, headers)[0] == (status if status in (403, 421) else 200)
    assert ask(served.port, RUNS)[1] == before


def test_its_own_names_and_pages_are_let_in_and_no_preflight_is(served):
    for host in ("localhost:8000", "[::1]:8000", "meter.example"):
        own = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
        assert ask(served.port, RUNS, NEW, own)[0] == 201
    preflight = {"Origin": "http://other.example", "Access-Control-Request-Method": "POST"}
    status, _, headers = ask(served.port, RUNS, None, preflight, method="OPTIONS")
    assert status == 403
    assert not [name for name in headers if name.lower().startswith("access-control")]


def test_only_a_listener_beyond_loopback_answers_under_other_addresses():
    for host in ("0.0.0.0", "192.0.2.1:80"):
        assert host not in Hosts([], loopback=True)
        assert host in Hosts([], loopback=False)
    assert "other.example" not in Hosts([], loopback=False)


def test_silent_connections_are_dropped_and_make_room_for_new_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "HTTP_CONNECTIONS", 2)
    port = free_port()

    async def answer(sent):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(sent)
        with closing(writer):
            return await asyncio.wait_for(reader.read(), 30)

    async def check():
        config = CollectorConfig(listen="127.0.0.1:0", http=f"127.0.0.1:{port}")
        async with running_collector(config, tmp_path):
            monkeypatch.setattr(limits, "HTTP_REQUEST_S", 0.3)
            assert await answer(b"GET /healthz HT") == b""
            monkeypatch.setattr(limits, "HTTP_REQUEST_S", 60)
            held = [await asyncio.open_connection("127.0.0.1", port) for _ in range(2)]
            probe = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
            assert (await answer(probe)).startswith(b"HTTP/1.1 200")
            assert await asyncio.wait_for(held[0][0].read(), 30) == b""
            for _, writer in held:
                writer.close()

    asyncio.run(check())


def test_stopping_while_a_report_waits_logs_no_error(tmp_path, caplog):
    port, others = free_port(), set(multiprocessing.active_children())
    with socket.socket() as client:
        with collector(tmp_path, http=f"127.0.0.1:{port}"):
            ask(port, RUNS, NEW)
            client.connect(("127.0.0.1", port))
            client.sendall(f"GET {RUNS}/train/report?wait_s=600 HTTP/1.1\r\n".encode())
            client.sendall(b"Host: localhost\r\n\r\n")
            until(lambda: set(multiprocessing.active_children()) - others)
        assert client.recv(1) == b""
    assert [each.getMessage() for each in caplog.records if each.levelno >= logging.ERROR] == []


@pytest.mark.slow
def test_beyond_loopback_or_on_a_taken_port_it_does_not_start(served, tmp_path):
    common = "collector", "--listen", "127.0.0.1:0", "--http"
    assert "is beyond loopback" in joulemesh(*common, "0.0.0.0:7451", status=2).stderr
    assert "cannot listen on" in joulemesh(*common, f"127.0.0.1:{served.port}", status=1).stderr


def secrets_of(keys, name):
    """A TLS context with the identity's certificate, and the header with its token."""
    folder = keys / "clients" / name
    context = ssl.create_default_context(cafile=folder / "ca.pem")
    if (folder / "client.pem").exists():
        context.load_cert_chain(folder / "client.pem")
    token = (folder / "token").read_text().strip() if (folder / "token").exists() else None
    return context, {"Authorization": f"Bearer {token}"} if token else {}


@pytest.mark.slow
def test_tokens_have_roles_and_rotate(tmp_path):
    keys = tmp_path / "keys"
    joulemesh("keys", "init", keys, "--host", "127.0.0.1", "--agents", "n1")
    with Served(tmp_path, "--credentials", keys / "collector") as cluster:
        tls, old = secrets_of(keys, "operator")

        def statuses(headers):
            return [ask(cluster.port, RUNS, body, headers, tls=tls)[0] for body in (None, NEW)]

        assert ask(cluster.port, "/healthz", tls=tls)[0] == 200
        assert ask(cluster.port, RUNS, tls=tls)[2]["WWW-Authenticate"] == "Bearer"
        assert statuses({}) == statuses({"Authorization": "Bearer x"}) == [401, 401]
        assert statuses(secrets_of(keys, "n1")[1]) == [403, 403]
        viewer = secrets_of(keys, "viewer")[1]
        assert statuses(viewer) == [200, 403]
        assert ask(cluster.port, f"{RUNS}/train/stop", {}, viewer, tls=tls)[0] == 403
        assert ask(cluster.port, f"{RUNS}/train/report", tls=tls)[0] == 401
        assert statuses(old) == [200, 201]
        with pytest.raises((OSError, http.client.HTTPException)):
            ask(cluster.port, "/healthz")

        joulemesh("keys", "rotate", "tokens", keys)
        new = secrets_of(keys, "operator")[1]
        assert statuses(old) == statuses(new) == [200, 201]
        joulemesh("keys", "retire", keys)
        assert (statuses(old), statuses(new)) == ([401, 401], [200, 201])
        assert new["Authorization"].split()[1] not in cluster.collector.log.read_text()


@pytest.mark.slow
def test_mutual_tls_knows_clients_by_certificate_and_follows_a_new_ca(tmp_path):
    keys = tmp_path / "keys"
    joulemesh("keys", "init", keys, "--host", "127.0.0.1", "--mutual-tls")
    with Served(tmp_path, "--credentials", keys / "collector") as cluster:
        old = secrets_of(keys, "operator")[0]
        assert ask(cluster.port, RUNS, NEW, tls=old)[0] == 201
        assert ask(cluster.port, "/api/v1/caller", tls=old)[1]["role"] == "operator"
        assert ask(cluster.port, RUNS, NEW, tls=secrets_of(keys, "viewer")[0])[0] == 403
        assert ask(cluster.port, RUNS, NEW, {"Origin": "https://other.example"}, tls=old)[0] == 403
        nameless = ssl.create_default_context(cafile=keys / "clients" / "viewer" / "ca.pem")
        with pytest.raises((OSError, http.client.HTTPException)):
            ask(cluster.port, "/healthz", tls=nameless)

        for step in (["rotate", "ca"], ["rotate", "certificates"], ["retire"]):
            joulemesh("keys", *step, keys)
        assert ask(cluster.port, RUNS, NEW, tls=secrets_of(keys, "operator")[0])[0] == 201
        old.load_verify_locations(keys / "clients" / "operator" / "ca.pem")
        with pytest.raises((OSError, http.client.HTTPException)):
            ask(cluster.port, RUNS, tls=old)
