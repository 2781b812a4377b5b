"""The image and the chart under a real kubelet. Only GPUs, their plugins and the BMC are stand-ins.

The tests share one node, and each has its releases removed before the next.
"""

import json
import math
import os
import re
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

from peers.builders.certificates import make_certificate
from peers.hardware import nvml, redfish
from peers.manual import Reader
from peers.needs import REPOSITORY
from peers.servers import clickhouse, influxdb
from peers.servers.chart import objects, render, secret_files
from peers.servers.images import Image
from peers.servers.kubelet import token_page
from peers.servers.kubernetes import CHART, tool
from peers.servers.node import BOX, NAME, Node
from peers.servers.workloads import (
    Release,
    await_running,
    offer_claim,
    result_of,
    start_pod,
    stop_pod,
    until,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

IMAGE = "joulemesh:0.1.0"
OPERATOR_LABEL = "nvidia.com/gpu.deploy.dcgm-exporter"
TOOLKIT_READY = "/run/nvidia/validations/toolkit-ready"
UNREADABLE = "NVIDIA GPUs can't be read"
AN_HOUR = f"--nodes={NAME}", "--duration=1h"
SLICE = "gpu-0-mig-3g40gb-9-0"
ONE_GPU = {"limits": {"nvidia.com/gpu": 1}}
SCRAPERS = {"scrapers": [{"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}]}


def gpus():
    """No GPU's device file has its index."""
    return [
        nvml.Gpu(watts=70, minor=1, utilization=0),
        nvml.Gpu(watts=450, minor=2),
        nvml.Gpu(watts=200, minor=0, mig=0b11),
    ]


def node_w():
    """A meter that never moves would count as frozen."""
    return 900 + round(2 * math.sin(3 * time.time()))


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with ExitStack() as stack:
        with Image(tmp_path_factory.mktemp("image") / "storage") as image:
            node = stack.enter_context(Node([image.build(IMAGE)], gpus()))
        node.plane.add_namespace("team-a")
        yield node


@pytest.fixture(autouse=True)
def _logs(node):
    """pytest shows them for a test that fails."""
    yield
    print(node.describe())


def mean_w(result, key):
    return result[key] / result["duration_s"]


@pytest.fixture(scope="class")
def guide(node, tmp_path_factory):
    """A release, installed as the platform team's guide says."""
    folder = tmp_path_factory.mktemp("guide")
    node.label(OPERATOR_LABEL, "true")
    node.path(TOOLKIT_READY).parent.mkdir(parents=True)
    node.path(TOOLKIT_READY).touch()
    with ExitStack() as stack:
        bmc = stack.enter_context(redfish.simple_node(node_w, login=("monitor", "a b")))
        stack.enter_context(node.plugins([node.nvml.gpus[1].uuid], SLICE))
        swaps = {
            "https://{device}-bmc.example": f"http://{{device}}-bmc.example:{node.expose(bmc.port)}",
            "n[01-64]": NAME,
            "registry.example/joulemesh": "joulemesh",
            "registry.example/train": f"{BOX}\n          command: [/busybox, sleep, '3']",
            "runs:\n": "runs:\n  tokens: true\n  config: {linger_s: 0.5}\n",
        }
        page = "guides/kubernetes-platform.md"
        reader = Reader(page, folder, swaps, node.plane.env)
        (folder / "deploy").symlink_to(REPOSITORY / "deploy")
        for name in ("helm", "kubectl"):
            (folder / "bin" / name).symlink_to(tool(name))
        reader.write("password", "a b\n")
        release = Release(node, "joulemesh")
        stack.callback(node.label, OPERATOR_LABEL, None)
        stack.callback(release.remove)
        stack.push(
            lambda failure, *_: failure and (print(node.describe()) or reader.__exit__(failure))
        )
        reader.type("helm install")
        release.await_source("nvml")
        release.await_source("redfish")
        yield release, reader


class TestUnderTheGpuOperator:
    def test_a_labelled_job_gets_its_energy(self, node, guide):
        release, reader = guide
        with reader:
            printed = reader.type("joulemesh preflight")
            assert ("pass (whole)" in printed, UNREADABLE in printed) == (True, False)
            reader.type("kubectl apply")
            result = result_of(node, "train")
            assert "EnergyMeasured" in reader.type("joulemesh report")
        run = reader.only_run("train.json")
        # The kubelet gives whole seconds. Placing them by clock exchanges moves each by a millisecond.
        assert round(run["duration_s"]) >= 3
        assert run["duration_s"] == pytest.approx(round(run["duration_s"]), abs=0.05)
        for figures in (result, run | run["energy"]):
            assert mean_w(figures, "total_j") == pytest.approx(900, rel=0.01)
            assert mean_w(figures, "own_gpus_j") == pytest.approx(450, rel=0.02)
        assert not release.pods("agent")

    def test_prometheus_can_scrape_every_pod(self, node, guide):
        """Does what each ServiceMonitor tells it to do."""
        release, _ = guide
        values = {"serviceMonitor": {"enabled": True}, "networkPolicy": SCRAPERS}
        values["poller"] = {"sources": [{"type": "simulated"}]}
        rendered = render(values, file="values-gpu-operator.yaml")
        secrets = objects(node.plane, "joulemesh")

        def secret(named):
            return secret_files(secrets["Secret", named["name"]])[named["key"]]

        for component in ("gpu-agent", "collector", "poller"):
            pod = release.ready(component)
            [endpoint] = rendered["ServiceMonitor", f"joulemesh-{component}"]["spec"]["endpoints"]
            service = rendered["Service", f"joulemesh-{component}"]["spec"]
            assert service["selector"].items() <= pod["metadata"]["labels"].items()
            [name] = [p["targetPort"] for p in service["ports"] if p["name"] == endpoint["port"]]
            ports = {p["name"]: p["containerPort"] for p in pod["spec"]["containers"][0]["ports"]}
            tls = endpoint["tlsConfig"]
            context = ssl.create_default_context(cadata=secret(tls["ca"]["secret"]))
            request = (pod["status"]["podIP"], ports[name]), context, tls["serverName"]
            status, page = get_metrics(*request, secret(endpoint["authorization"]["credentials"]))
            assert (status, "\njoulemesh_" in page) == (200, True)
            assert get_metrics(*request, "")[0] == 401
        with pytest.raises(ssl.SSLCertVerificationError, match="Hostname mismatch"):
            get_metrics(*request[:2], "joulemesh-collector", "")

    def test_nothing_is_lost_to_a_killed_collector_and_a_rolling_upgrade(self, node, guide):
        release, _ = guide
        kubectl = node.plane.kubectl

        def serve(tokens):
            draft = node.path("/run/chat/draft")
            draft.write_text(token_page(4 * tokens, tokens))
            draft.replace(draft.with_name("metrics"))

        def await_tokens(tokens):
            def read():
                work = release.report("chat")["work"]
                return work.get("output_tokens", -1) == pytest.approx(tokens)

            until(read, f"{tokens} tokens")

        node.path("/run/chat").mkdir()
        serve(0)
        start_pod(node, "chat", {"resources": ONE_GPU}, {"joulemesh.io/metrics-port": "8000"})
        claims = [{"name": "gpu", "resourceClaimName": offer_claim(node, SLICE)}]
        start_pod(
            node, "slice", {"resources": {"claims": [{"name": "gpu"}]}}, resourceClaims=claims
        )
        for name in ("chat", "slice"):
            await_running(node, name)
        await_tokens(0)

        collector, agent = release.ready("collector"), release.ready("gpu-agent")
        kubectl("cordon", NAME)
        node.kill(collector)
        kubectl(
            "-n", "joulemesh", "delete", "pod", "joulemesh-collector-0", "--now", "--wait=false"
        )
        serve(100)
        began = time.monotonic()
        release.helm("--reuse-values", agent={"config": {"batch_s": 1}})
        release.ready("gpu-agent", but=agent)
        upgrade_s = time.monotonic() - began
        serve(300)
        stop_pod(node, "slice")
        kubectl("uncordon", NAME)
        release.ready("collector", but=collector)
        await_tokens(300)
        stop_pod(node, "chat")

        for name, own_w, tokens in (("chat", 450, 1500), ("slice", 200, None)):
            result_of(node, name)
            run = release.report(name)
            figures = run | run["energy"]
            assert mean_w(figures, "total_j") == pytest.approx(900, rel=0.003)
            assert mean_w(figures, "own_gpus_j") == pytest.approx(own_w, rel=0.01)
            assert run["work"].get("tokens") == (tokens and pytest.approx(tokens))
            # Counters bridge the moments between the two agents, which the report still names.
            [error] = [each for each in run["findings"] if each["severity"] == "error"]
            assert error["code"] == "agent_down"
            assert float(re.search(r"for ([\d.]+) s", error["message"])[1]) < upgrade_s
            assert not {each["code"] for each in run["findings"]} & {"gap", "tokens_unread"}

    def test_the_agent_lets_go_of_the_driver_and_finds_the_new_one(self, node, guide):
        release, _ = guide
        assert node.nvml.in_use()
        node.label(OPERATOR_LABEL, "paused-for-driver-upgrade")
        node.path(TOOLKIT_READY).unlink()
        until(lambda: not node.nvml.in_use(), "the agent to let go")
        node.nvml.fail_driver()
        release.ready("agent")
        release.await_source("nvml", UNREADABLE)
        # The node's total is still metered, so this passes.
        printed = release.call("preflight", *AN_HOUR).stdout
        assert "pass (whole)" in printed
        assert UNREADABLE in " ".join(printed.split())

        # The operator gives the label back before the new driver is loaded.
        node.label(OPERATOR_LABEL, "true")
        until(lambda: not release.pods("agent"), "the other agent to leave")
        release.await_source("nvml", UNREADABLE)
        node.nvml.upgrade_driver()
        node.path(TOOLKIT_READY).touch()
        release.ready("gpu-agent")
        release.await_source("nvml")


def get_metrics(address, context, server_name, token):
    with closing(HTTPConnection(*address)) as connection:
        plain = socket.create_connection(address, 60)
        connection.sock = context.wrap_socket(plain, server_hostname=server_name)
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"})
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


@contextmanager
def own_keys(node, namespace, folder, *options):
    """By the manual's recipe."""
    page = (REPOSITORY / "docs" / "kubernetes.md").read_text()
    [recipe] = [b for b in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) if "keys init" in b]
    recipe = recipe.replace("ns=joulemesh", f"ns={namespace}")
    recipe = recipe.replace("keys init keys", " ".join(["keys init keys", *options]))
    path = [Path(sys.executable).parent, Path(tool("kubectl")).parent, os.environ["PATH"]]
    env = os.environ | node.plane.env | {"PATH": os.pathsep.join(map(str, path))}
    node.plane.add_namespace(namespace)
    subprocess.run(["sh", "-ec", recipe], cwd=folder, env=env, check=True)
    release = Release(node, namespace)
    yield release
    release.remove()


def test_the_plain_manifests_say_that_they_are_shown_no_gpu(node, tmp_path):
    manifests = node.plane.kubectl("kustomize", REPOSITORY / "deploy" / "kubernetes").stdout
    manifests = re.sub(r"(?<=namespace: )joulemesh|joulemesh(?=\.svc)", "plain", manifests)
    with own_keys(node, "plain", tmp_path) as release:
        node.plane.kubectl("apply", "-f", "-", input=manifests)
        release.ready("collector")
        release.await_source("nvml", UNREADABLE)
        assert release.call("runs", "start", "idle", f"--nodes={NAME}").returncode == 0
        [checks] = release.json("preflight", *AN_HOUR)["devices"]
        assert UNREADABLE in checks["whole"]["remedy"]
        said = [f for f in release.report("idle")["findings"] if UNREADABLE in f["message"]]
        assert [(each["severity"], each["device"]) for each in said] == [("warning", NAME)]

        node.label(OPERATOR_LABEL, "paused-for-mig-change")
        until(lambda: not release.pods("agent"), "the agent to leave")
        node.label(OPERATOR_LABEL, None)


def test_gke_with_two_collectors_on_clickhouse_and_mutual_tls(node, tmp_path):
    node.label("cloud.google.com/gke-accelerator", "nvidia-h100-80gb")
    libraries = node.path("/home/kubernetes/bin/nvidia/lib64")
    libraries.mkdir(parents=True)
    (libraries / node.library.name).write_bytes(node.library.read_bytes())
    node.path("/dev/nvidia-uvm").touch()
    # The stand-in driver's state must lie where the agent can write.
    spool = node.path("/var/lib/joulemesh/spool.gke.joulemesh")
    spool.mkdir(parents=True)
    nvml.Nvml(libraries, spool / "gpus", gpus())
    (tmp_path / "influx").mkdir()
    tls = make_certificate(tmp_path / "tls", "DNS:influx.example")
    second = "--host joulemesh-collector-1.joulemesh-collectors.gke.svc"
    with (
        clickhouse.ClickHouse(tmp_path) as house,
        influxdb.Influx(tmp_path / "influx") as influx,
        influxdb.front(influx, lambda _: None, tls) as front,
        node.plugins(["nvidia1/vgpu0", "nvidia1/vgpu1"]),
        own_keys(node, "gke", tmp_path, "--mutual-tls", second) as release,
    ):
        influx.query("CREATE DATABASE power")
        for name, files in {
            "house": {"password": clickhouse.PASSWORD},
            "influx": {"token": "me:secret", "ca.pem": tls.ca_file.read_text()},
        }.items():
            secret = {"metadata": {"name": name}, "stringData": files}
            node.plane.call("POST", "/api/v1/namespaces/gke/secrets", secret)
        mirror = {"url": f"https://influx.example:{node.expose(int(front.rpartition(':')[2]))}"}
        mirror |= {"database": "power", "step_s": 1, "interval_s": 1, "delay_s": 0}
        mirror["ca_file"] = "/etc/joulemesh/influxdb/ca.pem"
        store = f"clickhouse://meter@house.example:{node.expose(house.servers[0].port)}/joulemesh"
        release.helm(
            *(f"--values={CHART}/values-gke.yaml", "--wait"),
            credentials={"generate": False, "mutualTls": True},
            collector={"replicas": 2},
            clickhouse={"url": store, "secret": "house"},
            influxdb={"config": mirror, "secret": "influx"},
            runs={"ownGpus": True, "config": {"linger_s": 0.5}},
            agent={"env": [{"name": "NVML_STAND_IN", "value": "/var/lib/joulemesh/spool/gpus"}]},
        )
        release.await_source("nvml")
        start_pod(node, "shared", {"resources": ONE_GPU})
        await_running(node, "shared")
        query = "SELECT power_w FROM joulemesh_power WHERE coverage > 0.99"
        rows = until(lambda: len(found := influx.query(query, "power")) > 3 and found, "the mirror")
        assert rows[2]["power_w"] == pytest.approx(720, rel=0.1)
        time.sleep(2)  # The job's work: more than the time between two reads of the kubelet.
        stop_pod(node, "shared")
        assert mean_w(result_of(node, "shared"), "own_gpus_j") == pytest.approx(70, rel=0.05)
        assert "shared" in release.call("runs", "list", pod="joulemesh-collector-1").stdout
        leases = node.plane.call("GET", "/apis/coordination.k8s.io/v1/namespaces/gke/leases")
        assert [each["metadata"]["name"] for each in leases["items"]] == ["joulemesh-collector"]
        assert len([*node.path("/var/lib").glob("disk*/data/influxdb-*.json")]) == 1


def test_the_image_runs_the_demo_as_a_plain_user(node):
    script = "id -u; [ -e /source -o -e /etc/pip.conf ] || joulemesh demo --seconds=2 --json=-"
    node.plane.kubectl(
        *("-n", "team-a", "run", "demo", f"--image={IMAGE}", "--restart=Never"),
        *("--command", "--", "sh", "-c", f"({script}) 2>/dev/null"),
    )
    path = "/api/v1/namespaces/team-a/pods/demo"
    ended = "Succeeded", "Failed"
    until(lambda: node.plane.call("GET", path)["status"]["phase"] in ended, "the demo")
    user, _, printed = node.plane.kubectl("-n", "team-a", "logs", "demo").stdout.partition("\n")
    [run] = json.loads(printed)["runs"]
    assert user == "65532"
    assert run["energy"]["total_j"] == pytest.approx(run["true_energy_j"], rel=0.02)
