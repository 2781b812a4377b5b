"""Labelled pods on a real kube-apiserver, with real agents and collectors and the chart's rights."""

import json
import math
import signal
import subprocess
import tempfile
import time
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from joulemesh.backend.remote import RemoteBackend
from joulemesh_proto.kubernetes import watch
from joulemesh_proto.kubernetes.api import Api
from joulemesh_proto.v1 import runs_pb2
from peers.needs import free_port
from peers.servers.cluster import Cluster, joulemesh, result, wait_for, window, write_toml
from peers.servers.collectors import Collectors, sharing
from peers.servers.exporters import PageServer
from peers.servers.kubelet import Kubelet, manifest, status, token_page
from peers.servers.kubernetes import CHART, ControlPlane, tool

pytestmark = pytest.mark.slow

_RIGHTS = ("ServiceAccount", "Role", "ClusterRole", "ValidatingAdmissionPolicy")
_VALUES = "runs.tokens=true,collector.replicas=2,clickhouse.url=clickhouse://127.0.0.1/unused"
WATTS = {"n1": 1000, "n2": 400}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    # Without the cache, a compaction of etcd expires watches at once.
    options = ["--watch-cache-sizes=pods#0"]
    with ControlPlane(tmp_path_factory.mktemp("plane"), api_options=options) as plane:
        for name in ("joulemesh", "ml", "ha"):
            plane.add_namespace(name)
        chart = plane.helm("template", "joulemesh", CHART, "-n", "joulemesh", "--set", _VALUES)
        rights = [
            document
            for document in chart.stdout.split("\n---\n")
            if any(f"\nkind: {kind}" in document for kind in _RIGHTS)
        ]
        plane.kubectl("apply", "-n", "joulemesh", "-f", "-", input="\n---\n".join(rights))
        yield plane


class Pods:
    """Does the parts of the user and of the kubelet."""

    def __init__(self, plane, namespace):
        self._plane, self._all = plane, f"/api/v1/namespaces/{namespace}"

    def start(self, name, run, node, at_s, **more):
        self._plane.call("POST", f"{self._all}/pods", manifest(name, run, node, **more))
        self.tell(name, at_s)

    def tell(self, name, *times):
        self._plane.call("PATCH", f"{self._all}/pods/{name}/status", {"status": status(*times)})

    def delete(self, name):
        self._plane.call("DELETE", f"{self._all}/pods/{name}?gracePeriodSeconds=0")

    def notes(self, name):
        return self._plane.call("GET", f"{self._all}/pods/{name}")["metadata"].get(
            "annotations", {}
        )

    def events(self):
        return self._plane.call("GET", f"{self._all}/events")["items"]


def second(after=0):
    """A whole second, as Kubernetes has them, once it has come."""
    due = max(after, math.ceil(time.time()))
    wait_for(lambda: time.time() >= due, "the clock")
    return due


def joules(node, start, end):
    """Of watts * (1 + 0.3 sin(2 pi t / 20))."""
    turn = math.tau / 20
    wave = math.cos(turn * (start % 20)) - math.cos(turn * (end % 20))
    return WATTS[node] * (end - start + 0.3 * wave / turn)


class Server(PageServer):
    """It serves only when told, so that the truth is a whole number."""

    def __init__(self):
        self._tokens = 0
        super().__init__(lambda: token_page(self._tokens * 4 // 5, self._tokens // 5))

    def serve(self, tokens):
        """In five parts, between scrapes."""
        for part in (*[tokens // 5] * 5, 0):
            due = len(self.paths) + 2
            wait_for(lambda due=due: len(self.paths) >= due, "a scrape")
            self._tokens += part


def runs(address):
    with closing(RemoteBackend(address)) as backend:
        return sorted((run.name, *run.devices) for run in backend.runs(runs_pb2.ListRunsRequest()))


def metrics(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics", timeout=30) as page:
        families = text_string_to_metric_families(page.read().decode())
    return {
        (
            each.name.removeprefix("joulemesh_"),
            each.labels.get("run"),
            each.labels.get("unit"),
        ): each.value
        for family in families
        for each in family.samples
    }


class PodCluster(Cluster):
    def __init__(self, folder, plane):
        super().__init__(folder)
        table = plane.access("joulemesh", "joulemesh-collector") | {"linger_s": 1}
        self.http = f"127.0.0.1:{free_port()}"
        self._config = write_toml(folder / "collector.toml", kubernetes=table, http=self.http)

    def start_collector(self):
        super().start_collector("--config", self._config)


def test_a_job_and_a_deployment_share_a_node(plane, tmp_path):
    pods, gpu = Pods(plane, "ml"), "GPU-simulated-{}-{}".format
    with ExitStack() as stack:
        cluster = stack.enter_context(PodCluster(tmp_path, plane))
        sockets, kubelets = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for node, watts in WATTS.items():
            kubelets[node] = stack.enter_context(Kubelet(sockets / node))
            tables = [
                {"type": "simulated", "watts": watts, "swing": 0.3, "period_s": 20, "gpus": 4},
                kubelets[node].source_table(),
                {"type": "pods", **plane.access("joulemesh", "joulemesh-agent")},
            ]
            cluster.agent(node, [each | {"interval_s": 0.1} for each in tables], batch_s=0.5)
        cluster.await_readings("n[1-2]")
        old, new, other = (stack.enter_context(Server()) for _ in range(3))

        def start(name, run, node, at_s, gpus, **more):
            kubelets[node].pods[f"ml/{name}"] = {"nvidia.com/gpu": [gpu(node, i) for i in gpus]}
            pods.start(name, run, node, at_s, gpus=len(gpus), **more)

        began = second()
        start("first", "train", "n1", began, [0, 1])
        start("chat-old", "chat", "n1", began, [2], port=old.port)
        start("embed", "embed", "n1", began, [3], port=other.port)
        pods.start("unlabelled", None, "n2", began, port=other.port)
        wait_for(lambda: len(runs(cluster.address)) == 4, "three runs beside the warm-up")
        other.serve(500_000)
        old.serve(1000)
        assert cluster.json("report", "embed")["runs"][0]["work"]["tokens"] == pytest.approx(
            500_000
        )

        cluster.collector.stop(signal.SIGKILL)
        old.serve(2000)
        joined = second(began + 2)
        start("late", "train", "n2", joined, [3])
        left = second(joined + 2)
        pods.tell("late", joined, left)
        del kubelets["n2"].pods["ml/late"]
        cluster.start_collector()
        metrics(cluster.http)
        ended = second(left + 2)
        pods.tell("first", began, ended)
        start("chat-new", "chat", "n2", ended, [0], port=new.port)
        wait_for(lambda: ("chat", "n1", "n2") in runs(cluster.address), "the new pod")
        new.serve(30_000)
        pods.delete("chat-old")
        rolled = time.time()

        wait_for(lambda: pods.notes("first") and pods.notes("late"), "the result", 60)
        train = cluster.json("report", "train")["runs"][0]
        one, two = joules("n1", began, ended), joules("n2", joined, left)
        assert window(train) == pytest.approx([began, ended], abs=0.05)
        assert [d["energy_j"] for d in train["devices"]] == pytest.approx([one, two], rel=0.005)
        own_j = 0.7 * (one * 2 / 4 + two / 4)
        assert train["energy"]["own_gpus_j"] == pytest.approx(own_j, rel=0.005)
        assert (train["complete"], train["work"]) == (True, {})
        assert [f["device"] for f in train["findings"] if f["code"] == "shared_node"] == ["n1"]
        written = json.loads(pods.notes("late")["joulemesh.io/result"])
        assert written["total_j"] == pytest.approx(one + two, rel=0.005)
        assert pods.notes("late")["joulemesh.io/run-id"] == train["id"]
        [event] = pods.events()
        assert f"train used {written['total_j']:,.0f} J" in event["message"]

        # The window begins between the rollout and these tokens, with seconds to spare on each side.
        second(rolled + 5)
        new.serve(400_000)
        last = f"{time.time() - rolled - 1:.3f}s"
        lately = cluster.json("report", "chat", "--last", last)["runs"][0]
        expected = 400_000 / joules("n2", *window(lately))
        assert [device["name"] for device in lately["devices"]] == ["n2"]
        assert lately["efficiency"]["tokens_per_joule"] == pytest.approx(expected, rel=0.005)
        chat = cluster.json("report", "chat", "--last", "1h")["runs"][0]
        assert chat["work"]["tokens"] == pytest.approx(433_000, abs=0.5)

        def counted(name="run_work_total", unit="tokens"):
            return metrics(cluster.http).get((name, "embed", unit))

        wait_for(lambda: counted("run_energy_joules_total", None), "the run's counters")
        other.serve(5000)
        # Those from before the collector's restart are not counted again.
        wait_for(lambda: counted() > 4999.5, "the run's tokens")
        assert counted() == pytest.approx(5000, abs=0.5)

        pods.start("again", "train", "n2", second())
        wait_for(lambda: len(runs(cluster.address)) == 5, "the label's second run")
        assert [run for run in runs(cluster.address) if run[0] == "train"] == [
            ("train", "n1", "n2"),
            ("train", "n2"),
        ]
        assert "WARNING" not in cluster.collector.log.read_text().upper()


class LeasedCollectors(Collectors):
    def __init__(self, folder, table):
        super().__init__(folder, count=2)
        self._table = table

    def launch(self, number):
        data_dir = sharing(self.data_dir, self.folder / f"data{number}")
        self._store = {"data_dir": str(data_dir), "kubernetes": self._table}
        return super().launch(number)


def test_two_collectors_make_one_run_and_one_takes_over(plane, tmp_path):
    pods = Pods(plane, "ha")
    table = plane.access("joulemesh", "joulemesh-collector") | {"namespaces": ["ha"], "linger_s": 0}
    table |= {"lease": "joulemesh/joulemesh-collector", "lease_s": 3}
    with LeasedCollectors(tmp_path, table) as cluster:
        began = second()
        for name in "ab":
            pods.start(name, "train", "n1", began)
        wait_for(lambda: runs(cluster.addresses[0]), "the run")
        [leader] = [n for n, each in cluster.running.items() if "marking" in each.log.read_text()]
        cluster.running[leader].stop(signal.SIGKILL)
        survivor = cluster.addresses[1 - leader]
        pods.start("c", "train", "n2", second())
        for name in "abc":
            pods.delete(name)
        wait_for(lambda: runs(survivor) == [("train", "n1", "n2")], "the take-over")

        def codes():
            report = result("report", "--collector", survivor, "--wait", "0s")["runs"][0]
            found = {finding["code"] for finding in report["findings"]}
            return "run_open" not in found and found

        assert "pod_end_unseen" not in wait_for(codes, "the run's end")


def test_a_watch_that_the_server_calls_expired_is_listed_again(plane, monkeypatch):
    newest = plane.call("GET", "/api/v1/pods")["metadata"]["resourceVersion"]
    subprocess.run([tool("etcdctl"), f"--endpoints={plane.etcd}", "compact", newest], check=True)
    real, versions = watch._Follower._watch, []

    def too_old_at_first(follower, version):
        versions.append(version)
        return real(follower, version if len(versions) > 1 else "1")

    monkeypatch.setattr(watch._Follower, "_watch", too_old_at_first)
    monkeypatch.setattr(watch, "_WATCH_S", 1)
    api = Api(**plane.access("joulemesh", "joulemesh-agent"))
    with closing(watch.PodWatch(api, ["joulemesh"])) as watched:
        wait_for(lambda: len(versions) > 2, "a watch to be renewed")
        assert (watched.changes, watched.problem) == (2, "")
        Pods(plane, "joulemesh").start("a", "train", "n1", time.time())
        wait_for(watched.pods, "the pod")


def test_an_account_without_rights_is_told_so_and_the_collector_serves_on(plane, tmp_path):
    config = write_toml(tmp_path / "c.toml", kubernetes=plane.access("ml", "default"))
    cluster = Cluster(tmp_path)
    with ExitStack() as stack:
        stack.push(cluster)
        cluster.start_collector("--config", config)
        cluster.collector.await_log('cannot list resource "pods"')
        assert runs(cluster.address) == []
        assert cluster.collector.stop() == 0
    write_toml(config, kubernetes=plane.access("ml", "default"), peers=[cluster.address])
    assert "lease" in joulemesh("collector", "--config", config, status=2).stderr
