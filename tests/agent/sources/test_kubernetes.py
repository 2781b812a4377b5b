"""The sources `kubelet` and `pods`, and the watch that the collector shares with them."""

import mmap
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2

from joulemesh_agent import sources
from joulemesh_agent.sources.base import SourceError
from joulemesh_proto.errors import InputError
from joulemesh_proto.kubernetes.api import Api
from joulemesh_proto.kubernetes.watch import PodWatch
from joulemesh_proto.v1 import kubelet_pb2
from peers.servers.cluster import wait_for
from peers.servers.exporters import PageServer
from peers.servers.kubelet import Kubelet, manifest, status, token_page
from peers.servers.kubernetes import tool
from peers.servers.pod_api import PodApi


@pytest.fixture
def api(tmp_path):
    with PodApi(tmp_path) as api:
        yield api


@pytest.fixture
def source(api):
    with closing(sources.build({"type": "pods", **api.access()}, "n1")) as source:
        yield source


def counts(source):
    """By pod and unit; a pod that restarted has several."""
    found = {}
    for channel, value in source.read(edge=False).items():
        if channel.quantity == "work" and value is not None:
            found[channel.label("pod_uid"), channel.label("unit")] = channel.name, value
    return found


def values(source):
    return [value for _, (_, value) in sorted(counts(source).items())]


def test_only_gpus_are_taken_from_the_kubelet():
    pods = {
        "ml/a": {"nvidia.com/gpu.shared": ["GPU-1::0", "GPU-1::3"], "rdma/ib": ["0"]},
        "ml/b": {"nvidia.com/mig-1g.10gb": ["MIG-2"], "nvidia.com/hostdev": ["0000:03:00.0"]},
        "ml/c": {"amd.com/gpu": ["0000:19:00.0"], "nvidia.com/h100": ["GPU-4"]},
        "ml/d": {},
        "ml/gke": {"nvidia.com/gpu": ["nvidia1", "nvidia2/vgpu0", "nvidia2/vgpu1"]},
        "ml/gke-mig": {"nvidia.com/gpu": ["nvidia3/gi1", "nvidia3/gi2/vgpu5"]},
        "ml/nv": {"gpu.nvidia.com": ["gpu-10", "gpu-4-mig-1g10gb-19-2", "gpu-vfio-0"]},
        "ml/other": {"gpu.amd.com": ["gpu-1-128"], "compute-domain.nvidia.com": ["channel-0"]},
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        Kubelet(Path(folder) / "kubelet.sock", pods) as kubelet,
        closing(sources.build(kubelet.source_table(), "n1")) as source,
    ):
        held = [(c.label("pod"), c.label("gpu")) for c in source.read(edge=False) if c.labels]
    assert held == [
        ("ml/a", "GPU-1"),
        ("ml/b", "MIG-2"),
        ("ml/c", "0000:19:00.0"),
        ("ml/c", "GPU-4"),
        ("ml/gke", "nvidia1"),
        ("ml/gke", "nvidia2"),
        ("ml/gke-mig", "MIG-nvidia3/gi1"),
        ("ml/gke-mig", "MIG-nvidia3/gi2"),
        ("ml/nv", "MIG-nvidia4/1g10gb-19-2"),
        ("ml/nv", "gpu.nvidia.com:gpu-vfio-0"),
        ("ml/nv", "nvidia10"),
        ("ml/other", "renderD128"),
    ]


@pytest.mark.slow
def test_the_fields_are_those_of_a_real_kubelet():
    """Its binary holds the descriptor of each message."""
    upstream = {
        "KubeletPods": "ListPodResourcesResponse",
        "KubeletPod": "PodResources",
        "KubeletContainer": "ContainerResources",
        "KubeletDevices": "ContainerDevices",
        "KubeletClaim": "DynamicResource",
        "KubeletClaimedDevice": "ClaimResource",
    }
    with (
        open(tool("kubelet"), "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        name = b"staging/src/k8s.io/kubelet/pkg/apis/podresources/v1/api.proto"
        start = data.find(bytes([10, len(name)]) + name)
        end = data.find(b"b\x06proto3", start) + 8
        real = descriptor_pb2.FileDescriptorProto.FromString(data[start:end])
    [service] = real.service
    assert (real.package, service.name) == ("v1", "PodResourcesLister")
    assert {m.name: m.output_type for m in service.method}["List"] == ".v1.ListPodResourcesResponse"
    theirs = {m.name: {(f.name, f.number, f.type) for f in m.field} for m in real.message_type}
    for ours, message in kubelet_pb2.DESCRIPTOR.message_types_by_name.items():
        assert {(f.name, f.number, f.type) for f in message.fields} <= theirs[upstream[ours]]


def test_a_counter_that_is_new_starts_from_zero_and_an_old_one_does_not(api, source):
    with PageServer(token_page(900, 90, created=1)) as server:
        api.put(manifest("a", "chat", port=server.port), status(1e9))
        before = counts(source)
        assert values(source) == [900, 90]
        server.page = token_page(950, 5, created=4e9)
        assert [values(source), values(source)] == [[0, 0], [950, 5]]
        assert not {name for name, _ in counts(source).values()} & {n for n, _ in before.values()}
        server.page = token_page(None, None)
        assert values(source) == []
        server.page = token_page(960, 6, created=4e9)
        assert values(source) == [960, 6]
        with closing(sources.build({"type": "pods", **api.access()}, "n1")) as restarted:
            assert counts(restarted) == counts(source)
        server.page = token_page(5000, 500, created=3)
        assert values(source) == [5000, 500]


@pytest.mark.parametrize(("age_s", "first"), [(-60, [0, 0]), (3600, [40, 4])])
def test_a_pod_that_is_not_ready_counts_from_zero_only_if_it_is_new(api, source, age_s, first):
    with PageServer(token_page(40, 4, server="sglang")) as server:
        server.status = 503
        api.put(manifest("a", "chat", port=server.port), status(time.time() - age_s, ready=False))
        assert (values(source), source.problem) == ([], "")
        server.status = 200
        assert [values(source), values(source)] == [first, [40, 4]]
        api.delete("a")
        wait_for(lambda: not values(source), "the pod to go")


@pytest.mark.parametrize(
    ("notes", "said"),
    [
        ({"metrics-port": "99999"}, "number or name"),
        ({"metrics-port": "http"}, "number or name"),
        ({"metrics-path": "https://127.0.0.1:{port}/"}, "on the pod itself"),
    ],
)
def test_one_bad_pod_is_named_and_the_others_are_read(api, source, notes, said):
    with PageServer(token_page(7, 3)) as server:
        bad = manifest("bad", "chat", port=server.port)
        for key, value in notes.items():
            bad["metadata"]["annotations"][f"joulemesh.io/{key}"] = value.format(port=server.port)
        for pod in (bad, manifest("good", "chat", port=server.port), manifest("silent", "chat")):
            api.put(pod, status(1e9))
        assert values(source) == [7, 3]
        assert len(server.paths) == 1
    assert "ml/bad" in source.problem
    assert said in source.problem


def test_a_server_that_exits_is_no_fault_unless_its_pod_stays_ready(api, source, monkeypatch):
    with PageServer(token_page(7, 3)) as server:
        api.put(manifest("a", "chat", port=server.port), status(1e9))
        assert values(source) == [7, 3]
    assert (values(source), source.problem) == ([], "")
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 6)
    with pytest.raises(SourceError, match="refused"):
        values(source)


def test_a_server_that_two_pods_point_to_counts_once(api, source):
    """Pods on the host's network all have their node's address."""
    with PageServer(token_page(900, 90, server="sglang")) as server:
        for name, made in (("b", "2026-01-05T10:00:00Z"), ("a", "2026-01-05T10:00:01Z")):
            api.put(manifest(name, "chat", port=server.port, creationTimestamp=made), status(1e9))
        assert sorted(counts(source)) == [("uid-b", "input_tokens"), ("uid-b", "output_tokens")]
        assert "ml/a" in source.problem
        api.delete("b")
        wait_for(lambda: ("uid-a", "input_tokens") in counts(source), "the other pod's turn")
        assert (values(source), source.problem) == ([900, 90], "")


def test_an_expired_watch_lists_again_with_the_new_token(api):
    for name in "ab":
        api.put(manifest(name, "train"), status(1e9))
    with closing(PodWatch(Api(**api.access()), ())) as watch:
        wait_for(lambda: watch.listed, "the list")
        api.send("BOOKMARK", {"metadata": {"resourceVersion": "2"}, "spec": {"containers": None}})
        api.delete("a")
        wait_for(lambda: watch.pods()["uid-a"].gone, "the deletion")
        del api.pods["b"]
        api.token_file.write_text("newer")
        api.token = "newer"
        api.send("ERROR", {"kind": "Status", "code": 410, "message": "too old resource version"})
        wait_for(lambda: watch.pods()["uid-b"].gone and not watch.problem, "the second list")
        assert [seen.late for seen in watch.pods().values()] == [False, True]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"api": None}, "not a pod"),
        ({"api": "http://127.0.0.1:1"}, "https://HOST:PORT"),
        ({"api": "https://127.0.0.1:x"}, "https://HOST:PORT"),
        ({"token_file": "missing"}, "cannot read token_file"),
        ({"ca_file": __file__}, "cannot use ca_file"),
        ({"namespaces": ["a/b"]}, "namespaces"),
    ],
)
def test_bad_settings_are_named(api, keys, said, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(InputError, match=said):
        sources.build({"type": "pods", **api.access(), **keys}, "n1")
